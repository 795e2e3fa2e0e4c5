"""What goes wrong on a GPU, on the simulated one. tests/test_ray.py has Ray's side."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from test_devices import fused_anywhere  # noqa: F401

from arena import Context, Defense
from arena.doctor import report, trials
from arena.dry_run import DryRun
from arena.engine.runners.forecast import forecast
from arena.engine.stages.execution import Request, execute
from arena.seeding import stream
from arena.toolkit import Prior, search_points
from arena.training.devices import is_out_of_memory
from arena.training.federated import Federation
from fake_device import ELSEWHERE, NO_MEMORY, FakeDevice, pretend_cuda
from support import last_planned_group, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    device = FakeDevice()
    pretend_cuda(device, assign=monkeypatch.setattr)
    return device


def test_a_stage_that_cannot_see_its_gpu_fails(arena, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tournament = arena.prepare()
    stage, results = last_planned_group(tournament).release.train, tournament.output.results
    failure = execute(stage, tournament.plan.resolved.splits, results, Request(gpu=0.5))
    assert "sees none" in failure and "resources.train.gpu=0" in failure
    assert results.stage_result(stage.key) is None


@dataclass
class OutOfRange(Defense):
    def loss(self, step):
        return step.logits[:, step.y + 100].sum()


def test_a_broken_gpu_ends_a_serial_run_and_blames_one_stage(arena, gpu, capsys):
    tournament = arena.prepare([OutOfRange(), "ressfl"])
    with gpu:
        tournament.play(serial=True)
    errors = {tournament.plan.stages[k].label: e for k, e in tournament.plan.errors.items()}
    assert errors["train none"] is None and "Running on Simulated\n" in capsys.readouterr().err
    assert errors["train OutOfRange"].endswith("CUDA error: device-side assert triggered")
    assert errors["release ressfl"].startswith("Not run, since “train OutOfRange” left")


@pytest.mark.parametrize(("lasting", "epochs"), [(False, [0, 1, 1]), (True, [0, 1, 1, 1])])
def test_running_out_of_memory_keeps_the_checkpoint(arena, gpu, monkeypatch, lasting, epochs):
    train_epoch, trained, emptied = Federation._train_epoch, [], []

    def crowded(self, epoch):
        if isinstance(self.server.model.neck[-1], torch.nn.BatchNorm1d):  # The client alone.
            return train_epoch(self, epoch)
        trained.append(epoch)
        emptied.append(gpu.emptied)
        gpu.capacity = 0 if 2 <= len(trained) <= 2 + lasting else 2**40
        try:
            return train_epoch(self, epoch)
        finally:
            gpu.capacity = 2**40

    monkeypatch.setattr(Federation, "_train_epoch", crowded)
    only_training = {f"resources__{kind}__gpu": 0 for kind in ("attack", "score")}
    with gpu:
        summary = arena.play(resources__checkpoint_seconds=0, **only_training)
        if lasting:
            assert "Out of memory; use smaller batches" in rows(summary)["none"]["reason"]
            summary = arena.play(**only_training)
    assert (summary.failed, trained) == (0, epochs)
    assert emptied[2] > emptied[1]


def test_every_way_of_saying_out_of_memory_is_understood():
    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(2**60, dtype=torch.uint8)
    errors = [
        on_cpu.value,
        torch.OutOfMemoryError(NO_MEMORY),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("FIND was unable to find an engine to execute this computation"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
        RuntimeError("Unable to find a valid cuDNN algorithm to run convolution"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCr"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle"),
        RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
    ]
    others = [
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_INVALID_VALUE, when calling `cusolverDnXsy"),
        RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"),
        RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
    ]
    assert list(filter(is_out_of_memory, errors + others)) == errors


def test_a_run_and_the_doctor_name_a_driver_that_is_too_old(arena, monkeypatch, capsys):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please update your "
            "GPU driver by downloading and installing a new version"
        )

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(report, "examine", lambda device: True)
    arena.play()
    report.examine_machine()
    doctor, run = capsys.readouterr()
    cause = "too old (found version 12040) for this torch's CUDA 13.0; update the driver"
    assert "Running on the CPU (no GPU: " in run and cause in run and cause in doctor


@pytest.mark.slow
def test_a_dry_run_rehearses_on_the_gpu(arena, gpu):
    plan = arena.prepare(data__limit=60).plan
    with gpu:
        _, time, memory, _ = forecast(plan, DryRun(), serial=True)
    assert time.startswith("Time:     about ") and " on Simulated" in time
    assert gpu.peak and "of a GPU's for each stage" in memory


def searched(device, before_a_chunk=lambda: None):
    """The images found, and the chunks. Each image keeps about 16 kB for its backward pass."""
    chunks = []

    def loss(images, labels):
        chunks.append(len(images))
        before_a_chunk()
        return (images.repeat(1, 256).sin().sin().sin() - labels[:, None]).square().mean(1)

    prior = Prior(generate=torch.tanh, realism=lambda images: images.mean(1), latent_size=4)
    with stream("search"):
        found = search_points(prior, loss, torch.arange(520, device=device) % 2, 1, Context(device))
    return found.cpu(), chunks


def test_the_latent_search_fits_its_chunks_to_the_memory(gpu):
    expected, on_cpu = searched(CPU)
    assert max(on_cpu) == 64
    with gpu:
        assert max(searched(ELSEWHERE)[1]) == 512
        gpu.capacity = gpu.peak // 8
        found, chunks = searched(ELSEWHERE)
    assert 16 < max(chunks) < 128 and gpu.refusals == 0
    torch.testing.assert_close(found, expected)


def test_the_latent_search_halves_its_chunks_when_a_neighbour_takes_the_memory(gpu):
    sizes = iter([2**40] * 2)  # Until it has measured.
    with gpu:
        found, chunks = searched(ELSEWHERE, lambda: setattr(gpu, "capacity", next(sizes, 2**20)))
    assert chunks[2] == 512 and max(chunks[-3:]) < 128 and gpu.refusals > 0
    torch.testing.assert_close(found, searched(CPU)[0])
    gpu.capacity = 2**40
    with gpu, pytest.raises(torch.OutOfMemoryError):
        sizes = iter([2**40] * 2)
        searched(ELSEWHERE, lambda: setattr(gpu, "capacity", next(sizes, 0)))


@pytest.mark.slow
def test_the_doctor_passes_a_sound_device_and_fails_a_full_one(gpu, monkeypatch, capsys):
    monkeypatch.setattr(trials, "GPU_SPEED_TRIAL", (2, 4))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with gpu:
        assert report.examine_gpu(0), capsys.readouterr().out
        gpu.capacity = 0
        assert not report.examine_gpu(0)
    shown = capsys.readouterr().out
    assert "Simulated, 1024.0 of 1024.0 GiB free" in shown and "FAILED  train" in shown
