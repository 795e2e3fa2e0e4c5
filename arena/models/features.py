"""The features of a classifier whose layers the arena does not know."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

from torch import Tensor, nn


def features_and_scores(
    classify: Callable[[Tensor], Tensor], layers: Iterable[nn.Module], x: Tensor
) -> tuple[Tensor, Tensor]:
    """The features are what the last linear layer to run reads, or else the scores."""
    read: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, z: read.extend(z)))
        scores = classify(x)
    return read[-1].flatten(1) if read and len(read[-1]) == len(x) else scores, scores
