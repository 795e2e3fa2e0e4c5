"""This module connects to MLflow, which is only ever a view of the store."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from arena.leaderboards.mlflow import database
from arena.leaderboards.mlflow.database import ADDRESSES, ARTIFACTS, DATABASE, LOCK, SERVER_LOG
from arena.notices import without_paths
from arena.offline import silence_mlflow
from arena.store.atomic import private_mode, protect, restrict
from arena.store.records import BoardInfo

_EXPERIMENT_TAG = "arena.experiment"
_PATHS = {"experiments": "artifact_location", "runs": "artifact_uri"}


def mlflow_key(text: str) -> str:
    return re.sub(r"[^\w.-]|\.\.", "_", text, flags=re.ASCII)[:200]


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


class Tracking:
    """It uses SQLite in the output folder, unless MLFLOW_TRACKING_URI names something else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.named_uri = os.environ.get("MLFLOW_TRACKING_URI") or None

    @property
    def uri(self) -> str:
        return self.named_uri or database.uri_of(self.folder / DATABASE)

    @property
    def artifacts(self) -> Path:
        return self.folder / ARTIFACTS

    @property
    def files(self) -> list[str]:
        """It keeps these files in the output folder."""
        return [LOCK, SERVER_LOG, ADDRESSES, *[DATABASE, ARTIFACTS] * (self.named_uri is None)]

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
        client = database.open_database(self.folder)
        protect(self.artifacts, ["*"], mode := private_mode(self.folder))
        for name in self.files:
            restrict(self.folder / name, mode)
        self._follow_move()
        return client

    def _follow_move(self) -> None:
        """MLflow stores absolute artifact paths and has no call to change them."""
        here = self.artifacts.as_uri()
        with database.editing(self.folder) as connection:
            ours = connection.execute(
                "SELECT experiment_id, artifact_location, value FROM experiments "
                "JOIN experiment_tags USING (experiment_id) WHERE key = ?",
                [_EXPERIMENT_TAG],
            )
            for experiment, old, key in ours.fetchall():
                for table, column in _PATHS.items() if old != f"{here}/{key}" else ():
                    connection.execute(
                        f"UPDATE {table} SET {column} = ? || substr({column}, ?) "
                        "WHERE experiment_id = ?",
                        [f"{here}/{key}", len(old) + 1, experiment],
                    )

    def experiments(self, prefix: str = "") -> dict[str, Any]:
        """Find ours by their keys, which survive renaming. No user writes a key."""
        from mlflow.entities import ViewType

        query = f"tags.`{_EXPERIMENT_TAG}` LIKE '{prefix}%'"
        found = _pages(partial(self.client.search_experiments, ViewType.ALL, filter_string=query))
        oldest_last = sorted(found, key=lambda e: (e.creation_time, e.experiment_id), reverse=True)
        return {experiment.tags[_EXPERIMENT_TAG]: experiment for experiment in oldest_last}

    def experiment(self, info: BoardInfo, part: str, title: str = "") -> Any:
        """Find or make the experiment for one part of a board: its matches, or a track."""
        from mlflow.exceptions import MlflowException

        key = f"{info.id}-{part}"
        if (experiment := self.experiments(key).get(key)) is None:
            name = f"{without_paths(info.title)[:400]} {title or part} ({info.id})"
            location = None if self.named_uri else f"{self.artifacts.as_uri()}/{key}"
            tags = {_EXPERIMENT_TAG: key, "mlflow.experimentKind": "custom_model_development"}
            try:
                self.client.create_experiment(name, location, tags)
            except MlflowException:
                if key not in self.experiments(key):  # Otherwise a colleague was a moment sooner.
                    raise
            experiment = self.experiments(key)[key]
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return experiment

    def runs(self, experiment: Any, with_deleted: bool = False) -> Iterator[Any]:
        from mlflow.entities import ViewType

        view = ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY
        return _pages(partial(self.client.search_runs, [experiment.experiment_id], "", view))

    def backdate(self, run: Any, start: int) -> int:
        """Move a run's start and return it. MLflow has no call for that, so a server's stays."""
        if self.named_uri or run.info.start_time == start:
            return int(run.info.start_time)
        with database.editing(self.folder) as connection:
            change = "UPDATE runs SET start_time = ? WHERE run_uuid = ?"
            connection.execute(change, [start, run.info.run_id])
        return start

    def write(
        self,
        run: Any,
        tags: Mapping[str, str],
        params: Mapping[str, str],
        points: Sequence[tuple[str, float, int]],
        timestamp: int,
    ) -> None:
        """A point is a metric's name, value and step. MLflow refuses to rewrite a parameter."""
        from mlflow.entities import Metric, Param, RunTag

        named = {mlflow_key(name): value[:6000] for name, value in params.items()}
        self.client.log_batch(
            run.info.run_id,
            [Metric(mlflow_key(name), value, timestamp, step) for name, value, step in points],
            [Param(name, value) for name, value in named.items() if name not in run.data.params],
            [RunTag(name, value) for name, value in tags.items()],
        )

    def tag_experiment(self, experiment: Any, name: str, value: str) -> None:
        if experiment.tags.get(name) != value:
            self.client.set_experiment_tag(experiment.experiment_id, name, value)

    def remove(self, run: Any) -> None:
        if run.info.status == "RUNNING":
            self.client.set_terminated(run.info.run_id, "KILLED")
        self.client.delete_run(run.info.run_id)
