"""Telling from a name whether a folder or an array is for training or for testing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from arena.notices import examples, notice

_PART = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)"
    r"|test(?:ing)?|val(?:id|idate|idation)?|eval(?:uation)?|dev|holdout|heldout)"
    r"(?:set|split|data|dataset|images)?"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# On its own, each of these may as well name a vehicle, a verdict or a person.
_EVERYDAY = ("train", "valid", "dev")


@dataclass(frozen=True)
class PartName:
    held_out: bool
    rest: str
    """These are the name's other words: "seg" in `seg_train`, and none in `val2017`."""
    certain: bool
    """A name is certain if it can mean nothing but a split."""


def part_name(name: str) -> PartName | None:
    words = [word.lower() for word in _WORD.findall(name)]
    if match := _PART.fullmatch("".join(words)):
        return PartName(not match["train"], "", name.lower() not in _EVERYDAY)
    for index, word in enumerate(words):
        if match := _PART.fullmatch(word):
            return PartName(not match["train"], " ".join(words[:index] + words[index + 1 :]), False)
    return None


def named_splits(source: Any) -> list[tuple[Any, bool]]:
    """List the splits of a dict, the training ones first, and say whether each is held out."""
    if not isinstance(source, Mapping):
        return []
    names = {key: name for key in source if (name := part_name(str(key))) and not name.rest}
    if names and (unused := [key for key in source if key not in names]):
        notice(f"These are not used, since they are not named train or test: {examples(unused)}")
    has_training = not all(name.held_out for name in names.values())
    order = sorted(names, key=lambda key: (names[key].held_out, "test" in str(key), str(key)))
    return [(source[key], has_training and names[key].held_out) for key in order]
