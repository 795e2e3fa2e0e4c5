"""Plugins by name: the built-in ones, those of installed packages, and the user's own."""

import dataclasses
import functools
import importlib
import pkgutil
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any, TypeVar, cast

from arena.api.attack import Attack
from arena.api.dataset import Dataset
from arena.api.defense import Defense
from arena.api.model import Model
from arena.api.score import Score
from arena.errors import InputError, explain, require, unknown
from arena.notices import notice

ENTRY_POINT_GROUP = "inversion_arena.plugins"
KINDS: dict[type, str] = {
    Defense: "defense",
    Attack: "attack",
    Score: "score",
    Model: "model",
    Dataset: "data set",
}
# Built-ins that came after the first release. A user's plugin may have had the name before them.
_LATECOMERS = (
    *("refiner", "gaussian_channel", "local_dp", "cem", "linkage", "attribute"),
    *("sdar", "pcat", "fora", "fsha", "urvfl", "splitguard", "splitout", "scrutinizer"),
)
_OURS = "arena."
PRETRAINED_PREFIX = "timm/"

T = TypeVar("T")
_plugins: dict[type, dict[str, type]] = {kind: {} for kind in KINDS}


def register(name: str) -> Callable[[type[T]], type[T]]:
    """Make a Defense, Attack, Score, Model or Dataset dataclass available under `name`."""
    require(isinstance(name, str), 'register needs a name: write @register("name")')
    require(name.isprintable() and name == name.strip() != "", f"{name!r} is not a usable name")

    def add(plugin: type[T]) -> type[T]:
        kind = kind_of(plugin)
        if not _is_ours(plugin):
            _import_built_ins()  # So that a clash is reported at the newcomer's line.
        holder = _plugins[kind].get(name)
        if holder and name in _LATECOMERS and _is_ours(holder) and not _is_ours(plugin):
            notice(f"Your {name} shadows the built-in one, which presets keep as {_OURS}{name}")
            _plugins[kind][_OURS + name], holder = holder, None
        # Running a notebook cell again defines the same class anew.
        if holder is not None and _origin(holder) != _origin(plugin):
            raise InputError(f"The {KINDS[kind]} name {name!r} is taken by {_origin(holder)}")
        _plugins[kind][name] = plugin
        return plugin

    return add


def kind_of(plugin: type) -> type:
    kind = next((kind for kind in KINDS if issubclass(plugin, kind)), None)
    if kind is None:
        raise InputError(
            f"{plugin.__name__} must subclass Defense, Attack, Score, Model or Dataset"
        )
    # A subclass inherits dataclass-ness, but without its own decorator it gains no fields.
    annotated = any("ClassVar" not in str(hint) for hint in plugin.__annotations__.values())
    if not dataclasses.is_dataclass(plugin) or (
        annotated and "__dataclass_fields__" not in vars(plugin)
    ):
        raise InputError(f"{plugin.__name__} must be a dataclass: put @dataclass right above it")
    return kind


def _is_ours(plugin: type) -> bool:
    return plugin.__module__.startswith(_OURS)


def _origin(plugin: type) -> str:
    return f"{plugin.__module__}.{plugin.__qualname__}"


@functools.cache
def _import_built_ins() -> None:
    for package in ("arena.defenses", "arena.attacks", "arena.scores", "arena.models"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
    importlib.import_module("arena.data.named")


@functools.cache
def _import_installed() -> None:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:  # One broken package must not take the arena down.
            warnings.warn(f"Skipped the plugin {entry.value}: {explain(error)}", stacklevel=1)


def registered(kind: type[T]) -> dict[str, type[T]]:
    _import_built_ins()
    _import_installed()
    return dict(sorted(_plugins[kind].items()))


def built_in(kind: type[T]) -> dict[str, type[T]]:
    return {name: plugin for name, plugin in registered(kind).items() if _is_ours(plugin)}


@contextmanager
def setting_aside(*kinds: type) -> Iterator[None]:
    """Within the block, users' plugins of these kinds are unknown. What it registers is undone."""
    before: dict[type, dict[str, type]] = {kind: registered(kind) for kind in KINDS}
    for kind in kinds:
        _plugins[kind] = built_in(kind)
    try:
        yield
    finally:
        _plugins.update(before)


def shadowed() -> dict[str, str]:
    """The other name of each built-in whose own a user's plugin has taken."""
    names = {name for kind in KINDS for name in built_in(kind)}
    return {name: _OURS + name for name in _LATECOMERS if _OURS + name in names}


def lookup(kind: type[T], name: str) -> type[T]:
    known = registered(kind)
    if name in known:
        return known[name]
    if kind is Model and name.startswith(PRETRAINED_PREFIX):
        from arena.models.pretrained import pretrained  # It imports this module.

        return cast(type[T], pretrained(name))
    raise unknown(KINDS[kind], name, known)


def name_of(plugin: Any) -> str:
    """The name of a plugin class; that of the class itself if it was never registered."""
    names = (n for table in _plugins.values() for n, known in table.items() if known is plugin)
    return next(names, str(plugin.__name__))


def summary_of(plugin: type) -> str:
    """The first line of its docstring, unless that is the one that @dataclass makes up."""
    line = (plugin.__doc__ or "").strip().partition("\n")[0]
    return "" if line.startswith(f"{plugin.__name__}(") else line


def forget(modules: Container[str]) -> None:
    """Drop what these modules registered, before they are imported again."""
    for table in _plugins.values():
        for name in [name for name, plugin in table.items() if plugin.__module__ in modules]:
            del table[name]
            if _OURS + name in table:
                table[name] = table.pop(_OURS + name)
