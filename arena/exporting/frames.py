"""Boards in Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from arena.exporting.stored_row import StoredRow, find, one_board
from arena.leaderboards.tables.listing import Listing
from arena.ranking.boards import boards_of
from arena.ranking.selection import by_track
from arena.store.output import DEFAULT_OUT, StoredBoard, last_run

if TYPE_CHECKING:
    import numpy
    import pandas
    from torch import nn

    from arena.engine.planning.planner import Plan


class Results:
    """Every entry played under one protocol, or under each of a study's.

    Columns are those of `arena board --format json`. In a study, `board` takes an id from the
    column of that name.
    """

    def __init__(self, run: Sequence[StoredBoard], plan: "Plan | None" = None) -> None:
        self._run, self._plan = run, plan
        self._boards = [board for played in run for board in boards_of(played)]

    def board(self, track: str | None = None) -> "pandas.DataFrame":
        """One row per defense, ranked. Without `track`, the first that was played."""
        import pandas

        rows = Listing(by_track(self._boards, track)[0]).rows()
        return pandas.DataFrame(rows).astype({"rank": "Int64", "epoch": "Int64"})

    def matches(self, track: str | None = None) -> "pandas.DataFrame":
        """One row per defense, attack and seed."""
        import pandas

        rows = Listing(by_track(self._boards, track)[0], matches=True).rows()
        return pandas.DataFrame(rows).astype({"epoch": "Int64"})

    def model(self, label: str, *, seed: int = 0, board: str | None = None) -> "nn.Module":
        """The defended model, from images in [0, 1] to logits, with a `client` and a `server`."""
        from arena.exporting.rebuilding import rebuild

        return rebuild(self._find(label, None, board), seed, self._plan)

    def reconstructions(
        self, label: str, *, track: str | None = None, board: str | None = None
    ) -> "dict[str, numpy.ndarray]":
        """The `originals` and their `reconstructions` by the row's attack, seed after seed."""
        return self._find(label, track, board).reconstructions()

    def per_image(
        self, label: str, *, track: str | None = None, board: str | None = None
    ) -> "pandas.DataFrame":
        """The scores of each of those reconstructions, in the same order."""
        import pandas

        return pandas.DataFrame(self._find(label, track, board).per_image())

    def roles(self, *, board: str | None = None) -> "dict[str, dict[str, numpy.ndarray]]":
        """The `images` and `labels` of the roles private, source and validation."""
        from arena.engine.planning.board_ids import board_id
        from arena.exporting.rebuilding import reloaded
        from arena.exporting.roles import open_roles

        played = one_board(self._run, board)
        protocols = self._plan.protocols if self._plan else []
        known = (resolved.splits for resolved in protocols if board_id(resolved) == played.info.id)
        return open_roles(next(known, None) or reloaded(played))

    def _find(self, label: str, track: str | None, board: str | None) -> StoredRow:
        return find(self._run, label, track, board)


def results(out: str | Path = DEFAULT_OUT, board: str | None = None) -> Results:
    """The boards that were last run with this output folder, or the one with this id."""
    return Results(last_run(out, board))
