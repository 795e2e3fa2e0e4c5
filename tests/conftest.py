import copy
import hashlib
import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from arena.data import arrays, dealing
from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.engine import tournament as play_module
from arena.offline import silence_mlflow, silence_ray
from arena.plugins import registry
from support import BLANK_PLOT, Arena, SilentPublisher

silence_mlflow()
silence_ray(loopback=True)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
settings.register_profile(
    "arena",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],  # It times the machine, not the code.
)
settings.load_profile("arena")


@pytest.fixture(scope="session", autouse=True)
def float32_everywhere():
    """`auto` means float32 in tests, so that no figure depends on the processor."""
    with mock.patch("arena.training.precision.has_bfloat16", lambda device: False):
        yield


@pytest.fixture(scope="session", autouse=True)
def images_are_prepared_once():
    """Hundreds of tests scale and group the same images, which depends on nothing but them."""

    def remembering(function):
        known = {}

        def call(images, *settings):
            content = hashlib.blake2b(repr(settings[1:]).encode())
            for array in map(np.asarray, [*images, settings[0]]):
                content.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
            if (key := content.digest()) not in known:
                known[key] = function(images, *settings)
            return copy.deepcopy(known[key])

        return call

    with (
        mock.patch.object(arrays, "fit_all", remembering(arrays.fit_all)),
        mock.patch.object(
            dealing, "near_duplicate_groups", remembering(dealing.near_duplicate_groups)
        ),
    ):
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A folder of its own, a fixed seed, and no plugin left behind."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with registry.setting_aside():
        yield


@pytest.fixture
def without_plots(monkeypatch):
    """Drawing takes most of a report's time, so a test that looks at no plot skips it."""
    monkeypatch.setattr("arena.leaderboards.pages.drawing.rendered", lambda draw: BLANK_PLOT)


@pytest.fixture(scope="session")
def digits():
    return Reader(Geometry(size=16)).read("digits").images


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    """An output folder for tests on the default data, so that each model is trained once."""
    return tmp_path_factory.mktemp("default-data")


@pytest.fixture
def arena(tmp_path, digits, monkeypatch):
    """Serial tournaments of token size, without MLflow or a report."""
    monkeypatch.setattr(play_module, "Publisher", SilentPublisher)
    some = digits[::10]
    return Arena(tmp_path / "out", {"images": some.pixels.clone(), "labels": some.labels.clone()})
