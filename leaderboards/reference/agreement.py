"""Whether two plays of one entry agree, as far as two processors can."""

from collections.abc import Iterator

from arena.leaderboards.reference.board import ReferenceBoard
from arena.leaderboards.reference.records import Record, RecordedRun
from arena.leaderboards.tables.wording import ACCURACY, number
from arena.ranking.standings import Standing, gather
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo


def standing_of(record: Record, run: RecordedRun, track: TrackInfo) -> Standing | None:
    """None if it lacks a seed of an attack."""
    roster = Roster([*record.opponents, record.entry], run.matches)
    return next((s for s in gather(track, roster) if not s.missing), None)


def disagreements(recorded: Record, replayed: Record, reference: ReferenceBoard) -> Iterator[str]:
    """For each track and defense that both have played."""
    assert reference.info is not None
    tracks, theirs = ({s.name: s for s in reference.info.tracks}, reference.about.tolerance)
    earlier = {(run.track, run.defense): run for run in recorded.runs}
    for run in replayed.runs:
        if (before := earlier.get((run.track, run.defense))) is None:
            continue
        track = tracks[run.track]
        old, new = standing_of(recorded, before, track), standing_of(replayed, run, track)
        assert new is not None
        place = f"{new.name} on the {run.track} track"
        if old is None or (old.seeds, set(old.opponents)) != (new.seeds, set(new.opponents)):
            yield f"{place}: the record has other seeds, or other versions of the attacks"
            continue
        scores = [one.result.mean(track.ranks_by) or 0.0 for one in (old, new)]
        accuracies = [one.accuracy or 0.0 for one in (old, new)]
        for column, (was, now), allowed in (
            (track.ranking, scores, theirs.get(run.track, 0) * max(map(abs, scores))),
            (ACCURACY, accuracies, theirs.get("accuracy", 0) / 100),
        ):
            if abs(now - was) > allowed + 1e-9:
                yield (
                    f"{place}: {column.heading} is {number(column, now)} here and "
                    f"{number(column, was)} in the record ({before.hardware}), where processors "
                    f"explain {number(column, allowed)}"
                )
