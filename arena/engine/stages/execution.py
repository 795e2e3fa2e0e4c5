"""Running one stage and publishing its result, the same way under every runner."""

import ctypes
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass

import torch

from arena import __version__
from arena.api.context import Context, Loops, Monitor
from arena.data.splits import Splits
from arena.engine.stages.stage import AnyStage, StageInputs
from arena.errors import Diverged, explain
from arena.hashing import checksum
from arena.seeding import stream
from arena.store.cache import StageCache, StageResult
from arena.store.codec import pack, unpack
from arena.store.volume import StoreError
from arena.training import devices
from arena.training.finite import checking_later, raise_pending


class OutOfMemory(str):
    """The failure of a stage that may get further with more room."""


class BrokenGpu(str):
    """The failure of a stage after which this process can run no other."""


@dataclass(frozen=True)
class Request:
    """Where and how fast a stage runs, which is no part of its key."""

    cpu: int = 1
    gpu: float = 0.0
    time_limit: float | None = None
    checkpoint_seconds: float = 60.0

    def over_time(self) -> str:
        return f"Stopped at its time limit of {self.time_limit:g} s"


class _StoreMonitor(Monitor):
    def __init__(
        self, key: str, results: StageCache, interval: float, report: Callable[[float], None]
    ) -> None:
        self.key, self.results, self.interval, self.report = key, results, interval, report
        self.started = self.saved = time.monotonic()

    def progress(self, share: float) -> None:
        self.report(share)

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self.saved >= self.interval

    def save(self, checkpoint: Loops) -> None:
        raise_pending()  # A resumed stage would not know what went wrong before.
        seconds = time.monotonic() - self.started
        self.results.save_checkpoint(self.key, pack([checkpoint, seconds]))
        self.saved = time.monotonic()

    def load(self) -> Loops:
        content = self.results.load_checkpoint(self.key)
        if content is None:
            return {}
        checkpoint, seconds = unpack(content)
        self.started -= seconds
        return dict(checkpoint)


@contextmanager
def _reusing_memory() -> Iterator[None]:
    """Have glibc keep each step's buffers for the next, and return them when the stage ends."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 2**28)
    libc.mallopt(mmap_threshold, 2**25)
    try:
        yield
    finally:
        libc.malloc_trim(0)


def execute(
    stage: AnyStage,
    splits: Splits,
    results: StageCache,
    request: Request,
    report: Callable[[float], None] = lambda share: None,
) -> str | None:
    """Return why the stage failed, or None once its result is in the store."""
    if request.gpu and not torch.cuda.is_available():
        return (
            f"It was given a GPU, but torch {torch.__version__} on {platform.node()} sees none. "
            f"Run arena doctor there, or set resources.{stage.kind}.gpu=0"
        )
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(request.cpu)
        with redirect_stdout(sys.stderr), torch.enable_grad(), _reusing_memory():
            _run(stage, splits, results, request, report)
    except StoreError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return _failure(error, stage, results)
    finally:
        torch.set_num_threads(threads)
        devices.free_gpu_cache()
    return None


def _failure(error: BaseException, stage: AnyStage, results: StageCache) -> str:
    if devices.gpu_is_broken():
        while isinstance(error.__context__, RuntimeError):  # Tidying up has failed as well.
            error = error.__context__
        # The further lines of a CUDA error are the same advice every time.
        return BrokenGpu(explain(error).partition("\n")[0])
    if devices.is_out_of_memory(error):
        first_sentences = ". ".join(explain(error).partition("\n")[0].split(". ")[:3])
        return OutOfMemory(f"Out of memory; use smaller batches or images. {first_sentences}")
    with suppress(StoreError):  # The fault is the stage's own, so its checkpoint may hold it.
        results.drop_checkpoint(stage.key)
        if isinstance(error, Diverged):
            results.note_divergence(stage.key, str(error))
    return explain(error)


def _run(
    stage: AnyStage,
    splits: Splits,
    results: StageCache,
    request: Request,
    report: Callable[[float], None],
) -> None:
    # Workers are reused, so nothing that an earlier plugin set may linger.
    torch.set_default_dtype(torch.float32)
    device = devices.GPU if request.gpu else torch.device("cpu")
    torch.backends.cudnn.benchmark = device.type == "cuda"
    monitor = _StoreMonitor(stage.key, results, request.checkpoint_seconds, report)
    ctx = Context(device, monitor=monitor)
    # Not the key: every defense then meets the same shards and batches, which steadies ranks.
    with stream(stage.seed, stage.name), checking_later():
        values, tensors = stage.run(StageInputs(splits, results, ctx))
    content = pack(tensors)
    stage_result = StageResult(
        label=stage.label,
        values=asdict(values),
        curves=dict(ctx.curves),
        seconds=time.monotonic() - monitor.started,
        machine={
            "arena": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            "threads": request.cpu,
            "precision": ctx.precision or "float32",
        },
        tensors=checksum(content),
    )
    results.publish(stage.key, stage_result, content)
