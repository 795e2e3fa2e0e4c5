"""This module chooses a track, and cuts boards down to the entries that a filter names."""

import re
from collections.abc import Sequence
from dataclasses import replace

from arena.errors import require, unknown
from arena.plugins.literals import parse_value
from arena.ranking.boards import Board
from arena.store.records import Entry


def by_track(boards: Sequence[Board], track: str | None = None) -> list[list[Board]]:
    """Group the boards by track. With `track`, only that group is returned."""
    require(bool(boards), "The board has no entries; use arena run")
    order = dict.fromkeys(one.name for board in boards for one in board.info.tracks)
    grouped = {name: [board for board in boards if board.track.name == name] for name in order}
    played = {name: own for name, own in grouped.items() if own}
    if track is not None and track not in played:
        raise unknown("track on this board:", track, played)
    return [played[track]] if track else list(played.values())


def names(pattern: str, entry: Entry) -> bool:
    """A filter is a label, a plugin's name with any of its parameters, or has * for any text."""
    wanted, label = pattern.replace(" ", ""), entry.label.replace(" ", "")
    if re.fullmatch(".*".join(map(re.escape, re.split(r"\*+", wanted, maxsplit=4))), label):
        return True
    family, _, arguments = wanted.removesuffix(")").partition("(")
    pairs = (argument.partition("=") for argument in arguments.split(",") if argument)
    typed, own = {key: parse_value(text) for key, _, text in pairs}, entry.parameters
    return family == entry.family and all(k in own and own[k] == v for k, v in typed.items())


def passes(patterns: Sequence[str], entry: Entry) -> bool:
    return not patterns or any(names(pattern, entry) for pattern in patterns)


def require_known(patterns: Sequence[str], entries: Sequence[Entry], role: str) -> None:
    for pattern in patterns:
        if not any(names(pattern, entry) for entry in entries):
            raise unknown(f"{role} on this board:", pattern, sorted({e.label for e in entries}))


def only(boards: Sequence[Board], patterns: Sequence[str]) -> list[Board]:
    """Keep the defenses that a pattern names, if there is any. Their ranks do not change."""
    require_known(patterns, [s.entry for board in boards for s in board.standings], "defense")
    kept = (
        replace(board, standings=[s for s in board.standings if passes(patterns, s.entry)])
        for board in boards
    )
    return [board for board in kept if board.standings]
