"""`arena check`."""

from pathlib import Path

from arena.cli.options import Attacks, Defenses


def main(file: str, /, *, defense: Defenses = (), attack: Attacks = ()) -> int:
    """Try the plugins of a file in seconds, and say what to fix.

    Args:
        defense: The SPEC of a defense to check in place of the file's defaults; repeatable.
        attack: The same for an attack.
    """
    from arena.api.attack import Attack
    from arena.api.defense import Defense
    from arena.plugins.checks import candidates, faults
    from arena.plugins.importing import load_file

    path = Path(file)
    load_file(path)
    named = [(s, Defense) for s in defense] + [(s, Attack) for s in attack]
    sound = True
    for name, plugin in [pair for spec in named for pair in candidates(*spec)] or candidates(path):
        found = faults(plugin)
        sound &= not found
        print(
            f"{name}: {'FAILED' if found else 'ok'}", *(f"  {fault}" for fault in found), sep="\n"
        )
    return 0 if sound else 1
