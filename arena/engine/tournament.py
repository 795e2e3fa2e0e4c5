"""A tournament from start to finish: protocol, stages, store, boards."""

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from arena.api.attack import Attack
from arena.api.defense import Defense
from arena.api.model import Model
from arena.api.score import Score
from arena.engine.interim import InterimTables
from arena.engine.planning.admission import admit
from arena.engine.planning.board_ids import board_id
from arena.engine.planning.describing import describe
from arena.engine.planning.planner import MatchGroup, Plan
from arena.engine.planning.recording import Recorder
from arena.engine.planning.resolution import Choices, resolve_variants
from arena.engine.protocol.studies import Variant, read_variants
from arena.engine.runners.job import Job
from arena.engine.runners.ray_session import ray_session
from arena.engine.runners.serial import run_serially
from arena.engine.stages.graph import ResolvedProtocol
from arena.engine.stages.stage import AnyStage
from arena.errors import require
from arena.exporting.frames import Results
from arena.leaderboards.publishing import Publisher
from arena.notices import notice
from arena.store.output import DEFAULT_OUT, LAST, Output, StoredBoard
from arena.store.records import BoardInfo, Match
from arena.store.roster import Roster


@dataclass(frozen=True)
class Summary:
    boards: list[StoredBoard]
    run: int
    cached: int
    failed: int

    @property
    def played(self) -> StoredBoard:
        """The last board, which outside a study is the only one."""
        return self.boards[-1]

    def __str__(self) -> str:
        total = self.run + self.cached + self.failed
        return f"{total} stages: {self.run} run, {self.cached} cached, {self.failed} failed"


@dataclass
class Tournament:
    """Creating one checks all input and reads the data. Nothing is trained until `play`."""

    source: str | Path
    settings: Mapping[str, Any]
    choices: Choices
    out: str | Path
    force: bool = False
    variants: list[Variant] = field(init=False)
    output: Output = field(init=False)
    plan: Plan = field(init=False)

    def __post_init__(self) -> None:
        self.variants = read_variants(self.source, self.settings, self.choices.plugins)
        self.output = Output(self.out, self.variants[0].protocol.store, self.force)
        self.output.volume.check_format()
        groups = resolve_variants(self.variants, self.choices, self.output)
        boards: dict[ResolvedProtocol, list[MatchGroup]] = {}
        for group in groups:
            boards.setdefault(group.resolved, []).append(group)
        recorded = {resolved: self._counting(resolved, own) for resolved, own in boards.items()}
        self.plan = Plan(groups, self.output.results, recorded)

    def _counting(self, resolved: ResolvedProtocol, groups: Sequence[MatchGroup]) -> list[Match]:
        """Return the board's matches that count once these groups have entered, as in a rerun."""
        roster = self.output.boards.roster(board_id(resolved))[0]
        if not (roster.records and resolved.protocol.activations.doublings):
            return []
        defenses = {group.defense.version: group.defense for group in groups}
        attacks = {attack.version: attack for group in groups for attack in group.attacks}
        changed, _ = admit(roster, defenses.values(), attacks.values(), time.time())
        after = Roster([*roster.entries.values(), *changed], roster.records.values())
        return list(filter(after.counts, after.matches))

    def play(
        self, address: str | None = None, serial: bool = False, interim: bool = False
    ) -> Summary:
        """With `interim`, standard error gets tables of the rows that are complete so far."""
        require(not (serial and address), "A serial run uses no cluster; leave the address out")
        output, plan = self.output, self.plan
        infos = [
            describe(self.source, variant, resolved, self.choices, output)
            for variant, resolved in zip(self.variants, plan.protocols, strict=True)
        ]
        publisher, tracks = Publisher(output), {group.track.name for group in plan.groups}
        publisher.claim({info.id: tracks for info in infos})
        output.prepare([LAST])
        self._announce(infos)
        recorders = [
            Recorder(output, info, resolved, plan, partial(publisher.log, info))
            for info, resolved in zip(infos, plan.protocols, strict=True)
        ]
        tables = [InterimTables(recorder) for recorder in recorders if interim]

        def begin() -> None:
            for recorder in recorders:
                recorder.begin()
            output.remember([info.id for info in infos])

        def record(stage: AnyStage, replanned: list[MatchGroup]) -> None:
            for recorder in recorders:
                recorder.settled(stage, replanned)
            for table in tables if job.progress.done < job.progress.total else ():
                table.show(job.progress.console)

        job = Job.of(plan, begin, record)
        with publisher:
            with job.progress:
                _run(job, address, serial or not job.schedule.open)
            boards = [StoredBoard.read(output, info) for info in infos]
            publisher.finish(boards)
        failed, cached = plan.failed, plan.cached - plan.failed
        run = len(plan.errors) - len(cached | failed)
        return Summary(boards, run, len(cached), len(failed) + plan.refused)

    def _announce(self, infos: Sequence[BoardInfo]) -> None:
        info, others = infos[0], self.output.boards.infos()
        counts = ", ".join(f"{count:,} {role}" for role, count in info.image_counts.items())
        boards = f" on {len(infos)} boards" * (len(infos) > 1)
        notice(f"{info.name}: {len(self.plan.planned_matches)} matches{boards}. Images: {counts}")
        if others and not {other.id for other in others} & {one.id for one in infos}:
            earlier = max(others, key=lambda other: (other.name == info.name, other.played))
            show = ["arena", "board", "--board", earlier.id, *self.output.arguments]
            notice(
                f"This protocol starts a new board, {info.id}. The earlier one, {earlier.name}, "
                f"is kept: {shlex.join(show)}"
            )


def _run(job: Job, address: str | None, serial: bool) -> None:
    if serial:
        run_serially(job)
        return
    notice(f"Joining Ray at {address}" if address else "Starting Ray")
    data_bytes = sum(
        images.pixels.nbytes for one in job.splits.values() for images in one.roles.values()
    )
    with ray_session(address, data_bytes) as session:
        from arena.engine.runners.tuning import run_with_tune  # Only now may Ray be imported.

        run_with_tune(job, session)


def tournament(
    protocol: str | Path = "quickstart",
    *,
    defenses: Sequence[str | Defense] | None = None,
    attacks: Sequence[str | Attack] | None = None,
    scores: Sequence[str | Score] | None = None,
    plugins: Sequence[str | Path] = (),
    data: Any = None,
    model: Model | None = None,
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path = DEFAULT_OUT,
    address: str | None = None,
    serial: bool = False,
    tune: bool = False,
    force: bool = False,
) -> Results:
    """Play a preset or protocol file, as `arena run` does, and return its boards.

    Defenses, attacks and scores are SPECs or instances. `data` is a name, a path, a torch Dataset
    or arrays. `settings` maps keys such as "training.epochs" to values, or to lists for a study.
    Bad input raises `InputError` before any training; a failed stage leaves its rows incomplete.
    Only with `force` may it replace files in `out` that the arena did not write.
    """
    lists: dict[str, Any] = {
        "defenses": defenses,
        "attacks": attacks,
        "scores": scores,
        "plugins": plugins,
    }
    for name, value in lists.items():
        require(isinstance(value, list | tuple | None), f"{name} must be a list")
    overrides = dict(settings or {})
    if seeds is not None:
        overrides["seeds"] = seeds
    if isinstance(data, str | Path):
        overrides["data.name"], data = str(data), None
    choices = Choices(**lists, data=data, model=model, tune=tune)
    playing = Tournament(protocol, overrides, choices, out, force)
    summary = playing.play(address, serial, interim=True)
    notice(str(summary))
    return Results(summary.boards, playing.plan)
