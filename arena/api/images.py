"""Labelled images, kept as bytes and turned into floats a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Images:
    """`pixels` is uint8, N×C×H×W; `labels` holds class indices; `attributes` is N×A, boolean."""

    pixels: Tensor
    labels: Tensor
    attributes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        attributes = None if self.attributes is None else self.attributes[index]
        return Images(self.pixels[index], self.labels[index], attributes)

    @property
    def shape(self) -> Shape:
        """Channels, height and width of one image."""
        return tuple(self.pixels.shape[1:])

    def to(self, device: torch.device) -> "Images":
        attributes = None if self.attributes is None else self.attributes.to(device)
        return Images(self.pixels.to(device), self.labels.to(device), attributes)

    def floats(self) -> Tensor:
        """Return all the images, in [0, 1]."""
        return self.pixels.float().div_(255)

    def sample(self, count: int) -> "Images":
        """At most `count` images, drawn without replacement."""
        return self[torch.randperm(len(self), device=self.pixels.device)[:count]]

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images in [0, 1] and their labels, in order."""
        for start in range(0, len(self), size):
            batch = self[start : start + size]
            yield batch.floats(), batch.labels


def to_bytes(images: Tensor) -> Tensor:
    return images.detach().mul(255).round().to(torch.uint8)
