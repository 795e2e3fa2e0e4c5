"""This module builds the rows of a board and of its matches, which are the board's JSON."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from arena.notices import examples
from arena.ranking.comparison import typical_spread
from arena.ranking.standings import BALANCED, AttackResults, Row, Standing, epoch_of
from arena.ranking.statistics import Z, half_width, sampling_error
from arena.store.records import UNCONVERGED, UNDEFENDED, BoardInfo, Entry, Match, Search
from arena.store.tracks import RECOVERED, Column, recovered_share

_ARITHMETIC = ("client_macs", "server_macs")
DOUBTS = {
    "uninformative": "no attack beats a guess even on the undefended model",
    "naive": "only attackers that ignore the defense have played",
}


def standing_row(
    standing: Standing, control: Standing | None, info: BoardInfo, is_blind: bool
) -> Row:
    """The rank, the ties and the Pareto front depend on other entries, and are set later.

    A board `is_blind` if no attack beats the controls on the undefended model.
    """
    track, balanced, lost = standing.track, standing.accuracies(BALANCED), None
    undefended = control.accuracies(BALANCED) if control else {}
    status, reason = _problem(standing, info.accuracy_budget)
    if balanced and balanced.keys() <= undefended.keys():
        # Rounding keeps a loss of exactly the budget within it.
        lost = round(100 * fmean(undefended[s] - a for s, a in balanced.items()), 9)
    elif reason is None:
        reason = "the undefended model has no result to price it against"
    row: Row = {
        "defense": standing.name,
        "rank": None,
        "status": status,
        "tied": False,
        "pareto": False,
        "accuracy": standing.accuracy(),
        "accuracy_ci": half_width(standing.by_seed("accuracy")),
        BALANCED: standing.accuracy(BALANCED),
        "client_alone_accuracy": (control or standing).accuracy("client_alone_accuracy"),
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
    if reason or lost is None or control is None:
        return row
    result, attack = standing.result, standing.opponents[standing.strongest]
    flags = {flag for match in result.matches for flag in match.flags} - {"naive"}
    if all("naive" in match.flags for match in standing.counted):
        flags.add("naive")
    if not _is_masked(standing, control):
        flags -= set(track.last_resorts) & set(track.doubts)
    if standing.entry.trained_elsewhere:
        flags.add("trained_elsewhere")
    if is_blind:
        flags.add("uninformative")
    elif not result.beats_controls:
        flags.add("unbroken")
    flags |= _price_flags(standing, lost, info)
    status, reason = _verdict(standing, control, lost, info)
    meanings = {flag: track.flags[flag] for flag in track.doubts} | DOUBTS
    if doubts := [meaning for flag, meaning in meanings.items() if flag in flags]:
        status, reason = "unmeasured", "; ".join(doubts)
    guarantees = {match.guarantee for match in result.matches if match.guarantee}
    intervals = {f"{c.name}_ci": half_width(result.values(c.name)) for c in track.columns}
    return row | {
        "status": status,
        "reason": reason,
        "validation_points_lost": _validated_price(standing),
        "attack": attack,
        "epoch": standing.epoch,
        **{column.name: _score(standing, column) for column in track.columns},
        **{name: value for name, value in intervals.items() if name in row},
        **_effort(result.matches),
        "expected_gain": _expected_gain(standing),
        "flags": sorted(flags),
        "guarantee": "; ".join(sorted(guarantees)) or None,
    }


def _is_masked(standing: Standing, control: Standing) -> bool:
    """Tell whether the defense alone puts the attacks of last resort clearly ahead of the rest."""
    last_resorts = set(standing.track.last_resorts)

    def lead(one: Standing) -> float:
        privacies: dict[bool, list[float]] = {True: [], False: []}
        for results in one.results.values():
            is_last_resort = bool(last_resorts.intersection(results.matches[0].flags))
            privacies[is_last_resort].append(fmean(results.credited))
        return min(privacies[False]) - min(privacies[True]) if all(privacies.values()) else 0

    error = Z * math.sqrt(2) * typical_spread(standing.track.ranking, standing.privacy)
    return lead(standing) > max(0, lead(control)) + error


def convergence(standing: Standing, is_open: bool) -> Row:
    """An entry has converged if its attacks were doubled, and more effort could change no rank."""
    flags = sorted({*standing.row["flags"], *[UNCONVERGED] * is_open})
    was_doubled = any(match.effort and match.effort.doublings for match in standing.counted)
    return {"flags": flags, "converged": UNCONVERGED not in flags if was_doubled else None}


def _expected_gain(standing: Standing) -> float | None:
    """It is None if nothing speaks of more effort: no doubling, and no curve that still fell."""
    now = standing.result.privacy
    if standing.floor < now:
        return (now - standing.floor) / abs(now)
    return 0.0 if any(match.expected_gain is not None for match in standing.counted) else None


def match_rows(standing: Standing) -> Iterator[Row]:
    label = standing.roster.label
    scores = ["accuracy", *(c.name for c in standing.track.columns if not c.best_of)]
    for match in sorted(
        standing.matches, key=lambda m: (label(m.attack), m.seed, m.epoch or math.inf)
    ):
        counts = standing.roster.counts(match)
        results = AttackResults(standing.track, [match] if counts else [])
        yield {
            "defense": standing.name,
            "attack": label(match.attack),
            "seed": match.seed,
            "epoch": epoch_of(match),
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
    cut = info.protocol.get("model", {}).get("cut")
    sizes = {name: standing.cost(name) for name in ("bytes_sent", "client_macs")}
    return {
        "cut": None if standing.entry.trained_elsewhere else cut,
        **{name: size and round(size) for name, size in sizes.items()},
        "training_seconds": own,
        "training_time": own / plain if own and plain else None,
    }


def _fields(standing: Standing, column: Column) -> list[str]:
    interval = column.interval or column.name == standing.track.ranks_by
    return [column.name, *[f"{column.name}_ci"] * interval]


def _parameters(entry: Entry, search: Search | None) -> dict[str, Any]:
    return entry.parameters | (search.chosen if search else {})


def _validated_price(standing: Standing) -> float | None:
    prices = [search.points_lost or 0 for search in standing.searches]
    return round(fmean(prices), 9) if prices else None


def _price_error(standing: Standing, info: BoardInfo, images: int | None) -> float:
    """Return the sampling error of a price, in points, on so many images."""
    accuracy = standing.accuracy(BALANCED) or 0
    return 100 * sampling_error(accuracy, info.evenness * images) if images else math.inf


def _price_flags(standing: Standing, lost: float, info: BoardInfo) -> set[str]:
    if standing.searches or standing.name == UNDEFENDED or not info.test_images:
        return {flag for search in standing.searches for flag in search.flags}
    is_near = abs(lost - info.accuracy_budget) <= _price_error(standing, info, info.test_images)
    return {"near_budget"} if is_near else set()


def _verdict(
    standing: Standing, control: Standing, lost: float, info: BoardInfo
) -> tuple[str, str | None]:
    """Say whether the entry keeps to both budgets. The reason tells what its price does not."""
    validated, reasons = _validated_price(standing), []
    is_over = (lost if validated is None else validated) > info.accuracy_budget
    if standing.searches:  # A search aims at the budget, and lands on either side of it.
        is_over &= any(search.limit == "nothing_fits" for search in standing.searches)
    if validated is not None and not is_over:
        # Half of all fair searches overspend a little on other images, so only a sure miss counts.
        counts = info.test_images, info.image_counts.get("validation")
        error = math.hypot(*(_price_error(standing, info, count) for count in counts))
        if lost - info.accuracy_budget > error:
            reasons.append(f"it was tuned to fit, but loses {lost:.1f} points on the test images")
    own, plain, server = standing.cost("client_macs"), *map(control.any_cost, _ARITHMETIC)
    share = (own - (plain or 0)) / server if own and server else 0
    if info.compute_budget is not None and share > info.compute_budget:
        reasons.append(
            f"it adds {share:.0%} of the server's arithmetic to the client, and compute_budget "
            f"allows {info.compute_budget:.0%}"
        )
    return "over_budget" if is_over or reasons else "ranked", "; ".join(reasons) or None


def _problem(standing: Standing, budget: float) -> tuple[str, str | None]:
    """Return a status and the reason why the entry has no rank. The reason is None if it has."""
    label = standing.roster.label
    if standing.is_stale:
        changed = "weights or code have" if standing.entry.trained_elsewhere else "code has"
        return "stale", f"its {changed} changed since it played"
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
    guess = standing.result.guess
    if column.name == RECOVERED and guess and standing.track.ranking.private == "higher":
        # A mean of the seeds' shares, each cut off at 0, could contradict the row's score.
        return recovered_share(standing.score, guess)
    if column.best_of is None:
        return standing.result.mean(column.name)
    means = (results.mean(column.best_of) for results in standing.results.values())
    return min((mean for mean in means if mean is not None), key=column.privacy, default=None)


def _effort(matches: Sequence[Match]) -> Row:
    """Take the seeds' largest budget and gains. Ranking tells whether an entry has converged."""
    efforts = [match.effort for match in matches if match.effort]

    def largest(name: str) -> float | None:
        found = (getattr(effort, name) for effort in efforts)
        return max((value for value in found if value is not None), default=None)

    # Only a board from before ranks decided this has verdicts in its matches.
    verdicts = {effort.converged for effort in efforts}
    sizes = {name: largest(name) for name in ("budget", "last_gain", "expected_gain")}
    return sizes | {"converged": False if False in verdicts else verdicts == {True} or None}
