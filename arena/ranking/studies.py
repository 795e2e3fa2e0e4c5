"""This module finds how several boards differ, and which of them lie along one key."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from arena.engine.protocol.schema import flattened
from arena.ranking.boards import Board
from arena.store.records import BoardInfo

# These keys are no part of a board's id, so they never explain why two boards differ.
_REMARKS = ("name", "note", "data.root", "share_pictures", "scores", "skip_uninstalled")
# These follow from the preset, and matter only where nothing else tells boards apart.
_DETAILS = ("defaults.", "training.min_steps", "accuracy_budget")


def _typed(info: BoardInfo) -> dict[str, Any]:
    return {key: value for key, value in flattened(info.protocol) if key not in _REMARKS}


def _signature(values: dict[str, Any], keys: Sequence[str]) -> str:
    return json.dumps([values.get(key) for key in keys])


def differences(infos: Sequence[BoardInfo]) -> dict[str, dict[str, Any]]:
    """Map each board's id to its value of every key in which the boards differ."""
    if len({info.id for info in infos}) < 2:
        return {info.id: {} for info in infos}
    typed = {info.id: _typed(info) for info in infos}
    keys = _differing(list(typed.values()))
    for info in infos:
        typed[info.id]["training.epochs"] = info.epochs
    return {board: {key: values.get(key) for key in keys} for board, values in typed.items()}


def _differing(typed: Sequence[dict[str, Any]]) -> list[str]:
    every = dict.fromkeys(key for values in typed for key in values)
    keys = [key for key in every if len({_signature(values, [key]) for values in typed}) > 1]
    chosen = [key for key in keys if not key.startswith(_DETAILS)]

    def distinct(keys: Sequence[str]) -> int:
        return len({_signature(values, keys) for values in typed})

    for key in keys:
        chosen += [key] * (distinct([*chosen, key]) > distinct(chosen))
    return chosen


def in_order(boards: Sequence[Board]) -> list[Board]:
    values = differences([board.info for board in boards])
    return sorted(boards, key=lambda b: [_place(value) for value in values[b.info.id].values()])


def _place(value: Any) -> tuple[bool, float, str]:
    is_number = isinstance(value, int | float)
    return not is_number, value if is_number else 0, str(value)


def series(boards: Sequence[Board]) -> Iterator[tuple[str, list[Board]]]:
    """Yield each key with each set of one track's boards that differ in that key alone."""
    typed = {board.info.id: _typed(board.info) for board in boards}
    keys = _differing(list(typed.values()))
    for key in keys:
        others, groups = [other for other in keys if other != key], defaultdict(list)
        for board in in_order(boards):
            groups[_signature(typed[board.info.id], others), board.track.ranks_by].append(board)
        for group in groups.values():
            # Two boards can share a value, as when the images changed. The later one is kept.
            latest = sorted(group, key=lambda board: board.info.played)
            kept = {_signature(typed[board.info.id], [key]): board.info.id for board in latest}
            if len(kept) > 1:
                yield key, [board for board in group if board.info.id in kept.values()]


def spelt(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(spelt, value)) or "–"
    return "–" if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)


def described(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={spelt(value)}" for key, value in values.items())
