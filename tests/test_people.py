import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from arena import InputError, results
from arena.cli.main import main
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


@pytest.mark.slow
def test_a_folder_of_people_gives_a_board_pictures_and_an_export(digits, without_plots, capsys):
    for label in range(10):
        for number, image in enumerate(digits[digits.labels == label].pixels[: 40 - 3 * label]):
            Path(f"people/p{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(f"people/p{label}/{number}.png")
    Path("brief.toml").write_text(
        'extends = "faces"\ndefenses = []\nattacks = ["portrait(steps=30)"]\ndata.size = 16\n'
        "training = { epochs = 8, augment = [] }\nclasses = { evaluator_epochs = 2, gan.steps = 1 }"
    )
    assert main(["run", "brief.toml", "--data", "people", "--serial"]) == 0
    assert "The 5 people with the most images are private" in capsys.readouterr().out
    row = results().board().iloc[0]
    assert 0 < row.recognition <= row.held_out_recognition + 1e-6 and row.attack_accuracy >= 0

    assert "data:image/png" not in Path("arena-out/report.html").read_text()
    (picture,) = Path("arena-out/private-pictures/report").glob("*.png")
    frames = np.array(Image.open(picture))[::18, ::18]
    green, white, blue = [0, 190, 120], [255] * 3, [70, 130, 255]
    assert frames.tolist() == [[green, green, white, white, blue, blue]] * 5

    assert main(["export", "-d", "none", "--to", "to"]) == 0
    arrays = np.load("to/reconstructions.npz")
    assert arrays["reconstructions"].shape == (10, 1, 16, 16) and "originals" not in arrays
    with Path("to/scores.csv").open() as file:
        scores = list(csv.DictReader(file))
    assert [one["class"] for one in scores] == [f"p{label}" for label in arrays["labels"]]
    for name in ("recognition", "attack_accuracy"):
        assert np.mean([float(one[name]) for one in scores]) == pytest.approx(row[name])
