"""`arena drop`."""

from arena.cli.options import DEFAULT_OUT, Attacks, Defenses, Out
from arena.errors import require


def main(
    *,
    defense: Defenses = (),
    attack: Attacks = (),
    board: str | None = None,
    out: Out = DEFAULT_OUT,
) -> int:
    """Take entries off the board. Their results stay cached.

    Args:
        defense: A defense to drop; repeatable.
        attack: The same for an attack.
        board: The board with this id, and not those last run.
    """
    from arena.leaderboards.publishing import Publisher
    from arena.store.output import last_run
    from arena.store.upkeep import drop

    require(bool(defense or attack), "Name what to drop, with -d or -a")
    count = drop(last_run(out, board), defense, attack)
    run = last_run(out)  # Whichever board changed, the folder's own report is of these.
    Publisher(run[0].output).finish(run, also=last_run(out, board))
    print(f"Dropped {count} matches. Playing them again brings them back")
    return 0
