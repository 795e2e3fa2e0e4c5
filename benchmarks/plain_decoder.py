"""A plain residual decoder, as an outsider would write it. `refiner` must be at least as strong.

Three decoders are trained one after the other. Each has two residual blocks of width 48 at the
cut's resolution, and reads what the last one's guess missed at the cut.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arena import ActivationView, Attack, Context

DECODERS, BLOCKS, WIDTH, BATCH, RATE = 3, 2, 48, 32, 0.004


class Decoder(nn.Module):
    def __init__(self, channels: int, colours: int, stride: int) -> None:
        super().__init__()
        self.stride, pixels = stride, colours * stride**2
        self.read = nn.Conv2d(2 * channels + pixels, WIDTH, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)),
                *(nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)),
            )
            for _ in range(BLOCKS)
        )
        self.draw = nn.Conv2d(WIDTH, pixels, 3, padding=1)

    def forward(self, z: Tensor, miss: Tensor, guess: Tensor) -> Tensor:
        x = torch.cat([z, miss, F.pixel_unshuffle(guess, self.stride)], 1)
        x = self.read(x.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            x = x + block(x)
        return guess + 0.25 * F.pixel_shuffle(self.draw(x), self.stride)


@dataclass
class PlainDecoder(Attack):
    """Each decoder trains for `steps` batches."""

    steps: int = 300

    def run(self, view: ActivationView, ctx: Context) -> Tensor:
        images, sent = view.auxiliary, view.activations
        spread, mean = torch.std_mean(view.encode(images[:256]), (0, 2, 3), keepdim=True)
        spread, start = spread + 0.01 * spread.max(), images.mean(0, keepdim=True)
        decoders: list[Decoder] = []

        def decode(z: Tensor) -> Tensor:
            guess = start.expand(len(z), -1, -1, -1)
            for decoder in decoders:
                guess = guess.clamp(0, 1)
                miss = (
                    3 * (z - view.encode(guess)) / spread if decoder is not decoders[0] else 0 * z
                )
                guess = decoder((z - mean) / spread, miss, guess)
            return guess

        for _ in range(DECODERS):
            decoder = Decoder(sent.shape[1], images.shape[1], images.shape[2] // sent.shape[2])
            decoders.append(decoder.to(memory_format=torch.channels_last))
            optimizer = torch.optim.Adam(decoder.parameters(), fused=True)
            rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, self.steps, pct_start=0.1)
            for _ in range(self.steps):
                x = images[torch.randint(len(images), (BATCH,))]
                optimizer.zero_grad()
                F.mse_loss(decode(view.encode(x)), x).backward()
                optimizer.step()
                rates.step()
            decoder.requires_grad_(False)
        return decode(sent).clamp(0, 1)
