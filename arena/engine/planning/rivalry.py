"""This module finds the entries whose ranks more effort could change.

It compares them as a board would, but only by the scores on the attacker's held-out images.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from arena.ranking.comparison import Contender, compare
from arena.ranking.standings import Opponent, lowered
from arena.store.records import Match
from arena.store.tracks import Column

LEEWAY = 0.3
"""The attacked images will differ from these, so a verdict this near its threshold is open too."""


@dataclass(frozen=True)
class HeldOutResult:
    """This is what the attacker knows of one match."""

    defense: str
    opponent: Opponent
    seed: int
    privacy: float
    expected_gain: float
    model: str | None
    """It names the training, unless a search chose the setting."""


def on_record(matches: Iterable[Match]) -> list[HeldOutResult]:
    return [
        HeldOutResult(
            match.defense,
            (match.attack, match.epoch),
            match.seed,
            match.held_out_privacy,
            match.expected_gain or 0,
            None if match.search else match.training,
        )
        for match in matches
        if match.status == "done" and match.held_out_privacy is not None
    ]


def open_entries(ranking: Column, results: Iterable[HeldOutResult]) -> set[str]:
    """Return the defenses with open ranks. Of two results of one match, the later stands."""
    entries: dict[str, dict[Opponent, dict[int, HeldOutResult]]] = defaultdict(dict)
    for result in results:
        entries[result.defense].setdefault(result.opponent, {})[result.seed] = result
    contenders = [_contender(list(own.values())) for own in entries.values()]
    is_open = compare(ranking, contenders, LEEWAY).is_open
    return {defense for defense, own in zip(entries, is_open, strict=True) if own}


def _contender(by_opponent: list[dict[int, HeldOutResult]]) -> Contender:
    strongest = min(by_opponent, key=lambda own: fmean(one.privacy for one in own.values()))
    floors = [[lowered(r.privacy, r.expected_gain) for r in own.values()] for own in by_opponent]
    return Contender(
        privacies={seed: one.privacy for seed, one in strongest.items()},
        floor=min(map(fmean, floors)),
        model=strongest[min(strongest)].model,
    )
