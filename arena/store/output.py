"""The output folder: where the store, the MLflow database and the report are."""

from dataclasses import dataclass
from pathlib import Path

from arena.errors import InputError, require, unknown
from arena.notices import examples, notice
from arena.store.boards import Boards
from arena.store.cache import StageCache
from arena.store.records import BoardInfo
from arena.store.roster import Roster
from arena.store.volume import Volume

DEFAULT_OUT = "arena-out"
_LAST = "last.json"


class Output:
    def __init__(self, folder: str | Path, store: str | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        require(not self.folder.is_file(), f"The output folder {self.folder} is a file")
        self.store = store if store is None or "://" in store else str(Path(store).absolute())
        self.volume = Volume(self.store or self.folder / "store")
        self.boards, self.results = Boards(self.volume), StageCache(self.volume)
        self.cache = self.folder / "cache"

    @property
    def arguments(self) -> list[str]:
        """Those by which a command in the current folder finds this output."""
        return [] if self.folder == Path(DEFAULT_OUT).absolute() else ["--out", str(self.folder)]

    def remember(self, board: str) -> None:
        Volume(self.folder).write_json(_LAST, {"board": board, "store": self.store})


@dataclass(frozen=True)
class Played:
    """A protocol and all that is on record under it."""

    output: Output
    info: BoardInfo
    roster: Roster

    @classmethod
    def read(cls, output: Output, info: BoardInfo) -> "Played":
        roster, damaged = output.boards.roster(info.id)
        if damaged:
            notice(f"Left out damaged records, which a new run rebuilds: {examples(damaged)}")
        return cls(output, info, roster)


def last_played(folder: str | Path, board: str | None = None) -> Played:
    """The protocol that was last run with this output folder, or the board with this id."""
    output = Output(folder)
    last = Volume(output.folder).read_json(_LAST)
    if last:
        output = Output(folder, last["store"])
    output.volume.check_format()
    known = output.boards.ids() if board or not last else [last["board"]]
    if board and board not in known:
        raise unknown("board", board, known)
    infos = [info for one in ([board] if board else known) if (info := output.boards.info(one))]
    if not infos:
        problem = "The board's record is missing or damaged" if known else "There is no board"
        raise InputError(
            f"{problem} in {output.volume}. Use arena run, or name a folder with --out"
        )
    return Played.read(output, max(infos, key=lambda info: info.played))
