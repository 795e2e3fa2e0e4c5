"""What kinds of value each key of a protocol takes, those of its plugins included."""

import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel

from arena.api.model import Model
from arena.engine.protocol.schema import ModelSection, Protocol
from arena.errors import InputError
from arena.plugins import registry
from arena.plugins.entrants import configurable


def kinds_of(key: str, table: Mapping[str, Any]) -> set[type]:
    """The types that a key takes, such as {int}. An unknown or untyped key gives {object}."""
    words = key.split(".")
    if words[0] == "defaults" and len(words) > 2:
        return _of_parameter(configurable().get(".".join(words[1:-1])), words[-1])
    section: Any = Protocol
    for word in words:
        if not (isinstance(section, type) and issubclass(section, BaseModel)):
            return {object}
        if word not in section.model_fields:
            return _of_model(table, word) if section is ModelSection else {object}
        section = section.model_fields[word].annotation
        if isinstance(table.get(word), Mapping):
            table = table[word]
    return _kinds(section)


def _of_model(table: Mapping[str, Any], parameter: str) -> set[type]:
    name = table.get("name", ModelSection().name)
    with suppress(InputError, IndexError):
        first = name[0] if isinstance(name, list) else name
        return _of_parameter(registry.lookup(Model, str(first)), parameter)
    return {object}


def _of_parameter(plugin: type | None, name: str) -> set[type]:
    with suppress(NameError, KeyError, TypeError):
        return _kinds(typing.get_type_hints(plugin)[name])
    return {object}


def _kinds(annotation: Any) -> set[type]:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _kinds(arguments[0])
    if origin is Literal:
        return set(map(type, arguments))
    if origin in (typing.Union, types.UnionType):
        return {kind for argument in arguments for kind in _kinds(argument)}
    if origin in (list, Sequence):
        return {list} | (_kinds(arguments[0]) - {object} if arguments else set())
    return {origin if isinstance(origin, type) and origin is not Any else object}
