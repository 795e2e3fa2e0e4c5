"""The one grammar of values, as SPECs, filters and `--set` write them. Nothing is evaluated."""

import ast
import math
from contextlib import suppress
from typing import Any

from arena.plugins.ranges import Tune

MAX_LENGTH = 4000
UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_WORDS = {"true": True, "false": False, "none": None}


def value_in(node: ast.expr) -> Any:
    """Raises ValueError for what the grammar lacks."""
    match node:
        case ast.Name(word):
            return _WORDS.get(word.lower(), word)
        case ast.Constant(bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Call(ast.Name("tune"), [_, _] as ends, []):
            numbers = tuple(map(value_in, ends))
            if all(type(number) in (int, float) for number in numbers):
                return Tune(numbers)
        case ast.List(items):
            return list(map(value_in, items))
        case ast.Tuple(items):
            return tuple(map(value_in, items))
    raise ValueError("values are numbers, words, strings, true or false, or tune(a, b)")


def parse_value(text: str) -> Any:
    """One value, or else the text itself."""
    with suppress(*UNREADABLE):
        value = value_in(ast.parse(text[:MAX_LENGTH], mode="eval").body)
        return str(text) if isinstance(value, Tune) else value
    return str(text)


def is_plain(value: Any) -> bool:
    """Whether both a SPEC and JSON can hold this value."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def written(value: Any) -> str:
    """A plain value as a SPEC writes it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.isidentifier() and value.lower() not in _WORDS:
        return value
    return repr(value)


def nested_as(kind: type, value: Any) -> Any:
    """Records hold a plugin's tuples as lists. This turns either into the other."""
    is_nested = isinstance(value, list | tuple)
    return kind(nested_as(kind, item) for item in value) if is_nested else value
