"""The model contract: an architecture as a row of blocks, and that row cut in two."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from arena.api.images import Shape


class Model:
    """An architecture. Cut k gives the client the first k blocks."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        """The body, for images with this many channels. Its output is flattened for the head."""
        raise NotImplementedError

    def head(self, features: int, classes: int) -> Sequence[nn.Module]:
        """The layers from the flattened body to the logits. The last one is the classifier."""
        return [nn.Linear(features, classes)]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch to eval mode for the block, then give each submodule its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def fit(self, samples: Tensor) -> None:
        std, mean = torch.std_mean(samples, dim=(0, 2, 3), correction=0)
        # A floor relative to the other channels keeps dead ones quiet at any overall scale.
        floor = 0.01 * std.max()
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(torch.where(floor > 0, std.clamp_min(floor), 1.0).view_as(self.std))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class SplitModel(nn.Module):
    """Images in [0, 1] pass `client`, the cut, `server`, `neck` and `classifier`."""

    def __init__(
        self,
        model: Model,
        cut: int,
        image_shape: Shape,
        classes: int,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__()
        self.image_shape = image_shape
        blocks = list(model.blocks(image_shape[0]))
        self.client = nn.Sequential(Normalize(image_shape[0]), *blocks[:cut])
        self.server = nn.Sequential(*blocks[cut:])
        self.neck = nn.Sequential(nn.Flatten())
        self.to(device)
        *hidden, classifier = model.head(self.feature_count, classes)
        self.neck.extend(nn.Sequential(*hidden))
        self.classifier = classifier
        self.to(device)

    def _shape_after(self, *parts: nn.Module) -> Shape:
        device = next(self.client.buffers()).device
        with evaluating(self), torch.no_grad():
            probe = torch.zeros(2, *self.image_shape, device=device)
            return tuple(nn.Sequential(*parts)(probe).shape[1:])

    @property
    def cut_shape(self) -> Shape:
        """The shape of one image's activations at the cut."""
        return self._shape_after(self.client)

    @property
    def feature_count(self) -> int:
        """The width of what the classifier reads."""
        return self._shape_after(self.client, self.server, self.neck)[0]

    def finish(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The server's side: from activations to features and logits."""
        features = self.neck(self.server(z))
        return features, self.classifier(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.client(x))[1]
