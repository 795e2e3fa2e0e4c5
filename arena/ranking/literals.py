"""From a parameter as a SPEC writes it to its value."""

import ast
import json
from contextlib import suppress
from typing import Any

_WORDS = {"true": "True", "false": "False"}


def value_of(text: str) -> Any:
    """As JSON has it. A word, or what no SPEC can give, stays text."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(_WORDS.get(text, text)), allow_nan=False))
    return text
