"""Attack one entry once, and score the result on our victims and on the ResSFL paper's.

    python benchmarks/paper_victims.py cifar100-short-v1 ressfl --attack 'l3(recipe=paper)'

The paper scores training images as they were augmented, against JPEG copies of them. Its attacker
learns from plain images.
"""

import argparse
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.io import decode_jpeg, encode_jpeg
from victims import add_arguments, victim_of

from arena import Attack, Context
from arena.plugins.entrants import resolve
from arena.seeding import stream
from arena.toolkit import in_batches, mse
from arena.training.augment import augment


def as_jpeg(images: Tensor) -> Tensor:
    pixels = (images * 255).round().byte().contiguous()
    return torch.stack([decode_jpeg(encode_jpeg(one, quality=75)) for one in pixels]) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, images=None)
    parser.add_argument("--attack", default="l3(recipe=paper)")
    given = parser.parse_args()
    victim, attack = victim_of(given), resolve(Attack, [given.attack], {})[0].plugin
    private = victim.private[: len(victim.originals)].floats()
    with stream("benchmark"):
        augmented = augment(private, ["crop", "flip", "rotate"])
        kinds = {"test": victim.originals, "private": private, "augmented": augmented}
        sent = in_batches(victim.view.encode, torch.cat(list(kinds.values())))
        found = attack.run(replace(victim.view, activations=sent), Context()).split(len(private))
    for (kind, originals), guesses in zip(kinds.items(), found, strict=True):
        print(f"{kind} images: MSE {mse(guesses, originals).mean():.5f}")
    print(f"their JPEG copies: MSE {mse(found[-1], as_jpeg(augmented)).mean():.5f}")


if __name__ == "__main__":
    main()
