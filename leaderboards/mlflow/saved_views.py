"""MLflow's tables show no score unless a saved view names its column."""

import json
from collections.abc import Iterable
from typing import Any

from arena.leaderboards.mlflow.tracking import Tracking, mlflow_key


def link(experiment: Any, key: str) -> str:
    """The link is relative to the server. Any further parameter would switch the view off."""
    runs = f"#/experiments/{experiment.experiment_id}/runs"
    return f"{runs}?workflowType=machine_learning&viewStateShareKey={key}"


def metric_columns(metrics: Iterable[str]) -> dict[str, int]:
    return {f"metrics.`{name}`": max(70, 45 + 7 * len(name)) for name in map(mlflow_key, metrics)}


def save(
    tracking: Tracking,
    experiment: Any,
    key: str,
    name: str,
    widths: dict[str, int],
    ascending: bool = True,
    query: str = "",
) -> str:
    """Save a view of the columns in `widths`, sorted by the first, and return its link."""
    state = {
        "orderByKey": next(iter(widths)),
        "orderByAsc": ascending,
        "searchFilter": query,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    view = {"name": name[:100], "createdAt": experiment.creation_time, "state": json.dumps(state)}
    tracking.tag_experiment(experiment, f"mlflow.sharedViewState.{key}", json.dumps(view))
    return link(experiment, key)
