"""From SPECs and objects to validated, labelled plugin instances."""

import dataclasses
import functools
import math
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from torch import nn

from arena.api.attack import Attack
from arena.api.defense import Defense, Sum, parts
from arena.errors import InputError, explain, require, unknown
from arena.hashing import digest
from arena.plugins import ranges, registry, spec
from arena.plugins.identity import code_of, identify, literal, off_default, parameters
from arena.plugins.limits import require_finite_work
from arena.plugins.literals import is_plain, nested_as
from arena.plugins.ranges import Range, Tune
from arena.plugins.trained import TrainedModel
from arena.store.records import Entry, Part, Role, prefixes

T = TypeVar("T")
Defaults = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Entrant(Generic[T]):
    """A defense or attack in a tournament. Equal versions are one entrant, however spelt."""

    plugin: T
    label: str
    version: str
    code: dict[str, str]
    """The version or source hash of each plugin and module that it rests on."""
    members: Sequence["_Member"]
    ranges: dict[str, Range]
    """The parameters that a search chooses. `plugin` has each at one end."""

    def entry(self, role: Role) -> Entry:
        """Its record on a board."""
        return Entry(
            role=role,
            version=self.version,
            label=self.label,
            parts=[member.part() for member in self.members],
            summary=" ".join(registry.summary_of(type(m.plugin))[:200] for m in self.members),
            code=self.code,
            trained_elsewhere=any(isinstance(m.plugin, TrainedModel) for m in self.members),
        )


@dataclass(frozen=True)
class _Member:
    plugin: Any
    shown: Collection[str]
    """The parameters in its label."""
    given: Collection[str] | None
    """The parameters that a SPEC or the protocol gave."""
    tuned: Mapping[str, tuple[Tune, Range]] = dataclasses.field(default_factory=dict)

    def part(self) -> Part:
        values = {key: _recorded(value) for key, value in parameters(self.plugin).items()}
        return Part(
            registry.name_of(type(self.plugin)),
            values | {key: str(tune) for key, (tune, _) in self.tuned.items()},
            {key: list(tune.ends) for key, (tune, _) in self.tuned.items()},
            None if self.given is None else sorted(self.given),
        )


def _recorded(value: Any) -> Any:
    return nested_as(list, value) if is_plain(value) else f"<{literal(value).strip('<>')}>"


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


def resolve(
    kind: type[T], items: Iterable[str | T], defaults: Defaults, tune: bool = False
) -> list[Entrant[T]]:
    """With `tune`, each plugin's declared strength is searched, whatever value it was given."""
    entrants: dict[str, Entrant[T]] = {}
    for item in items:
        for members in _members(kind, item, defaults):
            require(len(members) == 1 or kind is Defense, f"Only defenses add up, not {item!r}")
            entrant = _entrant(list(map(_with_strength_tuned, members)) if tune else members)
            require(not entrant.ranges or kind is Defense, f"Only defenses are tuned, not {item!r}")
            entrants.setdefault(entrant.version, entrant)
    labels = [entrant.label for entrant in entrants.values()]
    if len(set(labels)) < len(labels):
        twin = next(name for name in labels if labels.count(name) > 1)
        raise InputError(f"Two different entrants are both called {twin}; rename one")
    return list(entrants.values())


def _members(kind: type, item: Any, defaults: Defaults) -> Iterator[list[_Member]]:
    what = registry.KINDS[kind]
    if kind is Defense and isinstance(item, tuple | nn.Module) and not isinstance(item, Defense):
        item = TrainedModel(item)
    if not isinstance(item, str):
        require(isinstance(item, kind), f"{item!r} is neither a SPEC nor a {what} instance")
        objects = parts(item) if kind is Defense else (item,)
        for member in objects:
            registry.kind_of(type(member))
        yield [_Member(member, off_default(member), None) for member in objects]
        return
    known: dict[str, type] = registry.registered(kind)
    own = {
        n: defaults[n] for n, one in configurable().items() if n in defaults and one is known.get(n)
    }
    for terms in spec.expand(item, known, what):
        yield [_member(known[name], own.get(name, {}), typed) for name, typed in terms]


def configurable() -> dict[str, type]:
    """The plugin that each name in `[defaults]` means. Between two kinds, a built-in keeps it."""
    plugins = [*registry.registered(Defense).items(), *registry.registered(Attack).items()]
    return dict(sorted(plugins, key=lambda named: registry.is_built_in(named[1])))


def _member(plugin: type, defaults: Mapping[str, Any], typed: Mapping[str, Any]) -> _Member:
    given, tuned, name = {**defaults, **typed}, {}, registry.name_of(plugin)
    for key, value in typed.items():
        if isinstance(value, str) and value == ranges.WORD and ranges.number_type(plugin, key):
            value = Tune()
        if isinstance(value, Tune):
            if key not in (fields := [field.name for field in dataclasses.fields(plugin)]):
                raise unknown(f"parameter of {name}:", key, fields)
            tuned[key] = value, ranges.range_of(plugin, key, value, f"{name}({key}={value})")
    # Both ends are built now, so that a range which the plugin refuses stops the run at once.
    ends = [given | {key: own.at(end) for key, (_, own) in tuned.items()} for end in (1, 0)]
    built: list[Any] = [instantiate(plugin, arguments) for arguments in ends[not tuned :]]
    return _Member(built[-1], typed, given, tuned)


def _with_strength_tuned(member: _Member) -> _Member:
    plugin = type(member.plugin)
    strength = next(iter(ranges.declared(plugin)), None)
    if strength is None or member.tuned:
        return member
    own = Tune(), ranges.range_of(plugin, strength, Tune(), registry.name_of(plugin))
    return _Member(
        _rebuilt(member.plugin, {strength: own[1].at(0)}),
        {*member.shown, strength},
        None if member.given is None else {*member.given, strength},
        {strength: own},
    )


def _rebuilt(plugin: T, values: Mapping[str, Any]) -> T:
    try:
        return dataclasses.replace(plugin, **values)  # type: ignore[type-var]
    except InputError as error:
        raise InputError(f"{registry.name_of(type(plugin))}: {error}") from error


def with_values(entrant: Entrant[T], values: Mapping[str, float]) -> Entrant[T]:
    """A tuned entrant at one setting. `values` has the keys of its `ranges`."""
    members = []
    for prefix, member in zip(prefixes(_names(entrant.members)), entrant.members, strict=True):
        own = {key: values[prefix + key] for key in member.tuned}
        plugin = _rebuilt(member.plugin, own) if own else member.plugin
        members.append(dataclasses.replace(member, plugin=plugin, tuned={}))
    return _entrant(members)


def _names(members: Sequence[_Member]) -> list[str]:
    return [registry.name_of(type(member.plugin)) for member in members]


def _entrant(members: Sequence[_Member]) -> Entrant[Any]:
    plugins = [member.plugin for member in members]
    names = _names(members)
    for plugin, name in zip(plugins, names, strict=True):
        require_finite_work(plugin, name)
    tuned = {
        prefix + key: own
        for prefix, member in zip(prefixes(names), members, strict=True)
        for key, own in member.tuned.items()
    }
    searched = [[key, *dataclasses.astuple(own)] for key, (_, own) in tuned.items()]
    require(
        len(tuned) == sum(len(member.tuned) for member in members),
        f"A sum can tune a plugin's parameter only once, and {'+'.join(names)} does so twice",
    )
    return Entrant(
        plugin=plugins[0] if len(plugins) == 1 else Sum(plugins),
        label="+".join(member.part().spec(member.shown) for member in members),
        version=digest(names, [identify(plugin) for plugin in plugins], *searched),
        code={name: version for plugin in plugins for name, version in code_of(plugin).items()},
        members=members,
        ranges={key: own for key, (_, own) in tuned.items()},
    )


def respelt(entrant: Entrant[T], keys: Collection[str]) -> Entrant[T]:
    """The same entrant, with these of its `parameters` in its label too."""
    fields = {key.rpartition(".")[2] for key in keys}
    return _entrant([dataclasses.replace(m, shown={*m.shown, *fields}) for m in entrant.members])


def revived(kind: type[T], entry: Entry) -> Entrant[T]:
    """The entrant that today's plugins make with the parameters of a recorded entry."""
    members = []
    for part in entry.parts:
        values = {
            k: nested_as(tuple, v) for k, v in part.parameters.items() if not part.is_object(k)
        }
        values |= {key: Tune(tuple(ends)) for key, ends in part.tuned.items()}
        members.append(_member(registry.lookup(kind, part.name), {}, values))
    return _entrant(members)
