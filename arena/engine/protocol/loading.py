"""Reading a protocol from a preset or a file, with overrides."""

import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from arena.engine.protocol.schema import Protocol, flattened
from arena.errors import InputError, require, unknown

PRESETS = Path(__file__).parents[2] / "presets"
MAX_FILE_BYTES = 2**20
MAYBE_PATHS = (("data", "name"), ("data", "source_data"), ("classes", "public_data"))


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_table(
    source: str | Path,
    overrides: Mapping[str, Any] | None = None,
    shadowed: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`shadowed` gives the other name of each built-in whose own a user's plugin has taken."""
    table = _read(source, Path(), (), shadowed or {})
    for key, value in (overrides or {}).items():
        for word in reversed(key.split(".")):
            value = {word: value}
        table = _merged(table, value)
    return table


def load_protocol(
    source: str | Path,
    overrides: Mapping[str, Any] | None = None,
    shadowed: Mapping[str, str] | None = None,
) -> Protocol:
    try:
        protocol = Protocol.model_validate(load_table(source, overrides, shadowed))
    except ValidationError as error:
        raise InputError(_explain(error)) from error
    # A model or data set that the protocol does not name is the built-in one.
    classes = protocol.classes
    sections: list[Any] = [protocol.data, protocol.model, classes.evaluator, *classes.extra_models]
    unnamed = [section for section in sections if "name" not in section.model_fields_set]
    for section in unnamed + [classes.evaluator] * ("evaluator" not in classes.model_fields_set):
        section.name = (shadowed or {}).get(section.name, section.name)
    return protocol


def _read(
    source: str | Path, folder: Path, above: tuple[Path, ...], shadowed: Mapping[str, str]
) -> dict[str, Any]:
    is_preset = source in preset_names()
    path = PRESETS / f"{source}.toml" if is_preset else folder / Path(source).expanduser()
    if not path.is_file():
        raise unknown("preset or protocol file", str(source), preset_names())
    require(path.resolve() not in above, f"{path} extends itself")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 MiB, the limit")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    table.setdefault("name", path.stem)
    if is_preset:
        _keep_built_ins(table, shadowed)
    else:
        _anchor_paths(table, path.parent.absolute())
    if (base := table.pop("extends", None)) is None:
        return table
    return _merged(_read(str(base), path.parent, (*above, path.resolve()), shadowed), table)


def _keep_built_ins(preset: dict[str, Any], shadowed: Mapping[str, str]) -> None:
    def respelt(spec: str) -> str:
        return re.sub(r"(?<![^+])\w+", lambda name: shadowed.get(name[0], name[0]), spec)

    for key in preset.keys() & {"defenses", "attacks"}:
        preset[key] = list(map(respelt, preset[key]))
    preset["defaults"] = {respelt(name): own for name, own in preset.get("defaults", {}).items()}
    classes = preset.get("classes", {})
    models = [
        preset.get("model", {}),
        classes.get("evaluator", {}),
        *classes.get("extra_models", ()),
    ]
    for section in (preset.get("data", {}), classes, *models):
        for key in section.keys() & {"name", "source_data", "public_data"}:
            section[key] = shadowed.get(section[key], section[key])


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Make paths relative to the file. Values of the wrong type are left for the schema."""
    from arena.api.dataset import Dataset
    from arena.plugins.registry import registered

    def anchored(value: Any, may_be_named: bool = False) -> Any:
        if isinstance(value, list):
            return [anchored(item, may_be_named) for item in value]
        if not isinstance(value, str) or "://" in value:
            return value
        path = folder / Path(value.replace("\\", "/")).expanduser()
        # A bare word that names nothing here may be a data set of a plugin yet to be loaded.
        is_path = path.exists() or not value.replace("-", "_").isidentifier()
        is_name = may_be_named and (value in registered(Dataset) or not is_path)
        return value if is_name else str(path)

    for key in table.keys() & {"plugins", "store"}:
        table[key] = anchored(table[key])
    for section, key in (*MAYBE_PATHS, ("data", "root")):
        if isinstance(table.get(section), dict) and key in table[section]:
            table[section][key] = anchored(table[section][key], may_be_named=key != "root")


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if str(changes.get("name")).startswith("timm/"):
        merged.pop("width", None)  # It was meant for the built-in model that this one replaces.
    if changes.get("epochs") is not None:
        merged.pop("min_steps", None)  # It was meant for the epochs that these replace.
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            old = merged.get(key)
            merged[key] = _merged(old if isinstance(old, dict) else {}, value)
        else:
            merged[key] = list(value) if isinstance(value, tuple) else value
    return merged


def _unknown_key(key: str, siblings: Iterable[str]) -> str:
    prefix, dot, word = key.rpartition(".")
    every = (name for name, _ in flattened(Protocol().model_dump()))
    if meant := [name for name in every if name.rpartition(".")[2] == word]:
        return f"Unknown key {key!r}. Did you mean {' or '.join(map(repr, meant))}?"
    return str(unknown("key", key, (prefix + dot + name for name in siblings)))


def _explain(error: ValidationError) -> str:
    problems: dict[str, list[str]] = {}
    for problem in error.errors():
        section: Any = Protocol
        path: list[str] = []
        fields: Mapping[str, Any] = {}
        for word in problem["loc"]:
            if (
                isinstance(word, str)
                and isinstance(section, type)
                and issubclass(section, BaseModel)
            ):
                path.append(word)
                fields = section.model_fields
                section = fields[word].annotation if word in fields else None
            elif isinstance(word, int) or typing.get_origin(section) is dict:
                path.append(str(word))
                section = (typing.get_args(section) or [None])[-1]
        key = ".".join(path)
        if problem["type"] == "extra_forbidden":
            problems[_unknown_key(key, fields)] = []
        else:
            message = problem["msg"].removeprefix("Input ")
            problems.setdefault(f"{key} = {problem['input']!r}:", []).append(message)
    return "\n".join(f"{head} {', or '.join(rest)}".strip() for head, rest in problems.items())
