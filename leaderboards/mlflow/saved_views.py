"""MLflow's tables show no score unless a saved view names its column."""

import json
from collections.abc import Iterable
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from arena.leaderboards.mlflow.tracking import Tracking, mlflow_key

_TAG, RANKED = "mlflow.sharedViewState.{}", "board"
# MLflow keeps each experiment's columns in the browser's storage, but never a saved view's.
# It would also open in its pages for language models, with its Assistant over the table.
_REMEMBER = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
for (const [id, state] of Object.entries(%s)) {
  if (localStorage.getItem(`arena-view-${id}`) === state) continue;
  localStorage.setItem(`arena-view-${id}`, state);
  const key = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`;
  localStorage.setItem(key, state);
}
</script>"""


def remembering(tracking: Tracking) -> str:
    """Return a script that makes each ranked view the usual one, until the user changes that."""
    views = {
        e.experiment_id: e.tags.get(_TAG.format(RANKED)) for e in tracking.experiments().values()
    }
    states = {key: json.loads(view)["state"] for key, view in views.items() if view}
    return _REMEMBER % htmlsafe_json_dumps(states)


def link(experiment: Any, key: str) -> str:
    """The link is relative to the server. Any further parameter would switch the view off."""
    runs = f"#/experiments/{experiment.experiment_id}/runs"
    return f"{runs}?workflowType=machine_learning&viewStateShareKey={key}"


def metric_columns(metrics: Iterable[str]) -> dict[str, int]:
    return {f"metrics.`{name}`": max(70, 35 + 6 * len(name)) for name in map(mlflow_key, metrics)}


def save(
    tracking: Tracking,
    experiment: Any,
    key: str,
    name: str,
    widths: dict[str, int],
    order: str,
    ascending: bool = True,
    query: str = "",
) -> str:
    """Save a view of the columns in `widths`, sorted by the metric `order`, and return its link."""
    state = {
        "orderByKey": f"metrics.`{mlflow_key(order)}`",
        "orderByAsc": ascending,
        "searchFilter": query,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    view = {"name": name[:100], "createdAt": experiment.creation_time, "state": json.dumps(state)}
    tracking.tag_experiment(experiment, _TAG.format(key), json.dumps(view))
    return link(experiment, key)
