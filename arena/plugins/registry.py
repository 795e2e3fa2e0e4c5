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
PRETRAINED_PREFIX = "timm/"
_OURS, _MINE = "arena.", "my."

T = TypeVar("T")
_built_ins: dict[type, dict[str, type]] = {kind: {} for kind in KINDS}
_users: dict[type, dict[str, type]] = {kind: {} for kind in KINDS}
_versions: dict[type, tuple[str, int]] = {}


def register(name: str, version: int = 1) -> Callable[[type[T]], type[T]]:
    """Make a Defense, Attack, Score, Model or Dataset dataclass available under `name`.

    Only a built-in's `version` counts. Any other plugin is identified by its source.
    """
    require(isinstance(name, str), 'register needs a name: write @register("name")')
    require(name.isprintable() and name == name.strip() != "", f"{name!r} is not a usable name")

    def add(plugin: type[T]) -> type[T]:
        kind = kind_of(plugin)
        if plugin.__module__.startswith(_OURS):
            table, key = _built_ins[kind], name
            declare(plugin, name, version)
        else:
            table, key = _users[kind], _users_name(kind, name)
        # Running a notebook cell again defines the same class anew.
        if _origin(holder := table.get(key, plugin)) != _origin(plugin):
            raise InputError(f"The {KINDS[kind]} name {name!r} is taken by {_origin(holder)}")
        table[key] = plugin
        return plugin

    return add


def _users_name(kind: type, name: str) -> str:
    """The name under which a user's plugin plays. A notice says if a built-in has it too."""
    _import_built_ins()
    if name not in _built_ins[kind]:
        return name
    if kind is Score or (kind, name) == (Defense, "none"):
        notice(f"Every board has the built-in {name}, so your {KINDS[kind]} is {_MINE}{name}")
        return _MINE + name
    notice(f"Your {name} shadows the built-in one, which presets keep as {_OURS}{name}")
    return name


def declare(plugin: type[T], name: str, version: int) -> type[T]:
    """Identify a built-in by this name and version."""
    _versions[plugin] = name, version
    return plugin


def is_built_in(plugin: type) -> bool:
    return plugin in _versions


def versions_of(plugin: type) -> list[tuple[str, str, int]]:
    """The kind, name and version of a built-in, or of each built-in that another class rests on.

    A helper class, such as an attack's `Preparation`, rests on the built-ins in its file.
    """
    if is_built_in(plugin):
        return [(KINDS[kind_of(plugin)], *_versions[plugin])]
    helpers = {base.__module__ for base in plugin.__mro__ if not is_built_in(base)}
    beside = [c for table in _built_ins.values() for c in table.values() if c.__module__ in helpers]
    ours = {*beside, *filter(is_built_in, plugin.__mro__)}
    return sorted(version for one in ours for version in versions_of(one))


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


def _origin(plugin: type) -> str:
    return f"{plugin.__module__}.{plugin.__qualname__}"


@functools.cache
def _import_built_ins() -> None:
    for package in ("arena.defenses", "arena.attacks", "arena.scores", "arena.models"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
    importlib.import_module("arena.data.named")
    importlib.import_module("arena.plugins.trained")


@functools.cache
def _import_installed() -> None:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:  # One broken package must not take the arena down.
            warnings.warn(f"Skipped the plugin {entry.value}: {explain(error)}", stacklevel=1)


def _table(kind: type) -> dict[str, type]:
    users = _users[kind]
    return {_OURS * (name in users) + name: own for name, own in _built_ins[kind].items()} | users


def registered(kind: type[T]) -> dict[str, type[T]]:
    _import_built_ins()
    _import_installed()
    return dict(sorted(_table(kind).items()))


def built_in(kind: type[T]) -> dict[str, type[T]]:
    return {name: plugin for name, plugin in registered(kind).items() if is_built_in(plugin)}


@contextmanager
def setting_aside(*kinds: type) -> Iterator[None]:
    """Within the block, users' plugins of these kinds are unknown. What it registers is undone."""
    _import_installed()
    before = {kind: dict(table) for kind, table in _users.items()}
    _users.update({kind: {} for kind in kinds})
    try:
        yield
    finally:
        _users.update(before)


def shadowed() -> dict[str, str]:
    """Maps each built-in's name that a user's plugin has taken to the name that it has instead."""
    _import_installed()
    return {n: _OURS + n for kind in KINDS for n in _users[kind] if n in _built_ins[kind]}


def built_in_name(name: str) -> str:
    """The name that gives this built-in, even if a user's plugin has taken its own."""
    return shadowed().get(name, name)


def lookup(kind: type[T], name: str) -> type[T]:
    known = registered(kind)
    if name in known:
        return known[name]
    if kind is Model and name.startswith(PRETRAINED_PREFIX):
        from arena.models.pretrained import pretrained  # It imports this module.

        return cast(type[T], pretrained(name))
    raise unknown(KINDS[kind], name, known)


def name_of(plugin: Any) -> str:
    """A plugin's registered name, or its class's name if it was never registered."""
    names = (n for kind in KINDS for n, known in _table(kind).items() if known is plugin)
    return next(names, str(plugin.__name__))


def summary_of(plugin: type) -> str:
    """The first line of its docstring, unless that is the one that @dataclass makes up."""
    line = (plugin.__doc__ or "").strip().partition("\n")[0]
    return "" if line.startswith(f"{plugin.__name__}(") else line


def forget(modules: Container[str]) -> None:
    """Drop what these modules registered, before they are imported again."""
    for table in _users.values():
        for name in [name for name, plugin in table.items() if plugin.__module__ in modules]:
            del table[name]
