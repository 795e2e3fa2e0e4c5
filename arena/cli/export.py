"""`arena export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from arena.cli.options import DEFAULT_OUT, Force, Int, Out, Plugins
from arena.notices import notice


def main(
    *,
    defense: Annotated[str, Parameter(alias="-d")],
    to: str,
    board: str | None = None,
    track: str | None = None,
    seed: Int = 0,
    plugin: Plugins = (),
    out: Out = DEFAULT_OUT,
    force: Force = False,
) -> int:
    """Write a row's model, reconstructions, scores and protocol.

    Args:
        defense: The row's label.
        to: The folder to write to.
        board: The id of its board, if not the one last run.
        track: The track whose attack to take the images from.
        seed: The seed whose model to take.
    """
    from arena.exporting.bundle import export
    from arena.exporting.stored_row import find
    from arena.plugins.importing import load_file
    from arena.store.folder import Folder
    from arena.store.output import last_run

    folder = Path(to).expanduser()
    run = last_run(out, board)
    stored = find(run, defense, track, None)
    for path in plugin:
        load_file(Path(path).expanduser())
    missing: dict[str, list[str]] = {}
    for name, reason in export(stored, seed, Folder(folder, force)).items():
        if reason:
            missing.setdefault(reason, []).append(name)
        else:
            print(f"Wrote {folder / name}")
    for reason, names in missing.items():
        notice(f"{stored.standing.name} has no {', '.join(names)}. {reason}")
    return 1 if missing else 0
