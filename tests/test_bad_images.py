"""Whatever the readers are given, they return sound images or raise an InputError."""

import io
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from arena import InputError
from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.data.walking import FORMATS
from arena.engine.protocol.data import load_splits
from arena.engine.protocol.schema import Protocol

EXAMPLES = 150
TYPES = ["uint8", "uint16", ">u2", "int64", "float16", "float64", "bool", "complex64", "U3", "S3"]


def array(shape, dtype, scale):
    values = np.random.default_rng(0).integers(0, 256, shape) * scale
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def arrays(shapes):
    scales = st.sampled_from([1, 1, 1 / 255, 1 / 100, 0, -1, 1e30, np.nan])
    return st.builds(array, shapes, st.sampled_from([*TYPES, "object", "M8[s]"]), scales)


ANY_ARRAY = arrays(st.lists(st.sampled_from([0, 1, 3, 8, 12]), max_size=5).map(tuple))
SOUND_IMAGES = st.just(array((12, 8, 8), "uint8", 1))
STACKS = SOUND_IMAGES | arrays(st.sampled_from([(12, 8, 8), (12, 8, 6, 3), (12, 2, 8, 8)]))
LABELS = st.just(np.arange(12) % 2) | arrays(st.sampled_from([(12,), (12, 1), (12, 3), (12, 0)]))
JUNK = st.recursive(
    st.sampled_from([None, 3, -1, 2**70, 0.5, b"\xff", "", "a", object(), torch.ones(8, 8)])
    | ANY_ARRAY,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["image", "x", 0]), inner, max_size=2)
    ),
    max_leaves=4,
)
BUNDLES = st.fixed_dictionaries(
    {"x": st.one_of(STACKS, STACKS, ANY_ARRAY)},
    optional={"y": LABELS, "x_test": STACKS, "y_test": LABELS}
    | {"class_names": ANY_ARRAY, "attributes": LABELS},
)
PICTURES = st.sampled_from(["1", "P", "LA", "I", "F", "I;16", "CMYK", "HSV", "LAB"]).map(
    lambda mode: Image.new(mode, (8, 6))
)
ITEMS = st.lists(
    st.tuples(st.one_of(PICTURES, STACKS.map(lambda s: s[0]), JUNK), st.integers(0, 2) | JUNK),
    max_size=3,
)
PAIRS = st.tuples(STACKS, LABELS)
LISTS = PAIRS.map(lambda pair: list(zip(*pair, strict=True)))
SOURCES = st.one_of(
    BUNDLES,
    ITEMS,
    PAIRS,
    st.tuples(PAIRS, PAIRS),
    st.tuples(LISTS, LISTS | ITEMS),
    st.tuples(STACKS, JUNK),
    JUNK.filter(lambda junk: not isinstance(junk, str)),
    st.sampled_from(["\0", "a" * 5000, "~no-such-user/x", "\udcff"]),
)
EDITS = st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=4), st.booleans()), max_size=3)


def check(source):
    with suppress(InputError):
        found = Reader(Geometry()).read(source, labelled=False)
        assert (found.images.pixels.dtype, found.images.pixels.ndim) == (torch.uint8, 4)
        assert len(found.images) == len(found.images.labels) == len(found.held_out) > 0
        assert found.images.labels.max() < len(found.class_names)
    with suppress(InputError):
        load_splits(Protocol(data={"size": 8, "limit": 10, "channels": 1}), source, None)


def damaged(content, edits):
    for place, replacement, from_end in edits:
        start = -place % (len(content) or 1) if from_end else place
        rest = content[start + len(replacement) :] if replacement else b""
        content = content[:start] + replacement + rest
    return content


@cache
def encoded(format_):
    file = io.BytesIO()
    Image.fromarray(array((8, 8, 3), "uint8", 1)).save(file, format_)
    return file.getvalue()


@settings(max_examples=2 * EXAMPLES)
@given(SOURCES)
def test_any_python_value(source):
    check(source)


@settings(max_examples=EXAMPLES)
@given(BUNDLES, st.sampled_from([np.savez, np.savez_compressed]), EDITS)
def test_any_npz_file(bundle, save, edits):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.npz")
        save(path, **bundle)
        path.write_bytes(damaged(path.read_bytes(), edits))
        check(path)


NAMES = st.sampled_from(["train", "test", "val2", "a", "b", "é", ".hidden", "x.png"])
PLACES = st.lists(NAMES, max_size=3).map(lambda names: Path(*names))
FILES = st.tuples(st.sampled_from(["0.png", "1.jpg", "t.csv"]), st.sampled_from(FORMATS), EDITS)


@settings(max_examples=EXAMPLES)
@given(st.lists(st.tuples(PLACES, st.one_of(FILES, FILES, PLACES, st.none())), max_size=5))
def test_any_folder(entries):
    with tempfile.TemporaryDirectory() as root:
        for place, entry in entries:
            (root / place).mkdir(parents=True, exist_ok=True)
            if isinstance(entry, tuple):
                name, format_, edits = entry
                (root / place / name).write_bytes(damaged(encoded(format_), edits))
            elif entry is not None and not (root / place / "link").is_symlink():
                (root / place / "link").symlink_to(root / entry)
        check(root)
