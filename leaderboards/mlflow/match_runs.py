"""Each match is an MLflow run that carries its record, so a shared server can be ranked."""

import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from arena.leaderboards.mlflow.tracking import Tracking
from arena.leaderboards.pages.pictures import thumbnail
from arena.leaderboards.tables.wording import attack_name
from arena.migration.records import in_tags
from arena.ranking.standings import epoch_of
from arena.store.boards import roster_from
from arena.store.cache import StageCache
from arena.store.records import BoardInfo, Entry, Match, to_json
from arena.store.roster import Roster
from arena.store.tracks import TrackInfo

_RECORD, _TAG_LENGTH = "arena.records", 5000
_RUN_STATUS = {"done": "FINISHED", "failed": "FAILED"}
_MAX_ERROR, _MAX_POINTS = 1000, 200


def _record_tags(match: Match, roster: Roster) -> dict[str, str]:
    """Spread the match and its two entries over as many tags as their length needs."""
    entries = [to_json(roster.entries[version]) for version in (match.defense, match.attack)]
    short = replace(match, error=match.error and match.error[:_MAX_ERROR])
    text = json.dumps([entries, to_json(short)])
    starts = range(0, len(text), _TAG_LENGTH)
    return {f"{_RECORD}.{n}": text[start : start + _TAG_LENGTH] for n, start in enumerate(starts)}


def _records_in(run: Any) -> tuple[list[Any], list[Any]]:
    """Return the entries and the match that a run carries, as JSON."""
    pieces = (run.data.tags.get(f"{_RECORD}.{n}") for n in itertools.count())
    if not (text := "".join(itertools.takewhile(bool, pieces))):
        return in_tags(run.data.tags, run.data.params)
    entries, match = json.JSONDecoder().raw_decode(text)[0]  # A longer record may have left tags.
    return entries, [match]


def _precedence(match: Match) -> tuple[bool, float]:
    """Of two attempts at one match, a result beats a failure, and then the later wins."""
    return match.status == "done", match.played


def magnified(scores: Mapping[str, Any], track: TrackInfo) -> dict[str, float]:
    """MLflow's Compare page keeps three decimals, so a small score is also given in millionths."""
    value, is_small = scores.get(track.ranks_by), (track.ranking.digits or 0) > 3
    return {f"{track.ranks_by}_millionths": 1e6 * value} if is_small and value is not None else {}


class MatchRuns:
    def __init__(self, tracking: Tracking, info: BoardInfo, results: StageCache) -> None:
        self.tracking, self.info, self.results = tracking, info, results
        self.client, self._tracks = tracking.client, {track.name: track for track in info.tracks}
        self.experiment = tracking.experiment(info, "matches")
        self.logged: dict[str, tuple[Any, Match]] = {}
        self.refresh()
        self.pictures_lost = self._has_lost_pictures()

    def artifacts(self, run: Any) -> set[str]:
        return {file.path for file in self.client.list_artifacts(run.info.run_id)}

    def _has_lost_pictures(self) -> bool:
        """One run is enough to tell, since the artifacts are deleted as a folder."""
        pictured = (
            run
            for run, m in self.logged.values()
            if run.data.tags.get("arena.pictures") == "yes" and self._thumbnail(m)
        )
        return any(not self.artifacts(run) for run in itertools.islice(pictured, 1))

    def _thumbnail(self, match: Match) -> Any:
        track = self._tracks.get(match.track)
        return thumbnail(match, self.results, track) if track else None

    def log_picture(self, run: Any, match: Match) -> None:
        if self.pictures_allowed and (image := self._thumbnail(match)):
            self.client.log_image(run.info.run_id, image, "reconstructions.png")

    @property
    def pictures_allowed(self) -> bool:
        return self.tracking.named_uri is None or self.info.pictures_may_leave

    def refresh(self) -> Roster:
        """Read what is there, and merge runs that two drivers logged at the same moment."""
        runs = list(self.tracking.runs(self.experiment))
        runs.sort(key=lambda run: (run.info.status != "FINISHED", run.info.run_id))
        self.logged, matches, entries = {}, [], list[Entry]()
        for run in runs:
            own = roster_from(*_records_in(run))
            for match in own.records.values():
                if self.logged.setdefault(match.slot, (run, match))[0] is run:
                    matches.append(match)
                    entries += own.entries.values()
                else:
                    self.tracking.remove(run)
        return Roster(sorted(entries, key=lambda entry: entry.played), matches)

    def sync(self, local: Roster) -> Roster:
        """Log what is missing, remove what is outdated, and return everyone's roster."""
        shared = self.refresh()
        # Of two records of an entry the later stands, unless ours has been dropped.
        entries = [*shared.entries.values(), *local.entries.values()]
        entries.sort(key=lambda entry: (entry.mark == "dropped", entry.played))
        matches = sorted([*shared.records.values(), *local.records.values()], key=_precedence)
        merged = Roster(entries, matches)
        shown = {match.slot: match for match in merged.matches}
        for slot in self.logged.keys() - shown.keys():
            self.tracking.remove(self.logged.pop(slot)[0])
        for slot, match in shown.items():
            if slot in local.records:
                self.log(match, merged)
        return merged

    def run_id(self, match: Match) -> str | None:
        return self.logged[match.slot][0].info.run_id if match.slot in self.logged else None

    def log(self, match: Match, roster: Roster) -> None:
        run, old = self.logged.get(match.slot, (None, None))
        if match.status == "pending" or (old and _precedence(old) > _precedence(match)):
            return
        defense, attack = roster.label(match.defense), roster.label(match.attack)
        name = (
            f"{defense} vs {attack_name(attack, epoch_of(match))}, {match.track}, seed {match.seed}"
        )
        tags = _record_tags(match, roster) | {
            "mlflow.runName": name[:250],
            "defense_version": match.defense,
            "flags": " ".join(match.flags if roster.counts(match) else ["stale"]),
            "error": (match.error or "")[:_MAX_ERROR],
        }
        if (
            old
            and old.status == "done"
            and (old.scores, old.search) != (match.scores, match.search)
        ):
            self.tracking.remove(run)  # Its metrics cannot be taken back.
            run = None
        pictures = "yes" if self.pictures_allowed else "no"
        whole = (
            run is not None
            and run.info.status == _RUN_STATUS[match.status]
            and not self.pictures_lost
            and pictures in (run.data.tags.get("arena.pictures"), "no")
        )
        if run is None:
            run = self.client.create_run(self.experiment.experiment_id, tags=tags)
        elif not whole:
            self.client.update_run(run.info.run_id, status="RUNNING")
        elif all(run.data.tags.get(key) == value for key, value in tags.items()):
            return
        if whole:
            self.tracking.write(run, tags, {}, [], run.info.start_time)
        else:
            self._fill(run, match, roster, tags | {"arena.pictures": pictures})
        self.logged[match.slot] = (self.client.get_run(run.info.run_id), match)

    def attack_curves(self, match: Match) -> dict[str, list[float]]:
        attacks = filter(None, map(self.results.stage_result, match.attack_stages[:2]))
        return {name: curve for found in attacks for name, curve in found.curves.items()}

    def _curves(self, match: Match) -> dict[str, list[float]]:
        if match.status != "done":
            return {}
        curves = {f"attack.{name}": curve for name, curve in self.attack_curves(match).items()}
        release = self.results.stage_result(match.stages[1])
        trained = release.values["curves"] if release else {}
        tried = [point for point in (match.search.points if match.search else ()) if point.accuracy]
        for point in tried:
            figures = {"validation_accuracy": point.accuracy, "score": point.score}
            for name, value in (figures | point.parameters).items():
                curves.setdefault(f"search.{name}", []).append(value or 0)
        return curves | {f"train.{name}": curve for name, curve in trained.items()}

    def _fill(self, run: Any, match: Match, roster: Roster, tags: dict[str, str]) -> None:
        scores = {**match.scores, "seconds": match.seconds}
        if track := self._tracks.get(match.track):
            scores |= magnified(match.scores, track)
        if match.effort:
            scores |= {"budget": match.effort.budget, "last_gain": match.effort.last_gain}
            scores |= {"expected_gain": match.expected_gain}
        points = [(name, value, 0) for name, value in scores.items() if value is not None]
        for name, curve in self._curves(match).items():
            stride = math.ceil(len(curve) / _MAX_POINTS) or 1
            points += [(name, curve[i], i + 1) for i in range(len(curve) - 1, -1, -stride)]
        epoch = str(epoch_of(match) or "final")
        params = {"track": match.track, "seed": str(match.seed), "epoch": epoch}
        for entry in (roster.entries[match.defense], roster.entries[match.attack]):
            params[entry.role] = entry.label
            params |= {f"{entry.role}.{key}": value for key, value in entry.texts.items()}
        chosen = match.search.chosen if match.search else {}
        params |= {f"chosen.{key}": str(value) for key, value in chosen.items()}
        # With the run's own start as its timestamp, a repeated batch changes nothing.
        self.tracking.write(run, tags, params, points, run.info.start_time)
        self.log_picture(run, match)
        # MLflow then shows the attack's time as the run's duration.
        end = run.info.start_time + round(1000 * (match.seconds or 0))
        self.client.set_terminated(run.info.run_id, _RUN_STATUS[match.status], end)
