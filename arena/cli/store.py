"""`arena store`."""

from argparse import Namespace

from rich.filesize import decimal

from arena.store.output import last_played
from arena.store.upkeep import sizes, unneeded


def main(arguments: Namespace) -> int:
    output = last_played(arguments.out).output
    spare = unneeded(output)
    if arguments.prune:
        for name in spare:
            output.volume.remove(name)
    used = sizes(output)
    parts = ", ".join(f"{folder} {decimal(size)}" for folder, size in used.items())
    print(f"{output.volume}: {decimal(sum(used.values()))} ({parts})")
    amount = f"{len(spare)} files, {decimal(sum(spare.values()))}"
    print(
        f"Removed {amount}" if arguments.prune else f"No board needs {amount}; --prune removes them"
    )
    return 0
