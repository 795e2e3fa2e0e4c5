"""`arena board`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from arena.errors import require
from arena.leaderboards.tables import formats
from arena.leaderboards.tables.listing import Listing, column_names
from arena.leaderboards.tables.threats import threat_boards, threat_table
from arena.notices import notice
from arena.ranking.boards import Board, boards_of
from arena.ranking.selection import by_track, only, require_known
from arena.store.output import Output, last_run


def main(arguments: Namespace) -> int:
    require(not arguments.attack or arguments.matches, "-a chooses among matches; add --matches")
    run = last_run(arguments.out, arguments.board)
    if arguments.threats:
        require(arguments.format != "html", "The HTML report shows that table too; drop --threats")
        table = threat_table(only(threat_boards(run[-1]), arguments.defense), run[-1].info.id)
        rows = [dict(zip(table.headings, cells, strict=True)) for cells in table.cells]
        formats.write(arguments.format, [table], rows)
        return 0
    run = run[-1].with_neighbours() if arguments.all else run
    tracks = by_track([board for played in run for board in boards_of(played)], arguments.track)
    boards = only([board for track in tracks for board in track], arguments.defense)
    attacks = [s.roster.entries[v] for b in boards for s in b.standings[:1] for v, _ in s.opponents]
    require_known(arguments.attack, attacks, "attack")
    like = Listing(
        boards,
        matches=arguments.matches,
        columns=column_names(arguments.columns),
        attacks=arguments.attack,
        filtered=bool(arguments.defense),
        name_boards=arguments.all,
    )
    listings = [one for own in by_track(boards) if (one := replace(like, boards=own)).lines]
    # Columns are a track's own, so they choose those that have them.
    listings = [listing for listing in listings if listing.has_columns] or listings
    if arguments.format == "html" or arguments.figures:
        shown = [board for listing in listings for board in listing.boards]
        _draw(arguments, shown, like, run[-1].output)
    if arguments.format != "html":
        tables = [listing.table() for listing in listings]
        formats.write(arguments.format, tables, listings[0].rows())
    return 0


def _draw(arguments: Namespace, boards: Sequence[Board], like: Listing, output: Output) -> None:
    from arena.leaderboards.pages.report import REPORT, build_overview, build_report
    from arena.leaderboards.pages.shelf import write_files

    require(not arguments.matches, "The HTML report shows the matches too; drop --matches")
    if len({board.info.id for board in boards}) > 1:
        files = build_overview(boards, None, like)
    else:
        files = build_report(boards, output.results, like)
    page = files.pop(REPORT)
    if arguments.figures:
        figures, folder = (
            {Path(n).name: pdf for n, pdf in files.items() if n.endswith(".pdf")},
            Path(arguments.figures),
        )
        write_files(figures, folder.expanduser())
        notice(f"Wrote {', '.join(figures) or 'no figure'} to {folder}")
    if arguments.format == "html":
        sys.stdout.buffer.write(page)
