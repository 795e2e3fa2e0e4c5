"""Entering a run's defenses and attacks on a board's roster."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.notices import examples
from arena.plugins import registry
from arena.plugins.entrants import Entrant, respelt
from arena.plugins.identity import code_name, code_version
from arena.store.records import Entry, Role
from arena.store.roster import Roster

_KINDS: dict[Role, type] = {"defense": Defense, "attack": Attack}


def admit(
    roster: Roster,
    defenses: Collection[Entrant[Defense]],
    attacks: Collection[Entrant[Attack]],
    now: float,
) -> tuple[list[Entry], list[str]]:
    """The entries to write, and what the user must be told about them."""
    reviewed = list(_reviewed(roster, [*defenses, *attacks]))
    informed = Roster([*roster.entries.values(), *reviewed])
    entered = [
        *_entered(informed, "defense", defenses, now),
        *_entered(informed, "attack", attacks, now),
    ]
    # An entry that is as it was keeps its date, so that a rerun writes nothing.
    dated = [
        old if (old := roster.entries.get(e.version)) and replace(old, played=now) == e else e
        for e in entered
    ]
    after = Roster([*informed.entries.values(), *dated])
    if any(after.state(entry.version) != "current" for entry in entered):
        dated, after = entered, Roster([*informed.entries.values(), *entered])
    changed = {entry.version: entry for entry in (*reviewed, *dated)}.values()
    return [e for e in changed if e != roster.entries.get(e.version)], list(_news(roster, after))


def _reviewed(roster: Roster, playing: Iterable[Entrant[Any]]) -> Iterator[Entry]:
    """The board's entries, marked if this process has other code for them than they played with."""
    listed = [entry for role in _KINDS for entry in roster.listed(role)]
    needed = {name for entry in listed for name in entry.code}
    loaded: list[type] = [
        *registry.registered(Defense).values(),
        *registry.registered(Attack).values(),
    ]
    present = {code_name(one): code_version(one) for one in loaded if code_name(one) in needed}
    for entrant in playing:
        present |= entrant.code
    for entry in listed:
        if any(present.get(name, own) != own for name, own in entry.code.items()):
            yield replace(entry, mark="edited")
        elif entry.code.keys() <= present.keys():
            yield replace(entry, mark=None)


def _entered(
    roster: Roster, role: Role, entrants: Collection[Entrant[Any]], now: float
) -> Iterator[Entry]:
    listed = {entry.version: entry for entry in roster.listed(role)}
    labels = {e.version: listed[e.version].label for e in entrants if e.version in listed}
    taken, claimed = set(labels.values()), {entrant.label for entrant in entrants}
    holders = {entry.label: entry for entry in listed.values()}
    stale = [entry for entry in listed.values() if roster.state(entry.version) == "stale"]
    for entrant in entrants:
        entry = entrant.entry(role)
        if entrant.version not in labels:
            forebear = next((e for e in stale if _is_replayed_by(e, entry)), None)
            if forebear and forebear.label not in taken | claimed:
                labels[entrant.version] = forebear.label
            else:
                labels[entrant.version] = _free_label(roster, role, entrant, taken, holders)
            taken.add(labels[entrant.version])
        old, known = listed.get(entrant.version), roster.entries.get(entrant.version)
        yield replace(
            entry,
            label=labels[entrant.version],
            parts=old.parts if old and old.spec else entry.parts,
            dropped_until=known.dropped_until if known else None,
            played=now,
        )


def _is_replayed_by(old: Entry, new: Entry) -> bool:
    same_spec = old.spec is not None and old.spec == new.spec
    return old.family == new.family and (same_spec or old.parameters == new.parameters)


def _free_label(
    roster: Roster, role: Role, entrant: Entrant[Any], taken: set[str], holders: dict[str, Entry]
) -> str:
    """The label gains parameters while it would push a current opponent off the board."""
    label, parameters = entrant.label, entrant.entry(role).parameters
    for _ in parameters:
        if (holder := holders.get(label)) is None:
            break
        differing = [k for k, v in parameters.items() if holder.parameters.get(k) != v]
        protected = holder.role == "attack" and roster.state(holder.version) == "current"
        if not differing or not (protected or label in taken):
            break
        entrant = respelt(entrant, differing)
        label = entrant.label
    return label


def _news(before: Roster, after: Roster) -> Iterator[str]:
    listed = [entry for role in _KINDS for entry in before.listed(role)]
    for role in _KINDS:
        own = [entry for entry in listed if entry.role == role]
        if replaced := [e.label for e in own if after.state(e.version) == "replaced"]:
            yield (
                f"Replaced the {role} {examples(replaced)} on this board with the present version. "
                "The earlier one's results no longer count"
            )
    current = [entry for entry in listed if before.state(entry.version) == "current"]
    if stale := [entry.label for entry in current if after.state(entry.version) == "stale"]:
        yield f"Stale, since their code or weights have changed: {examples(stale)}"
