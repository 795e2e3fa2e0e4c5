import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from arena import Images, InputError
from arena.data.collection import Collection
from arena.data.splits import divide, image_hashes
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
    first = arena.prepare().plan.setting.splits
    arena.out = tmp_path / "other"
    torch.manual_seed(99)
    assert arena.prepare().plan.setting.splits.fingerprint == first.fingerprint
    everything = Images(arena.data["images"], arena.data["labels"])
    digit = dict(zip(image_hashes(everything), everything.labels.tolist(), strict=True))
    splits = arena.prepare(data__size=None).plan.setting.splits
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
