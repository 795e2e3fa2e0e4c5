"""Fixing the random draw of a client, so that it can give feedback."""

import math

import torch
from torch import Tensor

from arena.seeding import random_state, set_random_state
from arena.toolkit.pairs import Encoder, Pairs

_DRAWS_PER_IMAGE, _PIXELS_TRIED = 8, 2**20
_FINALISTS, _JUDGES = 16, 8


@torch.no_grad()
def steadied(client: Encoder, variants: Pairs) -> Encoder:
    """The client with its random draw fixed, to the one that changes an image least.

    `variants` holds activations and the images that they really show. A client that mirrors or
    moves what it is given would otherwise answer each guess with that of another image.
    """
    z, images = (x[:_JUDGES] for x in variants)
    affordable = max(_FINALISTS, _PIXELS_TRIED // images.shape[2:].numel())
    draws, misses = [], []
    for index in range(min(affordable, _DRAWS_PER_IMAGE * len(variants.z))):
        draws.append(random_state())
        row = index % len(z)
        misses.append((client(images[row : row + 1]) - z[row]).norm() / z[row].norm())

    def replaying(index: int) -> Encoder:
        draw = draws[index]

        def encode(x: Tensor) -> Tensor:
            before, encoded = random_state(), []
            for image in x.split(1):  # A draw treats each place in a batch differently.
                set_random_state(draw)
                encoded.append(client(image))
            set_random_state(before)
            return torch.cat(encoded)

        return encode

    finalists = torch.stack(misses).nan_to_num(math.inf).argsort(stable=True)[:_FINALISTS]
    return min(map(replaying, finalists.tolist()), key=lambda f: (f(images) - z).norm().item())
