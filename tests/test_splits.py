import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from arena import Images, InputError
from arena.data import decoding, pixels, room
from arena.data.collection import Collection
from arena.data.splits import divide, image_hashes
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol
from support import rows


@given(st.lists(st.integers(0, 60), max_size=40), st.booleans(), st.integers(0, 5))
def test_no_image_is_lost_and_duplicates_never_straddle_roles(repeats, own_test, seed):
    values = torch.tensor([*range(61), *repeats], dtype=torch.uint8)
    held_out = (torch.arange(len(values)) > 50) & own_test
    collection = Collection(
        Images(values.view(-1, 1, 1, 1), values.long() % 3), tuple("abc"), held_out
    )
    roles = divide(collection, "private", {"auxiliary": 0.2, "test": 0.1, "source": 5}, seed)
    assert sum(map(len, roles.values())) == len(values)
    for a, b in itertools.combinations(roles.values(), 2):
        assert not set(image_hashes(a)) & set(image_hashes(b))
    assert len(roles["source"].pixels.unique()) == 5
    assert len(roles["private"][:3].labels.unique()) == 3
    if own_test:
        assert set(roles["test"].pixels.flatten().tolist()) == set(range(51, 61))


def test_two_empty_folders_get_the_same_class_disjoint_splits(arena, tmp_path):
    first = arena.prepare().plan.resolved.splits
    arena.out = tmp_path / "other"
    torch.manual_seed(99)
    assert arena.prepare().plan.resolved.splits.fingerprint == first.fingerprint
    everything = Images(arena.data["images"], arena.data["labels"])
    digit = dict(zip(image_hashes(everything), everything.labels.tolist(), strict=True))
    splits = arena.prepare(data__size=None).plan.resolved.splits
    roles = ("private", "auxiliary", "test", "source", "evaluator", "public")
    seen = {role: {digit[h] for h in image_hashes(splits[role])} for role in roles}
    assert seen.pop("public") == {5, 6, 7, 8, 9}
    assert all(digits == {0, 1, 2, 3, 4} for digits in seen.values())
    everyone = [*roles[:4], "public", "evaluator_training"]
    hashes = [h for role in everyone for h in image_hashes(splits[role])]
    assert len(set(hashes)) == len(hashes)


def test_other_data_sets_serve_as_source_and_public(arena):
    random = np.random.default_rng(0)
    for name, classes in (("source", "xyz"), ("public", "pq"), ("clash", "34")):
        images = random.integers(0, 256, (30, 20, 24, 3), dtype=np.uint8)
        np.savez(name, images=images, labels=np.resize(list(classes), 30))
    other = {"data__source_data": "source.npz", "classes__private": None}
    summary = arena.play(["ressfl"], ["gmi"], classes__public_data="public.npz", **other)
    assert summary.failed == 0
    assert summary.played.info.image_counts["source"] == 30
    with pytest.raises(InputError, match="both private and public: 3, 4"):
        arena.prepare(classes__public_data="clash.npz", **other)


def test_a_small_uneven_folder_plays(arena, tmp_path, digits):
    for label, count in enumerate((10, 10, 23)):
        (tmp_path / "few" / str(label)).mkdir(parents=True)
        for index, image in enumerate(digits[digits.labels == label].pixels[:count]):
            Image.fromarray(image[0].numpy()).save(tmp_path / "few" / str(label) / f"{index}.png")
    arena.data = tmp_path / "few"
    summary = arena.play(["ressfl", "nopeek", "advnoise"], ["l0", "linear"], classes__private=None)
    assert sum(summary.played.info.image_counts.values()) == 43
    assert all(row["rank"] for row in rows(summary).values())
    assert not summary.played.info.pictures_may_leave


NOISE = np.random.default_rng(0).integers(0, 256, (120, 8, 8), dtype=np.uint8)
KINDS = np.arange(120) % 4


def splits_of(source, classes=None, cache=None, **data):
    return load_splits(Protocol(data=data, classes=classes or {}), source, cache)


def as_folder(root):
    for index, (image, kind) in enumerate(zip(NOISE, KINDS, strict=True)):
        folder = root / ("train" if index < 80 else "test") / str(kind)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return root


@pytest.fixture
def scaled(monkeypatch):
    """Gains an item for each image that is scaled."""
    calls, fit = [], pixels.ImageOps.fit
    monkeypatch.setattr(pixels.ImageOps, "fit", lambda *a: calls.append(1) or fit(*a))
    return calls


@pytest.mark.parametrize("form", ["folder", "arrays", "datasets"])
def test_a_set_too_large_to_hold_is_limited_first_and_gives_the_same_splits(
    form, tmp_path, monkeypatch, scaled
):
    pairs = list(zip(NOISE, KINDS, strict=True))
    source = {
        "folder": lambda: as_folder(tmp_path / "set"),
        "arrays": lambda: (NOISE[:80], KINDS[:80], NOISE[80:], KINDS[80:]),
        "datasets": lambda: (pairs[:80], pairs[80:]),
    }[form]()
    settings = {"classes": {"private": [3, 1], "public": 1}, "size": 16, "limit": 12}
    whole = splits_of(source, **settings).fingerprint
    monkeypatch.setattr(room, "MAX_BYTES", 80 * 16 * 16)
    scaled.clear()
    assert splits_of(source, cache=tmp_path / "cache", **settings).fingerprint == whole
    assert len(scaled) == 12 + 12 + 12 + 10
    monkeypatch.setattr(decoding, "_decode", None)
    assert splits_of(source, cache=tmp_path / "cache", **settings).fingerprint == whole


def test_arrays_are_limited_before_they_are_greatly_enlarged(scaled):
    splits = splits_of((NOISE, KINDS), size=256, limit=20)
    assert len(scaled) == sum(map(len, splits.roles.values())) == 20


@pytest.mark.parametrize(
    ("size", "copies", "fingerprint"),
    [
        (6, 0, "5e593c7102f3c4e27b712113"),
        (6, 9, "586ca5f648a1cdde3a869318"),
        (32, 0, "eb8c4066ef86f591c4e1fa55"),
        (32, 9, "741421ca9614d0589b95d211"),
    ],
)
def test_a_limit_keeps_the_images_that_stored_boards_were_played_on(size, copies, fingerprint):
    rows = np.arange(120 + copies) % 120
    splits = splits_of((NOISE[rows], KINDS[rows]), {"private": 2}, size=size, limit=30)
    assert splits.fingerprint == fingerprint


def test_a_size_that_memory_cannot_hold_is_refused_before_scaling(tmp_path, monkeypatch, scaled):
    memory = room.psutil.virtual_memory()._replace(total=2**27)
    monkeypatch.setattr(room.psutil, "virtual_memory", lambda: memory)
    pairs = list(zip(NOISE, KINDS, strict=True))
    for source in (as_folder(tmp_path / "set"), (NOISE, KINDS), pairs):
        with pytest.raises(InputError, match=r"limit is 0\.0625 GiB, half of .*data\.size"):
            splits_of(source, size=1024)
    assert not scaled


@pytest.mark.parametrize("role", ["public", "source"])
def test_a_private_image_is_dropped_from_other_data(role, capsys):
    def with_other(rows):
        np.savez("other", images=NOISE[rows], labels=np.array(list("pqrs"))[KINDS[rows]])
        data = {"source_data": "other.npz"} if role == "source" else {}
        classes = {"public_data": "other.npz"} if role == "public" else {}
        return splits_of((NOISE[:60], KINDS[:60]), classes, **data)

    assert with_other(np.r_[1, 60:120]).fingerprint == with_other(np.r_[60:120]).fingerprint
    assert f"Dropped 1 of the {role} data's images" in capsys.readouterr().err
    with pytest.raises(InputError, match="shares all its 60 images"):
        with_other(np.r_[:60])


def test_test_images_that_copy_training_images_are_named(capsys):
    with pytest.raises(InputError, match=r"20 of the 20 test images are copies.*Remove the test"):
        splits_of((NOISE, KINDS, NOISE[:20], KINDS[:20]))
    assert len(splits_of((NOISE[:100], KINDS[:100], NOISE[95:], KINDS[95:]))["test"]) == 20
    assert "5 of the 25 test images are copies" in capsys.readouterr().err
