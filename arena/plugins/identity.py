"""A plugin's identity: its name, its state, and a built-in's version or a user's source."""

import dataclasses
import functools
import importlib
import sys
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import arena
from arena.hashing import digest
from arena.plugins.description import Described, Describer, is_interactive
from arena.plugins.importing import is_served, sources_of
from arena.plugins.literals import written
from arena.plugins.memory import remembered
from arena.plugins.registry import KINDS, is_built_in, name_of, versions_of
from arena.plugins.sources import Source


def parameters(plugin: Any) -> dict[str, Any]:
    return {f.name: getattr(plugin, f.name) for f in dataclasses.fields(plugin) if f.init}


def identify(plugin: Any) -> str:
    """A hash that changes whenever the plugin could behave differently."""
    kind, describe = type(plugin), Describer()
    state = describe(vars(plugin))
    used = [_module_version(module) for module in sorted(describe.modules)]
    name = versions_of(kind) if is_built_in(kind) else kind.__qualname__
    return digest(name, code_version(kind), state, *used)


def code_name(plugin: type) -> str:
    kind = next(word for kind, word in KINDS.items() if issubclass(plugin, kind))
    return f"{kind} {name_of(plugin)}"


def code_of(plugin: Any) -> dict[str, str]:
    """The version of the plugin's class, of each module behind its state, and of any weights."""
    used = {f"module {module}": _module_version(module) for module in _modules_in(vars(plugin))}
    used |= {one.title: one.digest for one in described_in(plugin)}
    return {code_name(type(plugin)): code_version(type(plugin))} | used


def described_in(plugin: Any) -> list[Described]:
    return [value for value in vars(plugin).values() if isinstance(value, Described)]


@remembered
def code_version(plugin: type) -> str:
    """A built-in's declared version, or a hash of a user's code and the built-ins it extends."""
    if is_built_in(plugin):
        ((_, _, version),) = versions_of(plugin)
        return f"version {version}"
    describe = Describer()
    live = [describe(base) for base in plugin.__mro__ if is_interactive(base)]
    own = _class_sources(plugin)
    if any(_may_be_stale(*item) for item in own.items()):
        live.append(_token(plugin))
    live += [_module_version(module) for module in sorted(describe.modules - own.keys())]
    return digest(sorted({source.text for source in own.values()}), live, *versions_of(plugin))


@remembered
def _module_version(module: str) -> str:
    sources = _imported_sources(module)
    edited = [sys.modules[name] for name, s in sources.items() if _may_be_stale(name, s)]
    # A reload gives a module a new spec, and so a new token.
    tokens = [
        vars(one.__spec__ or one).setdefault("arena_token", uuid.uuid4().hex) for one in edited
    ]
    return digest(sorted(source.text for source in sources.values()), tokens)


def _may_be_stale(module: str, source: Source) -> bool:
    """Whether the file was edited after its import, so that Python may still run the old code."""
    if is_served(module) or not source.path.is_file():
        return False
    return arena._IMPORTED_AT < source.path.stat().st_mtime <= time.time()


@functools.cache
def _token(plugin: type) -> str:
    """A random value, so that results of old code are never stored under the edited text."""
    return uuid.uuid4().hex


def _modules_in(value: Any) -> list[str]:
    describe = Describer()
    describe(value)
    return sorted(describe.modules)


def _imported_sources(module: str) -> dict[str, Source]:
    with suppress(Exception):  # The stage that needs it will say what is wrong.
        importlib.import_module(module)
    return sources_of(module)


def _class_sources(plugin: type) -> dict[str, Source]:
    found: dict[str, Source] = {}
    for module in {base.__module__ for base in plugin.__mro__[:-1]}:
        if not module.startswith("arena."):
            found |= sources_of(module)
    # A script's classes are described by their code, so that editing the rest redoes nothing.
    found.pop("__main__", None)
    return found


def shipped_sources(plugins: Iterable[Any]) -> dict[str, Source]:
    """The user's modules behind these plugins, which must be sent to workers."""
    found: dict[str, Source] = {}
    objects = list({id(plugin): plugin for plugin in plugins}.values())
    for kind in set(map(type, objects)):
        found |= _class_sources(kind)
    for module in _modules_in(objects):
        found |= _imported_sources(module)
    return found


def off_default(plugin: Any) -> list[str]:
    defaults = {field.name: field.default for field in dataclasses.fields(plugin)}
    return [
        key for key, own in parameters(plugin).items() if literal(own) != literal(defaults[key])
    ]


def label(plugin: Any, shown: Iterable[str] | None = None) -> str:
    """The plugin as a SPEC, with the parameters in `shown`, or else those off their default."""
    keys = off_default(plugin) if shown is None else shown
    arguments = ", ".join(f"{key}={literal(getattr(plugin, key))}" for key in keys)
    name = name_of(type(plugin))
    return f"{name}({arguments})" if arguments else name


def literal(value: Any) -> str:
    """A parameter's value as a SPEC writes it; other objects are named by type and content."""
    if isinstance(value, int | float | str | tuple | None):
        return written(value)
    if isinstance(value, Described):  # Without a hash, new weights take the old ones' row.
        return "<modules>"
    return f"<{type(value).__name__} {digest(Describer()(value))[:6]}>"
