"""This process serves MLflow's pages on loopback, to whoever holds the link."""

import logging
import os
import secrets
import socket
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from arena.errors import InputError
from arena.leaderboards.mlflow.database import SERVER_LOG
from arena.leaderboards.mlflow.guard import guarded
from arena.leaderboards.mlflow.tracking import Tracking
from arena.offline import silence_mlflow

HOST = "127.0.0.1"


def claim_port(port: int | None) -> socket.socket:
    """Listen on this port or any free one, so that nobody else can take it and get the token."""
    try:
        return socket.create_server((HOST, port or 0))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}") from error


@contextmanager
def serving(tracking: Tracking, listener: socket.socket) -> Iterator[tuple[str, Future[None]]]:
    """Serve during the block, which gets the link with its token, and the server to wait for."""
    token, port = secrets.token_urlsafe(32), listener.getsockname()[1]
    config = uvicorn.Config(
        guarded(_mlflow_app(tracking), token, cookie=f"arena-ui-{port}"),
        lifespan="off",  # MLflow's start-up would tidy up after the user's other servers.
        ws="none",
        access_log=False,  # It would hold the token.
        log_config=None,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    with ThreadPoolExecutor(1) as thread:
        try:
            yield f"http://{HOST}:{port}/?token={token}", thread.submit(server.run, [listener])
        finally:
            server.should_exit = True


def _mlflow_app(tracking: Tracking) -> ASGIApp:
    """Set it up as `mlflow server` does. That command would listen without our guard."""
    silence_mlflow()
    from mlflow.server import constants

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: tracking.uri,
        constants.REGISTRY_STORE_URI_ENV_VAR: tracking.uri,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: tracking.artifacts.as_uri(),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "_MLFLOW_SERVER_BOOT_ID": uuid.uuid4().hex,  # A server refuses to run stored scorers' code.
    }
    with warnings.catch_warnings(action="ignore"):
        from mlflow.server.fastapi_app import app
    # MLflow reports errors on pages that work, and they would bury the link.
    log = logging.FileHandler(tracking.folder / SERVER_LOG, "w")
    for logger in map(logging.getLogger, ("mlflow", "uvicorn")):
        logger.handlers, logger.propagate = [log], False
    served: ASGIApp = app
    return served
