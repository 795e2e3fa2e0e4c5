"""`arena export`."""

from argparse import Namespace
from pathlib import Path

from arena.errors import require
from arena.exporting.bundle import export
from arena.exporting.evidence import find
from arena.notices import notice
from arena.plugins.importing import load_file
from arena.store.output import last_run


def main(arguments: Namespace) -> int:
    folder = Path(arguments.to).expanduser()
    require(not folder.is_file(), f"{folder} is a file; give --to a folder")
    run = last_run(arguments.out, arguments.board)
    evidence = find(run, arguments.defense, arguments.track, None)
    for path in arguments.plugin:
        load_file(Path(path).expanduser())
    missing: dict[str, list[str]] = {}
    for name, reason in export(evidence, arguments.seed, folder):
        if reason:
            missing.setdefault(reason, []).append(name)
        else:
            print(f"Wrote {folder / name}")
    for reason, names in missing.items():
        notice(f"{evidence.standing.name} has no {', '.join(names)}. {reason}")
    return 1 if missing else 0
