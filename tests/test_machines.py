"""Limits on sizes, the job's share of its machine, and `arena doctor`."""

import dataclasses
import os
import subprocess
import sys

import psutil
import pytest
import torch

from arena import Attack, Defense, InputError
from arena.attacks.inverters import L0
from arena.engine.runners import allotment
from arena.engine.runners.ray_session import _start_local
from arena.plugins import registry
from arena.plugins.entrants import resolve
from support import cli

BILLION = 10**9
WITHOUT_THE_REST = """
import runpy, sys
rest = "ray mlflow pydantic pyarrow pandas scipy PIL torchvision safetensors rich psutil joblib"
sys.modules.update(dict.fromkeys(rest.split()))
runpy.run_module("arena.doctor", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("training.epochs", BILLION, BILLION),
        ("training.min_steps", BILLION, BILLION),
        ("classes.evaluator_epochs", BILLION, BILLION),
        ("classes.gan.steps", BILLION, BILLION),
        ("training.batch_size", BILLION, BILLION),
        ("classes.gan.batch_size", BILLION, 10**8),
        ("classes.images_per_class", BILLION, 10**8),
        ("resources.train.cpu", 100_000, 8192),
        ("defaults.l0.steps", BILLION, BILLION),
    ],
)
def test_an_absurd_size_is_refused_with_its_key_and_limit(arena, key, value, limit):
    with pytest.raises(InputError, match=f"{key.split('.')[-1]} ?= ?{value}.*less than.* {limit}$"):
        arena.prepare([], ["l0"], **{key: value})


def test_every_number_of_a_built_in_is_bounded_or_known_to_end():
    accepted = set()
    for kind in (Attack, Defense):
        for name, plugin in registry.built_in(kind).items():
            for field in dataclasses.fields(plugin) if name != "trained" else ():
                if field.type in (int, int | None):
                    try:
                        resolve(kind, [f"{name}({field.name}={BILLION})"], {})
                        accepted.add(field.name)
                    except InputError as error:
                        assert field.name in str(error)
    # Queries are spent in batches, and the images that there are bound the other four.
    no_loop = {"checks", "top", "window", "every", "period", "start", "targets"}
    assert accepted == no_loop | {"queries", "pairs", "images", "inverter_batch", "channels"}


@dataclasses.dataclass
class Patient(Defense):
    max_steps: int = BILLION


def test_objects_are_bounded_too_but_not_numbers_that_are_unused_or_the_users_own():
    with pytest.raises(InputError, match="less than"):
        resolve(Attack, [L0(steps=BILLION)], {})
    assert resolve(Attack, [L0(steps=BILLION, epochs=1)], {})
    assert resolve(Defense, [Patient()], {})


def test_a_huge_batch_is_refused_only_if_it_cannot_fit(arena, monkeypatch):
    settings = {"training__batch_size": 10**6, "training__clients": 1}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("arena.engine.runners.batches.MEASURED_FROM", 2)
    with monkeypatch.context() as small:
        small.setattr(allotment, "memory", lambda: 10**5 - psutil.swap_memory().total)
        with pytest.raises(InputError, match=r"training\.batch_size = 1000000.*limit is below"):
            arena.play(**settings)
    assert not (arena.out / "last.json").exists()
    assert arena.play(**settings).failed == 0


@pytest.fixture
def ray_options(tmp_path, monkeypatch):
    """What a private Ray would be started with on a large machine, and where it keeps images."""
    from ray._private import ray_constants, services, utils

    options = {}

    def init(address, **given):
        size, scratch = given["object_store_memory"], given["_temp_dir"]
        options.update(given, images=services.determine_plasma_store_config(size, scratch)[0])

    def start():
        _start_local(tmp_path, 2**20)
        return options

    roomy = psutil.virtual_memory()._replace(total=2**40, available=2**40)
    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: roomy)
    monkeypatch.setattr(allotment, "_CONTAINER_MEMORY", [tmp_path / "memory.max"])
    monkeypatch.setattr(ray_constants, "REQUIRE_SHM_SIZE_THRESHOLD", 2**26)
    monkeypatch.setattr(utils, "get_shared_memory_bytes", lambda: 2**26)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return start


@pytest.mark.parametrize(
    ("slurm", "container", "workers"),
    [
        ({}, "max", 64),
        ({}, str(5 * 2**30), 5),
        ({"CPUS_ON_NODE": "8", "CPUS_PER_TASK": "4"}, "max", 8),
        ({"CPUS_PER_TASK": "4", "MEM_PER_NODE": "0"}, "max", 4),
        ({"MEM_PER_NODE": "3072"}, "max", 3),
        ({"CPUS_ON_NODE": "4", "MEM_PER_CPU": "512"}, "max", 2),
    ],
)
def test_ray_gets_what_the_job_was_given(
    ray_options, tmp_path, monkeypatch, slurm, container, workers
):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    (tmp_path / "memory.max").write_text(f"{container}\n")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert ray_options()["num_cpus"] == workers


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and /dev/shm are Linux's")
def test_ray_keeps_to_its_affinity_a_small_shm_and_the_gpus_that_torch_sees(
    ray_options, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        options = ray_options()
    finally:
        os.sched_setaffinity(0, allowed)
    assert (options["num_cpus"], options["num_gpus"], options["images"]) == (1, 0, str(tmp_path))


@pytest.mark.slow
def test_the_doctors_device_part_runs_without_the_other_libraries():
    done = subprocess.run([sys.executable, "-c", WITHOUT_THE_REST], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "VGG-11 trains on" in done.stdout


@pytest.mark.slow
def test_the_doctor_leaves_nothing_here_or_in_the_users_mlflow(tmp_path):
    elsewhere = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/hers.db"}
    assert "22 run, 0 cached, 0 failed" in cli("doctor", "--serial", env=elsewhere).stdout
    assert list(tmp_path.iterdir()) == []
