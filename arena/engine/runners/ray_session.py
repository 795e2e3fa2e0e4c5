"""Starting a private Ray on loopback, or joining the user's cluster."""

import gc
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from arena.engine.runners import allotment
from arena.errors import InputError, require
from arena.offline import silence_ray

WORKER_BYTES = 2**30
# One for all sessions, since Ray's driver keeps the first token that it reads.
_TOKEN = secrets.token_hex(32)
_TUNE = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_worker_niceness": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Otherwise Ctrl-C makes `fit` return as though all were done.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # The store is what we resume from, and Tune's own snapshots grow with every trial.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
}


@dataclass(frozen=True)
class Session:
    scratch: Path
    is_private: bool


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def ray_session(address: str | None, data_bytes: int) -> Iterator[Session]:
    """Keep Ray up for the block. A Ray that the caller started is used as it is."""
    host = _reachable_host(address) if address else None
    silence_ray(loopback=address is None or host in ("127.0.0.1", "localhost"))
    with ExitStack() as stack:
        stack.enter_context(environment(_TUNE))
        import ray

        # Short, because Ray keeps sockets in it and their paths are limited to 107 bytes.
        base = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 20 else None
        folder = tempfile.TemporaryDirectory("", "arena", base, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(folder))
        session = Session(scratch, is_private=address is None and not ray.is_initialized())
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if ray.is_initialized():
            require(address is None, "Ray is already connected, so leave the address out")
        elif address is None:
            # Ray would keep a token of its own under HOME, which workers do not share.
            token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
            stack.enter_context(environment(token))
            stack.callback(_stop_local, set(psutil.Process().children(recursive=True)))
            _start_local(scratch, data_bytes)
        else:
            stack.callback(_disconnect)
            try:
                ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(f"Cannot join the Ray cluster at {address}: {error}") from error
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place.
        yield session


def _reachable_host(address: str) -> str | None:
    """Ray retries a wrong address for minutes, so try the port first."""
    if address == "auto":
        return None
    require("://" not in address, "Give the head's HOST:PORT and run on a node of the cluster")
    try:
        url = urlsplit(f"//{address}")
        if url.hostname is None or url.port is None:
            raise ValueError("write HOST:PORT or auto")
        socket.create_connection((url.hostname, url.port), timeout=5).close()
    except (OSError, ValueError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    return url.hostname


def _start_local(scratch: Path, data_bytes: int) -> None:
    import ray

    room = max(1, min(allotment.memory(), psutil.virtual_memory().available) // WORKER_BYTES)
    # Every head asks the cloud providers' metadata addresses where it runs, with no switch to
    # stop it, unless this file is in its home. So it gets a home of its own.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    homes = {name: str(Path.home()) for name in ("HOME", "USERPROFILE")}
    # Where /dev/shm is too small for the images, Ray then maps a file in the scratch folder.
    on_disk = {"RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1"}
    with environment(dict.fromkeys(homes, str(scratch)) | on_disk):
        ray.init(
            "local",
            num_cpus=min(allotment.cores(), room),
            num_gpus=allotment.gpus(),
            resources={"TPU": 0},
            object_store_memory=2**27 + int(1.1 * data_bytes),
            include_dashboard=False,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            runtime_env={"env_vars": homes},
            _temp_dir=str(scratch),
        )


def _disconnect() -> None:
    """If another thread collects one of Ray's handles during a shutdown, Ray ends the process."""
    import ray

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        gc.collect()
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()


def _stop_local(earlier: set[psutil.Process]) -> None:
    # Ray's agents outlive a shutdown by up to a minute unless they are ended too.
    started = set(psutil.Process().children(recursive=True)) - earlier
    _disconnect()
    for process in started:
        with suppress(psutil.Error):
            if "ray" in " ".join(process.cmdline()):
                process.kill()
    psutil.wait_procs(started, timeout=1)
