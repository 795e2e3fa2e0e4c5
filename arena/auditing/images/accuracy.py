"""Measuring an audited classifier's accuracy: on which images, and with which output per class."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from arena.api.images import Images
from arena.auditing.model.class_order import answer_shares, told_note, told_outputs
from arena.auditing.model.cuts import Cut
from arena.auditing.model.probing import probed
from arena.data.collection import UNLABELLED, Collection
from arena.data.dealing import shuffled
from arena.data.pixels import with_channels
from arena.data.splits import Splits
from arena.notices import examples
from arena.training.deployment import in_batches

_CHOOSING_IMAGES, _FEWEST_TO_TELL, _MOST_TESTED = 128, 8, 512


def known_classes(read: Collection) -> list[int]:
    """List the classes of the training part, since a test part may add an unlabelled one."""
    trained = read.images.labels if read.held_out.all() else read.images.labels[~read.held_out]
    return [label for label in trained.unique().tolist() if read.class_names[label] != UNLABELLED]


def with_answers(cut: Cut, splits: list[Splits], read: Collection) -> tuple[Cut, list[Splits]]:
    """Add a `test` role whose labels are the model's outputs, if it has one for each class."""
    known, names = known_classes(read), read.class_names

    def scores(x: Tensor) -> Tensor:
        return probed(in_batches, cut.halves, x.to(cut.probe.device)).cpu()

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
        return cut, splits
    notes, order = list(cut.notes), known
    by_number = sorted(known, key=lambda label: _with_padded_numbers(names[label]))
    if known == sorted(known, key=names.__getitem__) != by_number:
        order = max(known, by_number, key=hits)
        kind = "numeric order" if order is by_number else "text order, as ImageFolder does"
        notes.append(
            f"Accuracy takes the classes in {kind}: {examples([names[i] for i in order])}. "
            "The other order fits the model's outputs no better"
        )
    some = answered(splits[0]["auxiliary"][:_CHOOSING_IMAGES], order)
    if len(some) >= _FEWEST_TO_TELL * len(known):
        answers = scores(some.floats()).argmax(1)
        listed = range(len(known))
        shares = answer_shares([answers[some.labels == label] for label in listed], len(known))
        if told := told_outputs(shares, listed):
            order = [label for _, label in sorted(zip(told, order, strict=True))]
            notes = [*cut.notes, told_note([names[label] for label in order], listed)]
    if tested := _test_part(read, cut.probe.shape[1]):
        notes.append(f"Accuracy is measured on {len(tested):,} images of the test part")
    return replace(cut, notes=notes), [
        replace(one, roles=one.roles | {"test": answered(tested or one["private"], order)})
        for one in splits
    ]


def _test_part(read: Collection, channels: int) -> Images | None:
    """Sample the test images that have a known class and no twin among the training images."""
    if not read.held_out.any():
        return None
    assert read.groups is not None
    known = torch.isin(read.images.labels, torch.tensor(known_classes(read)))
    unseen = read[known & ~torch.isin(read.groups, read.groups[~read.held_out])]
    some = unseen.images[shuffled(unseen, 0)[:_MOST_TESTED]]
    return replace(some, pixels=with_channels(some.pixels, channels))


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
