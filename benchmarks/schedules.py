"""Accuracy against processor time, for one training of a five-layer network on one thread.

python benchmarks/schedules.py DATA EPOCHS [KEY=VALUE ...]

DATA has CIFAR-10's images, in `train/CLASS` and `test/CLASS`. The keys are those of `[training]`,
as in `schedule=steps`. To measure another checkout, name it in PYTHONPATH.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torchvision.io import decode_image

from arena import Context, Defense, Images, Model
from arena.models.layers import conv_bn, halve
from arena.toolkit import evaluating
from arena.training.deployment import accuracy
from arena.training.federated import Federation
from arena.training.recipe import Blueprint, Recipe, plan_phases

IMAGES, CLASSES, BATCH, LR = 30_000, 10, 64, 0.05


class Wide(Model):
    """VGG-11's client, and a server of three convolutions."""

    def blocks(self, channels: int) -> Sequence[nn.Module]:
        pooled = [(channels, 64), (64, 128), (128, 128)]
        return [
            *(conv_bn(*widths).extend([nn.ReLU(), halve()]) for widths in pooled),
            conv_bn(128, 128).append(nn.ReLU()),
            conv_bn(128, 128).extend([nn.ReLU(), nn.AdaptiveAvgPool2d(1)]),
        ]


def read(folder: Path) -> Images:
    classes = [sorted(one.iterdir())[: IMAGES // CLASSES] for one in sorted(folder.iterdir())]
    pixels = torch.stack([decode_image(str(file)) for files in classes for file in files])
    labels = torch.tensor([label for label, files in enumerate(classes) for _ in files])
    return Images(pixels, labels)[torch.randperm(len(labels))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("epochs", type=int)
    parser.add_argument("keys", nargs="*")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, test = read(given.data / "train"), read(given.data / "test")
    model, hooks = Blueprint(Wide(), 2, 0).build([], train, CLASSES, torch.device("cpu"))
    model.client[0].fit(train[:2000].floats())  # type: ignore[operator]
    (phase,) = plan_phases(Defense(), given.epochs, 1, LR)
    keys = dict(key.split("=") for key in given.keys)
    recipe = Recipe(batch_size=BATCH, augment=("flip",), **keys)
    seconds, start = 0.0, time.process_time()
    for epoch in Federation(model, hooks, train, CLASSES, phase, recipe, Context()).epochs():
        seconds += time.process_time() - start
        with evaluating(model):
            print(f"epoch {epoch}: {seconds:.0f} s, {accuracy(model, test):.2%}", flush=True)
        start = time.process_time()


if __name__ == "__main__":
    main()
