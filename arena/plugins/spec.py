"""SPECs such as `bottleneck(channels=[4, 8]) + laplace`. They are parsed, never evaluated."""

import ast
import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from arena.errors import InputError, require, unknown
from arena.plugins.literals import MAX_LENGTH, UNREADABLE, value_in
from arena.plugins.registry import KINDS, registered

MAX_SWEEP = 10_000
_FLAGS = {"defense": "-d", "attack": "-a"}
_ONE_EACH = "give each entry its own flag, as in -d laplace -d dropout, or add defenses up with +"

Term = tuple[str, dict[str, Any]]


def expand(spec: str, names: Collection[str], what: str) -> Iterator[list[Term]]:
    """Each combination of the swept values, as the terms of one sum."""
    terms = _parse(spec, names, what)
    axes = [
        [(index, key, item) for item in (value if isinstance(value, list) else [value])]
        for index, (_, arguments) in enumerate(terms)
        for key, value in arguments.items()
    ]
    size = math.prod(map(len, axes))
    require(size > 0, f"{spec!r} sweeps over an empty list")
    require(size <= MAX_SWEEP, f"A sweep has {size:,} entries; the limit is {MAX_SWEEP:,}")
    for choice in itertools.product(*axes):
        yield [
            (name, {key: item for owner, key, item in choice if owner == index})
            for index, (name, _) in enumerate(terms)
        ]


def _parse(spec: str, names: Collection[str], what: str) -> list[Term]:
    require(len(spec) <= MAX_LENGTH, f"A SPEC may have at most {MAX_LENGTH} characters")
    # Names are matched against the registry, so they may hold any character.
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    terms, rest = [], spec.strip()
    while True:
        match = re.match(rf"({known})\s*(?=$|[(+])", rest)
        if match is None:
            raise _unknown_name(what, re.split(r"[(+]", rest)[0].strip(), names)
        arguments, rest = _take_arguments(rest[match.end() :], spec)
        terms.append((match[1], arguments))
        if not rest:
            return terms
        require(rest[0] != ",", f"Cannot read {spec!r}: {_ONE_EACH}")
        require(rest[0] == "+", f"Cannot read {spec!r}: expected + before {rest!r}")
        rest = rest[1:].strip()


def _unknown_name(what: str, name: str, names: Collection[str]) -> InputError:
    if re.split(r"[,\s]", name)[0] in names:
        return InputError(f"Cannot read {name!r}: {_ONE_EACH}")
    for kind, word in KINDS.items():
        if name in registered(kind) and word in _FLAGS:
            return InputError(f"{name} is no {what}. Name this {word} with {_FLAGS[word]} {name}")
    return unknown(what, name, names)


def _take_arguments(text: str, spec: str) -> tuple[dict[str, Any], str]:
    if not text.startswith("("):
        return {}, text
    for closing in re.finditer(r"\)", text):
        try:
            call = ast.parse("f" + text[: closing.end()], mode="eval").body
        except UNREADABLE:
            continue
        if not isinstance(call, ast.Call) or call.args:
            break
        try:
            arguments = {word.arg: value_in(word.value) for word in call.keywords if word.arg}
        except ValueError as error:
            raise InputError(f"Cannot read {spec!r}: {error}") from error
        require(len(arguments) == len(call.keywords), f"{spec!r} must name each parameter once")
        return arguments, text[closing.end() :].strip()
    raise InputError(f"Cannot read {spec!r}: write name(key=value, ...), with [a, b] for a sweep")
