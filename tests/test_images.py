import shutil
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from arena import InputError
from arena.data import decoding
from arena.data.collection import Geometry
from arena.data.reading import Reader

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (4, 10, 14, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def read(source, **geometry):
    return Reader(Geometry(**geometry)).read(source)


def folder(root, arrays=COLOUR, save=None, suffix=".png"):
    for index, array in enumerate(arrays):
        path = Path(root, "ab"[index // 2], f"{index}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        (save or (lambda a, p: Image.fromarray(a).save(p)))(array, path)
    return Path(root)


def assert_same(a, b):
    assert torch.equal(a.images.pixels, b.images.pixels)
    assert torch.equal(a.images.labels, b.images.labels)


def converted(mode, **options):
    return lambda array, path: Image.fromarray(array).convert(mode).save(path, **options)


def deep(array, path):
    Image.fromarray(array.astype(np.uint16) * 257).save(path)


def rotated(array, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(array)).save(path, exif=exif, lossless=True)


def palette(array, path):
    Image.fromarray(array).quantize(256, Image.Quantize.MAXCOVERAGE).save(path)


@pytest.mark.parametrize(
    ("arrays", "suffix", "save"),
    [
        (COLOUR, ".PNG", None),
        (COLOUR, ".Bmp", None),
        (COLOUR, ".TIF", None),
        (COLOUR, ".webp", converted("RGB", lossless=True)),
        (COLOUR, ".png", converted("RGBA")),
        (COLOUR, ".tiff", converted("CMYK")),
        (COLOUR, ".png", palette),
        (COLOUR, ".jpg", converted("RGB", format="PNG")),
        (COLOUR, ".png", rotated),
        (COLOUR, ".tif", rotated),
        (COLOUR, ".webp", rotated),
        (GREY, ".pgm", None),
        (GREY, ".png", converted("RGB")),
        (GREY, ".png", converted("P")),
        (GREY, ".png", converted("LA")),
        (GREY, ".png", deep),
        (GREY, ".pgm", deep),
        (GREY, ".tif", deep),
    ],
)
def test_a_file_gives_the_tensors_of_its_clean_twin(arrays, suffix, save):
    clean = read(folder("clean", arrays))
    assert torch.equal(clean.images.pixels.permute(0, 2, 3, 1).squeeze(3), torch.from_numpy(arrays))
    assert_same(read(folder("twin", arrays, save, suffix)), clean)


def test_jpegs_are_upright_and_true_to_colour():
    flat = np.broadcast_to(np.array([200, 30, 90], np.uint8), COLOUR.shape)
    for name, save in (("turned", rotated), ("cmyk", converted("CMYK", quality=95))):
        pixels = read(folder(name, flat, save, ".JPEG")).images.pixels
        assert pixels.shape == (4, 3, 10, 14)
        assert np.abs(pixels.permute(0, 2, 3, 1).numpy().astype(int) - flat).max() <= 3


def test_transparency_is_white_whatever_lies_beneath():
    clear = np.concatenate([COLOUR, np.zeros_like(COLOUR[..., :1])], axis=3)
    assert read(folder("clear", clear)).images.pixels.min() == 255


def test_clutter_and_wrappers_change_nothing_and_other_files_are_named(capsys):
    clean, messy = read(folder("clean")), folder("zip é/my photos")
    for junk in (".DS_Store", "README.md", "a/Thumbs.db", "a/._0.png", "../__MACOSX/a/._0.png"):
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_bytes(b"junk")
    assert_same(read("zip é"), clean)
    assert set(capsys.readouterr().err.splitlines()) == {clean.summary()}
    (messy / "b" / "phone.heic").write_bytes(b"junk")
    assert_same(read(messy), clean)
    assert "phone.heic. Convert such images" in capsys.readouterr().err


def test_accents_read_alike_from_any_file_system():
    root = folder("photos")
    (root / "a").rename(root / unicodedata.normalize("NFD", "été x"))
    assert read(root).class_names == ("b", "été x")


def test_train_and_val_folders_are_kept_apart():
    folder("set/Train"), folder("set/val", COLOUR[:2] // 2)
    found = read("set")
    assert found.class_names == ("a", "b")
    assert found.held_out.tolist() == [False] * 4 + [True] * 2


def test_a_class_may_be_called_train():
    root = folder("vehicles")
    (root / "b").rename(root / "train")
    assert read(root).class_names == ("a", "train")


def test_mixed_sizes_are_cropped_not_squashed():
    wide = np.zeros((20, 60), np.uint8)
    wide[:, 15:45] = 200
    pixels = read(folder("mixed", [wide, wide.T, wide[5:15, 25:35]])).images.pixels
    assert pixels.shape == (3, 1, 20, 20)
    assert pixels.unique().tolist() == [200]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda r: (r / "a/0.png").write_bytes((r / "a/0.png").read_bytes()[:200]), "a/0.png"),
        (lambda r: (r / "b/9.jpg").touch(), "b/9.jpg"),
        (lambda r: (r / "empty").mkdir(), "no image in .*empty"),
        (lambda r: shutil.copy(r / "a/0.png", r / "stray.png"), "no class folder.*stray.png"),
        (lambda r: (r / "a/loop").symlink_to(r.resolve()), "leads back"),
    ],
)
def test_what_cannot_be_read_is_named(harm, message):
    harm(folder("photos"))
    with pytest.raises(InputError, match=message):
        read("photos")


def test_limits_are_refused_before_decoding():
    (folder("photos") / "a" / "vast.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(InputError, match=r"vast\.pgm.*150,000,000 pixels"):
        read("photos")
    with pytest.raises(InputError, match=r"19\.5 GiB; the limit is .* GiB.*data\.size"):
        read({"images": np.zeros((20_000, 8, 8), np.uint8)}, size=1024)


def test_files_are_decoded_once_until_one_changes(monkeypatch):
    decode, calls = decoding._decode, []
    monkeypatch.setattr(decoding, "_decode", lambda *a: calls.append(1) or decode(*a))
    reader, root = Reader(Geometry(), cache=Path("cache")), folder("photos")
    first = reader.read(root)
    assert_same(reader.read(root), first)
    assert len(calls) == 1
    (cached,) = Path("cache").glob("*.safetensors")
    cached.write_bytes(cached.read_bytes()[:-1] + b"?")
    assert_same(reader.read(root), first)
    Image.fromarray(COLOUR[3]).save(root / "a" / "0.png")
    assert torch.equal(reader.read(root).images.pixels[0], first.images.pixels[3])


LABELS = np.array([0, 0, 1, 1])
PLANES = torch.from_numpy(COLOUR).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": COLOUR, "labels": LABELS},
        {"X": PLANES.numpy(), "y": LABELS[:, None] + 5},
        {"images": COLOUR / 255, "labels": np.array(["cat", "cat", "dog", "dog"])},
        {"images": COLOUR.astype(np.float32), "labels": LABELS.astype(float)},
        {"images": COLOUR.astype(np.uint16) * 257, "labels": LABELS},
        {"x_train": COLOUR[:3], "y_train": LABELS[:3], "x_test": COLOUR[3:], "y_test": LABELS[3:]},
    ],
)
def test_npz_files_give_the_tensors_of_the_folder(arrays):
    np.savez("data.npz", **arrays)
    assert_same(read("data.npz", size=8), read(folder("clean"), size=8))


def test_torch_datasets_give_the_tensors_of_the_folder():
    clean = read(folder("clean"))
    assert_same(read(TensorDataset(PLANES / 255, torch.tensor(LABELS))), clean)
    assert_same(read([(Image.fromarray(a), y) for a, y in zip(COLOUR, LABELS, strict=True)]), clean)
    with pytest.raises(InputError, match="without normalisation"):
        read(TensorDataset(PLANES / 128 - 1, torch.tensor(LABELS)))


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("pwned"),)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([Bomb()])}, "Object arrays"),
        ({"pictures": COLOUR}, "found pictures"),
        ({"images": COLOUR, "labels": LABELS[:3]}, "one label for each of 4"),
        ({"images": COLOUR * np.nan}, "from nan"),
    ],
)
def test_unusable_npz_files_say_why_and_are_never_unpickled(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read("data.npz")
    assert not Path("pwned").exists()


def test_mnist_is_read_from_torchvisions_files():
    raw = Path("root/MNIST/raw")
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        header = struct.pack(">4i", 2051, *GREY.shape)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + GREY.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i4B", 2049, 4, 3, 3, 7, 7))
    found = Reader(Geometry(), Path("root")).read("mnist")
    assert (found.class_names, int(found.held_out.sum())) == (("3", "7"), 4)
    assert torch.equal(found.images.pixels[:4, 0], torch.from_numpy(GREY))


def test_lfwcrop_is_read_by_the_names_in_its_files():
    reader, folder = Reader(Geometry(8), Path("root")), Path("root/lfwcrop_color/faces")
    with pytest.raises(InputError, match=r"Unpack its lfwcrop_color\.zip"):
        reader.read("lfwcrop")
    folder.mkdir(parents=True)
    for shade, stem in enumerate(["A_B_0001", "A_B_0002", "A_B_C_0001"]):
        Image.new("RGB", (8, 8), (100 * shade, 0, 255)).save(folder / f"{stem}.ppm")
    found = reader.read("lfwcrop")
    assert (found.class_names, found.images.labels.tolist()) == (("A_B", "A_B_C"), [0, 0, 1])
    assert found.images.pixels[:, 0, 0, 0].tolist() == [0, 100, 200]


def test_celeba_is_read_by_identity_and_cropped():
    base = Path("root/celeba")
    (base / "img_align_celeba").mkdir(parents=True)
    face = np.zeros((218, 178), np.uint8)
    face[50:168, 30:148] = 255
    for index in range(3):
        Image.fromarray(face).save(base / "img_align_celeba" / f"{index}.jpg", quality=100)
    (base / "identity_CelebA.txt").write_text("0.jpg 12\n1.jpg 7\n2.jpg 7\n")
    (base / "list_attr_celeba.txt").write_text(
        "3\nBald Male\n0.jpg -1  1\n1.jpg  1 -1\n2.jpg -1 -1\n"
    )
    found = Reader(Geometry(64), Path("root")).read("celeba")
    assert (found.class_names, found.images.labels.tolist()) == (("7", "12"), [1, 0, 0])
    assert found.images.attributes.tolist() == [[False, True], [True, False], [False, False]]
    assert found.images.pixels.min() > 250
