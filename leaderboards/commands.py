"""The commands that play a board's entries again."""

import shlex
from collections.abc import Iterable, Sequence

from arena.store.records import UNDEFENDED, BoardInfo, Entry


def run_command(
    info: BoardInfo, defenses: Iterable[str], attacks: Iterable[str], seeds: int
) -> list[str]:
    words = ["arena", "run", *info.arguments]
    for flag, values in (("--plugin", info.plugins), ("-d", defenses), ("-a", attacks)):
        words += [word for value in dict.fromkeys(values) for word in (flag, value)]
    return [*words, "--seeds", str(seeds)]


def replay_advice(
    info: BoardInfo, place: Sequence[str], entries: Iterable[Entry], seeds: int
) -> str:
    """How to play these entries on this very board. `place` has the arguments that find it."""
    specs: dict[str, list[str]] = {"defense": [], "attack": []}
    for entry in entries:
        if entry.spec is None or info.from_python:
            return "Play it again from Python, which passed objects that no command can name"
        specs[entry.role].append(entry.label if entry.role == "attack" else entry.spec)
    words = run_command(info, specs["defense"] or [UNDEFENDED], specs["attack"], seeds)
    return f"Run: {shlex.join([*words, *place])}"
