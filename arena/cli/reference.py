"""`arena reference`."""

import shlex
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from arena.errors import StageError, require
from arena.leaderboards.pages.shelf import write_files
from arena.leaderboards.reference.agreement import disagreements
from arena.leaderboards.reference.ledger import (
    MAINTAINERS,
    Ledger,
    Submission,
    ledger_called,
    ledgers,
)
from arena.leaderboards.reference.records import read_record
from arena.leaderboards.reference.site import INDEX, build_site, table_of
from arena.leaderboards.tables import explaining, formats
from arena.leaderboards.tables.listing import Listing, column_names
from arena.leaderboards.tables.wording import one_line
from arena.notices import examples, notice
from arena.ranking.selection import by_track
from arena.store.records import UNDEFENDED, BoardInfo

MISMATCH = 3


def main(arguments: Namespace) -> int:
    return {"show": _show, "site": _site, "play": _play, "verify": _verify}[arguments.action](
        arguments
    )


def _show(arguments: Namespace) -> int:
    if arguments.name is None:
        for ledger in ledgers(arguments.records):
            print(f"{ledger.name}: {ledger.about.title}, {len(ledger.records)} records")
        return 0
    ledger = ledger_called(arguments.name, arguments.records)
    require(bool(ledger.boards), f"{ledger.name} has not been played")
    boards = [board for track in by_track(ledger.boards, arguments.track) for board in track]
    columns = column_names(arguments.columns)
    boards = [b for b in boards if Listing([b], columns=columns).has_columns] or boards
    tables = [table_of(ledger, board, columns) for board in boards]
    formats.write(arguments.format, tables, Listing(boards[:1], columns=columns).rows())
    return 0


def _site(arguments: Namespace) -> int:
    folder = Path(arguments.to).expanduser()
    write_files(build_site(ledgers(arguments.records)), folder)
    print(f"Site: {folder / INDEX}")
    return 0


def _play(arguments: Namespace) -> int:
    ledger = ledger_called(arguments.name, arguments.records)
    require(arguments.publish or not ledger.about.closed, ledger.about.closed)
    require(arguments.publish or ledger.info is not None, f"{ledger.name} has no records yet")
    require(bool(arguments.defense or arguments.attack), "Name a defense with -d, or an attack: -a")
    require(not (arguments.attack and arguments.track), "An attack has its own track; drop --track")
    by = arguments.by or MAINTAINERS
    require(arguments.publish or by != MAINTAINERS, "Say whom the board should credit: --by NAME")
    from arena.refereeing import Referee  # torch is slow to import.

    plugin = arguments.plugin and Path(arguments.plugin).expanduser()
    referee = Referee(ledger, arguments.out, plugin, by, arguments.data, arguments.serial)
    if arguments.attack:
        control, *entries = referee.attack(arguments.attack, arguments.defense)
    else:
        control, *entries = referee.defend(arguments.defense, arguments.track)
    faults = list(_check(ledger, control))
    if arguments.publish:
        renew = UNDEFENDED in arguments.defense and not arguments.attack
        return _publish(ledger, referee.info, control, entries, faults, renew)
    folder, joined = Path(arguments.to).expanduser(), ledger.with_entries(entries, referee.info)
    tracks = {run.track for run in control.record.runs}
    for board in (board for board in joined.boards if board.sheet.name in tracks):
        formats.print_table(table_of(joined, board))
        print(one_line(explaining.finding(board)), end="\n\n")
    write_files(build_site([joined]), folder / "site")
    print(f"The board with your entry: {folder / 'site' / INDEX}")
    for entry in entries:
        print(f"Record: {shlex.quote(str(entry.write(folder)))}")
    return _verdict(faults, "Your ranks may be off. Compare your versions with constraints.txt")


def _verify(arguments: Namespace) -> int:
    path = Path(arguments.record).expanduser()
    submitted = read_record(path)
    ledger = ledger_called(submitted.reference, arguments.records)
    require(not ledger.about.closed, ledger.about.closed)
    ledger.require_fitting(submitted, path)
    require(submitted.entry.label != UNDEFENDED, "The undefended model is no submission")
    require(submitted.by != MAINTAINERS, f"A submission is not by {MAINTAINERS}; play it with --by")
    from arena.refereeing import Referee

    plugin = path.parent / submitted.source if submitted.source else None
    with tempfile.TemporaryDirectory() as fresh:  # No cache, so that all of it is played.
        referee = Referee(
            ledger, arguments.out or fresh, plugin, submitted.by, serial=arguments.serial
        )
        control, *replays = referee.replay(submitted)
    if [one.record.entry.version for one in replays] != [submitted.entry.version]:
        raise StageError(f"The plugin is not the one that {path} was played with")
    (replay,) = replays
    faults = [*_check(ledger, control), *disagreements(submitted, replay.record, ledger)]
    claimed, met = (
        {(run.track, run.defense) for run in r.runs} for r in (submitted, replay.record)
    )
    faults += ["An entry that it met has been replaced; it must be played again"] * (claimed != met)
    confirmed = replace(replay.record, submitted_from=submitted.runs[0].hardware)
    return _publish(ledger, referee.info, control, [replace(replay, record=confirmed)], faults)


def _check(ledger: Ledger, control: Submission) -> Iterator[str]:
    if recorded := ledger.under(control.record.file):
        yield from disagreements(recorded, control.record, ledger)


def _publish(
    ledger: Ledger,
    info: BoardInfo,
    control: Submission,
    entries: Sequence[Submission],
    faults: Sequence[str],
    renew: bool = False,
) -> int:
    """The undefended model's record is written if a track lacks it, or to `renew` it."""
    if faults and not renew:
        return _verdict(faults, "Nothing was added to the board")
    recorded = ledger.under(control.record.file)
    known = {run.track for run in recorded.runs} if recorded else set()
    is_needed = renew or any(run.track not in known for run in control.record.runs)
    submissions = [*[control] * is_needed, *entries]
    for path in ledger.publish(submissions, info):
        print(f"On the board: {path}")
    for fault in faults:
        notice(f"Renewed. {one_line(fault)}")
    if lost := ledger.cells() - ledger.with_entries(submissions, info).cells():
        named = [f"{attack} against {defense}" for _, defense, attack in sorted(lost)]
        notice(f"Results of an earlier version no longer count; play them again: {examples(named)}")
    return 0


def _verdict(faults: Sequence[str], consequence: str) -> int:
    for fault in faults:
        notice(f"Mismatch. {one_line(fault)}")
    notice(consequence if faults else "The undefended model scores as its record does")
    return MISMATCH if faults else 0
