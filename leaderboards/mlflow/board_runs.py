"""A board is an MLflow experiment, with a run for each defense and a saved view of the ranks."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from arena.hashing import digest
from arena.leaderboards.mlflow import saved_views
from arena.leaderboards.mlflow.match_runs import MatchRuns, magnified
from arena.leaderboards.mlflow.tracking import mlflow_key
from arena.leaderboards.pages.report import REPORT, Report
from arena.leaderboards.tables import wording
from arena.leaderboards.tables.finding import finding
from arena.leaderboards.tables.formats import markdown_text
from arena.ranking.boards import Board
from arena.ranking.standings import Standing
from arena.store.folder import PRIVATE_PICTURES
from arena.store.records import UNDEFENDED
from arena.store.tracks import RECOVERED

_VIEW = "board"
_DIGITS, _LISTED, _DESCRIPTION = 4, 20, 5000
_BAND = 1_000_000
_RELOADING = (
    "MLflow forgets the score columns on a reload. Ranked view brings them back, and Override "
    "saved view keeps them."
)


def _answers(boards: Sequence[Board]) -> dict[str, dict[str, float]]:
    """Name each track's `recovered` after its question, and give it for every defense."""
    return {
        mlflow_key(f"{RECOVERED} {board.track.question}"): {
            standing.name: standing.row[RECOVERED] for standing in board.ranked
        }
        for board in boards
        if RECOVERED in board.track.by_name
    }


def _metrics(standing: Standing, answers: dict[str, dict[str, float]]) -> dict[str, float]:
    values = standing.row | magnified(standing.row, standing.track)
    values |= {name: own.get(standing.name) for name, own in answers.items()}
    return {
        mlflow_key(name): float(f"{value:.{_DIGITS}g}" if isinstance(value, float) else value)
        for name, value in values.items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }


def _age(standing: Standing) -> int:
    """MLflow puts the newest run first, so a better row is some milliseconds younger.

    The age depends on this row alone, since a run's start cannot be changed when a rival arrives.
    """
    if not standing.row["rank"]:
        return 3 * _BAND
    within = _BAND / 2 - _BAND / 100 * math.asinh(1e6 * standing.privacy)
    band = _BAND if standing.row["status"] == "over_budget" else 0
    return band + round(min(max(within, 0), _BAND))


class BoardRuns:
    def __init__(self, board: Board, matches: MatchRuns, tracks: Sequence[Board]) -> None:
        self.board, self.matches, self.answers = board, matches, _answers(tracks)
        self.tracking, self.client = matches.tracking, matches.client
        info, track = board.info, board.track.name
        name = f"{info.name} {track} board ({info.id})"
        self.experiment = self.tracking.experiment(f"{info.id}-{track}", name)
        self.path = f"#/experiments/{self.experiment.experiment_id}"

    @property
    def link(self) -> str:
        """The link is relative to the server."""
        return saved_views.link(self.experiment, _VIEW)

    def sync(self, report: Report, tracks: Sequence["BoardRuns"]) -> None:
        standings, created = self.board.standings, self.experiment.creation_time
        wanted = {
            s.entry.version: (s.name, set(_metrics(s, self.answers)), created - _age(s))
            for s in standings
        }
        runs: dict[str, Any] = {}
        for run in sorted(self.tracking.runs(self.experiment), key=lambda run: run.info.run_id):
            if version := run.data.tags.get("arena.row"):
                # Neither a metric nor a start can be taken back, so such a row starts afresh.
                _, metrics, start = wanted.get(version, ("", set(), None))
                fits = run.info.start_time == start and run.data.metrics.keys() <= metrics
                if not fits or runs.setdefault(version, run) is not run:
                    self.tracking.remove(run)
        for version, (name, _, start) in wanted.items():
            if version not in runs:
                tags = {"arena.row": version, "mlflow.runName": name[:250]}
                runs[version] = self.client.create_run(self.experiment.experiment_id, start, tags)
        # A run of its own would show up as a row, so the control's run holds the report.
        control = min(standings, key=lambda standing: standing.name != UNDEFENDED)
        holder = runs[control.entry.version]
        report_link = f"[Full report]({self.path}/runs/{holder.info.run_id}/artifacts/{REPORT})"
        for standing in standings:
            self._write_row(runs[standing.entry.version], standing, report_link)
        is_there = REPORT in self.matches.artifacts(holder)
        if holder.data.tags.get("arena.report") != report.edition or not is_there:
            self._write_report(holder.info.run_id, report)
            self.client.set_tag(holder.info.run_id, "arena.report", report.edition)
        self._describe(report_link, tracks)

    def _write_row(self, run: Any, standing: Standing, report_link: str) -> None:
        row, run_id = standing.row, run.info.run_id
        seeds = "single seed" if row["seeds"] == 1 else f"{row['seeds']} seeds"
        tags = {
            "mlflow.runName": standing.name[:250],
            "mlflow.note.content": self._description(standing, report_link),
            "status": row["status"],
            "attack": wording.attack_name(row["attack"], row["epoch"]),
            "notes": ", ".join([*["tied"] * row["tied"], *wording.remarks(row), seeds])
            + (f": {row['reason'][:300]}" if row["reason"] else ""),
        }
        metrics = _metrics(standing, self.answers)
        stamp = digest(row, metrics, tags, self.matches.pictures_allowed)
        is_written = run.data.tags.get("arena.stamp") == stamp and run.info.status == "FINISHED"
        if is_written and not self.matches.pictures_lost:
            return
        # Of two values the later timestamp wins, and a colleague's clock may be ahead.
        now = max(int(time.time() * 1000), int(run.data.tags.get("arena.written", 0)) + 1)
        points = [(name, value, 0) for name, value in metrics.items()]
        tags["arena.written"] = str(now)
        self.tracking.write(run, tags, standing.entry.texts, points, now)
        if standing.is_scored:
            self.matches.log_picture(run, standing.result.matches[0])
        self.client.set_tag(run_id, "arena.stamp", stamp)
        trained = round(1000 * (row["training_seconds"] or 0))
        self.client.set_terminated(run_id, "FINISHED", run.info.start_time + trained)

    def _description(self, standing: Standing, report_link: str) -> str:
        row, matches = standing.row, f"#/experiments/{self.matches.experiment.experiment_id}"
        own = f"tags.defense_version = '{standing.entry.version}'"
        view = self._match_view(standing.entry.version, standing.name, own)
        lines = [f"{report_link} · [All its matches]({view})", ""]
        if row["reason"]:
            lines.append(f"{row['status'].capitalize()}: {markdown_text(row['reason'][:1000])}\n")
        score, label = self.board.track.ranking, standing.roster.label
        listed = sorted(standing.counted, key=lambda m: (m.seed, label(m.attack), m.epoch or 0))
        for match in listed[:_LISTED]:
            if run_id := self.matches.run_id(match):
                name = markdown_text(wording.attack_name(label(match.attack), match.epoch)[:100])
                result = wording.number(score, match.scores.get(score.name))
                lines.append(f"- [{name}, seed {match.seed}]({matches}/runs/{run_id}): {result}")
        if len(listed) > _LISTED:
            lines.append(f"- [and {len(listed) - _LISTED} more]({view})")
        return "\n".join(lines)

    def _match_view(self, key: str, name: str, also: str = "") -> str:
        """A view sets the filter too, so that none lingers from the page before."""
        track = self.board.track
        query = " and ".join(filter(None, [f"params.track = '{track.name}'", also]))
        columns = saved_views.metric_columns([track.ranks_by, "accuracy", *track.beside])
        return saved_views.save(
            self.tracking,
            self.matches.experiment,
            key=f"{track.name}-{key}",
            name=f"{track.name}: {name}",
            widths=columns | {"tags.`flags`": 160},
            ascending=track.ranking.private == "higher",
            query=query,
        )

    def _write_report(self, run_id: str, report: Report) -> None:
        with TemporaryDirectory() as folder:
            for name, content in report.files().items():
                if not name.startswith(PRIVATE_PICTURES):
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(content)
            self.client.log_artifacts(run_id, folder)

    def _describe(self, report_link: str, tracks: Sequence["BoardRuns"]) -> None:
        board, track = self.board, self.board.track
        first = ["rank", *board.accuracies, track.ranks_by]
        widths = saved_views.metric_columns(first)
        widths |= {"tags.`notes`": 180} | saved_views.metric_columns(self.answers)
        widths |= {"tags.`attack`": 120}
        widths |= saved_views.metric_columns(track.beside)
        saved_views.save(self.tracking, self.experiment, _VIEW, "Ranked board", widths)
        headline = markdown_text(f"{board.info.note} {finding(board)}".strip())
        links = [f"[Ranked view]({self.link})", report_link]
        links.append(f"[All matches]({self._match_view('all', 'all')})")
        links += [f"[{t.board.track.name} track]({t.link})" for t in tracks if t is not self]
        lines = [f"{' · '.join(links)} · {headline}", ""]
        for remark in (*wording.warnings(board), *wording.notes(board, signs=False), _RELOADING):
            line = f"- {markdown_text(remark[:400])}"
            if len("\n".join([*lines, line])) < _DESCRIPTION - 100:
                lines.append(line)
            elif "more in the report" not in lines[-1]:
                lines.append("- There is more in the report.")
        self.tracking.tag_experiment(self.experiment, "mlflow.note.content", "\n".join(lines))
