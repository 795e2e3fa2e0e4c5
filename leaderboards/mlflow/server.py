"""A light MLflow server on loopback, for `arena ui`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

import psutil

from arena.errors import InputError, StageError
from arena.leaderboards.mlflow.tracking import Tracking
from arena.offline import MLFLOW_ENVIRONMENT

HOST = "127.0.0.1"
START_SECONDS = 180


def claim_port(port: int | None) -> int:
    """The port asked for, or any free one."""
    try:
        with socket.create_server((HOST, port or 0)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}") from error


@contextmanager
def serving(tracking: Tracking, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server that answers by the time the block starts, and is gone when it ends."""
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--backend-store-uri", tracking.uri]
    command += ["--artifacts-destination", tracking.artifacts.as_uri()]
    # The defaults start sixteen processes.
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    environment = os.environ | MLFLOW_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log = tracking.folder / "mlflow-server.log"
    with log.open("wb") as sink:
        server = subprocess.Popen(
            command, stdout=sink, stderr=sink, env=environment, cwd=tracking.folder
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise StageError(f"The MLflow server did not start; see {log}")
            time.sleep(0.2)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            _end(psutil.Process(server.pid))
        server.wait()


def _answers(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _end(server: psutil.Process) -> None:
    family = [*server.children(recursive=True), server]
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        family = psutil.wait_procs(family, timeout=5)[1]
