"""Which folders are splits and which are classes."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features
from torch import nn

from arena import InputError, audit
from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol


def make(*folders, each=2, suffix=".png"):
    """Different images in each of these folders, below `set`."""
    random = np.random.default_rng(0)
    for folder, index in itertools.product(folders, range(each)):
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (8, 8), dtype=np.uint8)
        Image.fromarray(pixels).save(Path("set", folder, f"{index}{suffix}"))


def pets(*tops):
    return [f"{top}/{pet}" for top in tops for pet in ("cat", "dog")]


def read(labelled=True, **options):
    return Reader(Geometry(), **options).read("set", labelled)


@pytest.mark.parametrize(
    ("training", "testing"),
    [
        (["training_set"], ["test_set"]),
        (["train2017"], ["val2017"]),
        (["TrainingData"], ["PublicTest", "PrivateTest"]),
        (["trainset"], ["Validation Set", "holdout"]),
        (["pets-train-v2"], ["dev"]),
        (["learn"], ["test"]),
        (["train1", "train2"], []),
        (["train/train"], ["test/test"]),
        (["seg_train/seg_train"], ["seg_test/seg_test"]),
        (["download/train/images"], ["download/val/images"]),
    ],
)
def test_folders_whose_names_say_so_are_splits(training, testing, capsys):
    make(*pets(*training, *testing))
    found = read()
    assert found.class_names == ("cat", "dog")
    assert found.images.labels.tolist() == [0, 0, 1, 1] * len(training + testing)
    assert found.held_out.tolist() == [False] * 4 * len(training) + [True] * 4 * len(testing)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "tops",
    [
        ("fold1", "fold2", "fold3"),
        ("images", "masks"),
        ("train", "truck"),
        ("invalid", "valid"),
        ("contest", "trainers", "valley"),
        ("freight_train", "passenger_train"),
    ],
)
def test_other_folders_that_are_alike_stay_classes_until_a_key_chooses(tops, capsys):
    make(*pets(*tops))
    assert read().class_names == tops
    assert "may be splits, since each holds cat, dog" in capsys.readouterr().err
    assert read(folders="classes").class_names == tops
    chosen = load_splits(
        Protocol(data={"folders": "splits", "source": 0, "validation": 0}), "set", None
    )
    assert chosen.class_names == ("cat", "dog")
    assert "may be splits" not in capsys.readouterr().err


def test_classes_may_have_the_words_of_splits(capsys):
    make("bullet_train", "test_tube", "train", "zebra")
    assert read().class_names == ("bullet_train", "test_tube", "train", "zebra")
    assert capsys.readouterr().err == (
        "Found 8 images of 1×8×8 in 4 classes: "
        "bullet_train (2), test_tube (2), train (2), zebra (2)\n"
    )


def test_a_third_split_is_not_guessed_at():
    make(*pets("train", "test", "extra"))
    with pytest.raises(InputError, match=r"extra.*data\.folders=splits"):
        read()
    assert read(folders="splits").held_out.tolist() == [False] * 8 + [True] * 4
    assert read(folders="classes").class_names == ("extra", "test", "train")


def test_an_audit_is_offered_only_cures_that_it_accepts():
    make(*pets("train", "test", "extra"))
    with pytest.raises(InputError, match=r"put train or test in their names$"):
        audit(nn.Flatten(), "output", "set")
    Path("set/extra").rename("set/extra_train")
    assert read(labelled=False, folders=None).held_out.tolist() == [False] * 8 + [True] * 4


@pytest.mark.parametrize(
    ("images", "masks", "texts", "tested"),
    [
        (["images/train", "images/val"], [], ["labels/train/0.txt", "labels/val/0.txt"], 2),
        (["train/images", "valid/images"], [], ["train/labels/0.txt", "valid/labels/0.txt"], 2),
        (["JPEGImages"], ["SegmentationClass"], ["Annotations/0.xml", "ImageSets/a/val.txt"], 0),
        (["train/images", "test/images"], ["train/masks", "test/masks"], [], 2),
        (["train/good", "test/broken"], ["ground_truth/broken"], [], 2),
    ],
    ids=["YOLO", "Roboflow", "VOC", "masks", "MVTec"],
)
def test_annotations_are_not_taken_for_images(images, masks, texts, tested):
    make(*images, *masks)
    for file in (Path("set", text) for text in texts):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    found = read(labelled=False)
    assert (len(found.images), found.held_out.sum()) == (2 * len(images), tested)


def test_classes_are_found_beside_a_folder_of_lists():
    make(*pets("images"))
    Path("set/meta").mkdir()
    Path("set/meta/classes.txt").touch()
    assert read().class_names == ("cat", "dog")


@pytest.mark.parametrize("bare", ["test", "test/test", "test/unknown", "final_test", "predict"])
def test_a_split_without_labels_is_left_out_unless_none_are_needed(bare, capsys):
    make(*pets("train/train", "val"), bare)
    found = read()
    assert (found.class_names, len(found.images)) == (("cat", "dog"), 8)
    assert f"Left out {Path('set', bare.split('/')[0]).resolve()}" in capsys.readouterr().err
    everything = read(labelled=False)
    assert len(everything.images) == 10
    assert {"cat", "dog"} < set(everything.class_names)


def test_a_test_folder_may_lack_classes_but_not_add_any():
    make(*pets("train_set"), "test_set/dog")
    assert read().images.labels.tolist() == [0, 0, 1, 1, 1, 1]
    make("test_set/fox")
    with pytest.raises(InputError, match="no training class: fox"):
        read()


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ({"cat/more": "dog", "dog/more": "cat"}, "cat/more/more leads back"),
        ({"cat/more": "dog"}, "cat/more and .*dog are one folder"),
        ({"fox": "gone"}, "fox leads to .*gone, which is missing"),
        ({"cat/9.png": "gone.png"}, "9.png leads to .*gone.png, which is missing"),
        ({"fox": "fox"}, "fox leads to"),
    ],
)
def test_links_that_add_or_lose_images_are_named(links, message):
    make("cat", "dog")
    for link, target in links.items():
        Path("set", link).symlink_to(Path("set", target).absolute())
    with pytest.raises(InputError, match=message):
        read()


def test_a_class_may_be_a_link():
    make("cat", "../elsewhere")
    Path("set/dog").symlink_to(Path("elsewhere").absolute())
    assert read().images.labels.tolist() == [0, 0, 1, 1]


def test_output_folders_among_the_classes_are_no_class():
    make("cat", "dog", "../picture")
    first = read(cache=Path("set/arena-out/cache"))
    shutil.copytree("picture", "set/arena-out/mlruns")
    for out in ("arena-out", "other-out"):
        Path("set", out).mkdir(exist_ok=True)
        assert read(cache=Path("set", out, "cache")).summary() == first.summary()


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="Pillow lacks AVIF")
def test_avif_is_read():
    for name, colour in (("cat", (200, 30, 90)), ("dog", (10, 120, 240))):
        Path("set", name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(Path("set", name, "0.avif"), quality=100)
    found = read().images.pixels[:, :, 4, 4].numpy()
    assert np.abs(found - np.array([[200, 30, 90], [10, 120, 240]])).max() <= 8


@pytest.mark.parametrize(
    ("folders", "files", "source", "message"),
    [
        ([], ["set.zip"], "set.zip", "Unpack the archive"),
        ([], ["set/train.tar.gz"], "set", "train.tar.gz. Unpack the archive"),
        ([], ["set/cat/a.HEIC", "set/dog/b.heic"], "set", "a.HEIC. Convert such images"),
        (["."], ["set/labels.csv"], "set", "labels.csv. Labels are not read from a table"),
        (["images"], ["set/labels.csv"], "set", "a folder named for its class"),
        (["train", "test"], ["set/train.csv"], "set", "a folder named for its class"),
        (["images"], ["set/meta/labels.csv"], "set", "a folder named for its class"),
        ([], ["x.npy"], "x.npy", "numpy.savez"),
    ],
)
def test_files_that_are_not_read_come_with_a_cure(folders, files, source, message):
    make(*folders)
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"junk")
    with pytest.raises(InputError, match=message):
        Reader(Geometry()).read(source)
