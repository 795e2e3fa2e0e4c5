"""The commands that play a board's entries again."""

import re
import shlex
from collections.abc import Iterable, Sequence

from arena.ranking.literals import value_of
from arena.store.records import UNDEFENDED, BoardInfo, Entry

FROM_PYTHON = "from Python, which passed objects that no command can name"


def spec_of(entry: Entry, info: BoardInfo) -> str:
    """Its label; or its parameters too, if a later run has changed the protocol's defaults."""
    families, defaults = entry.family.split("+"), info.protocol.get("defaults", {})
    shown, given = (set(re.findall(r"(\w+)=", text or "")) for text in (entry.label, entry.spec))
    terms, differs = [], False
    for family in families:
        prefix, today = f"{family}." * (len(families) > 1), defaults.get(family, {})
        own = {k[len(prefix) :]: v for k, v in entry.parameters.items() if k.startswith(prefix)}
        wanted = {key: text for key, text in own.items() if key in given or key in today}
        differs |= any(
            key not in today or today[key] != value_of(text)
            for key, text in wanted.items()
            if key not in shown or (len(families) > 1 and f"{key}={text}" not in entry.label)
        )
        arguments = ", ".join(f"{key}={text}" for key, text in wanted.items())
        terms.append(f"{family}({arguments})" if arguments else family)
    return "+".join(terms) if differs else entry.label


def run_command(info: BoardInfo, entries: Iterable[Entry], seeds: int) -> list[str] | None:
    """None if no command can play them."""
    specs: dict[str, list[str]] = {"defense": [], "attack": []}
    for entry in entries:
        if entry.spec is None or info.from_python:
            return None
        specs[entry.role].append(entry.label if entry.role == "attack" else spec_of(entry, info))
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
    """How to play these entries on this very board. `place` has the arguments that find it."""
    words = run_command(info, entries, seeds)
    return f"Run: {shlex.join([*words, *place])}" if words else f"Play it again {FROM_PYTHON}"
