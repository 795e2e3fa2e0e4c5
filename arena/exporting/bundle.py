"""The files that `arena export` writes for one row."""

import functools
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch
from safetensors.torch import save

from arena.engine.protocol.loading import MAYBE_PATHS
from arena.errors import InputError, StageError
from arena.exporting.programs import program
from arena.exporting.rebuilding import DefendedModel, rebuild
from arena.exporting.stored_row import StoredRow
from arena.leaderboards.tables.formats import as_csv
from arena.seeding import stream
from arena.store.codec import unpack
from arena.store.folder import Folder
from arena.store.records import UNDEFENDED

_SIDES = ("model", "client", "server")
_OF_IMAGES = ("reconstructions.npz", "scores.csv")


def export(stored: StoredRow, seed: int, folder: Folder) -> dict[str, str | None]:
    """Write what can be written. Returns each file's name, and why it is missing if it is."""
    stored.match(seed)
    model = functools.cache(lambda: rebuild(stored, seed))
    writers: dict[str, Callable[[], bytes]] = {
        "model.safetensors": lambda: save(unpack(stored.training(seed))["final"]["weights"]),
        **{f"{side}.pt2": functools.partial(_program, model, side) for side in _SIDES},
        "reconstructions.npz": lambda: npz(stored.reconstructions()),
        "scores.csv": lambda: as_csv(stored.per_image()).encode(),
        "protocol.toml": lambda: _protocol(stored).encode(),
        "row.json": lambda: json.dumps(_record(stored, seed), indent=2).encode(),
    }
    wanted = [name for name in writers if stored.has_images or name not in _OF_IMAGES]
    folder.claim(wanted)
    files, reasons = {}, dict[str, str | None].fromkeys(wanted)
    for name in wanted:
        try:
            with stream("export"):
                files[name] = writers[name]()
        except (InputError, StageError) as error:
            reasons[name] = str(error)
    # What is left of an earlier export would pass for this one's.
    folder.write(files, replacing=list(writers))
    return reasons


def _program(build: Callable[[], DefendedModel], side: str) -> bytes:
    model = build()

    def inputs(count: int) -> torch.Tensor:
        images = torch.rand(count, *model.image_shape)
        return model.client(images) if side == "server" else images

    return program(model if side == "model" else model.get_submodule(side), inputs)


def npz(arrays: dict[str, Any]) -> bytes:
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _protocol(stored: StoredRow) -> str:
    """Every key written out, so that no later change to a preset alters it."""
    info, standing = stored.played.info, stored.standing
    attacks = [standing.roster.entries[version] for version, _ in standing.opponents]
    table: dict[str, Any] = _without_none(info.protocol) | {
        "defenses": [standing.entry.spec or standing.name] * (standing.name != UNDEFENDED),
        "attacks": list(dict.fromkeys(attack.label for attack in attacks)),
        "plugins": info.plugin_files,
        "seeds": 1 + standing.seeds[-1],
    }
    for section, key in MAYBE_PATHS:
        if key in table[section] and (path := Path(info.folder, table[section][key])).exists():
            table[section][key] = str(path.absolute())  # A file's paths start from the file.
    comment = f"arena run protocol.toml plays this row of board {info.id} again."
    if info.from_python or any(entry.spec is None for entry in (standing.entry, *attacks)):
        comment = "Objects were passed from Python. Pass them to arena.tournament with this file."
    return f"# {comment}\n{tomli_w.dumps(table)}"


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has no value for it."""
    kept = {key: value for key, value in table.items() if value is not None}
    return {key: _without_none(v) if isinstance(v, dict) else v for key, v in kept.items()}


def _record(stored: StoredRow, seed: int) -> dict[str, Any]:
    info, entry = stored.played.info, stored.standing.entry
    stage_result = stored.played.output.results.stage_result(stored.match(seed).stages[1])
    return {
        "board": info.id,
        "track": stored.board.track.name,
        "row": stored.row,
        "model_seed": seed,
        "classes": info.class_names,
        "source_hashes": entry.code,
        "versions": info.versions,
        "machine": stage_result and stage_result.machine,
    }
