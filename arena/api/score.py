"""The score contract."""

from typing import ClassVar, Literal

from torch import Tensor


class Score:
    """Subclass as a dataclass. The first line of the docstring tells readers what it means."""

    private: ClassVar[Literal["higher", "lower"]] = "higher"
    """Which way is more private."""
    heading: ClassVar[str] = ""
    """For tables, in place of the score's name."""
    digits: ClassVar[int] = 4

    def adjust(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        """Return the reconstructions as they are to be measured, and shown if this score ranks."""
        return reconstructions

    def measure(self, reconstructions: Tensor, originals: Tensor) -> Tensor:
        """Return one value per image. Both batches are N×C×H×W, in [0, 1]."""
        raise NotImplementedError

    def summarise(self, values: Tensor, originals: Tensor) -> float:
        """Return the one number that stands for these images' values."""
        return values.double().mean().item()
