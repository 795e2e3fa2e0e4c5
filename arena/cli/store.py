"""`arena store`."""

from arena.cli.options import DEFAULT_OUT, Out
from arena.errors import require


def main(*, prune: bool = False, out: Out = DEFAULT_OUT) -> int:
    """Show the store's size.

    Args:
        prune: Remove what no board or audit needs.
    """
    from rich.filesize import decimal

    from arena.store.output import Output
    from arena.store.upkeep import sizes, unneeded

    output = Output.last_used(out)
    require(output.volume.check_format() > 0, f"There is no store in {output.folder}; see --out")
    spare = unneeded(output)
    if prune:
        for name in spare:
            output.volume.remove(name)
    used = sizes(output)
    parts = ", ".join(f"{folder} {decimal(size)}" for folder, size in used.items())
    print(f"{output.volume}: {decimal(sum(used.values()))} ({parts})")
    amount = f"{len(spare)} files, {decimal(sum(spare.values()))}"
    print(f"Removed {amount}" if prune else f"No board needs {amount}; --prune removes them")
    return 0
