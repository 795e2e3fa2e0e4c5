"""`arena reference`."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from arena.cli.options import (
    DEFAULT_OUT,
    Columns,
    Defenses,
    Force,
    Out,
    Records,
    Repeated,
    Serial,
    Track,
)
from arena.errors import StageError, require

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
    from arena.ranking.selection import by_track

    if board is None:
        for one in load_references(records):
            print(f"{one.name}: {one.about.title}, {len(one.records)} records")
        return 0
    reference = load_reference(board, records)
    require(bool(reference.boards), f"{reference.name} has not been played")
    boards = [one for own in by_track(reference.boards, track) for one in own]
    columns = column_names(columns)
    boards = [b for b in boards if Listing([b], columns=columns).has_columns] or boards
    tables = [table_of(reference, one, columns) for one in boards]
    formats.write(format, tables, Listing(boards[:1], columns=columns).rows())
    return 0


@main.command
def site(*, to: str = "site", records: Records = None, force: Force = False) -> int:
    """Build the boards' pages from their records, in the folder that --to names."""
    from arena.leaderboards.reference.board import load_references
    from arena.leaderboards.reference.site import INDEX, build_site
    from arena.store.folder import Folder

    folder = Path(to).expanduser()
    Folder(folder, force, private=False).write(build_site(load_references(records)))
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
    data: str | None = None,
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
        data: A copy of the board's images.
        publish: For maintainers: put it on the board.
    """
    from arena.cli import submissions
    from arena.leaderboards.reference.board import MAINTAINERS, load_reference
    from arena.leaderboards.reference.records import RECORD_FILES
    from arena.leaderboards.reference.site import INDEX, build_site, site_patterns, table_of
    from arena.leaderboards.tables import explaining, formats
    from arena.leaderboards.tables.wording import one_line
    from arena.store.folder import Folder
    from arena.store.records import UNDEFENDED

    reference = load_reference(board, records)
    require(publish or not reference.about.closed, reference.about.closed)
    require(publish or reference.info is not None, f"{reference.name} has no records yet")
    require(bool(defense or attack), "Name a defense with -d, or an attack: -a")
    require(not (attack and track), "An attack has its own track; drop --track")
    by = by or MAINTAINERS
    require(publish or by != MAINTAINERS, "Say whom the board should credit: --by NAME")
    home = Path(to).expanduser()
    folder = Folder(home, force, private=not (reference.info and reference.info.pictures_may_leave))
    pages = Folder(home / "site", force, private=False)
    (reference.writable(reference.info, force) if publish else folder).claim(RECORD_FILES)
    pages.claim([] if publish else site_patterns(reference.name))
    from arena.engine.refereeing import Referee  # torch is slow to import.

    source = Path(plugin).expanduser() if plugin else None
    referee = Referee(reference, out, source, by, data, serial, force)
    if attack:
        control, *entries = referee.attack(attack, defense)
    else:
        control, *entries = referee.defend(defense, track)
    faults = list(submissions.check(reference, control))
    if publish:
        renew = UNDEFENDED in defense and not attack
        return submissions.publish(reference, referee.info, control, entries, faults, force, renew)
    joined = reference.with_entries(entries, referee.info)
    tracks = {run.track for run in control.record.runs}
    for ranked in (one for one in joined.boards if one.track.name in tracks):
        formats.print_table(table_of(joined, ranked))
        print(one_line(explaining.finding(ranked)), end="\n\n")
    for entry in entries:
        print(f"Record: {shlex.quote(str(entry.write(folder)))}")
    pages.write(build_site([joined]), replacing=site_patterns(reference.name))
    print(f"The board with your entry: {pages.path / INDEX}")
    return submissions.exit_status(
        faults, "Your ranks may be off. Compare your versions with constraints.txt"
    )


@main.command
def verify(
    record: str,
    /,
    *,
    out: str | None = None,
    serial: Serial = False,
    records: Records = None,
    force: Force = False,
) -> int:
    """Replay a submitted record, and add it if it holds. Runs its plugin.

    Args:
        record: The submitted .json file.
        out: An output folder to resume in, if not a fresh one.
    """
    from arena.cli import submissions
    from arena.leaderboards.reference.agreement import disagreements
    from arena.leaderboards.reference.board import MAINTAINERS, load_reference
    from arena.leaderboards.reference.records import RECORD_FILES, read_record
    from arena.store.records import UNDEFENDED

    path = Path(record).expanduser()
    submitted = read_record(path)
    reference = load_reference(submitted.reference, records)
    require(not reference.about.closed, reference.about.closed)
    reference.require_fitting(submitted, path)
    require(submitted.entry.label != UNDEFENDED, "The undefended model is no submission")
    require(submitted.by != MAINTAINERS, f"A submission is not by {MAINTAINERS}; play it with --by")
    reference.writable(reference.info, force).claim(RECORD_FILES)
    from arena.engine.refereeing import Referee

    plugin = path.parent / submitted.source if submitted.source else None
    with tempfile.TemporaryDirectory() as fresh:  # No cache, so that all of it is played.
        referee = Referee(reference, out or fresh, plugin, submitted.by, serial=serial, force=force)
        control, *replays = referee.replay(submitted)
    if [one.record.entry.version for one in replays] != [submitted.entry.version]:
        raise StageError(f"The plugin is not the one that {path} was played with")
    (replay,) = replays
    faults = [
        *submissions.check(reference, control),
        *disagreements(submitted, replay.record, reference),
    ]
    claimed, met = (
        {(run.track, run.defense) for run in r.runs} for r in (submitted, replay.record)
    )
    faults += ["An entry that it met has been replaced; it must be played again"] * (claimed != met)
    confirmed = replace(replay.record, submitted_from=submitted.runs[0].hardware)
    return submissions.publish(
        reference, referee.info, control, [replace(replay, record=confirmed)], faults, force
    )
