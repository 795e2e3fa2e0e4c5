"""Which images measure an audited classifier's accuracy, and which output stands for each class."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from arena.api.images import Images
from arena.auditing.model.cuts import Cut
from arena.data.collection import UNLABELLED, Collection
from arena.data.splits import Splits
from arena.notices import examples
from arena.seeding import stream
from arena.training.deployment import in_batches

_CHOOSING_IMAGES = 128


def known_classes(read: Collection) -> list[int]:
    """The classes of the training part. A test part may add one of images that have no label."""
    trained = read.images.labels if read.held_out.all() else read.images.labels[~read.held_out]
    return [label for label in trained.unique().tolist() if read.class_names[label] != UNLABELLED]


@torch.no_grad()
def with_answers(cut: Cut, splits: list[Splits], read: Collection) -> tuple[Cut, list[Splits]]:
    """Label the `test` role with the model's own outputs, or drop it if the model has others."""
    known, names = known_classes(read), read.class_names

    def scores(x: Tensor) -> Tensor:
        with stream("audit probe"):
            return in_batches(cut.halves, x.to(cut.probe.device)).cpu()

    def answered(images: Images, order: list[int]) -> Images:
        outputs = torch.full((len(names),), -1)
        outputs[order] = torch.arange(len(order))
        labels = outputs[images.labels]
        return replace(images, labels=labels)[labels >= 0]

    def hits(order: list[int]) -> int:
        some = answered(splits[0]["auxiliary"][:_CHOOSING_IMAGES], order)
        return int((scores(some.floats()).argmax(1) == some.labels).sum()) if some else 0

    classifies = cut.reading is not None and cut.reading.kind == "top class"
    if not (classifies and 1 < len(known) == scores(cut.probe).shape[1]):
        roles = ("private", "auxiliary")
        return cut, [replace(one, roles={role: one[role] for role in roles}) for one in splits]
    notes, order = list(cut.notes), known
    by_number = sorted(known, key=lambda label: _with_padded_numbers(names[label]))
    if known == sorted(known, key=names.__getitem__) != by_number:
        order = max(known, by_number, key=hits)
        kind = "numeric order" if order is by_number else "text order, as ImageFolder does"
        notes.append(
            f"Accuracy takes the classes in {kind}: {examples([names[i] for i in order])}. "
            "The other order fits the model's outputs no better"
        )
    if splits[0].has("test"):
        notes.append(f"Accuracy is measured on {len(splits[0]['test']):,} images of the test part")
    tests = [answered(one["test" if one.has("test") else "private"], order) for one in splits]
    return replace(cut, notes=notes), [
        replace(one, roles=one.roles | {"test": test})
        for one, test in zip(splits, tests, strict=True)
    ]


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
