"""This module builds the rows of a board and of its matches, which are the board's JSON."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from arena.notices import examples
from arena.ranking.standings import AttackResults, Row, Standing
from arena.ranking.statistics import half_width, sampling_error
from arena.store.records import UNDEFENDED, BoardInfo, Entry, Match, Search
from arena.store.tracks import Column


def standing_row(
    standing: Standing, control: Standing | None, info: BoardInfo, uninformative: Sequence[str]
) -> Row:
    """The rank, the ties and the Pareto front depend on other entries, and are set later."""
    track, accuracies, lost = standing.track, standing.accuracies, None
    status, reason = problem(standing, info.accuracy_budget)
    if control and accuracies and accuracies.keys() <= control.accuracies.keys():
        # Rounding keeps a loss of exactly the budget within it.
        lost = round(100 * fmean(control.accuracies[s] - a for s, a in accuracies.items()), 9)
    elif reason is None:
        reason = "the undefended model has no result to price it against"
    row: Row = {
        "defense": standing.name,
        "rank": None,
        "status": status,
        "tied": False,
        "pareto": False,
        "accuracy": standing.accuracy,
        "accuracy_ci": half_width(list(accuracies.values())),
        "points_lost": lost,
        "validation_points_lost": None,
        "parameters": _parameters(standing.entry, next(iter(standing.searches), None)),
        **_costs(standing, control, info),
        "attack": None,
        "epoch": None,
        "seeds": len(standing.seeds),
        **{name: None for column in track.columns for name in _fields(standing, column)},
        **_effort([]),
        "flags": [],
        "guarantee": None,
        "reason": reason,
    }
    if reason or lost is None:
        return row
    result, attack = standing.result, standing.opponents[standing.strongest]
    flags = {flag for match in result.matches for flag in match.flags} - {"naive"}
    if all("naive" in match.flags for match in standing.counted):
        flags.add("naive")
    if attack in uninformative:
        flags.add("uninformative")
    elif not result.beats_controls:
        flags.add("unbroken")
    flags |= _price_flags(standing, lost, info)
    validated = [search.points_lost or 0 for search in standing.searches]
    price = round(fmean(validated), 9) if validated else lost
    guarantees = {match.guarantee for match in result.matches if match.guarantee}
    intervals = {f"{c.name}_ci": half_width(result.values(c.name)) for c in track.columns}
    return row | {
        "status": "ranked" if price <= info.accuracy_budget else "over_budget",
        "validation_points_lost": price if validated else None,
        "attack": attack,
        "epoch": standing.strongest[1],
        **{column.name: _score(standing, column) for column in track.columns},
        **{name: value for name, value in intervals.items() if name in row},
        **_effort(result.matches),
        "flags": sorted(flags),
        "guarantee": "; ".join(sorted(guarantees)) or None,
    }


def match_rows(standing: Standing) -> Iterator[Row]:
    label, every = standing.roster.label, [*standing.matches, *standing.unused]
    scores = ["accuracy", *(c.name for c in standing.track.columns if not c.best_of)]
    for match in sorted(every, key=lambda m: (label(m.attack), m.seed, m.epoch or math.inf)):
        counts = standing.roster.counts(match)
        results = AttackResults(standing.track, [match] if counts else [])
        yield {
            "defense": standing.name,
            "attack": label(match.attack),
            "seed": match.seed,
            "epoch": match.epoch,
            "status": match.status if counts else "stale",
            "parameters": _parameters(standing.entry, match.search),
            **{name: next(iter(results.values(name)), None) for name in scores},
            **_effort(results.matches),
            "seconds": match.seconds,
            "flags": match.flags,
            "error": match.error,
        }


def _costs(standing: Standing, control: Standing | None, info: BoardInfo) -> Row:
    """Costs are means over seeds, since a tuned setting may differ between them."""
    own, plain = standing.cost("training_seconds"), control and control.cost("training_seconds")
    sizes = {name: standing.cost(name) for name in ("bytes_sent", "client_macs")}
    return {
        "cut": info.protocol.get("model", {}).get("cut"),
        **{name: size and round(size) for name, size in sizes.items()},
        "training_seconds": own,
        "training_time": own / plain if own and plain else None,
    }


def _fields(standing: Standing, column: Column) -> list[str]:
    interval = column.interval or column.name == standing.track.ranks_by
    return [column.name, *[f"{column.name}_ci"] * interval]


def _parameters(entry: Entry, search: Search | None) -> dict[str, Any]:
    return entry.parameters | (search.chosen if search else {})


def _price_flags(standing: Standing, lost: float, info: BoardInfo) -> set[str]:
    flags: set[str] = {search.limit for search in standing.searches if search.limit}
    if not info.test_images or standing.name == UNDEFENDED or standing.accuracy is None:
        return flags
    beyond, error = lost - info.accuracy_budget, sampling_error(standing.accuracy, info.test_images)
    if not standing.searches:
        return {"near_budget"} if abs(beyond) <= 100 * error else set()
    # Both the validation images and the test images are a sample.
    error = math.hypot(error, sampling_error(standing.accuracy, info.image_counts["validation"]))
    is_worse = beyond > 100 * error and "nothing_fits" not in flags
    return flags | {"worse_on_test"} if is_worse else flags


def problem(standing: Standing, budget: float) -> tuple[str, str | None]:
    """Return a status and the reason why the entry has no rank. The reason is None if it has."""
    label = standing.roster.label
    if standing.is_stale:
        return "stale", "its code has changed since it played"
    if any(match.search and match.search.budget != budget for match in standing.counted):
        return "stale", "it was tuned for another accuracy budget"
    for match in sorted(standing.counted, key=lambda match: (label(match.attack), match.slot)):
        if match.status == "failed":
            return "incomplete", f"{label(match.attack)} failed. {match.error}"
    names = sorted({standing.opponents[o] for o in standing.outdated or standing.missing})
    if standing.outdated:
        return "stale", f"it met an earlier version of {examples(names)}"
    return "incomplete", f"not yet played with every seed: {examples(names)}" if names else None


def _score(standing: Standing, column: Column) -> float | None:
    if column.pooled:
        return AttackResults(standing.track, standing.counted).mean(column.name)
    if column.best_of is None:
        return standing.result.mean(column.name)
    means = (results.mean(column.best_of) for results in standing.results.values())
    return min((mean for mean in means if mean is not None), key=column.privacy, default=None)


def _effort(matches: Sequence[Match]) -> Row:
    """Take the seeds' largest budget and gain. An attack has converged if every seed has."""
    efforts = [match.effort for match in matches if match.effort]
    gains = [effort.last_gain for effort in efforts if effort.last_gain is not None]
    verdicts = {effort.converged for effort in efforts}
    return {
        "budget": max((effort.budget for effort in efforts), default=None),
        "last_gain": max(gains, default=None),
        "converged": False if False in verdicts else True if verdicts == {True} else None,
    }
