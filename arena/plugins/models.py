"""Building the models that a protocol names, and checking that they fit the images."""

from collections.abc import Mapping
from typing import Any

from arena.api.images import Shape
from arena.api.model import Model, SplitModel
from arena.errors import InputError, explain, unknown
from arena.plugins import registry
from arena.plugins.entrants import instantiate
from arena.plugins.identity import label


def model_from(name: str, parameters: Mapping[str, Any] | None) -> Model:
    return instantiate(registry.lookup(Model, name), parameters or {})


def check_cut(model: Model, cut: int, shape: Shape, classes: int) -> None:
    try:
        cuts = range(1, len(model.blocks(shape[0])))
        if cut in cuts:
            SplitModel(model, cut, shape, classes)
    except Exception as error:
        raise InputError(f"{label(model)} cannot take {shape} images: {explain(error)}") from error
    if cut not in cuts:
        raise unknown(f"cut of {label(model)}:", cut, cuts)
