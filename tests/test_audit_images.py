"""What an audit makes of cropped, bordered, faint and labelled images."""

from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from torch import nn
from torchvision.transforms import CenterCrop, Compose, Normalize, RandomCrop, Resize

from arena import InputError, audit
from arena.api.images import Images, to_bytes
from arena.auditing.grades.likeness import SCORES
from arena.auditing.grades.severity import detail_of, grade_of
from arena.scoring.reconstructions import control_scores, measure

QUICK = {"attacks": ["linear"], "victims": 2}


@cache
def photographs(side, count=48):
    photos = [data.astronaut(), data.chelsea(), data.coffee()]
    small = [
        F.avg_pool2d(torch.tensor(photo).permute(2, 0, 1) / 255, 64 // side) for photo in photos
    ]
    tiles = [x.unfold(1, side, side).unfold(2, side, side).flatten(1, 2) for x in small]
    order = torch.randperm(142, generator=torch.Generator().manual_seed(0))
    return torch.cat(tiles, 1).transpose(0, 1)[order[:count]]


def disc(side):
    places = torch.linspace(-1, 1, side)
    return places[:, None].hypot(places) < 0.95


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def convolution(before=lambda x: x):
    return nn.Sequential(Apply(before), nn.Conv2d(3, 24, 3, padding=1))


@pytest.mark.parametrize(
    ("preprocess", "inside", "share"),
    [
        (CenterCrop(16), nn.Identity(), "25%"),
        (Compose([Resize(64), CenterCrop(32)]), nn.Identity(), "25%"),
        (None, lambda x: x.detach()[..., 3:19, 20:], "19%"),
        (None, lambda x: x * (torch.arange(32) < 8), "25%"),
        (lambda x: CenterCrop(20)(x.detach()) * disc(20), nn.Identity(), "25%"),
    ],
    ids=["centre", "resized", "off centre", "masked half", "disc"],
)
def test_the_part_that_the_model_sees_is_graded(preprocess, inside, share):
    images = photographs(32, 24)
    row = audit(convolution(inside), "1", images, preprocess=preprocess, **QUICK).iloc[0]
    assert row.severity == "exact"
    assert f"sees {share}" in " ".join(row.notes)


def test_a_crop_that_moves_hides_no_part_of_the_images():
    arguments = {"preprocess": RandomCrop(12), "attacks": ["linkage"]}
    assert "sees" not in " ".join(audit(convolution(), "1", photographs(16), **arguments).notes[0])


@pytest.mark.parametrize(
    "frame",
    [
        lambda x: F.pad(x, [8] * 4),
        lambda x: F.pad(x, [0, 0, 8, 8], value=1),
        lambda x: (
            F.pad(x * disc(16), [4] * 4)
            + torch.tensor([0, 0, 0.5]).view(3, 1, 1) * ~F.pad(disc(16), [4] * 4)
        ),
    ],
    ids=["black", "white letterbox", "blue around a disc"],
)
def test_a_border_changes_no_grade(frame):
    photos = photographs(16)
    noisy = (photos[:8] + 0.03 * torch.randn(8, 3, 16, 16)).clamp(0, 1)
    blurred = F.interpolate(F.adaptive_avg_pool2d(photos[:8], 2), 16, mode="bilinear")
    images = Images(to_bytes(frame(photos)), torch.zeros(len(photos)).long())
    scores = {name: SCORES[name] for name in ("mse", "ssim", "detail", "unexplained")}
    controls = control_scores(scores, images[8:], images[:8])

    def scored(guesses):
        originals = images[:8].floats()
        return controls | {
            n: measure(s, frame(guesses), originals).summary for n, s in scores.items()
        }

    assert grade_of(found := scored(noisy)).name in ("recognisable", "exact")
    assert detail_of(found) > 0.7
    assert grade_of(scored(blurred)).name == "coarse"


def test_photographs_in_a_border_are_recognisable_behind_noise():
    images, noise = F.pad(photographs(16, 64), [8] * 4), ["laplace(scale=0.2)"]
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1))
    found = audit(model, "0", images, defenses=noise, attacks=["linear(draws=1)"], victims=4)
    assert found.detail[1] > 0.55
    assert found.severity.tolist() == ["exact", "recognisable"]


def dark_scans():
    scans = (photographs(16) * 900).numpy().astype("uint16")
    scans[0, 0, 0, 0] = 65535
    return scans


IMAGENET = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.mark.parametrize(
    ("images", "preprocess", "inside", "cause"),
    [
        (None, lambda x: x / 255, None, "preprocessing.*divide by 255 again"),
        (None, lambda x: IMAGENET(x / 255), None, "takes the contrast away"),
        (None, None, lambda x: x / 255, "model's own scaling"),
        (None, lambda x: x - 120, None, "multiply by 255 only if"),
        (None, lambda x: (255 * x).clamp(0, 1), None, "saturates"),
        (None, lambda x: IMAGENET(255 * x).tanh(), None, "saturates"),
        (lambda: 0.5 + photographs(16) / 50, None, None, "images leave.*almost no contrast"),
        (dark_scans, None, None, "hot pixels"),
        (lambda: photographs(16).mean((2, 3), True).expand(-1, -1, 8, 8), None, None, "images"),
    ],
)
def test_a_model_that_is_left_nothing_to_see_gets_no_grade(images, preprocess, inside, cause):
    model, images = convolution(inside or nn.Identity()), images() if images else photographs(16)
    with pytest.raises(InputError, match=cause) as refusal:
        audit(model, "1", images, preprocess=preprocess)
    assert "next to nothing to see" in str(refusal.value)


def test_input_that_saturates_a_later_layer_gets_no_grade():
    model = convolution().append(nn.Tanh())
    with pytest.raises(InputError, match="so large that 2 saturates"):
        audit(model, "2", photographs(16), preprocess=lambda x: 255 * x)


def test_faint_input_is_graded_where_the_preprocessing_or_the_model_makes_up_for_it():
    faint, stretch = 0.5 + photographs(16) / 50, lambda x: 50 * (x - 0.5)
    assert audit(convolution(), "1", faint, preprocess=stretch, **QUICK).severity[0] == "exact"
    model = convolution(lambda x: x / 255)
    model[1].weight.data *= 2000
    assert audit(model, "1", photographs(16), **QUICK).severity[0] == "exact"


def save_classes(root, names, shown, each):
    """Each image has one bright column, which the model takes for its class."""
    for name, column in zip(names, shown, strict=True):
        Path(root, name).mkdir(parents=True)
        for index in range(each):
            pixels = torch.randint(100, (12, 12)).byte()
            pixels[:, column] = 255
            Image.fromarray(pixels.numpy()).save(Path(root, name, f"{index}.png"))


def accuracy_on(root):
    model = nn.Sequential(nn.Identity(), Apply(lambda x: x.mean((1, 2))))
    row = audit(model, "0", root, attacks=["linkage"]).iloc[0]
    return row.accuracy, " ".join(row.notes)


@pytest.mark.parametrize("names", [[*map(str, range(12))], [f"c{n}" for n in range(1, 13)]])
def test_numbered_classes_are_taken_in_the_order_that_the_model_learnt(names):
    for order, trained in (("numeric", names), ("text", sorted(names))):
        save_classes(order, trained, range(12), 3)
        accuracy, notes = accuracy_on(order)
        assert accuracy == 1
        assert f"in {order} order" in notes


def test_accuracy_counts_only_the_labelled_test_images_that_training_lacks():
    names = list("abcdefghijkl")
    save_classes("set/train", names, range(12), 3)
    save_classes("set/val", names[:4], [0, 5, 5, 5], 2)
    save_classes("set/test", ["unknown"], [0], 2)
    Path("set/val/a/copy.png").write_bytes(Path("set/train/a/0.png").read_bytes())
    accuracy, notes = accuracy_on("set")
    assert accuracy == 0.25
    assert "8 images of the test part" in notes
