"""Choosing a track, and cutting boards down to the entries that a filter names."""

import re
from collections.abc import Sequence
from dataclasses import replace

from arena.errors import require, unknown
from arena.plugins.literals import parse_value
from arena.ranking.boards import Board
from arena.store.records import Entry


def by_track(boards: Sequence[Board], track: str | None = None) -> list[list[Board]]:
    """The boards of each track that was played, or of the named one."""
    require(bool(boards), "The board has no entries; use arena run")
    order = dict.fromkeys(track.name for board in boards for track in board.info.tracks)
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


def require_known(patterns: Sequence[str], entries: Sequence[Entry], role: str) -> None:
    for pattern in patterns:
        if not any(names(pattern, entry) for entry in entries):
            raise unknown(f"{role} on this board:", pattern, sorted({e.label for e in entries}))


def only(boards: Sequence[Board], patterns: Sequence[str]) -> list[Board]:
    """With just these defenses. They keep the ranks that they have among all."""
    require_known(patterns, [s.entry for board in boards for s in board.standings], "defense")
    kept = []
    for board in boards:
        places = [
            place
            for place, standing in enumerate(board.standings)
            if not patterns or any(names(pattern, standing.entry) for pattern in patterns)
        ]
        if places:
            kept.append(
                replace(
                    board,
                    standings=[board.standings[place] for place in places],
                    rows=[board.rows[place] for place in places],
                    played=[board.played[place] for place in places],
                )
            )
    return kept
