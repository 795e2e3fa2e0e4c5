"""`arena check`."""

from argparse import Namespace
from pathlib import Path

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.plugins.checks import candidates, faults
from arena.plugins.importing import load_file


def main(arguments: Namespace) -> int:
    path = Path(arguments.file)
    load_file(path)
    named = [(s, Defense) for s in arguments.defense] + [(s, Attack) for s in arguments.attack]
    sound = True
    for name, plugin in [pair for spec in named for pair in candidates(*spec)] or candidates(path):
        found = faults(plugin)
        sound &= not found
        print(
            f"{name}: {'FAILED' if found else 'ok'}", *(f"  {fault}" for fault in found), sep="\n"
        )
    return 0 if sound else 1
