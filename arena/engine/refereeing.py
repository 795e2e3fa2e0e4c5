"""This module plays entries under a reference board's protocol, and writes their records."""

import datetime
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from arena.api.attack import Attack
from arena.api.defense import Defense, parts
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.resolution import Choices
from arena.engine.protocol.loading import load_table
from arena.engine.protocol.studies import read_variants
from arena.engine.protocol.values import as_toml
from arena.engine.tournament import Tournament
from arena.errors import StageError, require, unknown
from arena.leaderboards.pages.pictures import stored_picture
from arena.leaderboards.reference.board import MAINTAINERS, ReferenceBoard
from arena.leaderboards.reference.records import (
    Document,
    Record,
    RecordedRun,
    control_picture,
    leakage_of,
    portable,
    stem_of,
)
from arena.leaderboards.reference.submissions import Submission
from arena.notices import without_paths
from arena.plugins import registry
from arena.plugins.documents import facts_of, meanings_of
from arena.plugins.entrants import Entrant, resolve
from arena.plugins.importing import load_file, sources_of
from arena.plugins.trained import trained_part
from arena.ranking.commands import run_command
from arena.ranking.standings import gather
from arena.store.folder import Files
from arena.store.output import StoredBoard
from arena.store.records import UNDEFENDED, BoardInfo, Entry, Match, Role, Search
from arena.store.roster import Roster
from arena.tracks.catalogue import TRACKS, attacks_by_track


@dataclass
class Referee:
    reference: ReferenceBoard
    out: str | Path
    plugin: Path | None = None
    """The new entry must come from this one file."""
    by: str = MAINTAINERS
    data: str | None = None
    source_data: str | None = None
    """These are copies of the protocol's images."""
    serial: bool = False
    force: bool = False
    _played: StoredBoard = field(init=False)
    _files: Files = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        copies = {"data.name": self.data, "data.source_data": self.source_data}
        self._settings = {key: copy for key, copy in copies.items() if copy}
        self._plugins = [self.plugin] if self.plugin else []
        variants = read_variants(self.reference.protocol, self._settings, self._plugins)
        self._protocol = variants[0].protocol
        require(
            not (self._protocol.activations.epochs or self._protocol.scores),
            "A reference board's protocol may have neither activations.epochs nor scores",
        )
        if self.plugin:
            self._source = self.plugin.read_bytes()  # The file may be edited during the run.
            require(
                len(sources_of(load_file(self.plugin).__name__)) == 1,
                f"{self.plugin} imports modules beside it, and an entry must be one file",
            )

    def _by_track(self, specs: Sequence[str]) -> dict[str, list[Entrant[Attack]]]:
        attacks = resolve(Attack, specs, self._protocol.defaults)
        return {track.name: own for track, own in attacks_by_track(attacks, self._protocol).items()}

    @cached_property
    def _tracks(self) -> list[str]:
        """These are the tracks that the protocol plays."""
        return list(self._by_track(self._protocol.attacks))

    def _seeds(self, track: str) -> int:
        """Only the first track gets all the seeds, and any on which its matches count too."""
        return self._protocol.seeds if self._tracks[0] in _with_required([track]) else 1

    def defend(
        self, defenses: Sequence[str], tracks: Sequence[str] = (), seeds: int | None = None
    ) -> Submission:
        """Play each defense against the protocol's attacks."""
        for track in tracks:
            if track not in self._tracks:
                raise unknown(f"track of {self.reference.name}:", track, self._tracks)
        wanted = [track for track in self._tracks if track in _with_required(tracks) or not tracks]
        return self._defend(defenses, {track: seeds or self._seeds(track) for track in wanted})

    def _defend(self, defenses: Sequence[str], seeds: Mapping[str, int]) -> Submission:
        for one in resolve(Defense, defenses, self._protocol.defaults):
            self.reference.require_free("defense", one.label, one.version, self.by)
        records: list[Record] = []
        for track in (track for track in self._tracks if track in seeds):
            records += self._play("defense", track, seeds[track], defenses, self._protocol.attacks)
        control, *others = _joined(records)
        return Submission(self.reference, self._info, control, others, self._files)

    @property
    def _info(self) -> BoardInfo:
        """Describe the board as a stranger plays it, with the protocol's images and not copies."""
        info, about = self._played.info, self.reference.about
        named = load_table(self.reference.protocol).get("data", {})
        own = {key: named[key] for key in ("name", "source_data") if key in named}
        arguments = [about.protocol]
        for key, copy in self._settings.items():
            if key.removeprefix("data.") not in own:
                arguments += ["--set", f"{key}={as_toml(copy)}"]
        return replace(
            info,
            protocol=info.protocol | {"data": info.protocol["data"] | own},
            arguments=arguments,
            class_names=[] if about.pictures is False else info.class_names,
            pictures_may_leave=about.pictures or info.pictures_may_leave,
        )

    def attack(self, attack: str, labels: Sequence[str] = ()) -> Submission:
        """Play a new attack against these recorded defenses, or else against all of them."""
        own = resolve(Attack, [attack], self._protocol.defaults)
        require(len(own) == 1, "Submit one attack at a time, without a sweep")
        known = resolve(Attack, self._protocol.attacks, self._protocol.defaults)
        require(
            all(own[0].version != a.version and own[0].label != a.label for a in known),
            f"Every entry has met {attack} already",
        )
        self.reference.require_free("attack", own[0].label, own[0].version, self.by)
        played = self._by_track([attack])
        tracks = [name for name in played if played[name][0].version == own[0].version]
        require(bool(tracks), f"No tournament plays {attack}; use arena audit")
        records: list[Record] = []
        for track in [tracks[0], *(name for name in tracks[1:] if self._has_runs(name))]:
            records += self._attack_on(track, attack, labels)
        submission = self.defend([], tracks[:1])
        return replace(submission, records=_joined(records))

    def _has_runs(self, track: str) -> bool:
        return any(track in record.tracks for record in self.reference.of_role("defense"))

    def _attack_on(self, track: str, attack: str, labels: Sequence[str]) -> Iterator[Record]:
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
        alike: dict[tuple[int, str], list[str]] = {}
        for record, run in targets:
            alike.setdefault((run.seeds, record.source or ""), []).append(record.entry.label)
        # The undefended model plays each time, and its last run is kept, so that has most seeds.
        for (seeds, source), defenses in sorted(alike.items()):
            files = [self.reference.folder / source] if source else []
            with registry.setting_aside(Defense):  # Two records' plugins may have one name.
                records = list(
                    self._play("attack", track, seeds, defenses, [attack], files, settled)
                )
            yield from records

    def replay(self, claimed: Record) -> Submission:
        """Play a record again from its labels. The command in it is never run."""
        if claimed.entry.role == "defense":
            require(claimed.tracks <= {*self._tracks}, f"{claimed.file} names an unplayed track")
            again = self._defend([claimed.entry.label], {r.track: r.seeds for r in claimed.runs})
        else:
            again = self.attack(claimed.entry.label, [entry.label for entry in claimed.opponents])
        if [record.entry.version for record in again.records] != [claimed.entry.version]:
            raise StageError(f"The plugin is not the one that {claimed.file} was played with")
        confirmed = replace(again.records[0], submitted_from=claimed.runs[0].hardware)
        return replace(again, records=[confirmed], claimed=claimed)

    def _play(
        self,
        role: Role,
        track: str,
        seeds: int,
        defenses: Sequence[str],
        attacks: Sequence[str],
        sources: Sequence[Path] = (),
        settled: Mapping[tuple[str, int], Search] | None = None,
    ) -> Iterator[Record]:
        """Yield a record with one run for each defense. `role` says whose record it is."""
        plugins, settings = [*sources, *self._plugins], {**self._settings, "seeds": seeds}
        choices = Choices(
            defenses=defenses,
            attacks=attacks,
            plugins=plugins,
            track=track,
            settled=settled or {},
            has_unknown_rivals=True,
        )
        tournament = Tournament(self.reference.protocol, settings, choices, self.out, self.force)
        require(
            not any(trained_part(group.defense.plugin) for group in tournament.plan.groups),
            "A record must be replayed from its source, so it cannot hold a model that was trained "
            "elsewhere. Play the board's protocol with arena run",
        )
        board, recorded = board_id(tournament.plan.resolved), self.reference.info
        require(
            recorded is None or board == recorded.id,
            f"This gives board {board}, and the records of {self.reference.name} are of "
            f"board {recorded and recorded.id}: the images or the arena's version differ",
        )
        groups = [group for group in tournament.plan.groups if group.seed == 0]
        # The plugin's file may be edited during the run, so its docstrings are read first.
        documents = [_documents([group.defense, *group.attacks]) for group in groups]
        self._played = tournament.play(serial=self.serial).played
        roster = self._played.roster
        for group, own in zip(groups, documents, strict=True):
            # The labels stay as typed here, since the output folder's board may have others.
            entrants: list[Entrant[Any]] = [group.defense, *group.attacks]
            entries = [
                replace(roster.entries[e.version], label=e.label, dropped_until=None, played=0.0)
                for e in entrants
            ]
            pairs = {(group.defense.version, attack.version) for attack in group.attacks}
            on_record = [match for match in roster.records.values() if match.track == track]
            matches = [m for m in on_record if (m.defense, m.attack) in pairs and m.seed < seeds]
            if failed := [match.error for match in matches if match.status != "done"]:
                raise StageError(f"No record is written, as {entries[0].label} failed. {failed[0]}")
            record = self._record(entries[0] if role == "defense" else entries[1], entries, matches)
            yield replace(record, documents=own)

    def _record(self, entry: Entry, entries: Sequence[Entry], matches: Sequence[Match]) -> Record:
        """`entries` has the defense and then its attacks. The record belongs to `entry`."""
        source = None
        if self.plugin and not _is_built_in(entry):
            self._files[source := f"{stem_of(entry)}.py"] = self._source
        results = (self._played.output.results.stage_result(m.attack_stages[-1]) for m in matches)
        machines = [result.machine for result in results if result]
        gpus = sorted({machine["device"] for machine in machines} - {"cpu"})
        run = RecordedRun(
            command=self._command(entries, source, seeds=1 + max(match.seed for match in matches)),
            hardware=", ".join(gpus) or _processor(),
            versions={name: machines[0][name] for name in ("arena", "python", "torch")},
            date=datetime.date.today().isoformat(),
            picture=self._keep_pictures(entry, entries, matches),
            as_undefended=entries[0].label != UNDEFENDED and self._leak_as_undefended(matches),
            matches=[
                portable(m) for m in sorted(matches, key=lambda m: (m.seed, m.attack, m.epoch or 0))
            ],
        )
        return Record(
            reference=self.reference.name,
            board=self._played.info.id,
            by=MAINTAINERS if entry.label == UNDEFENDED else self.by,
            source=source,
            entry=entry,
            opponents=[other for other in entries if other is not entry],
            runs=[run],
        )

    def _command(self, entries: Sequence[Entry], source: str | None, seeds: int) -> str:
        """Write the command as it would be typed in the board's folder."""
        info, target = self._info, self.reference.record_in(f"{stem_of(entries[0])}.json")
        plugins = sorted({*filter(None, [source, target.source if target else None])})
        words = run_command(replace(info, plugins=plugins), entries, seeds)
        return without_paths(shlex.join([*(words or []), "--board", info.id]))

    def _leak_as_undefended(self, matches: Sequence[Match]) -> bool:
        """The scores decide, since two different stages may give the same result."""
        roster = self._played.roster
        plain = {
            (match.attack, match.seed, match.epoch): leakage_of(match)
            for match in roster.records.values()
            if roster.label(match.defense) == UNDEFENDED and match.track == matches[0].track
        }
        return all(plain[m.attack, m.seed, m.epoch].items() <= m.scores.items() for m in matches)

    def _keep_pictures(
        self, entry: Entry, entries: Sequence[Entry], matches: Sequence[Match]
    ) -> str | None:
        """Keep the strongest attack's pictures for the first seed, and return the run's file."""
        (track,) = (track for track in self._played.info.tracks if track.name == matches[0].track)
        (standing,) = gather(track, Roster(entries, matches))
        target = f".{stem_of(entries[0])}" if entry.role == "attack" else ""
        name, match = f"{stem_of(entry)}{target}.{track.name}.png", standing.result.matches[0]
        for gallery in track.galleries[:1] if self.reference.about.pictures is not False else ():
            figures = {name: gallery.each}
            for number, figure in enumerate(gallery.once if entry.label == UNDEFENDED else ()):
                figures[control_picture(track.name, number)] = figure.pictures
            for file, names in figures.items():
                if png := stored_picture(self._played.output.results, match, names):
                    self._files[file] = png
        return name if name in self._files else None


def _with_required(names: Sequence[str]) -> set[str]:
    required = (other for track in TRACKS if track.name in names for other in track.requires)
    return {*names, *(other.name for other in required)}


def _joined(records: Iterable[Record]) -> list[Record]:
    """Gather the runs of each entry in one record."""
    whole: dict[str, Record] = {}
    for record in records:
        whole[record.entry.version] = record.joined(whole.get(record.entry.version))
    return list(whole.values())


def _documents(entrants: Iterable[Entrant[Any]]) -> dict[str, Document]:
    plugins = [one.plugin for one in entrants]
    kinds = [
        type(p) for one in plugins for p in (parts(one) if isinstance(one, Defense) else [one])
    ]
    return {
        registry.name_of(kind): Document(
            source=facts_of(kind).get("Source", ""), meanings=meanings_of(kind)
        )
        for kind in kinds
    }


def _is_built_in(entry: Entry) -> bool:
    ours: dict[str, type] = registry.built_in(Attack if entry.role == "attack" else Defense)
    return ours.keys() >= {part.name for part in entry.parts}


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    name = named[1] if named else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
