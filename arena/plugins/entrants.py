"""From SPECs and objects to validated, labelled plugin instances."""

import dataclasses
import functools
import math
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from arena.contracts.defense import Defense, Sum, parts
from arena.errors import InputError, explain, require, unknown
from arena.hashing import digest
from arena.plugins import registry, spec
from arena.plugins.identity import code_of, identify, label, literal, off_default, parameters

T = TypeVar("T")
Defaults = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Entrant(Generic[T]):
    """A defense or attack in a tournament. Equal versions are one entrant, however spelt."""

    plugin: T
    label: str
    family: str
    version: str
    parameters: dict[str, str]
    code: dict[str, str]
    """The source hash of each plugin and module that it rests on."""
    spec: str | None
    """With the protocol's defaults written out; None if it came as an object."""
    members: Sequence["_Member"]


@dataclass(frozen=True)
class _Member:
    plugin: Any
    shown: Collection[str]
    """The parameters in its label."""
    given: Collection[str] | None
    """Those that a SPEC or the protocol gave."""


def instantiate(plugin: type[T], arguments: Mapping[str, Any]) -> T:
    name = registry.name_of(plugin)
    fields = [field.name for field in dataclasses.fields(plugin) if field.init]  # type: ignore[arg-type]
    checked = {}
    for key, value in arguments.items():
        if key not in fields:
            raise unknown(f"parameter of {name}:", key, fields)
        checked[key] = _validate(plugin, key, value, f"{name}({key}={literal(value)})")
    try:
        return plugin(**checked)
    except (InputError, ModuleNotFoundError) as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        raise InputError(f"{name}: {explain(error)}") from error


@functools.cache
def _adapter(plugin: type, key: str) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(typing.get_type_hints(plugin, include_extras=True)[key])
    except (NameError, PydanticUserError):  # A type that no SPEC value could be checked against.
        return TypeAdapter(Any)


def _validate(plugin: type, key: str, value: Any, shown: str) -> Any:
    require(not isinstance(value, float) or math.isfinite(value), f"{shown}: must be finite")
    try:
        return _adapter(plugin, key).validate_python(value, strict=True)
    except ValidationError as error:
        raise InputError(f"{shown}: {error.errors()[0]['msg']}") from error


def resolve(kind: type[T], items: Iterable[str | T], defaults: Defaults) -> list[Entrant[T]]:
    entrants: dict[str, Entrant[T]] = {}
    for item in items:
        for members in _members(kind, item, defaults):
            require(len(members) == 1 or kind is Defense, f"Only defenses add up, not {item!r}")
            entrant = _entrant(members)
            entrants.setdefault(entrant.version, entrant)
    labels = [entrant.label for entrant in entrants.values()]
    if len(set(labels)) < len(labels):
        twin = next(name for name in labels if labels.count(name) > 1)
        raise InputError(f"Two different entrants are both called {twin}; rename one")
    return list(entrants.values())


def _members(kind: type, item: Any, defaults: Defaults) -> Iterator[list[_Member]]:
    what = registry.KINDS[kind]
    if not isinstance(item, str):
        require(isinstance(item, kind), f"{item!r} is neither a SPEC nor a {what} instance")
        objects = parts(item) if kind is Defense else (item,)
        for member in objects:
            registry.kind_of(type(member))
        yield [_Member(member, off_default(member), None) for member in objects]
        return
    known: dict[str, type] = registry.registered(kind)
    for terms in spec.expand(item, known, what):
        members = []
        for name, typed in terms:
            given = {**defaults.get(name, {}), **typed}
            members.append(_Member(instantiate(known[name], given), typed, given))
        yield members


def _prefixes(names: Sequence[str]) -> list[str]:
    return [f"{name}." for name in names] if len(names) > 1 else [""]


def _entrant(members: Sequence[_Member]) -> Entrant[Any]:
    plugins = [member.plugin for member in members]
    names = [registry.name_of(type(plugin)) for plugin in plugins]
    typed = members[0].given is not None
    return Entrant(
        plugin=plugins[0] if len(plugins) == 1 else Sum(plugins),
        label="+".join(label(member.plugin, member.shown) for member in members),
        family="+".join(names),
        version=digest(names, [identify(plugin) for plugin in plugins]),
        parameters={
            prefix + key: literal(value)
            for prefix, plugin in zip(_prefixes(names), plugins, strict=True)
            for key, value in parameters(plugin).items()
        },
        code={name: version for plugin in plugins for name, version in code_of(plugin).items()},
        spec="+".join(label(m.plugin, m.given) for m in members) if typed else None,
        members=members,
    )


def respelt(entrant: Entrant[T], keys: Collection[str]) -> Entrant[T]:
    """The same entrant, with these of its `parameters` in its label too."""
    fields = {key.rpartition(".")[2] for key in keys}
    return _entrant([dataclasses.replace(m, shown={*m.shown, *fields}) for m in entrant.members])


def revived(kind: type[T], names: Sequence[str], literals: Mapping[str, str]) -> Entrant[T]:
    """The entrant that these plugins make today with the `parameters` of an earlier one."""
    terms = [
        ", ".join(
            f"{k.removeprefix(prefix)}={v}" for k, v in literals.items() if k.startswith(prefix)
        )
        for prefix in _prefixes(names)
    ]
    text = "+".join(f"{name}({term})" for name, term in zip(names, terms, strict=True))
    return resolve(kind, [text], {})[0]
