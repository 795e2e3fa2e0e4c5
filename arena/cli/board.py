"""`arena board`."""

import sys
from pathlib import Path

from arena.cli.options import DEFAULT_OUT, Attacks, Columns, Defenses, Force, Format, Out, Track
from arena.errors import require
from arena.notices import notice


def main(
    *,
    board: str | None = None,
    all: bool = False,
    threats: bool = False,
    defense: Defenses = (),
    attack: Attacks = (),
    columns: Columns = (),
    figures: str | None = None,
    track: Track = None,
    matches: bool = False,
    format: Format = "table",
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Show the board, or the study, that was last run.

    Args:
        board: Show the board with this id instead.
        all: One table over every board.
        threats: Every defense against every track.
        defense: Only this label, plugin or pattern such as 'lap*'; repeatable.
        attack: The same for an attack, with --matches.
        figures: Also write its figures to this folder, as PDF.
        matches: A row per defense, attack and seed.
    """
    from arena.leaderboards.tables import formats
    from arena.leaderboards.tables.listing import Listing, column_names
    from arena.leaderboards.tables.threats import side_by_side, threat_boards, threat_table
    from arena.ranking.boards import boards_of
    from arena.ranking.selection import by_track, only, require_known
    from arena.store.folder import Folder
    from arena.store.output import last_run

    require(board is None or not all, "--all shows every board; drop --board")
    require(not attack or matches, "-a chooses among matches; add --matches")
    run = last_run(out, board)
    if threats:
        require(format != "html", "The HTML report shows that table too; drop --threats")
        table = threat_table(only(threat_boards(run[-1]), defense), run[-1].info.id)
        rows = [dict(zip(table.headings, cells, strict=True)) for cells in table.cells]
        formats.write(format, [table], rows)
        return 0
    run = run[-1].with_neighbours() if all else run
    tracks = by_track([one for played in run for one in boards_of(played)], track)
    boards = only([one for own in tracks for one in own], defense)
    require_known(attack, [entry for one in boards for entry in one.attacks], "attack")
    like = Listing(boards, matches, column_names(columns), attack, bool(defense), name_boards=all)
    listings = like.per_track()
    if format == "html" or figures:
        from arena.leaderboards.pages.report import REPORT, Report

        require(not matches, "The HTML report shows the matches too; drop --matches")
        shown = [one for listing in listings for one in listing.boards]
        several = len({one.info.id for one in shown}) > 1
        files = Report(shown, run[-1].output.results, like, compares=several).files()
        if figures:
            pdfs = {Path(name).name: pdf for name, pdf in files.items() if name.endswith(".pdf")}
            private = not (several or shown[0].info.pictures_may_leave)
            Folder(Path(figures).expanduser(), force, private).write(pdfs)
            notice(f"Wrote {', '.join(pdfs) or 'no figure'} to {Path(figures)}")
        if format == "html":
            sys.stdout.buffer.write(files[REPORT])
    if format != "html":
        tables = [listing.table() for listing in listings]
        if format == "table" and not (track or matches or columns or defense):
            tables += side_by_side(run)
        formats.write(format, tables, listings[0].rows())
    return 0
