"""`arena run`."""

import shlex
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from arena.cli.options import (
    DEFAULT_OUT,
    Attacks,
    Defenses,
    Force,
    Int,
    Out,
    Plugins,
    Repeated,
    Serial,
)
from arena.errors import require

if TYPE_CHECKING:
    from arena.dry_run import DryRun
    from arena.engine.planning.planner import Plan


def main(
    protocol: str = "quickstart",
    /,
    *,
    defense: Defenses = (),
    attack: Attacks = (),
    plugin: Plugins = (),
    tune: bool = False,
    data: str | None = None,
    seeds: Int | None = None,
    set: Repeated = (),
    address: str | None = None,
    serial: Serial = False,
    board: str | None = None,
    dry_run: bool = False,
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Play a tournament, or resume one.

    A SPEC is name, name(key=value) or a+b.
    'laplace(scale=[0.5, 1])' is a sweep, and 'laplace(scale=tune)' a search.

    Args:
        protocol: A preset, or a .toml file.
        defense: The SPEC of a defense to play in place of the protocol's; repeatable.
        attack: The same for an attack.
        tune: Search every listed defense's strength.
        data: A data set's name, an image folder or an .npz file.
        seeds: How many seeds to play; otherwise the protocol's, or all that its board has.
        set: KEY=VALUE, as in training.epochs=5; repeatable. A list makes a study.
        address: Join the Ray cluster at this address.
        board: Refuse unless the protocol gives the board with this id.
        dry_run: List the stages, the downloads, and the time, memory and disk needed.
    """
    from arena.dry_run import running_dry
    from arena.engine.planning.board_ids import board_id
    from arena.engine.planning.resolution import Choices
    from arena.engine.protocol.values import parse_override
    from arena.engine.tournament import Tournament
    from arena.leaderboards.pages.report import REPORT
    from arena.leaderboards.tables.formats import write
    from arena.leaderboards.tables.listing import Listing
    from arena.leaderboards.tables.threats import side_by_side
    from arena.ranking.boards import boards_of
    from arena.ranking.selection import by_track

    settings = dict(map(parse_override, set))
    for key, value in (("data.name", data), ("seeds", seeds)):
        if value is not None:
            settings[key] = value
    choices = Choices(defenses=defense or None, attacks=attack, plugins=plugin, tune=tune)
    with running_dry() if dry_run else nullcontext() as dry:
        tournament = Tournament(protocol, settings, choices, out, force)
        boards = [board_id(resolved) for resolved in tournament.plan.protocols]
        require(
            board is None or boards == [board] or bool(dry and dry.made_up),
            f"This gives board {', '.join(boards)}, not {board}: the images, the protocol or "
            "the arena's version differ. Leave --board out to play it anyway",
        )
        if dry:
            _preview(tournament.plan, dry, serial)
            return 0
    summary = tournament.play(address, serial, interim=True)
    tracks = by_track([one for played in summary.boards for one in boards_of(played)])
    write("table", [*(Listing(own).table() for own in tracks), *side_by_side(summary.boards)], [])
    where = "" if out == DEFAULT_OUT else f" --out {shlex.quote(out)}"
    print(f"Report: {tournament.output.folder / REPORT}")
    print(f"Browse: {_program()} ui{where}")
    print(summary)
    return 1 if summary.failed else 0


def _preview(plan: "Plan", dry: "DryRun", serial: bool) -> None:
    from arena.engine.runners.forecast import forecast
    from arena.leaderboards.tables.wording import one_line

    stages, cached = plan.stages, plan.cached
    for key, stage in stages.items():
        print(f"{'cached' if key in cached else 'to run'}  {stage.kind:7}  {one_line(stage.label)}")
    if dry.made_up:
        print("Made-up images or weights stood in, so neither the cache nor --board was checked")
    if plan.may_grow:
        print(f"Their results may call for at most {plan.most_to_come} more")
    for line in forecast(plan, dry, serial):
        print(line, flush=True)
    print(f"{len(stages)} stages: {len(stages) - len(cached)} to run, {len(cached)} cached")


def _program() -> str:
    """How the user can call us again: a virtual environment is often not on the PATH."""
    script = sys.argv[0]
    return "arena" if shutil.which("arena") or Path(script).stem != "arena" else shlex.quote(script)
