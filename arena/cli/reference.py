"""`arena reference`."""

import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from arena.cli.options import (
    DEFAULT_OUT,
    Columns,
    Defenses,
    Force,
    Int,
    Out,
    Records,
    Repeated,
    Serial,
    Track,
)
from arena.errors import require
from arena.notices import notice

if TYPE_CHECKING:
    from arena.leaderboards.reference.submissions import Submission

MISMATCH = 3
Copy = Annotated[str | None, Parameter(help="A copy of these images, in place of the download.")]
main = App(help="Show the reference boards, or join one.", version_flags=())


@main.command
def show(
    board: str | None = None,
    /,
    *,
    track: Track = None,
    columns: Columns = (),
    format: Literal["table", "json", "csv", "markdown", "latex"] = "table",
    records: Records = None,
) -> int:
    """Print a reference board, or list them."""
    from arena.leaderboards.reference.board import load_reference, load_references
    from arena.leaderboards.reference.site import table_of
    from arena.leaderboards.tables import formats
    from arena.leaderboards.tables.listing import Listing, column_names

    if board is None:
        for one in load_references(records):
            print(f"{one.name}: {one.about.title}, {len(one.records)} records")
        return 0
    reference = load_reference(board, records)
    require(bool(reference.boards), f"{reference.name} has not been played")
    listings = Listing(reference.boards, columns=column_names(columns)).per_track(track)
    tables = [table_of(reference, one.boards[0], one.columns) for one in listings]
    formats.write(format, tables, listings[0].rows())
    return 0


@main.command
def site(
    *, to: str = "site", address: str | None = None, records: Records = None, force: Force = False
) -> int:
    """Build the boards' pages from their records.

    Args:
        to: The folder for the pages.
        address: The web address of the records' repository, if not that of its git remote.
    """
    from arena.leaderboards.reference.address import project_address
    from arena.leaderboards.reference.board import load_references
    from arena.leaderboards.reference.site import INDEX, build_site, site_patterns
    from arena.store.folder import Folder

    folder, references = Path(to).expanduser(), load_references(records)
    if not (address := project_address(references[0].folder, address)):
        notice(
            "The records are in no git repository with a web address, so the citation and the "
            "steps to submit will lack one. Give it with --address"
        )
    patterns = [pattern for one in references for pattern in site_patterns(one.name)]
    Folder(folder, force, private=False).write(build_site(references, address), patterns)
    print(f"Site: {folder / INDEX}")
    return 0


@main.command
def play(
    board: str,
    /,
    *,
    defense: Defenses = (),
    attack: Annotated[str | None, Parameter(alias="-a")] = None,
    plugin: str | None = None,
    by: str | None = None,
    track: Repeated = (),
    to: str = "submission",
    seeds: Int | None = None,
    data: Copy = None,
    source_data: Copy = None,
    publish: bool = False,
    serial: Serial = False,
    records: Records = None,
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Rank your defense or attack against the records, and write its own.

    Args:
        defense: The SPEC of your defense or, with -a, an entry to attack; repeatable.
        attack: The SPEC of a new attack on the entries.
        plugin: The one file that holds it.
        by: Whom the board should credit.
        track: Only this track; repeatable.
        to: The folder for your record.
        seeds: How many seeds a defense plays, if not the protocol's.
        publish: For maintainers: put it on the board.
    """
    from arena.leaderboards.reference.address import project_address
    from arena.leaderboards.reference.board import MAINTAINERS, load_reference
    from arena.leaderboards.reference.records import RECORD_FILES
    from arena.leaderboards.reference.site import INDEX, build_site, site_patterns, table_of
    from arena.leaderboards.tables import formats
    from arena.store.folder import Folder
    from arena.store.records import UNDEFENDED

    reference = load_reference(board, records)
    require(publish or not reference.about.closed, reference.about.closed)
    require(publish or reference.info is not None, f"{reference.name} has no records yet")
    require(bool(defense or attack), "Name a defense with -d, or an attack: -a")
    require(not (attack and track), "An attack has its own track; drop --track")
    require(not (attack and seeds), "An attack plays the seeds of each entry; drop --seeds")
    require(seeds is None or seeds >= 1, "--seeds starts at 1")
    by = by or MAINTAINERS
    require(publish or by != MAINTAINERS, "Say whom the board should credit: --by NAME")
    home = Path(to).expanduser()
    folder = Folder(home, force, private=not reference.shares_pictures)
    pages = Folder(home / "site", force, private=False)
    (reference.writable(force) if publish else folder).claim(RECORD_FILES)
    pages.claim([] if publish else site_patterns(reference.name))
    from arena.engine.refereeing import Referee  # torch is slow to import.

    source = Path(plugin).expanduser() if plugin else None
    referee = Referee(reference, out, source, by, data, source_data, serial, force)
    submission = (
        referee.attack(attack, defense) if attack else referee.defend(defense, track, seeds)
    )
    if publish:
        return _publish(submission, force, renew=UNDEFENDED in defense and not attack)
    joined = submission.on_board()
    for ranked in (one for one in joined.boards if one.track.name in submission.control.tracks):
        formats.print_table(table_of(joined, ranked))
    for path in submission.write(folder):
        print(f"Record: {shlex.quote(str(path))}")
    pages.write(
        build_site([joined], project_address(reference.folder)),
        replacing=site_patterns(reference.name),
    )
    print(f"The board with your entry: {pages.path / INDEX}")
    if _report(submission, "Mismatch"):
        notice("Your ranks may be off. Compare your versions with constraints.txt")
        return MISMATCH
    notice("The undefended model scores as its record does")
    return 0


@main.command
def verify(
    record: str,
    /,
    *,
    out: str | None = None,
    data: Copy = None,
    source_data: Copy = None,
    serial: Serial = False,
    records: Records = None,
    force: Force = False,
) -> int:
    """Replay a submitted record, and add it if it holds. Runs its plugin.

    Args:
        record: The submitted .json file.
        out: An output folder to resume in, if not a fresh one.
    """
    from arena.leaderboards.reference.records import RECORD_FILES
    from arena.leaderboards.reference.submissions import read_submitted

    path = Path(record).expanduser()
    reference, claimed = read_submitted(path, records)
    reference.writable(force).claim(RECORD_FILES)
    from arena.engine.refereeing import Referee

    plugin = path.parent / claimed.source if claimed.source else None
    with tempfile.TemporaryDirectory() as fresh:  # It has no cache, so everything is played.
        place = out or fresh
        referee = Referee(reference, place, plugin, claimed.by, data, source_data, serial, force)
        return _publish(referee.replay(claimed), force)


def _publish(submission: "Submission", force: bool, renew: bool = False) -> int:
    if _report(submission, "Renewed" if renew else "Mismatch") and not renew:
        notice("Nothing was added to the board")
        return MISMATCH
    for path in submission.publish(force, renew):
        print(f"On the board: {path}")
    return 0


def _report(submission: "Submission", word: str) -> bool:
    """Print the submission's mismatches, and return whether it has any."""
    mismatches = list(submission.mismatches())
    for mismatch in mismatches:
        notice(f"{word}. {mismatch}")
    return bool(mismatches)
