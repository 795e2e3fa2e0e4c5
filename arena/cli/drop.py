"""`arena drop`."""

from argparse import Namespace

from arena.errors import require
from arena.leaderboards.publishing import Publisher
from arena.store.output import last_run
from arena.store.upkeep import drop


def main(arguments: Namespace) -> int:
    require(bool(arguments.defense or arguments.attack), "Name what to drop, with -d or -a")
    count = drop(last_run(arguments.out, arguments.board), arguments.defense, arguments.attack)
    run = last_run(arguments.out)  # Whichever board changed, the folder's own report is of these.
    Publisher(run[0].output).finish(run, also=last_run(arguments.out, arguments.board))
    print(f"Dropped {count} matches. Playing them again brings them back")
    return 0
