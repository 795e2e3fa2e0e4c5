"""A network that corrects a linear guess in rounds. Each round reads how the last guess encodes."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from arena.toolkit.cells import Cells
from arena.toolkit.feedback import Feedback, unit
from arena.toolkit.ridge import LinearDecoder
from arena.training.deployment import CPU_PIXELS, GPU_PIXELS

_CELL, _LARGE_CELL, _LARGE_IMAGE = 4, 8, 128
_LIFT_WIDTH, _MAX_LIFT, _MAX_LIFT_INPUTS = 128, 4, 4608
_BLOCKS, _POLISH_WIDTH = 2, 16
_PIXEL_GAIN = 4.0  # Pixels vary by about a quarter, and the other inputs by one.


class Progress(NamedTuple):
    """Some activations, with what one round hands to the next."""

    z: Tensor
    guesses: Tensor
    memory: Tensor


def _block(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.GELU(), nn.Conv2d(width, width, 3, padding=1)),
        *(nn.GELU(), nn.Conv2d(width, width, 3, padding=1)),
    )


class _Polish(nn.Module):
    """Corrects single pixels, so that an edge is treated alike at every place in a cell."""

    def __init__(self, colours: int) -> None:
        super().__init__()
        self.think = nn.Sequential(
            *(nn.Conv2d(colours, _POLISH_WIDTH, 3, padding=1), nn.GELU()),
            *(nn.Conv2d(_POLISH_WIDTH, _POLISH_WIDTH, 3, padding=1), nn.GELU()),
        )
        self.draw = _silent(nn.Conv2d(_POLISH_WIDTH, colours, 3, padding=1))

    def forward(self, guess: Tensor) -> Tensor:
        pixels = (_PIXEL_GAIN * (guess - 0.5)).contiguous(memory_format=torch.channels_last)
        correction: Tensor = self.draw(self.think(pixels))
        return correction


def _silent(layer: nn.Conv2d) -> nn.Conv2d:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class RoundDecoder(nn.Module):
    """The network works at the cut's resolution, or on a finer grid where the cut is very coarse.

    All rounds share its weights, so one batch can hold images in different rounds. Corrections
    start at zero, and are measured in units of `start_error`, the linear guess's RMSE.
    """

    def __init__(
        self,
        start: LinearDecoder,
        start_error: float,
        feedback: Feedback | None,
        rounds: int,
        width: int,
    ) -> None:
        super().__init__()
        self.start, self.start_error, self.feedback = start, start_error, feedback
        self.rounds = rounds
        self.cells = _working_cells(start.cells)
        self.on_cut = self.cells is start.cells
        channels, pixels = start.standardise.channels, self.cells.channels
        self.stem = None if self.on_cut else self._stem(channels, width)
        self.position = nn.Parameter(torch.zeros(1, width, *self.cells.grid))
        # Each round has a bias of its own, a gain for its correction, and a stride along the slope.
        self.by_round = nn.Parameter(torch.zeros(rounds, width + 2, 1, 1))
        inputs = (pixels + channels * self.on_cut) * (2 if feedback else 1)
        self.read = nn.Conv2d(width + inputs, width, 1)
        self.blocks = nn.ModuleList(_block(width) for _ in range(_BLOCKS))
        self.draw = _silent(nn.Conv2d(width, pixels, 1))
        self.polish = _Polish(self.cells.colours)

    def _stem(self, channels: int, width: int) -> nn.Module | None:
        reach, cut = self.start.reach, self.start.cells.grid
        if channels * reach**2 > _MAX_LIFT_INPUTS:  # A stem would be too large.
            return None
        lift = min(_MAX_LIFT, math.ceil(max(self.cells.grid) / max(cut)))
        return nn.Sequential(
            nn.Conv2d(channels, _LIFT_WIDTH, reach, padding=reach // 2),
            nn.GELU(),
            nn.Conv2d(_LIFT_WIDTH, width * lift**2, 1),
            nn.PixelShuffle(lift),
            nn.Upsample(self.cells.grid, mode="bilinear"),
        )

    def hidden_kernels(self) -> list[Tensor]:
        return [
            layer.weight
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Conv2d) and not name.endswith("draw")
        ]

    @torch.no_grad()
    def begin(self, z: Tensor) -> Progress:
        memory = z.new_zeros(len(z), *self.cells.grid, self.position.shape[1]).permute(0, 3, 1, 2)
        return Progress(z, self.start(z), memory)

    def forward(self, progress: Progress, rounds: Tensor) -> Progress:
        """Play one round. `rounds` says which one, for each image or for all of them."""
        z, guesses, memory = progress
        guesses = guesses.clamp(0, 1)
        bias, gain, stride = self.by_round[rounds].split([memory.shape[1], 1, 1], 1)
        standard = self.start.standardise(z)
        inputs = [memory, self.cells.split(_PIXEL_GAIN * (guesses - 0.5))]
        inputs += [standard] * self.on_cut
        if self.feedback:
            miss, slope = self.feedback(z, guesses)
            inputs += [self.cells.split(slope)] + [miss] * self.on_cut
            guesses = guesses.addcmul(stride, slope, value=self.start_error)
        x = self.read(torch.cat(inputs, 1)) + self.position + bias
        if self.stem is not None:
            x = x + self.stem(standard)
        for block in self.blocks:
            x = x + block(x)
        guesses = guesses.addcmul(gain.exp(), self.cells.join(self.draw(x)), value=self.start_error)
        return Progress(z, guesses, unit(x.detach()))

    def polished(self, guesses: Tensor) -> Tensor:
        return guesses.add(self.polish(guesses), alpha=self.start_error)

    @torch.no_grad()
    def guesses(self, z: Tensor) -> Iterator[Tensor]:
        """The unpolished guesses after each round. The last round repeats without end."""
        parts = [self.begin(part) for part in self.batches(z)]
        numbers = torch.arange(self.rounds, device=z.device).split(1)
        for round_ in count():
            parts = [self(part, numbers[min(round_, self.rounds - 1)]) for part in parts]
            yield torch.cat([part.guesses for part in parts])

    @torch.no_grad()
    def decode(self, z: Tensor, rounds: int) -> Tensor:
        """The polished guesses after so many rounds, in batches of bounded size."""
        last = (next(islice(self.guesses(part), rounds - 1, None)) for part in self.batches(z))
        return torch.cat([self.polished(guesses) for guesses in last])

    def batches(self, z: Tensor) -> tuple[Tensor, ...]:
        pixels = CPU_PIXELS if z.is_cpu else GPU_PIXELS
        return tuple(z.split(max(1, pixels // math.prod(self.cells.size))))


def _working_cells(cut: Cells) -> Cells:
    cell = _LARGE_CELL if max(cut.size) > _LARGE_IMAGE else _CELL
    if max(cut.block) < 2 * cell:
        return cut
    return Cells((cut.colours, *cut.size), [math.ceil(side / cell) for side in cut.size])
