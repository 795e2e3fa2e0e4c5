"""The output folder keeps a report for each board, one over all, and one for the last run."""

from collections.abc import Collection, Mapping, Sequence

from arena.hashing import digest
from arena.leaderboards.pages.report import Report, file_patterns
from arena.ranking.boards import boards_of
from arena.store.output import Output, StoredBoard

REPORTS = "reports"


def claim_reports(output: Output, tracks: Mapping[str, Collection[str]]) -> None:
    """Refuse if a file is in the way of the reports. `tracks` has those of each board to play."""
    on_record = {b: output.boards.roster(b)[0].matches for b in output.boards.ids()}
    every = {board: {match.track for match in matches} for board, matches in on_record.items()}
    every |= {board: {*own, *every.get(board, ())} for board, own in tracks.items()}
    places = {f"{REPORTS}/{board}/": own for board, own in every.items()}
    places[f"{REPORTS}/"] = {track for own in every.values() for track in own}
    places[""] = {track for board in tracks for track in every[board]}
    output.files.claim(place + name for place, own in places.items() for name in file_patterns(own))


def save_reports(run: Sequence[StoredBoard]) -> dict[str, Report]:
    """Write the reports that have changed, and return each board's by its id."""
    output = run[0].output

    def save(report: Report, place: str, reports: str | None) -> None:
        # Another protocol's plots must not pass for this one's, so those of any track go.
        patterns = [place + name for name in file_patterns(["*"])]
        if not output.files.holds(patterns, edition := digest(report.edition, reports)):
            files = {place + name: content for name, content in report.files(reports).items()}
            output.files.write(files, patterns, edition)

    ranked = {played.info.id: boards_of(played) for played in run[-1].with_neighbours()}
    every = {board: Report(tracks, output.results) for board, tracks in ranked.items() if tracks}
    ours = [every[played.info.id] for played in run if played.info.id in every]
    if every:
        save(_side_by_side(every.values()), f"{REPORTS}/", ".")
    for board, report in every.items():
        save(report, f"{REPORTS}/{board}/", "..")
    if ours:
        last = _side_by_side(ours) if len(ours) > 1 else ours[0]
        save(last, "", REPORTS if len(every) > 1 else None)
    return every


def _side_by_side(reports: Collection[Report]) -> Report:
    return Report([board for report in reports for board in report.boards], compares=True)
