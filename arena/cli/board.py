"""`arena board`."""

import sys
from argparse import Namespace

from arena.errors import require
from arena.leaderboards import formats
from arena.leaderboards.frames import choose
from arena.leaderboards.ranking import boards_of
from arena.leaderboards.wording import board_table, match_table
from arena.store.output import last_played


def main(arguments: Namespace) -> int:
    played = last_played(arguments.out, arguments.board)
    boards = boards_of(played)
    first = choose(boards, arguments.track)
    boards = [first] if arguments.track else boards
    table = match_table if arguments.matches else board_table
    if arguments.format == "table":
        for board in boards:
            formats.print_table(table(board))
        return 0
    if arguments.format == "html":
        from arena.leaderboards.report import REPORT, build_report

        require(not arguments.matches, "The HTML report shows the matches too; drop --matches")
        content = build_report(boards, played.output.results)[REPORT]
    elif arguments.format in ("json", "csv"):
        write_rows = formats.as_json if arguments.format == "json" else formats.as_csv
        content = write_rows(first.match_rows() if arguments.matches else first.rows).encode()
    else:
        write_table = formats.as_markdown if arguments.format == "markdown" else formats.as_latex
        content = "\n".join(write_table(table(board)) for board in boards).encode()
    sys.stdout.buffer.write(content)
    return 0
