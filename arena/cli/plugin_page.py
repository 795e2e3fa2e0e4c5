"""Describing the registered plugins from their fields, hooks, views and docstrings."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator

from arena.api.attack import Attack
from arena.api.defense import HOOKS, Defense
from arena.plugins.documents import facts_of, meanings_of
from arena.plugins.identity import literal
from arena.plugins.ranges import declared
from arena.plugins.registry import KINDS, registered, summary_of
from arena.tracks.catalogue import track_of, view_of

_INTRODUCTION = """# Plugin reference

`arena list --markdown` generates this page. Each plugin's file begins with its departures from the
source. A pass is one forward and backward computation. A protocol's `defaults` may replace the
values shown. A model's parameters are keys of the protocol, as in `--set model.width=0.5`.
"""


def signature(name: str, plugin: type) -> str:
    arguments = [
        f.name if f.default is dataclasses.MISSING else f"{f.name}={literal(f.default)}"
        for f in dataclasses.fields(plugin)
        if f.init
    ]
    return f"{name}({', '.join(arguments)})" if arguments else name


def _facts(plugin: type) -> Iterator[tuple[str, str]]:
    yield from facts_of(plugin).items()
    meanings = meanings_of(plugin)
    for field in dataclasses.fields(plugin):
        words = [meanings.get(field.name)]
        if typing.get_origin(field.type) is typing.Literal:
            words.append(", ".join(f"`{literal(one)}`" for one in typing.get_args(field.type)))
        if any(words):
            yield f"`{field.name}`", " ".join(filter(None, words))
    if issubclass(plugin, Attack):
        view, track = view_of(plugin), track_of(plugin).name
        yield "Attacker", f"{inspect.getdoc(view)} (`{view.__name__}`, {track} track)"
    if issubclass(plugin, Defense):
        own = [f"`{h}`" for h in HOOKS if getattr(plugin, h) is not getattr(Defense, h)]
        for key, (weakest, strongest) in declared(plugin).items():
            yield f"`{key}=tune`", f"from {weakest:g} to {strongest:g}"
        yield "Hooks", ", ".join(own) or "none"


def reference_page() -> str:
    blocks = [_INTRODUCTION]
    for kind, word in KINDS.items():
        blocks.append(f"## {word.capitalize()}s\n")
        plugins: dict[str, type] = registered(kind)
        for name, plugin in plugins.items():
            facts = "".join(f"  - {label}: {text}\n" for label, text in _facts(plugin))
            entry = f"- **{name}**: {summary_of(plugin)}\n"
            if (spec := signature(name, plugin)) != name:
                entry += f"  - `{spec}`\n"
            blocks.append(entry + facts)
    return "\n".join(blocks)
