import numpy as np
import pytest

from arena import InputError
from arena.data.splits import image_hashes
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.loading import load_protocol


def crowd(*sizes, seed=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    images = np.random.default_rng(seed).integers(0, 256, (len(labels), 8, 8), dtype=np.uint8)
    return images, labels


def divided(data, **classes):
    settings = {"data.size": 8} | {f"classes.{key}": value for key, value in classes.items()}
    return load_splits(load_protocol("faces", settings), data, None)


def test_the_best_photographed_are_private_and_single_images_are_public(capsys):
    splits = divided(crowd(*[1] * 150, 5, 130, 4, 12, 6), private=3)
    assert splits.class_names == ("151", "153", "154")
    assert capsys.readouterr().err.endswith(
        "Private: the 3 people with the most images (6 to 130 each, of which at most 100 are "
        "used). Public: 159 images of 152 other people\n"
    )
    ours = ("private", "auxiliary", "test", "evaluator")
    assert sum(len(splits[role]) for role in ours) == 100 + 12 + 6
    assert all(len(splits[role].labels.unique()) == 3 for role in ("private", "evaluator"))
    # The evaluator knows one public person, and everyone else as a single class.
    assert splits.classes("evaluator_training") == 3 + 1 + 1
    roles = ("private", "auxiliary", "public", "evaluator_training", "evaluator_test")
    hashes = [image for role in roles for image in image_hashes(splits[role])]
    assert len(hashes) == len(set(hashes)) == 118 + 159


def test_half_the_people_stay_public_unless_others_are(tmp_path):
    assert divided(crowd(*[5] * 9)).classes() == 4
    np.savez(tmp_path / "others.npz", images=crowd(30, seed=1)[0])
    assert divided(crowd(*[5] * 9), public_data=str(tmp_path / "others.npz")).classes() == 9
    assert divided(crowd(9, 30, 8, 30), private=["2", "0"]).class_names == ("2", "0")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([9, 4, 4, 1], "at least 5 images each, and 1 of these 4"), ([9] * 3, "classes.public_data")],
)
def test_too_few_people_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        divided(crowd(*sizes))


def test_the_faces_preset_asks_for_images():
    protocol = load_protocol("faces")
    with pytest.raises(InputError, match="Add --data DIR"):
        load_splits(protocol, protocol.data.name, None)
