"""What an audit's attackers see when they ask who or what, and draw no picture."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LinkageView:
    """A curious server that holds a gallery, and asks which of its images each message matches."""

    activations: Tensor
    gallery: Tensor
    """Altered copies of the private images, or other images of the same people, in random order.

    `run` returns a row of scores for each message, with a column for each of these.
    """
    auxiliary: Tensor
    alter: Callable[[Tensor], Tensor]
    """Alters images at random in the way that the copies were, for the attack to rehearse on."""
    encode: Callable[[Tensor], Tensor]
    client: Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class AttributeView:
    """A curious server that has labelled images, and asks what labels each message has."""

    activations: Tensor
    auxiliary: Tensor
    auxiliary_labels: Tensor
    """Whole numbers, with a column for each question. `run` returns such a row for each message."""
    encode: Callable[[Tensor], Tensor]
    client: Callable[[Tensor], Tensor]
