"""Which entries a board has, and which of their matches count. Nothing else decides this."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from arena.store.records import Entry, Match, Role

State = Literal["current", "stale", "replaced", "dropped"]


class Roster:
    """A label stands for the entry last played under it, and a plugin for its latest code.

    Current and stale entries are on the board. Only matches between current ones count.
    """

    def __init__(self, entries: Iterable[Entry], matches: Iterable[Match] = ()) -> None:
        """Of two records of one entry or match, the one given last stands."""
        latest = {entry.version: entry for entry in entries}.values()
        self.entries = {e.version: e for e in sorted(latest, key=lambda e: (e.played, e.version))}
        self.records = {match.slot: match for match in matches}
        self._holders = {(entry.role, entry.label): entry for entry in self.entries.values()}
        code: dict[str, dict[float, set[str]]] = defaultdict(lambda: defaultdict(set))
        for entry in self.entries.values():
            for name, version in entry.code.items() if entry.mark != "edited" else ():
                code[name][entry.played].add(version)
        self._latest_code = {name: times[max(times)] for name, times in code.items()}

    def holder(self, version: str) -> Entry:
        """The entry that now has this one's label."""
        entry = self.entries[version]
        return self._holders[entry.role, entry.label]

    def label(self, version: str) -> str:
        return self.entries[version].label

    def state(self, version: str) -> State:
        entry = self.entries.get(version)
        if entry is None or self.holder(version) is not entry:
            return "replaced"
        if entry.mark:
            return "dropped" if entry.mark == "dropped" else "stale"
        unchanged = all(own in self._latest_code[name] for name, own in entry.code.items())
        return "current" if unchanged else "stale"

    @cached_property
    def _listed(self) -> dict[str, State]:
        states = {version: self.state(version) for version in self.entries}
        return {v: state for v, state in states.items() if state in ("current", "stale")}

    def listed(self, role: Role) -> list[Entry]:
        return [self.entries[v] for v in self._listed if self.entries[v].role == role]

    def counts(self, match: Match) -> bool:
        return self._listed.get(match.defense) == self._listed.get(match.attack) == "current"

    def was_dropped(self, match: Match) -> bool:
        entries = filter(None, map(self.entries.get, (match.defense, match.attack)))
        return any(e.dropped_until is not None and match.played <= e.dropped_until for e in entries)

    @cached_property
    def matches(self) -> list[Match]:
        """The matches on the board. One against a replaced attack stays until it is replayed."""
        kept = [match for match in self.records.values() if not self.was_dropped(match)]
        met = {(match.track, match.attack) for match in kept if match.attack in self._listed}
        shown = {}
        for match in sorted(kept, key=lambda m: (m.attack in self._listed, m.played, m.slot)):
            if match.defense in self._listed and match.attack in self.entries:
                attack = self.holder(match.attack).version
                if (match.track, attack) in met:
                    shown[match.track, match.defense, attack, match.seed, match.epoch] = match
        return list(shown.values())

    def needed_stages(self) -> set[str]:
        """The stages of the board's matches, and the models of every defense that is on it."""
        needed = {key for match in self.matches for key in match.stages}
        shown = {match.defense for match in self.matches}
        for match in self.records.values():
            if match.defense in self._listed and match.defense not in shown:
                needed |= set(match.stages) - set(match.attack_stages)
        return needed
