"""Each row of a board keeps one MLflow run, whatever becomes of its score and its rank."""

import io
import math
import time
from collections.abc import Mapping
from typing import Any

from PIL import Image

from arena.hashing import digest
from arena.leaderboards.mlflow.match_runs import MatchRuns, magnified
from arena.leaderboards.mlflow.tracking import mlflow_key
from arena.leaderboards.tables import fields, wording
from arena.leaderboards.tables.formats import markdown_text
from arena.ranking.boards import Board
from arena.ranking.standings import Standing, epoch_of

Answers = Mapping[str, Mapping[str, float]]
"""It holds a metric from each track, for every defense."""
_DIGITS, _LISTED, _BAND = 4, 20, 1_000_000
_CURVES = "curves.png"


def _age(standing: Standing) -> int:
    """MLflow puts the newest run first, so a better row is some milliseconds younger.

    The age depends on this row alone, since on a server no run can move when a rival arrives.
    """
    if not standing.row["rank"]:
        return 3 * _BAND
    within = _BAND / 2 - _BAND / 100 * math.asinh(1e6 * standing.privacy)
    band = _BAND if standing.row["status"] == "over_budget" else 0
    return band + round(min(max(within, 0), _BAND))


def _params(standing: Standing) -> dict[str, str]:
    """A parameter can never be rewritten, so a tuned one goes in the name and in a tag."""
    texts = standing.entry.texts.items()
    return {mlflow_key(key): text for key, text in texts if text.partition("(")[0] != "tune"}


def run_name(standing: Standing) -> str:
    """A shared server may drop every other column, so the name says all that matters."""
    row = standing.row
    rank = f"{fields.text('rank', None, row, standing)}." if row["rank"] else ""
    status = f"{row['status'].replace('_', ' ').upper()}:" * (row["status"] != "ranked")
    words = [" ".join(filter(None, [rank, status, fields.tuned_name(standing)[:200]]))]
    if standing.is_scored:
        words.append(wording.number(wording.ACCURACY, row["accuracy"]))
        words.append(wording.number(standing.track.ranking, standing.score))
    return " · ".join(words)


class RowRuns:
    def __init__(self, board: Board, experiment: Any, matches: MatchRuns, answers: Answers) -> None:
        self.board, self.experiment, self.answers = board, experiment, answers
        self.matches, self.tracking, self.client = matches, matches.tracking, matches.client

    def _start(self, standing: Standing) -> int:
        return int(self.experiment.creation_time - _age(standing))

    def runs(self) -> dict[str, Any]:
        """Return each row's run by its label, and remove the runs of rows that have gone."""
        found = list(self.tracking.runs(self.experiment, with_deleted=True))
        found = [run for run in found if "arena.row" in run.data.tags]
        found.sort(key=lambda run: (run.info.lifecycle_stage != "active", run.info.run_id))
        runs = {}
        for standing in self.board.standings:
            run = next((run for run in found if _belongs(run, standing)), None)
            if run is None:
                tags = {"arena.row": standing.entry.version, "mlflow.runName": run_name(standing)}
                start = self._start(standing)
                run = self.client.create_run(self.experiment.experiment_id, start, tags)
            elif run.info.lifecycle_stage != "active":
                self.client.restore_run(run.info.run_id)
            runs[standing.name] = run
            found = [other for other in found if other is not run]
        for run in (run for run in found if run.info.lifecycle_stage == "active"):
            self.tracking.remove(run)
        return runs

    def _metrics(self, standing: Standing) -> dict[str, float]:
        values = standing.row | magnified(standing.row, standing.track)
        values |= {name: own.get(standing.name) for name, own in self.answers.items()}
        return {
            mlflow_key(name): float(f"{value:.{_DIGITS}g}" if isinstance(value, float) else value)
            for name, value in values.items()
            if isinstance(value, int | float) and not isinstance(value, bool)
        }

    def write(self, run: Any, standing: Standing, links: str) -> None:
        row, run_id, score = standing.row, run.info.run_id, standing.track.ranking
        seeds = "single seed" if row["seeds"] == 1 else f"{row['seeds']} seeds"
        shown = fields.values(row, standing, None)
        tags = {
            "arena.row": standing.entry.version,
            "mlflow.runName": run_name(standing),
            "mlflow.note.content": f"{links}\n\n{self._description(standing)}",
            "defense": standing.name[:1000],
            "status": row["status"],
            "score": fields.text(score.name, score, row, standing),
            "chosen": shown["chosen"],
            "attack": wording.attack_name(row["attack"], row["epoch"]),
            "notes": ", ".join([*["tied"] * row["tied"], *wording.remarks(row), seeds])
            + (f": {row['reason'][:300]}" if row["reason"] else ""),
        }
        metrics = self._metrics(standing)
        stamp = digest(row, metrics, tags, self.matches.pictures_allowed)
        is_written = run.data.tags.get("arena.stamp") == stamp and run.info.status == "FINISHED"
        if is_written and not self.matches.pictures_lost:
            return
        if standing.is_scored:
            self.matches.log_picture(run, standing.result.matches[0])
            tags["mlflow.note.content"] += self._log_curves(run_id, standing, tags["attack"])
        # Of two values the later timestamp wins, and a colleague's clock may be ahead.
        now = max(int(time.time() * 1000), int(run.data.tags.get("arena.written", 0)) + 1)
        tags["arena.written"] = str(now)
        # A metric cannot be taken back, so one that no longer holds becomes NaN.
        metrics = dict.fromkeys(run.data.metrics, math.nan) | metrics
        points = [(name, value, 0) for name, value in metrics.items()]
        self.tracking.write(run, tags, _params(standing), points, now)
        start = self.tracking.backdate(run, self._start(standing))
        self.client.set_terminated(
            run_id, "FINISHED", start + round(1000 * (row["training_seconds"] or 0))
        )
        self.client.set_tag(run_id, "arena.stamp", stamp)

    def _log_curves(self, run_id: str, standing: Standing, attack: str) -> str:
        """Return the Markdown that shows them. They are a picture, which can be replaced."""
        from arena.leaderboards.pages.curves import row_curves  # matplotlib is slow to import.

        png = row_curves(standing, attack, self.matches.attack_curves(standing.result.matches[0]))
        if png is None:
            return ""
        self.client.log_image(run_id, Image.open(io.BytesIO(png)), _CURVES)
        return f"\n\n![Curves](./get-artifact?path={_CURVES}&run_uuid={run_id})"

    def _description(self, standing: Standing) -> str:
        row, score, label = standing.row, standing.track.ranking, standing.roster.label
        place, lines = f"#/experiments/{self.matches.experiment.experiment_id}/runs", []
        if row["reason"]:
            status = row["status"].replace("_", " ").capitalize()
            lines.append(f"{status}: {markdown_text(row['reason'][:1000])}\n")
        strongest = standing.result.matches if standing.is_scored else []
        listed = sorted(
            standing.counted,
            key=lambda m: (m not in strongest, m.seed, label(m.attack), m.epoch or 0),
        )
        for match in listed[:_LISTED]:
            if run_id := self.matches.run_id(match):
                name = wording.attack_name(label(match.attack)[:100], epoch_of(match))
                result = f"{score.heading} {wording.number(score, match.scores.get(score.name))}"
                mark = ", **the strongest attack**" * (match in strongest)
                link = f"[{markdown_text(name)}, seed {match.seed}]({place}/{run_id})"
                lines.append(f"- {link}: {markdown_text(result)}{mark}")
        lines += [f"- and {len(listed) - _LISTED} more"] * (len(listed) > _LISTED)
        return "\n".join(lines)


def _belongs(run: Any, standing: Standing) -> bool:
    """After an edit to its code a row keeps its run, unless that holds other parameters."""
    if run.data.tags["arena.row"] == standing.entry.version:
        return True
    is_alike = run.data.params.items() <= _params(standing).items()
    return bool(is_alike and run.data.tags.get("defense") == standing.name[:1000])
