"""A network that corrects a linear guess in rounds, each told how the last guess encodes."""

import math

import torch
from torch import Tensor, nn

from arena.toolkit.cells import Cells
from arena.toolkit.feedback import Feedback
from arena.toolkit.ridge import LinearDecoder
from arena.training.deployment import CPU_PIXELS, GPU_PIXELS

_CELL, _LARGE_CELL, _LARGE_IMAGE = 4, 8, 128
_LIFT_WIDTH, _MAX_LIFT, _MAX_LIFT_INPUTS = 128, 4, 4608
_POLISH_WIDTH = 16
_PIXEL_GAIN = 4.0  # Pixels vary by about a quarter, and the other inputs by one.


class _Round(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.read = nn.Conv2d(inputs, width, 1)
        self.think = nn.Sequential(
            *(nn.GELU(), nn.Conv2d(width, width, 3, padding=1)),
            *(nn.GELU(), nn.Conv2d(width, width, 3, padding=1)),
        )
        self.draw = _silent(nn.Conv2d(width, outputs, 1))
        self.stride = nn.Parameter(torch.zeros(()))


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
    """Works at the cut's resolution, or on a finer grid where the cut's is very coarse.

    Corrections start at zero, and are measured in units of `start_error`, the linear guess's RMSE.
    """

    def __init__(
        self,
        start: LinearDecoder,
        start_error: float,
        feedback: Feedback | None,
        rounds: int,
        width: int,
        bounded: bool = True,
    ) -> None:
        super().__init__()
        self.start, self.start_error, self.feedback = start, start_error, feedback
        self.bounded = bounded
        self.cells = _working_cells(start.cells)
        self.on_cut = self.cells is start.cells
        channels, pixels = start.standardise.channels, self.cells.channels
        self.stem = self._stem(channels, width)
        self.position = nn.Parameter(torch.zeros(1, width, *self.cells.grid))
        inputs = 2 * pixels + channels * self.on_cut if feedback else pixels
        self.rounds = nn.ModuleList(_Round(inputs, width, pixels) for _ in range(rounds))
        self.polish = _Polish(self.cells.colours)

    def _stem(self, channels: int, width: int) -> nn.Module | None:
        reach, cut = self.start.reach, self.start.cells.grid
        if self.on_cut:
            return nn.Conv2d(channels, width, reach, padding=reach // 2)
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

    def forward(self, z: Tensor) -> list[Tensor]:
        """The guess after each round."""
        guess, guesses = self.start(z), []
        memory: Tensor = self.position
        if self.stem is not None:
            memory = memory + self.stem(self.start.standardise(z))
        for round_ in self.rounds:
            assert isinstance(round_, _Round)
            shown = guess.detach().clamp(0, 1) if self.bounded else guess.detach()
            inputs = [self.cells.split(_PIXEL_GAIN * (shown - 0.5))]
            if self.feedback:
                miss, slope = self.feedback(z, shown)
                inputs += [self.cells.split(slope), miss][: 1 + self.on_cut]
                guess = guess + self.start_error * round_.stride * slope
            memory = round_.read(torch.cat(inputs, 1)) + memory
            memory = memory + round_.think(memory)
            guess = guess + self.start_error * self.cells.join(round_.draw(memory))
            guesses.append(guess)
        return [*guesses[:-1], guess + self.start_error * self.polish(guess)]

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        """The last round's guesses, in batches of bounded size."""
        pixels = math.prod(self.cells.size)
        size = max(1, (CPU_PIXELS if z.is_cpu else GPU_PIXELS) // pixels)
        return torch.cat([self(part)[-1] for part in z.split(size)])


def _working_cells(cut: Cells) -> Cells:
    cell = _LARGE_CELL if max(cut.size) > _LARGE_IMAGE else _CELL
    if max(cut.block) < 2 * cell:
        return cut
    return Cells((cut.colours, *cut.size), [math.ceil(side / cell) for side in cut.size])
