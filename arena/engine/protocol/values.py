"""Reading the value of a `--set`, in the light of what its key takes, and writing one."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from arena.errors import require
from arena.plugins.literals import parse_value

_FREE_TEXT = ("name", "note")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|.""", re.DOTALL)


class Bare(str):
    """Text that was typed without quotes, and may stand for another value."""


def parse_override(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else bare text; `none` restores the default."""
    key, equals, value = (part.strip() for part in text.partition("="))
    require(bool(key and equals), f"Write --set KEY=VALUE, as in training.epochs=5, not {text!r}")
    return key, _parsed(value)


def _parsed(text: str) -> Any:
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    return None if text == "none" else Bare(text)


def understood(key: str, value: Any, kinds: Collection[type]) -> Any:
    """Bare text stays text where the key takes text. Elsewhere it is read as in a SPEC."""
    if not isinstance(value, Bare):
        return value
    if key in _FREE_TEXT or object in kinds:
        return str(value)
    if value[:1] + value[-1:] == "[]" and not (str in kinds and _is_path(value)):
        return _list(value, kinds, nested=list in kinds)
    one = _scalar(value, kinds)
    return [one] if list in kinds and isinstance(one, str) else one


def _list(text: str, kinds: Collection[type], nested: bool) -> list[Any]:
    return [
        _list(item, kinds, False)
        if nested and item[0] + item[-1] == "[]"
        else _scalar(_parsed(item), kinds)
        for item in _items(text[1:-1])
    ]


def _scalar(value: Any, kinds: Collection[type]) -> Any:
    if not isinstance(value, Bare):
        return value
    return str(value) if str in kinds and int not in kinds else parse_value(value)


def _is_path(text: str) -> bool:
    with suppress(OSError):
        return Path(text).exists()
    return False


def _items(text: str) -> Iterator[str]:
    """Split at the commas that no bracket or quote encloses."""
    depth, item = 0, ""
    for token in (*_TOKEN.findall(text), ","):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth <= 0:
            yield from [item.strip()] if item.strip() else []
            item = ""
        else:
            item += token
    yield from [item] if item else []


def as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
