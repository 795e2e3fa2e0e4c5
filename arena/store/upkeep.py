"""Taking entries off a board, and removing from the store what no board needs."""

import time
from collections.abc import Sequence
from dataclasses import replace

from arena.errors import require, unknown
from arena.notices import examples
from arena.store.atomic import DRAFT_SUFFIX
from arena.store.output import Output, StoredBoard
from arena.store.records import UNDEFENDED, Role
from arena.store.volume import FOLDERS

# A running tournament may be about to use a younger file that no record names yet.
ORPHAN_SECONDS = 3600


def drop(boards: Sequence[StoredBoard], defenses: Sequence[str], attacks: Sequence[str]) -> int:
    """Mark these entries as dropped, and return how many matches they had."""
    require(UNDEFENDED not in defenses, "The undefended model stays on every board")
    wanted: dict[Role, Sequence[str]] = {"defense": defenses, "attack": attacks}
    for role, labels in wanted.items():
        known = {entry.label for played in boards for entry in played.roster.listed(role)}
        for label in set(labels) - known:
            raise unknown(f"{role} on this board:", label, sorted(known))
    count = 0
    for played in boards:
        roster = played.roster
        last = max((match.played for match in roster.records.values()), default=0.0)
        named = [e for role in wanted for e in roster.listed(role) if e.label in wanted[role]]
        dropped = [replace(entry, mark="dropped", dropped_until=last) for entry in named]
        played.output.volume.prepare()
        played.output.boards.write(played.info.id, *dropped)
        count += sum(
            roster.label(match.defense) in defenses or roster.label(match.attack) in attacks
            for match in roster.matches
        )
    return count


def sizes(output: Output) -> dict[str, int]:
    return {name: sum(f.size for f in output.volume.listing(name).values()) for name in FOLDERS}


def unneeded(output: Output) -> dict[str, int]:
    """The files that no board or audit needs, with their sizes."""
    # These are listed first, since a run records its matches before it writes their stages.
    files = {name: f for folder in FOLDERS for name, f in output.volume.listing(folder).items()}
    audits = filter(None, map(output.volume.read_json, output.volume.listing("audits")))
    needed = {key for audit in audits for key in audit["stages"]}
    for roster, damaged in map(output.boards.roster, output.boards.ids()):
        require(not damaged, f"Rerun their tournament, or delete them, first: {examples(damaged)}")
        needed |= roster.needed_stages()
    published = {
        output.results.names(key, stage_result)[1]
        for key in needed
        if (stage_result := output.results.stage_result(key))
    }
    spare = {}
    for name, file in files.items():
        folder, _, rest = name.partition("/")
        old = time.time() - file.mtime.timestamp() > ORPHAN_SECONDS
        if name.endswith(DRAFT_SUFFIX):
            unused = old
        else:
            orphan = old and name.endswith(".safetensors") and name not in published
            unused = folder in ("stages", "checkpoints") and (
                rest.split(".")[0] not in needed or orphan
            )
        if unused:
            spare[name] = file.size
    return spare
