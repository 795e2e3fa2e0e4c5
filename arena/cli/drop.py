"""`arena drop`."""

from arena.cli.options import DEFAULT_OUT, Attacks, Defenses, Force, Out
from arena.errors import require


def main(
    *,
    defense: Defenses = (),
    attack: Attacks = (),
    board: str | None = None,
    out: Out = DEFAULT_OUT,
    force: Force = False,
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
    changed, run = last_run(out, board), last_run(out, force=force)
    publisher = Publisher(run[0].output)
    publisher.claim({played.info.id: () for played in run})
    count = drop(changed, defense, attack)
    # Whichever board changed, the folder's own report is of those last run.
    publisher.finish(last_run(out, force=force), also=last_run(out, board))
    print(f"Dropped {count} matches. Playing them again brings them back")
    return 0
