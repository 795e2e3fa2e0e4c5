"""A study: lists for keys that take none, which stand for one protocol per combination."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arena.engine.protocol.keys import kinds_of
from arena.engine.protocol.loading import load_protocol, load_table
from arena.engine.protocol.schema import Protocol, flattened
from arena.engine.protocol.values import understood
from arena.errors import require
from arena.plugins import registry
from arena.plugins.importing import load_file

MAX_BOARDS = 100


@dataclass(frozen=True)
class Variant:
    protocol: Protocol
    settings: dict[str, Any]
    """The overrides that select it."""
    varied: dict[str, Any]
    """Its value of each key that the study varies."""


def read_variants(
    source: str | Path, settings: Mapping[str, Any], plugins: Sequence[str | Path] = ()
) -> list[Variant]:
    """A protocol, or each of a study's, with the plugin files loaded."""
    files = load_table(source, _understood(settings, {}, only="plugins")).get("plugins")
    for path in (*(files if isinstance(files, list) else ()), *plugins):
        if isinstance(path, str | Path):
            load_file(Path(path).expanduser())
    # What a model's parameter takes depends on which model is named.
    shadowed = registry.shadowed()
    named = load_table(source, _understood(settings, {}), shadowed)
    settings = _understood(settings, named)
    table = load_table(source, settings, shadowed)
    axes = {key: value for key, value in flattened(table) if _is_axis(key, value, table)}
    for key, values in axes.items():
        require(bool(values), f"{key} is an empty list; give it a value for each board")
    count = math.prod(map(len, axes.values()))
    require(count <= MAX_BOARDS, f"This study has {count:,} boards; the limit is {MAX_BOARDS}")
    variants = []
    for values in itertools.product(*axes.values()):
        varied = dict(zip(axes, values, strict=True))
        own = {key: value for key, value in settings.items() if key not in varied} | varied
        if "training.min_steps" in own:  # It goes last, since setting the epochs clears it.
            own["training.min_steps"] = own.pop("training.min_steps")
        variants.append(Variant(load_protocol(source, own, shadowed), own, varied))
    return variants


def _understood(
    settings: Mapping[str, Any], table: Mapping[str, Any], only: str | None = None
) -> dict[str, Any]:
    return {
        key: understood(key, value, kinds_of(key, table))
        for key, value in settings.items()
        if only in (None, key)
    }


def _is_axis(key: str, value: Any, table: Mapping[str, Any]) -> bool:
    if not isinstance(value, list) or object in (kinds := kinds_of(key, table)):
        return False
    if list in kinds:
        is_ours = not key.startswith(("defaults.", "model."))
        return is_ours and bool(value) and all(isinstance(item, list) for item in value)
    return True
