"""Reading which view an attack asks for."""

import ast
import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from arena.api.attack import Attack


def view_among(attack: type[Attack], views: Sequence[type]) -> type:
    """The view that `run` is annotated with, or else the first. Of a union, the fullest."""
    run = inspect.unwrap(attack.run)
    annotation = list(inspect.signature(run).parameters.values())[1].annotation
    # By name too, since an import under TYPE_CHECKING leaves nothing in the module.
    names = getattr(run, "__globals__", {}) | {view.__name__: view for view in views}
    named = {base for kind in _classes(annotation, names) for base in kind.__mro__}
    return next((view for view in views[1:] if view in named), views[0])


def _classes(annotation: Any, names: Mapping[str, Any]) -> Iterator[type]:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, type):
        yield annotation
    elif isinstance(annotation, str):
        for node in ast.walk(ast.parse(annotation)):
            match node:
                case ast.Name(word) | ast.Attribute(attr=word) | ast.Constant(str(word)):
                    if not isinstance(value := names.get(word), str):
                        yield from _classes(value, names)
    for member in typing.get_args(annotation):
        yield from _classes(member, names)
