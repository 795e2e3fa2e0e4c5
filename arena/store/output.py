"""The output folder: where the store, the MLflow database and the report are."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from arena.errors import InputError, require, unknown
from arena.hashing import digest
from arena.notices import examples, notice, without_passwords
from arena.store.atomic import make_private, private_mode, protect
from arena.store.boards import Boards
from arena.store.cache import StageCache
from arena.store.folder import Folder
from arena.store.names import CACHED_FILES
from arena.store.records import BoardInfo, Match, to_json
from arena.store.roster import Roster
from arena.store.volume import Volume

DEFAULT_OUT = "arena-out"
LAST, _STORE, _CACHE = "last.json", "store", "cache"


def _absolute(typed: str | Path) -> Path:
    # As in a shell, and unlike Path.expanduser, ~name stays as it is if there is no such user.
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111


class Output:
    def __init__(self, folder: str | Path, store: str | None = None, force: bool = False) -> None:
        self.folder = _absolute(folder)
        require(not self.folder.is_file(), f"The output folder {self.folder} is a file")
        self.store = store if store is None or "://" in store else str(_absolute(store))
        self.volume = Volume(self.store or self.folder / _STORE)
        self.boards, self.results = Boards(self.volume), StageCache(self.volume)
        self.cache = self.folder / _CACHE
        self.files = Folder(self.folder, force, known=[_STORE, _CACHE])

    @classmethod
    def last_used(cls, folder: str | Path, force: bool = False) -> "Output":
        """Open a folder with the store that its last run used."""
        last = Volume(_absolute(folder)).read_json(LAST)
        # Left without credentials, pyarrow would ask a cloud's metadata address for some.
        require(
            not (last and last.get("had_credentials")) or "AWS_ACCESS_KEY_ID" in os.environ,
            "The credentials in the store's URI were not saved. Put them in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY",
        )
        output = cls(folder, last and last["store"], force)
        output.volume.check_format()
        return output

    def prepare(self, reserved: Sequence[str] = ()) -> None:
        """Make the folder and the store, both private. `reserved` files will change in place."""
        self.volume.claim(self.files.force)
        self.files.reserve(reserved)
        mode = private_mode(self.folder)
        if self.store is None:
            make_private(self.folder / _STORE, mode)
        if self.cache.is_dir():
            protect(self.cache, [CACHED_FILES], mode)
        self.volume.prepare()

    @property
    def arguments(self) -> list[str]:
        """The arguments by which a command in the current folder finds this output."""
        return [] if self.folder == Path(DEFAULT_OUT).absolute() else ["--out", str(self.folder)]

    def keep_audit(self, matches: Sequence[Match], stages: Iterable[str]) -> None:
        """Put a finished audit on record, so that pruning leaves its stages."""
        record = {"matches": list(map(to_json, matches)), "stages": sorted(stages)}
        self.volume.write_json(f"audits/{digest(record['stages'])}.json", record)

    def remember(self, boards: Sequence[str]) -> None:
        store = self.store and without_passwords(self.store)
        last = {"board": boards[-1], "study": list(boards), "store": store}
        Volume(self.folder).write_json(LAST, last | {"had_credentials": store != self.store})


@dataclass(frozen=True)
class StoredBoard:
    """A protocol and all that is on record under it."""

    output: Output
    info: BoardInfo
    roster: Roster

    @classmethod
    def read(cls, output: Output, info: BoardInfo) -> "StoredBoard":
        roster, damaged = output.boards.roster(info.id)
        if damaged:
            notice(f"Left out damaged records, which a new run rebuilds: {examples(damaged)}")
        return cls(output, info, roster)

    def with_neighbours(self) -> list["StoredBoard"]:
        """Every board in its store."""
        infos = self.output.boards.infos()
        return [self if one.id == self.info.id else self.read(self.output, one) for one in infos]


def last_played(folder: str | Path, board: str | None = None, force: bool = False) -> StoredBoard:
    """The protocol that was last run with this output folder, or the board with this id."""
    output = Output.last_used(folder, force)
    last = Volume(output.folder).read_json(LAST)
    if not last and (output.folder / LAST).exists():
        notice(
            f"{output.folder / LAST} is damaged, so the last run's board and store are unknown. "
            f"Looking in {output.volume}, which may hold only older boards. Repeating the last "
            "arena run mends this"
        )
    known = output.boards.ids() if board or not last else [last["board"]]
    if board and board not in known:
        raise unknown("board", board, known)
    infos = [info for one in ([board] if board else known) if (info := output.boards.info(one))]
    if not infos:
        problem = "The board's record is missing or damaged" if known else "There is no board"
        raise InputError(
            f"{problem} in {output.volume}. Use arena run, or name a folder with --out"
        )
    return StoredBoard.read(output, max(infos, key=lambda info: info.played))


def last_run(
    folder: str | Path, board: str | None = None, force: bool = False
) -> list[StoredBoard]:
    """As `last_played`, but with every board of a study."""
    played = last_played(folder, board, force)
    last = Volume(played.output.folder).read_json(LAST) if board is None else None
    others = [one for one in (last or {}).get("study", []) if one != played.info.id]
    infos = filter(None, map(played.output.boards.info, others))
    return [*(StoredBoard.read(played.output, info) for info in infos), played]
