"""Finding the model to audit, and making a frozen copy of it that takes the images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from arena.api.images import Images
from arena.auditing.model.preprocessing import batch_function
from arena.auditing.model.probing import probed
from arena.auditing.model.subject import Subject
from arena.auditing.model.weights import load_weights, weights_for
from arena.data.pixels import with_channels
from arena.errors import InputError, explain
from arena.models.copying import guarded, private_copy
from arena.models.pretrained import whole_network
from arena.plugins.importing import function_named
from arena.plugins.registry import PRETRAINED_PREFIX
from arena.seeding import stream

PROBE_IMAGES = 8


def model_named(name: str, weights: str | Path | None) -> tuple[Any, Any]:
    """Build the model, and return it with the preprocessing that comes with it, if any."""
    if name.startswith(PRETRAINED_PREFIX) and ":" not in name:
        try:
            network, preprocess = whole_network(name, download=weights is None)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        if weights is not None:
            _fit_head(network, Path(weights).expanduser())
        return network, preprocess
    build = function_named(name)
    try:
        return build(), None
    except Exception as error:
        raise InputError(f"Cannot build the model: {explain(error)}") from error


def _fit_head(network: Any, weights: Path) -> None:
    """Fine-tuned weights have their own number of classes, or no head at all."""
    names, saved = network.pretrained_cfg.get("classifier") or (), weights_for(network, weights)
    if not names:
        return
    classes = len(saved.get(f"{names if isinstance(names, str) else names[0]}.weight", ()))
    if classes != network.num_classes:
        with stream("pretrained"):
            network.reset_classifier(classes)


def frozen_copy(model: nn.Module, weights: str | Path | None, device: torch.device) -> nn.Module:
    """The audit runs on a copy, so the user's model keeps its mode, device and gradients."""
    twin = private_copy(model)
    if weights is not None:
        load_weights(twin, Path(weights).expanduser())
    twin.to(device).float().eval()
    return twin


def subject_of(
    model: nn.Module,
    original: nn.Module,
    preprocess: Callable[..., Any],
    images: Images,
    device: torch.device,
) -> Subject:
    """Grey images are also offered as RGB, which is what most models want."""
    failures = []
    for channels in (images.shape[0], *([3] if images.shape[0] == 1 else [])):
        probe = with_channels(images.pixels[:PROBE_IMAGES], channels).to(device) / 255
        try:
            function = batch_function(preprocess, probe)
            given = probed(function, probe[:2].clone())
            with guarded(original):
                probed(model, given)
            subject = Subject(model, function, probe)
        except InputError:
            raise
        except Exception as error:
            failures.append(explain(error))
        else:
            model.requires_grad_(False)  # Only now have lazy layers their weights.
            return subject
    raise InputError(
        f"The model cannot take images of {'×'.join(map(str, images.shape))}; set their size or "
        f"channels, or give a preprocess function. {failures[-1]}"
    )
