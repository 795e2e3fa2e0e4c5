"""A standing holds one defense's matches on one track, and finds the attack that scores it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from arena.store.records import Entry, Match, Search
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

Opponent = tuple[str, int | None]
"""An opponent is an attack's version and the epoch that it aims at."""
Row = dict[str, Any]


@dataclass(frozen=True)
class AttackResults:
    """These are one opponent's finished matches against one defense, one for each seed."""

    track: TrackInfo
    matches: Sequence[Match]

    def values(self, score: str) -> list[float]:
        """Return each seed's value, or nothing if another version of the score measured any."""
        version = self.track.by_name[score].version if score in self.track.by_name else ""
        if any(match.score_versions.get(score, "") != version for match in self.matches):
            return []
        return [value for m in self.matches if (value := m.scores.get(score)) is not None]

    def mean(self, score: str) -> float | None:
        values = self.values(score)
        return fmean(values) if values else None

    def _privacies(self, score: str) -> list[float]:
        return list(map(self.track.ranking.privacy, self.values(score)))

    @cached_property
    def privacy(self) -> float:
        return fmean(self._privacies(self.track.ranks_by))

    @cached_property
    def credited(self) -> list[float]:
        """The controls cap each seed's privacy, so confusing an attack earns nothing more."""
        candidates = map(self._privacies, (self.track.ranks_by, *self.track.controls))
        return min(filter(None, candidates), key=fmean)

    @property
    def beats_controls(self) -> bool:
        controls = filter(None, map(self._privacies, self.track.controls))
        return all(self.privacy < fmean(control) for control in controls)


@dataclass(frozen=True, eq=False)
class Standing:
    track: TrackInfo
    roster: Roster
    entry: Entry
    matches: Sequence[Match]
    """They include the stale ones."""
    opponents: dict[Opponent, str]
    """These are all of the board's opponents, with their labels."""
    optional: Sequence[str] = ()
    """These attacks count only where they were played. In a tie, each loses to earlier ones."""
    unused: Sequence[Match] = ()
    """These matches have seeds that other defenses have yet to play."""
    row: Row = field(default_factory=dict, init=False)
    """Ranking fills it in. It is what the board's JSON shows of this defense."""

    @property
    def name(self) -> str:
        return self.entry.label

    @property
    def attacks(self) -> list[Entry]:
        versions = dict.fromkeys(version for version, _ in self.opponents)
        return [self.roster.entries[version] for version in versions]

    @cached_property
    def counted(self) -> list[Match]:
        return sorted(filter(self.roster.counts, self.matches), key=lambda m: (m.seed, m.slot))

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({match.seed for match in self.counted or self.matches})

    def on_seeds(self, seeds: Collection[int]) -> "Standing":
        used = [match for match in self.matches if match.seed in seeds]
        return replace(self, matches=used, unused=[m for m in self.matches if m.seed not in seeds])

    @property
    def is_stale(self) -> bool:
        return self.roster.state(self.entry.version) == "stale"

    @cached_property
    def accuracies(self) -> dict[int, float]:
        """Each seed has one. No attack affects it, so it holds when an attack goes stale."""
        done = (m for m in self.matches if m.status == "done" and m.seed in self.seeds)
        return {} if self.is_stale else dict(sorted((m.seed, m.scores["accuracy"]) for m in done))

    @property
    def accuracy(self) -> float | None:
        return fmean(self.accuracies.values()) if self.accuracies else None

    def cost(self, name: str) -> float | None:
        """Return the cost's mean over the seeds, if every seed has it."""
        found = {m.seed: m.scores[name] for m in self.counted if name in m.scores}
        return fmean(found.values()) if found and len(found) == len(self.seeds) else None

    @cached_property
    def searches(self) -> list[Search]:
        """A tuned defense has one search for each seed."""
        return list({m.seed: m.search for m in self.counted if m.search}.values())

    @cached_property
    def results(self) -> dict[Opponent, AttackResults]:
        grouped: dict[Opponent, list[Match]] = defaultdict(list)
        for match in self.counted:
            if match.status == "done":
                grouped[match.attack, match.epoch].append(match)
        return {
            opponent: AttackResults(self.track, found)
            for opponent, found in grouped.items()
            if len(found) == len(self.seeds)
        }

    @cached_property
    def missing(self) -> list[Opponent]:
        return [o for o in self.opponents if o not in self.results and o[0] not in self.optional]

    @cached_property
    def outdated(self) -> list[Opponent]:
        """The defense met these missing opponents before their code changed."""
        uncounted = (match for match in self.matches if not self.roster.counts(match))
        met = {(self.roster.holder(match.attack).version, match.epoch) for match in uncounted}
        return [opponent for opponent in self.missing if opponent in met]

    @cached_property
    def strongest(self) -> Opponent:
        def strength(opponent: Opponent) -> tuple[float, int, bool, str, int]:
            results = self.results[opponent]
            last_resort = any(flag in self.track.last_resorts for flag in results.matches[0].flags)
            late = 1 + self.optional.index(opponent[0]) if opponent[0] in self.optional else 0
            return results.privacy, late, last_resort, self.opponents[opponent], opponent[1] or 0

        return min(self.results, key=strength)

    @property
    def result(self) -> AttackResults:
        return self.results[self.strongest]

    @property
    def score(self) -> float:
        """This is the mean of the score that ranks, under the strongest attack."""
        return fmean(self.result.values(self.track.ranks_by))

    def by_seed(self, score: str) -> list[float]:
        return list(self.accuracies.values()) if score == "accuracy" else self.result.values(score)

    @cached_property
    def privacy(self) -> float:
        return fmean(self.result.credited)


def gather(track: TrackInfo, roster: Roster, optional: Sequence[str] = ()) -> list[Standing]:
    by_defense: dict[str, list[Match]] = defaultdict(list)
    met: set[Opponent] = set()
    for match in roster.matches:
        if match.track == track.name:
            by_defense[match.defense].append(match)
            met.add((roster.holder(match.attack).version, match.epoch))
    ordered = sorted(met, key=lambda opponent: (roster.label(opponent[0]), opponent[1] or 0))
    opponents = {opponent: roster.label(opponent[0]) for opponent in ordered}
    return [
        Standing(track, roster, roster.entries[version], own, opponents, optional)
        for version, own in by_defense.items()
    ]
