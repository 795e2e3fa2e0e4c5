"""A board as an MLflow experiment: one run per defense, behind a saved view that shows ranks."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from arena.hashing import digest
from arena.leaderboards import explaining, wording
from arena.leaderboards.formats import markdown_text
from arena.leaderboards.match_runs import MatchRuns, mlflow_key
from arena.leaderboards.pictures import thumbnail
from arena.leaderboards.ranking import Board
from arena.leaderboards.report import REPORT
from arena.leaderboards.rows import Row
from arena.leaderboards.shelf import write_files
from arena.leaderboards.standings import Standing
from arena.store.records import UNDEFENDED

_VIEW = "board"
_RUNS = "runs?workflowType=machine_learning"
_DIGITS = 4


class BoardRuns:
    def __init__(self, board: Board, matches: MatchRuns) -> None:
        self.board, self.matches = board, matches
        self.tracking, self.client = matches.tracking, matches.client
        info, track = board.info, board.sheet.name
        name = f"{info.name} {track} board ({info.id})"
        self.experiment = self.tracking.experiment(f"{info.id}-{track}", name)
        self.path = f"#/experiments/{self.experiment.experiment_id}"

    @property
    def link(self) -> str:
        """Relative to the server. Any further parameter would switch the saved view off."""
        return f"{self.path}/{_RUNS}&viewStateShareKey={_VIEW}"

    def sync(self, edition: str, report: Callable[[], dict[str, bytes]]) -> None:
        wanted = {standing.entry.version for standing in self.board.standings}
        runs: dict[str, Any] = {}
        for run in sorted(self.tracking.runs(self.experiment), key=lambda run: run.info.run_id):
            version = run.data.tags.get("arena.row")
            if version and (version not in wanted or runs.setdefault(version, run) is not run):
                self.tracking.remove(run)
        for standing in self.board.standings:
            if standing.entry.version not in runs:
                tags = {"arena.row": standing.entry.version, "mlflow.runName": standing.name[:250]}
                runs[standing.entry.version] = self.client.create_run(
                    self.experiment.experiment_id, tags=tags
                )
        # A run of its own would show up as a row, so the control's run holds the report.
        control = min(self.board.standings, key=lambda standing: standing.name != UNDEFENDED)
        holder = runs[control.entry.version]
        report_link = f"[Full report]({self.path}/runs/{holder.info.run_id}/artifacts/{REPORT})"
        for standing, row in zip(self.board.standings, self.board.rows, strict=True):
            self._write_row(runs[standing.entry.version], standing, row, report_link)
        if holder.data.tags.get("arena.report") != edition:
            self._write_report(holder.info.run_id, report())
            self.client.set_tag(holder.info.run_id, "arena.report", edition)
        self._describe(report_link)

    def _write_row(self, run: Any, standing: Standing, row: Row, report_link: str) -> None:
        from mlflow.entities import Metric, RunTag

        seeds = wording.seed_count(row["seeds"])
        tags = {
            "mlflow.runName": standing.name[:250],
            "mlflow.note.content": self._description(standing, row, report_link),
            "status": row["status"],
            "attack": wording.attack_name(row["attack"], row["epoch"]),
            "notes": ", ".join([*["tied"] * row["tied"], *wording.remarks(row), seeds]),
        }
        stamp = digest(row, tags, self.matches.pictures_allowed)
        if run.data.tags.get("arena.stamp") == stamp and run.info.status != "RUNNING":
            return
        # A metric cannot be deleted, and of two values the later timestamp wins.
        values = dict.fromkeys(run.data.metrics, math.nan) | {
            mlflow_key(name): float(f"{value:.{_DIGITS}g}")
            for name, value in row.items()
            if isinstance(value, int | float) and not isinstance(value, bool)
        }
        now, run_id = int(time.time() * 1000), run.info.run_id
        # A colleague's clock may be ahead.
        now = max(now, int(run.data.tags.get("arena.written", 0)) + 1)
        self.client.log_batch(
            run_id,
            [Metric(name, value, now, 0) for name, value in values.items()],
            tags=[RunTag(k, v) for k, v in (tags | {"arena.written": str(now)}).items()],
        )
        if row["rank"] and self.matches.pictures_allowed:
            match = standing.result.matches[0]
            if image := thumbnail(match, self.matches.results, self.board.sheet):
                self.client.log_image(run_id, image, "reconstructions.png")
        self.client.set_tag(run_id, "arena.stamp", stamp)
        self.client.set_terminated(run_id, "FINISHED" if row["rank"] else "FAILED")

    def _description(self, standing: Standing, row: Row, report_link: str) -> str:
        matches = f"#/experiments/{self.matches.experiment.experiment_id}"
        query = quote(f"tags.defense_version = '{standing.entry.version}'")
        lines = [f"{report_link} · [All its matches]({matches}/{_RUNS}&searchFilter={query})", ""]
        if row["reason"]:
            lines.append(f"{row['status'].capitalize()}: {markdown_text(row['reason'][:1000])}\n")
        score, label = self.board.sheet.ranking, standing.roster.label
        listed = sorted(standing.counted, key=lambda m: (m.seed, label(m.attack), m.epoch or 0))
        for match in listed[:20]:
            if run_id := self.matches.run_id(match):
                name = markdown_text(wording.attack_name(label(match.attack), match.epoch)[:100])
                result = wording.number(score, match.scores.get(score.name))
                lines.append(f"- [{name}, seed {match.seed}]({matches}/runs/{run_id}): {result}")
        return "\n".join(lines)

    def _write_report(self, run_id: str, files: dict[str, bytes]) -> None:
        with TemporaryDirectory() as folder:
            write_files(files, Path(folder))
            self.client.log_artifacts(run_id, folder)

    def _describe(self, report_link: str) -> None:
        sheet = self.board.sheet
        scores = map(mlflow_key, ("accuracy", sheet.ranks_by, *sheet.beside))
        metrics = {"rank": 70} | {name: max(90, 60 + 6 * len(name)) for name in scores}
        widths = {f"metrics.`{name}`": width for name, width in metrics.items()}
        widths |= {"tags.`notes`": 320, "tags.`attack`": 160}
        state = {
            "orderByKey": "metrics.`rank`",
            "orderByAsc": True,
            "selectedColumns": list(widths),
            "columnOrder": list(widths),
            "columnWidths": widths,
        }
        view = {"name": "Ranked board", "createdAt": self.experiment.creation_time}
        remarks = [*wording.warnings(self.board), *wording.notes(self.board)]
        notes = [f"- {markdown_text(note[:400])}" for note in remarks]
        info = self.board.info
        headline = f"{info.note} {explaining.finding(self.board)}".strip()
        matches = f"[All matches](#/experiments/{self.matches.experiment.experiment_id}/{_RUNS})"
        tags = {
            f"mlflow.sharedViewState.{_VIEW}": json.dumps(view | {"state": json.dumps(state)}),
            "mlflow.note.content": "\n".join(
                [f"{markdown_text(headline)} {report_link} · {matches}", "", *notes]
            )[:5000],
        }
        for name, value in tags.items():
            if self.experiment.tags.get(name) != value:
                self.client.set_experiment_tag(self.experiment.experiment_id, name, value)
