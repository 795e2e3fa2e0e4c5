"""This process serves MLflow's pages on loopback, to whoever holds the link."""

import logging
import os
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from arena.leaderboards.mlflow import saved_views
from arena.leaderboards.mlflow.address import Address
from arena.leaderboards.mlflow.database import SERVER_LOG
from arena.leaderboards.mlflow.guard import guarded
from arena.leaderboards.mlflow.tracking import Tracking
from arena.offline import silence_mlflow


@contextmanager
def serving(tracking: Tracking, address: Address) -> Iterator[Future[None]]:
    """Serve during the block, which gets the server to wait for."""
    config = uvicorn.Config(
        guarded(_mlflow_app(tracking), address.token, cookie=f"arena-ui-{address.port}"),
        lifespan="off",  # MLflow's start-up would tidy up after the user's other servers.
        ws="none",
        access_log=False,  # It would hold the token.
        log_config=None,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(server.run, [address.listener])
        finally:
            server.should_exit = True


def _mlflow_app(tracking: Tracking) -> ASGIApp:
    """Set it up as `mlflow server` does. That command would listen without our guard."""
    silence_mlflow()
    import mlflow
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
    front = Path(mlflow.__path__[0], "server/js/build/index.html").read_text()

    async def served(scope: Scope, receive: Receive, send: Send) -> None:
        answer: ASGIApp = app
        if scope["path"] == "/":
            page = front.replace("</head>", f"{saved_views.remembering(tracking)}</head>")
            answer = HTMLResponse(page, headers={"X-Frame-Options": "SAMEORIGIN"})
        await answer(scope, receive, send)

    return served
