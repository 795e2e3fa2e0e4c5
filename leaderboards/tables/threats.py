"""This module builds one table of every defense against every threat model."""

from collections.abc import Sequence

from arena.leaderboards.tables import wording
from arena.notices import examples
from arena.ranking.boards import Board, boards_of
from arena.ranking.standings import Row
from arena.store.output import StoredBoard
from arena.store.tracks import RECOVERED

_FLAGS = ("bypassed", "unbroken")


def threat_boards(played: StoredBoard) -> list[Board]:
    """Return this protocol's boards. A track that it lacks comes from the folder's latest."""
    every = sorted(played.with_neighbours(), key=lambda one: (one is played, one.info.played))
    latest = {board.track.name: board for one in every for board in boards_of(one)}
    order = [track.name for track in played.info.tracks]
    return [latest[name] for name in dict.fromkeys([*order, *latest]) if name in latest]


def _cell(board: Board, name: str, row: Row | None) -> str:
    if name in board.absent:
        return "trained elsewhere"
    if row is None or row["attack"] is None:
        return "not played" if row is None else str(row["status"])
    recovered = board.track.by_name.get(RECOVERED)
    marks = [f"{wording.number(recovered, row[RECOVERED])} recovered"] if recovered else []
    marks += [row["status"].replace("_", " ")] * (row["status"] != "ranked")
    marks += [flag for flag in _FLAGS if flag in row["flags"]]
    pooled = (column for column in board.track.columns if column.pooled and row[column.name])
    marks += [
        f"{c.heading.lower()} {wording.number(c, row[c.name])}" for c in pooled if c.digits is None
    ]
    score = wording.number(board.track.ranking, row[board.track.ranks_by])
    return f"{score} ({', '.join(marks)})" if marks else score


def threat_table(boards: Sequence[Board], own: str) -> wording.Table:
    """`own` is the id of the board whose accuracy is shown, and whose entries come first."""
    ordered = sorted(boards, key=lambda board: board.info.id != own)
    rows = [{row["defense"]: row for row in board.rows} for board in boards]
    ours = {row["defense"]: row for b in ordered[::-1] if b.info.id == own for row in b.rows}
    prices = [wording.ACCURACIES[name] for name in ordered[0].accuracies]
    cells = [
        [
            name,
            *(wording.number(one, ours.get(name, {}).get(one.name)) for one in prices),
            *(
                _cell(board, name, found.get(name))
                for board, found in zip(boards, rows, strict=True)
            ),
        ]
        for name in dict.fromkeys(row["defense"] for board in ordered for row in board.rows)
    ]
    names = [board.track.question or board.track.name for board in boards]
    headings = [
        f"{n}: {wording.heading(b.track.ranking)}" for n, b in zip(names, boards, strict=True)
    ]
    if ordered[0].client_alone is not None and (control := ordered[0].undefended):
        answers = ["no server" if board.client_alone is not None else "" for board in boards]
        alone = (wording.number(c, control.accuracy(f"client_alone_{c.name}")) for c in prices)
        cells.append(["(the client alone)", *alone, *answers])
    notes = ["Each cell is the score under that threat model's strongest attack."]
    for name, board in zip(names, boards, strict=True):
        other = f" From another protocol, {board.info.name} (board {board.info.id})."
        track = board.track
        about = track.about or f"{track.title}."
        label = name if name == track.name else f"{name} (the {track.name} track)"
        notes.append(f"{label}: {about}{other * (board.info.id != own)}")
    meanings = {
        flag: text for b in boards for flag, text in (wording.FLAGS | b.track.flags).items()
    }
    shown = {flag for board in boards for row in board.rows for flag in row["flags"]}
    notes += [f"{flag}: {meanings[flag]}." for flag in _FLAGS if flag in shown & meanings.keys()]
    if absent := sorted({name for board in boards for name in board.absent}):
        notes.append(f"Absent from some tracks, {examples(absent)}: {wording.ABSENT}.")
    return wording.Table(
        "Every defense against every threat model",
        ["Defense", *map(wording.heading, prices), *headings],
        [False, *[True] * len(prices), *[False] * len(boards)],
        cells,
        notes,
    )


def side_by_side(run: Sequence[StoredBoard]) -> list[wording.Table]:
    """Return the table that ends the terminal's output, if one protocol played several tracks."""
    boards = boards_of(run[0]) if len(run) == 1 else []
    return [threat_table(boards, run[0].info.id)] if len(boards) > 1 else []
