"""MLflow's saved views, without which its tables show no score."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from arena.leaderboards.mlflow.match_runs import mlflow_key


@dataclass(frozen=True)
class View:
    key: str
    name: str
    metrics: Sequence[str]
    """The first one sorts."""
    ascending: bool
    tags: Mapping[str, int]
    """With their widths. They follow the metrics."""
    later_metrics: Sequence[str] = ()
    query: str = ""


def link(experiment: Any, key: str) -> str:
    """Relative to the server. Any further parameter would switch the view off."""
    runs = f"#/experiments/{experiment.experiment_id}/runs"
    return f"{runs}?workflowType=machine_learning&viewStateShareKey={key}"


def _widths(metrics: Sequence[str]) -> dict[str, int]:
    return {f"metrics.`{name}`": max(70, 45 + 7 * len(name)) for name in map(mlflow_key, metrics)}


def save(client: Any, experiment: Any, view: View) -> str:
    """Returns its link."""
    widths = _widths(view.metrics) | {f"tags.`{name}`": width for name, width in view.tags.items()}
    widths |= _widths(view.later_metrics)
    state = {
        "orderByKey": next(iter(widths)),
        "orderByAsc": view.ascending,
        "searchFilter": view.query,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    saved = {"name": view.name[:100], "createdAt": experiment.creation_time}
    tag, value = (
        f"mlflow.sharedViewState.{view.key}",
        json.dumps(saved | {"state": json.dumps(state)}),
    )
    if experiment.tags.get(tag) != value:
        client.set_experiment_tag(experiment.experiment_id, tag, value)
    return link(experiment, view.key)
