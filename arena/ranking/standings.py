"""A standing holds one defense's matches on one track, and finds the attack that scores it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from arena.store.records import UNCONVERGED, Entry, Match, Search
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

Opponent = tuple[str, int | None]
"""An opponent is an attack's version and the epoch that it aims at."""
Row = dict[str, Any]
BALANCED = "balanced_accuracy"


def lowered(privacy: float, gain: float) -> float:
    """Return what is left of a privacy once an attack has gained this share of its score."""
    return privacy - gain * abs(privacy)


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
    def floor(self) -> float:
        """More effort is expected to lower the privacy to this."""
        gains = (
            self.track.ranking.assumed_gain * (UNCONVERGED in match.flags)
            if match.expected_gain is None
            else match.expected_gain
            for match in self.matches
        )
        return fmean(map(lowered, self._privacies(self.track.ranks_by), gains))

    @cached_property
    def credited(self) -> list[float]:
        """The guess caps each seed's privacy, so confusing an attack earns nothing more."""
        candidates = map(self._privacies, (self.track.ranks_by, *self.track.controls))
        return min(filter(None, candidates), key=fmean)

    @cached_property
    def guess(self) -> float | None:
        """This is the ranking score of the best control."""
        known = (mean for mean in map(self.mean, self.track.controls) if mean is not None)
        return min(known, key=self.track.ranking.privacy, default=None)

    @property
    def beats_controls(self) -> bool:
        return self.guess is None or self.privacy < self.track.ranking.privacy(self.guess)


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

    @property
    def is_scored(self) -> bool:
        """An `unmeasured` row has scores too, but no rank."""
        return self.row["attack"] is not None

    @property
    def is_stale(self) -> bool:
        return self.roster.state(self.entry.version) == "stale"

    def accuracies(self, name: str = "accuracy") -> dict[int, float]:
        """Each seed has one. No attack affects it, so it holds when an attack goes stale.

        A match that has no balanced accuracy was priced by the plain one.
        """
        plain = name.replace("balanced_", "")
        done = (m for m in self.matches if m.status == "done" and m.seed in self.seeds)
        found = ((m.seed, m.scores.get(name, m.scores[plain])) for m in done if plain in m.scores)
        return {} if self.is_stale else dict(sorted(found))

    def accuracy(self, name: str = "accuracy") -> float | None:
        return fmean(found.values()) if (found := self.accuracies(name)) else None

    def cost(self, name: str) -> float | None:
        """Return the cost's mean over the seeds, if every seed has it."""
        found = {m.seed: m.scores[name] for m in self.counted if name in m.scores}
        return fmean(found.values()) if found and len(found) == len(self.seeds) else None

    def any_cost(self, name: str) -> float | None:
        """Return a cost that no seed or attack changes, from any match that has it."""
        return next((m.scores[name] for m in self.matches if name in m.scores), None)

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

    @property
    def epoch(self) -> int | None:
        """This is the epoch that leaked most, with the first seed if the attacker chose it."""
        return epoch_of(self.result.matches[0])

    def by_seed(self, score: str) -> list[float]:
        is_accuracy = score in ("accuracy", BALANCED)
        return list(self.accuracies(score).values()) if is_accuracy else self.result.values(score)

    @cached_property
    def privacy(self) -> float:
        return fmean(self.result.credited)

    @cached_property
    def floor(self) -> float:
        """With more effort, an attack that is behind now may be the strongest."""
        return min(results.floor for results in self.results.values())


def epoch_of(match: Match) -> int | None:
    return match.scores.get("epoch") or match.epoch


def gather(track: TrackInfo, roster: Roster, optional: Sequence[str] = ()) -> list[Standing]:
    by_defense: dict[str, list[Match]] = defaultdict(list)
    met: set[Opponent] = set()
    is_played = any(match.track == track.name for match in roster.matches)
    for match in roster.matches if is_played else ():
        if match.track == track.name or match.track in track.includes:
            by_defense[match.defense].append(match)
            met.add((roster.holder(match.attack).version, match.epoch))
    ordered = sorted(met, key=lambda opponent: (roster.label(opponent[0]), opponent[1] or 0))
    opponents = {opponent: roster.label(opponent[0]) for opponent in ordered}
    return [
        Standing(track, roster, roster.entries[version], own, opponents, optional)
        for version, own in by_defense.items()
    ]
