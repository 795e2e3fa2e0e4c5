"""`arena run`."""

import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

from arena.engine.planning.resolution import Choices, board_id
from arena.engine.protocol.values import parse_override
from arena.engine.tournament import Tournament
from arena.errors import require
from arena.leaderboards.pages.report import REPORT
from arena.leaderboards.tables.formats import print_table
from arena.leaderboards.tables.listing import Listing
from arena.leaderboards.tables.threats import threat_boards, threat_table
from arena.leaderboards.tables.wording import one_line
from arena.ranking.boards import boards_of
from arena.ranking.selection import by_track
from arena.store.output import DEFAULT_OUT


def main(arguments: Namespace) -> int:
    settings = dict(map(parse_override, arguments.set))
    for key, value in (("data.name", arguments.data), ("seeds", arguments.seeds)):
        if value is not None:
            settings[key] = value
    choices = Choices(
        defenses=arguments.defense or None,
        attacks=arguments.attack,
        plugins=arguments.plugin,
        tune=arguments.tune,
    )
    tournament = Tournament(arguments.protocol, settings, choices, arguments.out)
    boards = [board_id(setting) for setting in tournament.plan.settings]
    require(
        arguments.board is None or boards == [arguments.board],
        f"This gives board {', '.join(boards)}, not {arguments.board}: the images, the protocol or "
        "the arena's version differ. Leave --board out to play it anyway",
    )
    if arguments.dry_run:
        stages, cached = tournament.plan.stages, tournament.plan.cached
        for key, stage in stages.items():
            state = "cached" if key in cached else "to run"
            print(f"{state}  {stage.kind:7}  {one_line(stage.label)}")
        if tournament.plan.may_grow:
            print(f"Their results may call for at most {tournament.plan.most_to_come} more")
        print(f"{len(stages)} stages: {len(stages) - len(cached)} to run, {len(cached)} cached")
        return 0
    summary = tournament.play(arguments.address, arguments.serial)
    for track in by_track([board for played in summary.boards for board in boards_of(played)]):
        print_table(Listing(track).table())
    if len(summary.boards) == 1 and len(boards_of(summary.played)) > 1:
        print_table(threat_table(threat_boards(summary.played), summary.played.info.id))
    out = "" if arguments.out == DEFAULT_OUT else f" --out {shlex.quote(arguments.out)}"
    print(f"Report: {tournament.output.folder / REPORT}")
    print(f"Browse: {_program()} ui{out}")
    print(summary)
    return 1 if summary.failed else 0


def _program() -> str:
    """How the user can call us again: a virtual environment is often not on the PATH."""
    script = sys.argv[0]
    return "arena" if shutil.which("arena") or Path(script).stem != "arena" else shlex.quote(script)
