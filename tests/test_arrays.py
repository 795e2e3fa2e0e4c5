"""Arrays and Datasets: their parts, labels and depth."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

from arena import InputError
from arena.data.collection import Geometry
from arena.data.reading import Reader

X = np.random.default_rng(0).integers(0, 256, (9, 8, 8), dtype=np.uint8)
X[0, 0, 0] = 255
Y = np.arange(9) % 3
FINDINGS = np.random.default_rng(1).integers(0, 2, (9, 14))


def read(source, labelled=True, cache=None):
    return Reader(Geometry(), cache=cache).read(source, labelled)


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def dataset(*arrays):
    return TensorDataset(*map(torch.from_numpy, arrays))


class Hub:
    """It behaves as a Hugging Face Dataset does."""

    def __init__(self, images, labels, names="abc"):
        self.features = {"photo": None, "kind": SimpleNamespace(names=list(names))}
        self.rows = list(zip(map(Image.fromarray, images), map(int, labels), strict=True))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return dict(zip(self.features, self.rows[index], strict=True))


def files(images, labels=Y, root="set"):
    for index, (image, label) in enumerate(zip(images, labels, strict=False)):
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, str(label), f"{index}.png"))
    return root


def assert_is_the_set(found, tested=0):
    assert np.array_equal(found.images.pixels[:, 0], X)
    assert found.images.labels.tolist() == Y.tolist()
    assert found.held_out.tolist() == [False] * (9 - tested) + [True] * tested


@pytest.mark.parametrize(
    "source",
    [
        {"x_valid": X[6:], "y_valid": Y[6:], "x_train": X[:6], "y_train": Y[:6]},
        {"trainX": X[:6], "trainY": Y[:6], "Validation Images": X[6:], "labels_validation": Y[6:]},
        {
            "x": X[:6],
            "y": Y[:6],
            "x_test": X[8:],
            "y_test": Y[8:],
            "x_val": X[6:8],
            "y_val": Y[6:8],
        },
        (X[:6], Y[:6], X[6:], Y[6:]),
        [X[:6], X[6:], Y[:6], Y[6:]],
        ((X[:6], Y[:6, None]), (X[6:], Y[6:, None])),
        ((X[:6], np.eye(3)[Y[:6]]), (X[6:], np.eye(3)[Y[6:]])),
        [dataset(X[:6], Y[:6]), dataset(X[6:], Y[6:])],
        {"test": (X[6:], Y[6:]), "train": (X[:6], Y[:6])},
        {"train": {"images": X[:6], "labels": Y[:6]}, "val": {"x": X[6:], "y": Y[6:]}},
        {
            "test": dataset(X[8:], Y[8:]),
            "valid": dataset(X[6:8], Y[6:8]),
            "train": dataset(X[:6], Y[:6]),
        },
        {
            "train": DataLoader(dataset(X[:6], Y[:6]), 4, True),
            "val": DataLoader(dataset(X[6:], Y[6:])),
        },
        {"train": Hub(X[:6], Y[:6]), "validation": Hub(X[6:], Y[6:]), "test": Hub(X[:2], [-1, -1])},
    ],
)
def test_every_part_is_read(source):
    assert_is_the_set(read(source), tested=3)


def test_the_splits_of_a_dict_are_matched_by_class_name(capsys):
    found = read({"train": Hub(X, Y), "test": Hub(X[:2], [0, 1], "cb"), "extra": Hub(X, Y)})
    assert (found.class_names, found.images.labels[9:].tolist()) == (("a", "b", "c"), [2, 1])
    assert "not named train or test: extra" in capsys.readouterr().err
    assert_is_the_set(read({"test": Hub(X, Y)}))


def test_a_random_split_keeps_its_division():
    train, test = random_split(dataset(X, Y), [6, 3])
    found = read([train, test])
    assert np.array_equal(found.images.pixels[found.held_out, 0], X[test.indices])


def test_what_is_not_read_is_named(capsys):
    assert_is_the_set(read(npz(x=X, y=Y, x_aug=X, paths=np.array([None]))))
    assert "not used: x_aug, paths" in capsys.readouterr().err
    assert_is_the_set(read((X, Y, FINDINGS)))
    assert "first two of 3 arrays" in capsys.readouterr().err
    assert_is_the_set(read({"x_train": X, "y_train": Y, "x_test": X[:2] // 2}))
    assert "Left out 2 test images" in capsys.readouterr().err


@pytest.mark.parametrize("join", [tuple, ConcatDataset, lambda p: (p[0], Subset(p[1], range(4)))])
@pytest.mark.parametrize("transform", [None, torch.tensor])
def test_image_folders_are_matched_by_class_name(join, transform):
    train = ImageFolder(files(X, np.array(["ant", "bee", "cat"])[Y], "train"))
    val = ImageFolder(files(X // 2, ["bee", "bee", "cat", "cat"], "val"), None, transform)
    found = read(join((train, val)))
    assert found.class_names == ("ant", "bee", "cat")
    assert found.images.labels[9:].tolist() == [1, 1, 2, 2]


def test_labels_that_the_user_matched_are_not_shifted_again():
    train = ImageFolder(files(X, np.array(["ant", "bee", "cat"])[Y], "train"))
    val = ImageFolder(files(X // 2, ["bee", "cat"], "val"), target_transform=lambda y: y + 1)
    assert read((train, val)).images.labels[9:].tolist() == [1, 2]


@pytest.mark.parametrize("form", [lambda *a: a, dataset])
@pytest.mark.parametrize("labelled", [True, False])
def test_one_hot_labels_are_classes(form, labelled):
    found = read(form(X, np.eye(3)[Y]), labelled)
    assert_is_the_set(found)
    assert found.images.attributes is None


@pytest.mark.parametrize("form", [lambda *a: a, dataset])
@pytest.mark.parametrize("labels", [FINDINGS, FINDINGS.astype(np.float32), FINDINGS * 2 - 1])
def test_several_labels_to_an_image_are_attributes_where_no_class_is_needed(form, labels):
    found = read(form(X, labels), labelled=False)
    assert found.images.attributes.dtype == torch.bool
    assert np.array_equal(found.images.attributes, FINDINGS)
    assert found.summary() == "Found 9 images of 1×8×8 with no classes and 14 attributes"
    with pytest.raises(InputError, match="14 labels, and they are not one-hot"):
        read(form(X, labels))


@pytest.mark.parametrize("labels", [X > 99, Y / 7, FINDINGS * 40])
def test_masks_measures_and_boxes_are_neither_classes_nor_attributes(labels, capsys):
    found = read(dataset(X, labels), labelled=False)
    assert (found.class_names, found.images.attributes) == (("unlabelled",), None)
    assert "labels are not used" in capsys.readouterr().err


@pytest.mark.parametrize("form", [lambda *a: a, dataset, files])
@pytest.mark.parametrize(
    ("white", "dtype"), [(4095, np.uint16), (16383, np.uint16), (255, np.uint16), (16, np.uint8)]
)
def test_the_whole_set_decides_what_is_white(form, white, dtype, capsys):
    values = np.rint(X / 255 * white).astype(dtype)
    values[1] //= 8  # A dark image stays dark.
    order = np.argsort(Y, stable=True) if form is files else slice(None)
    source = form(values, Y)
    for _ in ("decoded", "cached"):
        pixels = read(source, cache=Path("cache")).images.pixels[:, 0].numpy()
        assert np.abs(pixels - values[order] / white * 255).max() < 0.6
        assert f"{white} is read as white" in capsys.readouterr().err


def test_dim_bytes_and_a_black_frame_stay_as_they_are():
    assert np.array_equal(read((X // 4, Y)).images.pixels[:, 0], X // 4)
    frames = np.concatenate([X[:8], X[8:] % 2])
    assert np.array_equal(read(dataset(frames.astype(float), Y)).images.pixels[:, 0], frames)


@pytest.mark.parametrize("form", [lambda *a: a, dataset])
def test_the_overshoot_of_a_resize_is_clipped(form):
    plain = torch.from_numpy(X)[:, None] / 255
    for values in (interpolate(plain, 10, mode="bicubic"), 1.03 * plain.round() - 0.02):
        assert values.min() < -0.01 and values.max() > 1.005
        pixels = read(form(values.numpy(), Y)).images.pixels
        assert (pixels - 255 * values.clamp(0, 1)).abs().max() <= 0.51


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X / 255 / 255, Y), "from 0 to 0.0039.*divided twice"),
        (dataset(X / 255 / 255, Y), "from 0 to 0.0039"),
        ((X.astype(np.int16) * 16, Y), "from 0 to 4080"),
        ((X.reshape(9, 64, 1), Y), r"reshape\(-1, 8, 8\)"),
        ((X.reshape(9, 1, 64), Y), r"reshape\(-1, 8, 8\)"),
        ((X.reshape(9, 64), Y), r"reshape\(-1, 8, 8\)"),
        ((X.reshape(3, 64, 3), Y[:3]), r"reshape\(-1, height, width\)"),
        (dataset(X.reshape(9, 64, 1), Y), r"reshape\(-1, 8, 8\)"),
        ({"pictures": X, "kinds": Y}, "found pictures, kinds; name the arrays images and labels"),
        ((X / 255 - 0.5, Y), "without normalisation"),
        (((X > 220) - 0.13, Y), "without normalisation"),
        ({"train_data": X, "train_labels": Y}, "name the arrays images and labels"),
        (DataLoader(dataset(X, Y), sampler=[0, 1]), "Cannot read images from a DataLoader"),
        ([{"scan": X[0], "label": 0}], r"dict of scan, label; .*returns \(image, label\)"),
        ([("cat.png", 0)], "its image is of type str"),
    ],
)
def test_refusals_name_the_cause_and_the_cure(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_unreadable_npz_files_say_what_to_do():
    with pytest.raises(InputError, match=r"never unpickled.*numpy\.stack"):
        read(npz(images=np.array([X[0], X[1, :4]], dtype=object)))
    path = Path(npz(images=X, labels=Y))
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(InputError, match=r"data\.npz: it is damaged.*Copy it again"):
        read(path)


def test_the_summary_is_one_short_line_for_any_number_of_classes(capsys):
    names = np.array([f"{index:05}\n{'long ' * 40}" for index in range(10_000)])
    read((np.resize(X, (10_000, 4, 4)), names))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Found 10,000 images of 1×4×4 in 10,000 classes: 00000 long")
    assert len(line) < 250
