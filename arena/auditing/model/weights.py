"""Loading a user's weights strictly, and without unpickling objects."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from arena.errors import InputError, require
from arena.notices import examples

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def weights_for(model: nn.Module, path: Path) -> Mapping[str, Any]:
    """Read a state dict, and remove the prefix that a wrapper gave every name."""
    require(path.is_file(), f"There is no weights file {path}")
    saved: Any
    try:
        if path.suffix.lower() == ".safetensors":
            saved = load_file(path)
        else:
            with torch.serialization.safe_globals([Namespace]):  # timm saves its options in one.
                saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises almost anything on a file that is not its own.
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}): it is damaged, or it holds objects, "
            "which are never unpickled. Save model.state_dict(), or use safetensors"
        ) from error
    if isinstance(saved, Mapping):  # A training checkpoint keeps the weights under one key.
        saved = next((saved[k] for k in _WRAPPERS if isinstance(saved.get(k), Mapping)), saved)
    require(
        isinstance(saved, Mapping) and all(isinstance(key, str) for key in saved),
        f"{path} does not hold a state dict",
    )
    expected, state = model.state_dict(), dict(saved)
    if not any("_orig_mod." in key for key in expected):  # torch.compile leaves it at any depth.
        state = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
    inner = state
    # DataParallel and Lightning's modules put one name before all others.
    while not inner.keys() & expected.keys() and len({k.partition(".")[0] for k in inner}) == 1:
        if "" in (inner := {key.partition(".")[2]: value for key, value in inner.items()}):
            break
    return inner if inner.keys() & expected.keys() else state


def load_weights(model: nn.Module, path: Path) -> None:
    saved, expected = weights_for(model, path), model.state_dict()
    try:
        model.load_state_dict(saved, strict=True)
    except RuntimeError as error:
        faults = {
            "missing": [key for key in expected if key not in saved],
            "unexpected": [key for key in saved if key not in expected],
            "wrong shape": [
                key
                for key, value in expected.items()
                if key in saved
                and isinstance(value, Tensor)
                and getattr(saved[key], "shape", None) != value.shape
            ],
        }
        listed = "; ".join(f"{fault}: {examples(keys)}" for fault, keys in faults.items() if keys)
        raise InputError(f"{path} does not fit the model. {listed or error}") from error
