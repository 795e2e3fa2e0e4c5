"""Playing entries under a reference board's protocol, and turning their matches into records."""

import datetime
import platform
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.resolution import Choices
from arena.engine.protocol.studies import read_variants
from arena.engine.tournament import Tournament
from arena.errors import StageError, require, unknown
from arena.leaderboards.pages.pictures import stored_picture
from arena.leaderboards.reference.board import MAINTAINERS, ReferenceBoard, Submission
from arena.leaderboards.reference.records import Record, RecordedRun, leakage_of, portable, stem_of
from arena.leaderboards.reference.site import control_picture
from arena.notices import without_paths
from arena.plugins import registry
from arena.plugins.entrants import Entrant, resolve
from arena.plugins.importing import load_file, sources_of
from arena.ranking.commands import run_command
from arena.ranking.standings import gather
from arena.store.output import StoredBoard
from arena.store.records import UNDEFENDED, BoardInfo, Entry, Match, Search
from arena.store.roster import Roster
from arena.tracks.catalogue import TRACKS, track_of


@dataclass(frozen=True)
class DefenseMatches:
    """One defense's matches on one track."""

    played: StoredBoard
    defense: Entry
    attacks: Sequence[Entry]
    matches: Sequence[Match]


@dataclass
class Referee:
    reference: ReferenceBoard
    out: str | Path
    plugin: Path | None = None
    """The one file that the new entry comes from."""
    by: str = MAINTAINERS
    data: str | None = None
    serial: bool = False
    force: bool = False
    info: BoardInfo = field(init=False)
    """Of the board that was last played."""

    @property
    def _settings(self) -> dict[str, str]:
        return {"data.name": self.data} if self.data else {}

    def __post_init__(self) -> None:
        plugins = [self.plugin] if self.plugin else []
        self._protocol = read_variants(self.reference.protocol, self._settings, plugins)[0].protocol
        require(
            not (self._protocol.activations.epochs or self._protocol.scores),
            "A reference board's protocol may have neither activations.epochs nor scores",
        )
        if self.plugin:
            self._source = self.plugin.read_bytes()  # Now, since she may edit it during the run.
            require(
                len(sources_of(load_file(self.plugin).__name__)) == 1,
                f"{self.plugin} imports modules beside it, and an entry must be one file",
            )

    def _track_of(self, attack: str) -> str:
        return track_of(type(resolve(Attack, [attack], self._protocol.defaults)[0].plugin)).name

    @cached_property
    def _attacks(self) -> dict[str, list[str]]:
        """The protocol's own, by track. The first track alone gets all the seeds."""
        found: dict[str, list[str]] = {track.name: [] for track in TRACKS}
        for attack in self._protocol.attacks:
            found[self._track_of(attack)].append(attack)
        return {track: own for track, own in found.items() if own}

    def defend(self, defenses: Sequence[str], tracks: Sequence[str] = ()) -> list[Submission]:
        """The undefended model's record, then one for each defense."""
        for track in tracks:
            if track not in self._attacks:
                raise unknown(f"track of {self.reference.name}:", track, self._attacks)
        for one in resolve(Defense, defenses, self._protocol.defaults):
            self.reference.require_free("defense", one.label, one.version, self.by)
        all_defended: dict[str, list[DefenseMatches]] = {}
        for track in (track for track in self._attacks if track in tracks or not tracks):
            for defended in self._meet(track, defenses, self._attacks[track]):
                all_defended.setdefault(defended.defense.version, []).append(defended)
        return [self._submission(own[0].defense, own) for own in all_defended.values()]

    def attack(self, attack: str, labels: Sequence[str] = ()) -> list[Submission]:
        """The undefended model's record, then the attack's against the recorded defenses."""
        track, own = self._track_of(attack), resolve(Attack, [attack], self._protocol.defaults)
        require(len(own) == 1, "Submit one attack at a time, without a sweep")
        known = resolve(Attack, self._protocol.attacks, self._protocol.defaults)
        require(
            all(own[0].version != a.version and own[0].label != a.label for a in known),
            f"Every entry has met {attack} already",
        )
        self.reference.require_free("attack", own[0].label, own[0].version, self.by)
        runs = {
            record.entry.label: (record, run)
            for record in self.reference.of_role("defense")
            for run in record.runs
            if run.track == track
        }
        require(bool(runs), f"{self.reference.name} has no record on the {track} track to attack")
        for label in labels:
            if label not in runs:
                raise unknown(f"entry on the {track} track:", label, runs)
        targets = [runs[label] for label in dict.fromkeys([UNDEFENDED, *(labels or runs)])]
        settled = {
            (run.defense, match.seed): match.search
            for _, run in targets
            for match in run.matches
            if match.search
        }
        by_source: dict[str | None, list[str]] = {}
        for record, _ in targets:
            by_source.setdefault(record.source, []).append(record.entry.label)
        control = self.defend([], [track])
        all_defended: dict[str, DefenseMatches] = {}
        for source, defenses in by_source.items():
            files = [self.reference.folder / source] if source else []
            with registry.setting_aside(Defense):  # Two records' plugins may have one name.
                met = self._meet(track, defenses, [attack], files, settled)
            all_defended |= {defended.defense.version: defended for defended in met}
        every = list(all_defended.values())
        return [*control, self._submission(every[0].attacks[0], every)]

    def replay(self, record: Record) -> list[Submission]:
        """From its labels. The command in it is never run."""
        if record.entry.role == "defense":
            return self.defend([record.entry.label], [run.track for run in record.runs])
        return self.attack(record.entry.label, [entry.label for entry in record.opponents])

    def _meet(
        self,
        track: str,
        defenses: Sequence[str],
        attacks: Sequence[str],
        sources: Sequence[Path] = (),
        settled: Mapping[tuple[str, int], Search] | None = None,
    ) -> list[DefenseMatches]:
        seeds = self._protocol.seeds if track == next(iter(self._attacks)) else 1
        plugins = [*sources, *filter(None, [self.plugin])]
        choices = Choices(
            defenses=defenses, attacks=attacks, plugins=plugins, settled=settled or {}
        )
        settings = {**self._settings, "seeds": seeds}
        tournament = Tournament(self.reference.protocol, settings, choices, self.out, self.force)
        board, recorded = board_id(tournament.plan.resolved), self.reference.info
        require(
            recorded is None or board == recorded.id,
            f"This gives board {board}, and the records of {self.reference.name} are of "
            f"board {recorded and recorded.id}: the images or the arena's version differ",
        )
        played = tournament.play(serial=self.serial).played
        self.info, roster = played.info, played.roster
        all_defended = []
        for group in (group for group in tournament.plan.groups if group.seed == 0):
            # Labels as typed here, since the output folder's board may know them by others.
            entrants: list[Entrant[Any]] = [group.defense, *group.attacks]
            defense, *met = (
                replace(
                    roster.entries[one.version], label=one.label, dropped_until=None, played=0.0
                )
                for one in entrants
            )
            matches = [
                match
                for match in roster.records.values()
                if match.defense == defense.version
                and match.seed < seeds
                and any(match.attack == attack.version for attack in met)
            ]
            for match in (match for match in matches if match.status != "done"):
                raise StageError(f"No record is written, as {defense.label} failed. {match.error}")
            all_defended.append(DefenseMatches(played, defense, met, matches))
        return all_defended

    def _submission(self, entry: Entry, all_defended: Sequence[DefenseMatches]) -> Submission:
        files: dict[str, bytes] = {}
        source = None
        if self.plugin and not _is_built_in(entry):
            files[source := f"{stem_of(entry)}.py"] = self._source
        runs = []
        for defended in all_defended:
            target = f".{stem_of(defended.defense)}" * (entry.role == "attack")
            picture = f"{stem_of(entry)}{target}.{defended.matches[0].track}.png"
            files |= dict(_pictures(defended, picture, with_controls=entry.label == UNDEFENDED))
            runs.append(self._run(defended, source, picture if picture in files else None))
        others = {
            e.version: e for defended in all_defended for e in (defended.defense, *defended.attacks)
        }
        record = Record(
            reference=self.reference.name,
            board=self.info.id,
            by=MAINTAINERS if entry.label == UNDEFENDED else self.by,
            source=source,
            entry=entry,
            opponents=[other for version, other in others.items() if version != entry.version],
            runs=runs,
        )
        return Submission(record, files)

    def _run(
        self, defended: DefenseMatches, source: str | None, picture: str | None
    ) -> RecordedRun:
        info, seeds = defended.played.info, 1 + max(match.seed for match in defended.matches)
        target = self.reference.under(f"{stem_of(defended.defense)}.json")
        plugins = sorted({*filter(None, [source, target.source if target else None])})
        # As it is typed in the board's folder.
        there = replace(
            info, plugins=plugins, arguments=[self.reference.about.protocol, *info.arguments[1:]]
        )
        words = run_command(there, [defended.defense, *defended.attacks], seeds)
        stage_results = [
            defended.played.output.results.stage_result(m.attack_stages[-1])
            for m in defended.matches
        ]
        machines = [stage_result.machine for stage_result in stage_results if stage_result]
        gpus = sorted({machine["device"] for machine in machines} - {"cpu"})
        return RecordedRun(
            command=without_paths(shlex.join([*(words or []), "--board", info.id])),
            hardware=", ".join(gpus) or _processor(),
            versions={name: machines[0][name] for name in ("arena", "python", "torch")},
            date=datetime.date.today().isoformat(),
            picture=picture,
            as_undefended=_met_undefended(defended),
            matches=[
                portable(m) for m in sorted(defended.matches, key=lambda m: (m.seed, m.attack))
            ],
        )


def _is_built_in(entry: Entry) -> bool:
    ours: dict[str, type] = registry.built_in(Attack if entry.role == "attack" else Defense)
    return ours.keys() >= {part.name for part in entry.parts}


def _met_undefended(defended: DefenseMatches) -> bool:
    """By the scores, since a bypassed training may be another stage that gives the same."""
    roster = defended.played.roster
    plain = {
        (match.attack, match.seed): leakage_of(match)
        for match in roster.records.values()
        if roster.label(match.defense) == UNDEFENDED
    }
    return defended.defense.label != UNDEFENDED and all(
        plain[match.attack, match.seed].items() <= match.scores.items()
        for match in defended.matches
    )


def _pictures(
    defended: DefenseMatches, name: str, with_controls: bool
) -> Iterator[tuple[str, bytes]]:
    """The strongest attack's, for the first seed."""
    (track,) = (one for one in defended.played.info.tracks if one.name == defended.matches[0].track)
    (standing,) = gather(track, Roster([defended.defense, *defended.attacks], defended.matches))
    for gallery in track.galleries[:1]:
        figures = {name: gallery.each}
        for number, figure in enumerate(gallery.once if with_controls else ()):
            figures[control_picture(track.name, number)] = figure.pictures
        for file, names in figures.items():
            if png := stored_picture(
                defended.played.output.results, standing.result.matches[0], names
            ):
                yield file, png


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return (
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )
