import io
import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from arena import Images, InputError
from arena.auditing.images import roles as audit_roles
from arena.data import decoding, duplicates, pixels, room
from arena.data.collection import Collection
from arena.data.dealing import grouped
from arena.data.splits import divide, image_hashes
from arena.engine.planning.board_ids import board_id
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol
from arena.exporting import rebuilding
from arena.migration.roles import earlier_splits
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
    options = {"classes": {"private": [3, 1], "public": 1}, "size": 16, "limit": 12}
    whole = splits_of(source, **options).fingerprint
    monkeypatch.setattr(room, "MAX_BYTES", 80 * 16 * 16)
    scaled.clear()
    assert splits_of(source, cache=tmp_path / "cache", **options).fingerprint == whole
    assert len(scaled) == 120 + (12 + 12 + 12 + 10)
    monkeypatch.setattr(decoding, "_decode", None)
    assert splits_of(source, cache=tmp_path / "cache", **options).fingerprint == whole


def test_arrays_are_limited_before_they_are_held_greatly_enlarged(capsys):
    splits = splits_of((NOISE, KINDS), size=256, limit=20)
    assert sum(map(len, splits.roles.values())) == 20
    assert "Holding only the 20 of 120" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "copies", "fingerprint"),
    [
        (6, 0, "5e593c7102f3c4e27b712113"),
        (6, 9, "586ca5f648a1cdde3a869318"),
        (32, 0, "eb8c4066ef86f591c4e1fa55"),
        (32, 9, "741421ca9614d0589b95d211"),
    ],
)
def test_the_roles_of_stored_boards_can_be_dealt_again(size, copies, fingerprint):
    rows = np.arange(120 + copies) % 120
    np.savez("set", images=NOISE[rows], labels=KINDS[rows])
    data = {"name": "set.npz", "size": size, "limit": 30, "validation": 0}
    assert (
        earlier_splits(Protocol(data=data, classes={"private": 2}), None).fingerprint == fingerprint
    )


def test_a_size_that_memory_cannot_hold_is_refused_before_scaling(tmp_path, monkeypatch, scaled):
    memory = room.psutil.virtual_memory()._replace(total=2**27)
    monkeypatch.setattr(room.psutil, "virtual_memory", lambda: memory)
    pairs = list(zip(NOISE, KINDS, strict=True))
    for source in (as_folder(tmp_path / "set"), (NOISE, KINDS), pairs):
        with pytest.raises(InputError, match=r"limit is 0\.0625 GiB, half of .*data\.size"):
            splits_of(source, size=1024)
    assert not scaled


@pytest.mark.parametrize("earlier", [False, True])
def test_an_export_finds_the_roles_that_were_played_or_says_why_not(earlier):
    np.savez("set", images=NOISE, labels=KINDS)
    protocol = Protocol(data={"name": "set.npz"})
    played = earlier_splits(protocol, None) if earlier else load_splits(protocol, "set.npz", None)
    info = SimpleNamespace(
        protocol=protocol.model_dump(), folder=".", fingerprint=played.fingerprint, plugin_files=[]
    )
    stored = Mock(**{"info": info, "output.cache": None})
    assert rebuilding.reloaded(stored).fingerprint == played.fingerprint
    np.savez("set", images=NOISE[1:], labels=KINDS[1:])
    with pytest.raises(InputError, match="no longer divide into the same roles"):
        rebuilding.reloaded(stored)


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


def role_of(splits):
    roles = {role: own for role, own in splits.roles.items() if not role.startswith("evaluator_")}
    return {image: role for role, own in roles.items() for image in image_hashes(own)}


def scenes(count, seed=0):
    """Smooth colour pictures of 40×40, from which a test cuts views of 32×32."""
    noise = np.random.default_rng(seed).normal(size=(count, 40, 40, 3))
    return (128 + 200 * ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 0))).clip(0, 255)


def view(scene, down=4, across=4):
    return scene[..., down : down + 32, across : across + 32, :].astype(np.uint8)


def videos(count, frames):
    """Half of them stand still under sensor noise, and the others pan."""
    random = np.random.default_rng(1)
    return np.array(
        [
            view(
                (scene + random.normal(0, 4, scene.shape)).clip(0, 255),
                4,
                t * (i % 2) * 8 // frames,
            )
            for i, scene in enumerate(scenes(count))
            for t in range(frames)
        ]
    )


PICTURES = np.concatenate([view(scenes(54, 2)), videos(2, 3)])


@settings(max_examples=8, deadline=None)
@given(st.data(), st.booleans(), st.none() | st.integers(25, 40), st.integers(0, 3))
def test_the_splits_depend_on_neither_order_nor_container(data, own_test, limit, seed):
    """A copy may also have another label than its original, or lie in the other part."""
    extra = data.draw(st.lists(st.tuples(st.integers(0, 59), st.integers(0, 2), st.booleans())))
    items = [(i, i % 3, i < 12) for i in range(60)] + extra[:6]
    names = np.array(["bird", "cat", "dog"])

    def parts():
        rows, labels, tested = np.array(data.draw(st.permutations(items))).T
        masks = [tested == 0, tested == 1] if own_test else [rows >= 0]
        return [(PICTURES[rows[mask]], names[labels[mask]]) for mask in masks]

    with tempfile.TemporaryDirectory() as root:
        for part, (images, labels) in zip(("train", "test"), parts(), strict=False):
            for number, (image, label) in enumerate(zip(images, labels, strict=True)):
                (folder := Path(root, part, label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{number}.png")
        datasets = tuple(list(zip(*part, strict=True)) for part in parts())
        found = {
            splits_of(source, limit=limit, split_seed=seed, validation=0.1).fingerprint
            for source in (root, tuple(parts()), tuple(parts()), datasets)
        }
    assert len(found) == 1


@settings(max_examples=10, deadline=None)
@given(st.permutations(range(4)), st.none() | st.integers(30, 90))
def test_roles_do_not_depend_on_how_the_classes_are_numbered(numbers, limit):
    def dealt(numbers):
        names = np.array(list("abcd"))[np.argsort(numbers)]
        source = {"images": NOISE, "labels": np.array(numbers)[KINDS], "class_names": names}
        return {r: image_hashes(own) for r, own in splits_of(source, limit=limit).roles.items()}

    assert dealt(numbers) == dealt(range(4))


@pytest.mark.parametrize("limit", [None, 30])
def test_a_folder_and_torchvisions_archive_give_one_board(arena, monkeypatch, limit):
    names = ["airplane", "automobile", "bird"]
    labels, tested = np.arange(60) % 3, np.arange(60) < 15
    for number, image in enumerate(PICTURES):
        folder = Path("set", "test" if tested[number] else "train", names[labels[number]])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")

    class Archive:
        def __init__(self, root, train, download):
            rows = np.random.default_rng(0).permutation(np.flatnonzero(tested != train))
            self.data, self.targets, self.classes = PICTURES[rows], labels[rows].tolist(), names

    monkeypatch.setattr("torchvision.datasets.CIFAR10", Archive)
    boards = set()
    for arena.data in ("set", "cifar10"):
        prepared = arena.prepare(classes__private=None, data__limit=limit)
        boards.add(board_id(prepared.plan.resolved))
    assert len(boards) == 1


@settings(max_examples=15, deadline=None)
@given(st.sets(st.integers(0, 599), min_size=1, max_size=3), st.none() | st.just(400))
def test_removing_a_few_images_moves_few_others(removed, limit):
    images = np.random.default_rng(0).integers(0, 256, (600, 4, 4), dtype=np.uint8)
    labels, kept = np.arange(600) % 5, np.delete(np.arange(600), list(removed))
    before, after = (
        role_of(splits_of((images[rows], labels[rows]), limit=limit, validation=0.1))
        for rows in (slice(None), kept)
    )
    assert sum(before.get(image) != role for image, role in after.items()) <= 20 + 5 * len(removed)


@pytest.mark.parametrize("own_test", [False, True])
def test_every_role_begins_with_the_classes_in_turn(own_test):
    by_class = np.argsort(KINDS[:100]), 100 + np.argsort(KINDS[100:])
    source = tuple((NOISE[rows], KINDS[rows]) for rows in by_class) if own_test else (NOISE, KINDS)
    for images in splits_of(source, validation=0.2).roles.values():
        assert images[:4].labels.bincount().tolist() == [1] * 4
        assert images[:8].labels.bincount().tolist() == [2] * 4


@pytest.mark.parametrize("rare", [2, 3, 4, 8])
def test_a_rare_class_is_trained_on_then_tested_then_validated(rare):
    source = NOISE, (np.arange(120) < rare).astype(int)
    splits, without = (splits_of(source, validation=amount) for amount in (0.1, 0))
    assert all(1 in splits[role].labels for role in ("private", "test", "validation")[:rare])
    assert [len(splits[role]) for role in ("test", "validation", "auxiliary")] == [12, 12, 24]
    moved = set(role_of(splits).items()) - set(role_of(without).items())
    assert {role for _, role in moved} == {"validation"}


def altered(scenes):
    """Each scene's view is re-encoded, moved, brightened or mirrored."""

    def as_jpeg(scene):
        Image.fromarray(view(scene)).save(file := io.BytesIO(), "JPEG", quality=60)
        return np.array(Image.open(file))

    changes = itertools.cycle(
        [
            as_jpeg,
            lambda scene: view(scene, 6, 3),
            lambda scene: view((1.2 * scene + 10).clip(0, 255)),
            lambda scene: view(scene)[:, ::-1],
        ]
    )
    return np.array([next(changes)(scene) for scene in scenes])


def test_the_frames_of_a_video_share_a_role_and_roles_keep_their_sizes(capsys):
    frames, labels = videos(40, 12), np.arange(40).repeat(12) // 20
    splits = splits_of((frames, labels), validation=0.1)
    notices = capsys.readouterr().err
    assert notices.count("near-duplicates") == 1
    assert "480 images in 40 groups of up to 12" in notices
    hashes = image_hashes(Images(torch.from_numpy(frames).permute(0, 3, 1, 2), labels))
    video, role = {image: row // 12 for row, image in enumerate(hashes)}, role_of(splits)
    assert len({(video[image], role[image]) for image in hashes}) == 40
    for name, count in {"test": 24, "validation": 24, "auxiliary": 48, "source": 48}.items():
        assert splits[name].labels.bincount().tolist() == [count, count]
    assert len({video[image] for image in image_hashes(splits["test"][:4])}) == 4


def test_one_long_video_does_not_swell_a_small_role():
    images = np.concatenate([videos(1, 30), view(scenes(90, 3))])
    for seed in range(4):
        splits = splits_of((images, np.arange(120) % 2), split_seed=seed)
        assert [len(splits[role]) for role in ("test", "auxiliary", "source")] == [12, 24, 24]


@pytest.mark.parametrize("where", ["test", "source", "public"])
def test_an_altered_private_image_is_in_no_other_part_of_the_data(where):
    ours, labels = scenes(60), np.arange(60) % 2
    theirs = np.concatenate([altered(ours[:20]), view(scenes(40, 1))])
    np.savez("other", images=theirs, labels=np.array(["p", "q"])[labels])
    splits = splits_of(
        (view(ours), labels, theirs, labels) if where == "test" else (view(ours), labels),
        {"public_data": "other.npz"} if where == "public" else {},
        source_data="other.npz" if where == "source" else None,
    )
    hashes = image_hashes(Images(torch.from_numpy(theirs).permute(0, 3, 1, 2), labels))
    assert set(image_hashes(splits[where])) <= set(hashes[20:])
    assert len(splits[where]) == (28 if where == "public" else 40)


def test_distances_are_those_of_whole_numbers_so_that_machines_agree():
    outlines = np.random.default_rng(0).choice(np.int8([-127, 126, 127]), (6, 32, 30))
    pairs = np.array(list(itertools.permutations(range(6), 2)))

    def distance(ours, theirs):
        windows = np.lib.stride_tricks.sliding_window_view(theirs, (28, 26)).reshape(25, -1)
        middle = ours[2:-2, 2:-2]
        products = np.maximum(windows @ middle.ravel(), windows @ middle[:, ::-1].ravel())
        return 1 - (products / np.sqrt((middle**2).sum() * (windows**2).sum(1))).max()

    expected = [distance(*outlines[pair].astype(np.int64)) for pair in pairs]
    assert duplicates._distances(outlines, pairs.T).tolist() == expected


def as_read(images):
    return Collection(images, tuple("0123456789"), torch.zeros(len(images), dtype=torch.bool))


def test_handwritten_digits_are_not_chained(digits):
    two_classes = digits[digits.labels < 2]
    for images in (two_classes, *(two_classes[start::10] for start in range(10))):
        (found,) = grouped(as_read(images))
        assert found.groups.bincount().max() <= 15
        assert len(found.groups.unique()) > 0.8 * len(images)


def test_too_few_scenes_are_refused():
    frames, labels = videos(3, 20), np.arange(60) % 2
    with pytest.raises(InputError, match=r"60 images are near-duplicates of only 3.*other scenes"):
        splits_of((frames, labels))
    images = Images(torch.from_numpy(frames).permute(0, 3, 1, 2), torch.from_numpy(labels))
    with pytest.raises(InputError, match="near-duplicates of only 3"):
        audit_roles.splits_of(*grouped(as_read(images)), 4, 3, 0)


def test_an_audit_divides_by_scene_in_any_order():
    frames = torch.from_numpy(videos(16, 5)).permute(0, 3, 1, 2)
    images = Images(frames, torch.zeros(80, dtype=torch.long))
    one, other = (
        audit_roles.splits_of(*grouped(as_read(images[order])), 4, 3, 0)
        for order in (torch.arange(80), torch.arange(80).flip(0))
    )
    assert one.fingerprint == other.fingerprint
    video = {image: row // 5 for row, image in enumerate(image_hashes(images))}
    ours, theirs = ({video[h] for h in image_hashes(one[r])} for r in ("private", "auxiliary"))
    assert (len(one["private"]), len(ours), len(theirs), ours & theirs) == (4, 4, 12, set())
