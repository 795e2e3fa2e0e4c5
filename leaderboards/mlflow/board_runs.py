"""A board is an MLflow experiment, with a run for each defense and a saved view of the ranks."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from arena.leaderboards.mlflow import saved_views
from arena.leaderboards.mlflow.match_runs import MatchRuns
from arena.leaderboards.mlflow.row_runs import Answers, RowRuns
from arena.leaderboards.mlflow.tracking import Tracking, mlflow_key
from arena.leaderboards.pages.report import REPORT, Report
from arena.leaderboards.tables import wording
from arena.leaderboards.tables.finding import finding
from arena.leaderboards.tables.formats import markdown_text
from arena.ranking.boards import Board
from arena.store.folder import PRIVATE_PICTURES
from arena.store.records import UNDEFENDED, BoardInfo
from arena.store.tracks import RECOVERED

_DESCRIPTION = 5000


def _answers(boards: Sequence[Board]) -> Answers:
    """Name each track's `recovered` after its question, and give it for every defense."""
    return {
        mlflow_key(f"{RECOVERED} {board.track.question}"): {
            standing.name: standing.row[RECOVERED] for standing in board.ranked
        }
        for board in boards
        if RECOVERED in board.track.by_name
    }


def clear_unplayed(tracking: Tracking, info: BoardInfo, boards: Sequence[Board]) -> None:
    """Delete the experiment of a track that has lost its last match. It returns with the track."""
    known = tracking.experiments(info.id)
    for track in {track.name for track in info.tracks} - {board.track.name for board in boards}:
        experiment = known.get(f"{info.id}-{track}")
        if experiment and experiment.lifecycle_stage == "active":
            tracking.client.delete_experiment(experiment.experiment_id)


class BoardRuns:
    def __init__(self, board: Board, matches: MatchRuns, tracks: Sequence[Board]) -> None:
        self.board, self.matches, self.answers = board, matches, _answers(tracks)
        self.tracking, self.client = matches.tracking, matches.client
        track = board.track.name
        self.experiment = self.tracking.experiment(board.info, track, f"{track} board")
        self.path = f"#/experiments/{self.experiment.experiment_id}"

    @property
    def link(self) -> str:
        """The link is relative to the server."""
        return saved_views.link(self.experiment, saved_views.RANKED)

    def sync(self, report: Report, tracks: Sequence["BoardRuns"]) -> None:
        rows = RowRuns(self.board, self.experiment, self.matches, self.answers)
        runs = rows.runs()
        # A run of its own would show up as a row, so the control's run holds the report.
        holder = runs[min(runs, key=lambda name: name != UNDEFENDED)]
        report_link = f"[Full report]({self.path}/runs/{holder.info.run_id}/artifacts/{REPORT})"
        for standing in self.board.standings:
            version = standing.entry.version
            own = self._match_view(version, standing.name, f"tags.defense_version = '{version}'")
            rows.write(runs[standing.name], standing, f"{report_link} · [All its matches]({own})")
        is_there = REPORT in self.matches.artifacts(holder)
        if holder.data.tags.get("arena.report") != report.edition or not is_there:
            self._write_report(holder.info.run_id, report)
            self.client.set_tag(holder.info.run_id, "arena.report", report.edition)
        self._describe(report_link, tracks)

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
            order=track.ranks_by,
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
        widths = {"attributes.`Run Name`": 360}
        if any(row["seeds"] > 1 for row in board.rows):
            widths |= {"tags.`score`": 140}
        widths |= saved_views.metric_columns(self.answers)
        widths |= {"tags.`notes`": 180, "tags.`attack`": 150}
        widths |= saved_views.metric_columns(["rank", *board.accuracies, track.ranks_by])
        widths |= saved_views.metric_columns(track.beside)
        saved_views.save(
            self.tracking, self.experiment, saved_views.RANKED, "Ranked board", widths, "rank"
        )
        headline = markdown_text(f"{board.info.note} {finding(board)}".strip())
        links = [f"[Ranked view]({self.link})", report_link]
        links.append(f"[All matches]({self._match_view('all', 'all')})")
        links += [f"[{t.board.track.name} track]({t.link})" for t in tracks if t is not self]
        score = f"{track.ranking.heading} ({track.ranking.private} is more private)"
        names = f"Each name gives the rank, the defense, its accuracy and {markdown_text(score)}."
        lines = [f"{' · '.join(links)} · {names} {headline}", ""]
        for remark in (*wording.warnings(board), *wording.notes(board)):
            line = f"- {markdown_text(remark[:400])}"
            if len("\n".join([*lines, line])) < _DESCRIPTION - 100:
                lines.append(line)
            elif "more in the report" not in lines[-1]:
                lines.append("- There is more in the report.")
        self.tracking.tag_experiment(self.experiment, "mlflow.note.content", "\n".join(lines))
