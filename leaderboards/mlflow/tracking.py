"""The connection to MLflow, which is only ever a view of the store."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from arena.leaderboards.mlflow.database import (
    ARTIFACTS,
    DATABASE,
    LOCK,
    SERVER_LOG,
    WAIT_SECONDS,
    open_database,
    uri_of,
)
from arena.offline import silence_mlflow
from arena.store.atomic import private_mode, protect, restrict

_EXPERIMENT_TAG = "arena.experiment"


class Tracking:
    """SQLite in the output folder, unless MLFLOW_TRACKING_URI names something else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.named_uri = os.environ.get("MLFLOW_TRACKING_URI") or None
        self.was_set_aside = False

    @property
    def uri(self) -> str:
        return self.named_uri or uri_of(self.folder / DATABASE)

    @property
    def artifacts(self) -> Path:
        return self.folder / ARTIFACTS

    @property
    def files(self) -> list[str]:
        """What it keeps in the output folder."""
        return [LOCK, SERVER_LOG, *[DATABASE, ARTIFACTS] * (self.named_uri is None)]

    @cached_property
    def client(self) -> Any:
        silence_mlflow()
        # MLflow's defaults wait minutes for a server that is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        if self.named_uri:
            return MlflowClient(self.named_uri)
        client, self.was_set_aside = open_database(self.folder)
        protect(self.artifacts, ["*"], mode := private_mode(self.folder))
        for name in self.files:
            restrict(self.folder / name, mode)
        self._follow_move()
        return client

    def _follow_move(self) -> None:
        """MLflow stores absolute artifact paths and has no call to change them."""
        here = self.artifacts.as_uri()
        with closing(sqlite3.connect(self.folder / DATABASE, WAIT_SECONDS)) as database, database:
            ours = database.execute(
                "SELECT experiment_id, artifact_location, value FROM experiments "
                "JOIN experiment_tags USING (experiment_id) WHERE key = ?",
                [_EXPERIMENT_TAG],
            )
            for experiment, old, key in ours.fetchall():
                if (new := f"{here}/{key}") != old:
                    for table, column in (
                        ("experiments", "artifact_location"),
                        ("runs", "artifact_uri"),
                    ):
                        database.execute(
                            f"UPDATE {table} SET {column} = ? || substr({column}, ?) "
                            "WHERE experiment_id = ?",
                            [new, len(old) + 1, experiment],
                        )

    def experiment(self, key: str, name: str) -> Any:
        """The experiment with this key, whatever it has been renamed to. `key` is our own text."""
        from mlflow.entities import ViewType
        from mlflow.exceptions import MlflowException

        client = self.client

        def find() -> Any:
            query = f"tags.`{_EXPERIMENT_TAG}` = '{key}'"
            found = client.search_experiments(ViewType.ALL, filter_string=query)
            return min(found, key=lambda e: (e.creation_time, e.experiment_id), default=None)

        if (experiment := find()) is None:
            location = None if self.named_uri else f"{self.artifacts.as_uri()}/{key}"
            tags = {_EXPERIMENT_TAG: key, "mlflow.experimentKind": "custom_model_development"}
            try:
                client.create_experiment(name, location, tags)
            except MlflowException:
                if find() is None:  # Otherwise a colleague was a moment sooner.
                    raise
            experiment = find()
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return experiment

    def runs(self, experiment: Any) -> Iterator[Any]:
        token = None
        while True:
            page = self.client.search_runs([experiment.experiment_id], page_token=token)
            yield from page
            if not (token := page.token):
                return

    def remove(self, run: Any) -> None:
        if run.info.status == "RUNNING":
            self.client.set_terminated(run.info.run_id, "KILLED")
        self.client.delete_run(run.info.run_id)
