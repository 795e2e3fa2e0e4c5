"""One defense's matches on one track, and the attack that sets its score."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from arena.store.records import Entry, Match, Search
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

Opponent = tuple[str, int | None]
"""An attack's version and the epoch that it aims at."""


@dataclass(frozen=True)
class AttackResults:
    """One opponent's finished matches against one defense, a match per seed."""

    track: TrackInfo
    matches: Sequence[Match]

    def values(self, score: str) -> list[float]:
        """A value for each seed that has one, if the score's present code measured it."""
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
        """Privacy per seed, held to the controls: confusing an attack earns nothing beyond them."""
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
    """All that the board shows of it, stale ones too."""
    opponents: dict[Opponent, str]
    """All that the board has met, with their labels."""
    optional: Sequence[str] = ()
    """Attacks that count if it has met them, and are not missed if not. Each loses a tie to the
    others, and to those before it."""

    @property
    def name(self) -> str:
        return self.entry.label

    @cached_property
    def counted(self) -> list[Match]:
        return sorted(filter(self.roster.counts, self.matches), key=lambda m: (m.seed, m.slot))

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({match.seed for match in self.counted or self.matches})

    def on_seeds(self, seeds: Collection[int]) -> "Standing":
        return replace(self, matches=[match for match in self.matches if match.seed in seeds])

    @property
    def is_stale(self) -> bool:
        return self.roster.state(self.entry.version) == "stale"

    @cached_property
    def accuracies(self) -> dict[int, float]:
        """By seed. No attack has a part in them, so one that is stale leaves them true."""
        done = (m for m in self.matches if m.status == "done" and m.seed in self.seeds)
        return {} if self.is_stale else dict(sorted((m.seed, m.scores["accuracy"]) for m in done))

    @property
    def accuracy(self) -> float | None:
        return fmean(self.accuracies.values()) if self.accuracies else None

    def cost(self, name: str) -> float | None:
        """Its mean over the seeds, if every seed has it."""
        found = {m.seed: m.scores[name] for m in self.counted if name in m.scores}
        return fmean(found.values()) if found and len(found) == len(self.seeds) else None

    @cached_property
    def searches(self) -> list[Search]:
        """How its setting was chosen for each seed, if it was tuned."""
        return list({m.seed: m.search for m in self.counted if m.search}.values())

    @cached_property
    def series(self) -> dict[Opponent, AttackResults]:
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
        return [o for o in self.opponents if o not in self.series and o[0] not in self.optional]

    @cached_property
    def outdated(self) -> list[Opponent]:
        """The missing opponents that it met before their code changed."""
        uncounted = (match for match in self.matches if not self.roster.counts(match))
        met = {(self.roster.holder(match.attack).version, match.epoch) for match in uncounted}
        return [opponent for opponent in self.missing if opponent in met]

    @cached_property
    def strongest(self) -> Opponent:
        def strength(opponent: Opponent) -> tuple[float, int, bool, str, int]:
            series = self.series[opponent]
            last_resort = any(flag in self.track.last_resorts for flag in series.matches[0].flags)
            late = 1 + self.optional.index(opponent[0]) if opponent[0] in self.optional else 0
            return series.privacy, late, last_resort, self.opponents[opponent], opponent[1] or 0

        return min(self.series, key=strength)

    @property
    def result(self) -> AttackResults:
        return self.series[self.strongest]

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
