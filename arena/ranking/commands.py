"""This module writes the commands that play a board's entries again."""

import shlex
from collections.abc import Iterable, Sequence

from arena.store.records import UNDEFENDED, BoardInfo, Entry

FROM_PYTHON = "from Python, which passed objects that no command can name"


def spec_of(entry: Entry, info: BoardInfo) -> str:
    """Write the entry's SPEC. A later run may have changed the defaults, so it overrides them."""
    specs = []
    for part in entry.parts:
        defaults = info.protocol.get("defaults", {}).get(part.name, {})
        keys = {*(part.given or ()), *defaults} & part.parameters.keys()
        same = {key for key in defaults.keys() & keys if defaults[key] == part.parameters[key]}
        specs.append(part.spec([key for key in keys - same if not part.is_object(key)]))
    return "+".join(specs)


def run_command(info: BoardInfo, entries: Iterable[Entry], seeds: int) -> list[str] | None:
    """Return the command's words, or None if no command can play these entries."""
    specs: dict[str, list[str]] = {"defense": [], "attack": []}
    for entry in entries:
        if entry.spec is None or info.from_python:
            return None
        specs[entry.role].append(spec_of(entry, info))
    lists = {
        "--plugin": info.plugins,
        "-d": specs["defense"] or [UNDEFENDED],
        "-a": specs["attack"],
    }
    words = ["arena", "run", *info.arguments]
    for flag, values in lists.items():
        words += [word for value in dict.fromkeys(values) for word in (flag, value)]
    return [*words, "--seeds", str(seeds)]


def replay_advice(
    info: BoardInfo, place: Sequence[str], entries: Iterable[Entry], seeds: int
) -> str:
    """Say how to play these entries on this board. `place` has the arguments that find it."""
    words = run_command(info, entries, seeds)
    return f"Run: {shlex.join([*words, *place])}" if words else f"Play it again {FROM_PYTHON}"
