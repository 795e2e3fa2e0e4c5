"""A tournament from start to finish: protocol, stages, store, boards."""

import json
import platform
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from arena import __version__
from arena.config.protocol import Protocol
from arena.contracts.attack import Attack
from arena.contracts.defense import Defense
from arena.contracts.model import Model
from arena.contracts.score import Score
from arena.data.reading import is_public
from arena.errors import require
from arena.leaderboards.frames import Results
from arena.leaderboards.publishing import Publisher
from arena.notices import notice
from arena.planning.planner import Plan
from arena.planning.recording import Recorder
from arena.planning.resolution import Choices, board_id, read_protocol, resolve_protocol
from arena.plugins.identity import label
from arena.runners.job import Job
from arena.runners.progress import Progress
from arena.runners.ray_session import ray_session
from arena.runners.schedule import Schedule
from arena.runners.serial import run_serially
from arena.stages.stage import AnyStage
from arena.store.output import DEFAULT_OUT, Output, Played
from arena.store.records import BoardInfo
from arena.tracks.catalogue import TRACKS

# These say who plays or where, not what the protocol is. `store` may hold a password.
_NOT_THE_PROTOCOL = {"defenses", "attacks", "plugins", "seeds", "store", "resources"}


@dataclass(frozen=True)
class Summary:
    played: Played
    run: int
    cached: int
    failed: int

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
    protocol: Protocol = field(init=False)
    output: Output = field(init=False)
    board: str = field(init=False)
    plan: Plan = field(init=False)

    def __post_init__(self) -> None:
        self.protocol = read_protocol(self.source, self.settings, self.choices)
        self.output = Output(self.out, self.protocol.store)
        self.output.volume.check_format()
        setting, contests = resolve_protocol(self.protocol, self.choices, self.output.cache)
        self.board = board_id(setting)
        recorded = self.output.boards.roster(self.board)[0].matches
        self.plan = Plan(setting, contests, self.output.results, recorded)

    def play(self, address: str | None = None, serial: bool = False) -> Summary:
        require(not (serial and address), "A serial run uses no cluster; leave the address out")
        output, plan, info = self.output, self.plan, self._describe()
        counts = ", ".join(f"{count:,} {role}" for role, count in info.image_counts.items())
        notice(f"{info.name}: {len(plan.pairings)} matches. Images: {counts}")
        self._name_earlier_board(info)
        output.volume.check_format(create=True)
        progress, publisher = Progress(plan.open, lambda: plan.may_grow), Publisher(output, info)
        recorder = Recorder(output, info, plan, publisher.log)

        def settled(stage: AnyStage, error: str | None) -> list[AnyStage]:
            replanned, added = plan.settle(stage, error)
            progress.add(added)
            progress.settled(stage, error, too_strong=bool(error) and plan.was_too_strong(stage))
            recorder.settled(stage, replanned)
            return added

        schedule = Schedule(plan.open, settled)
        job = Job(
            schedule=schedule,
            splits=plan.setting.splits,
            results=output.results,
            resources=self.protocol.resources,
            progress=progress,
            begin=recorder.begin,
            plugins=plan.plugins,
            may_grow=plan.may_grow,
        )
        with publisher:
            with progress:
                _run(job, address, serial or not schedule.open)
            played = Played.read(output, info)
            publisher.finish(played)
        failed, cached = plan.failed, plan.cached - plan.failed
        run = len(plan.errors) - len(cached | failed)
        return Summary(played, run, len(cached), len(failed) + plan.refused)

    def _name_earlier_board(self, info: BoardInfo) -> None:
        others = self.output.boards.infos()
        if others and all(other.id != info.id for other in others):
            earlier = max(others, key=lambda other: (other.name == info.name, other.played))
            show = ["arena", "board", "--board", earlier.id, *self.output.arguments]
            notice(
                f"This protocol starts a new board, {info.id}. The earlier one, {earlier.name}, "
                f"is kept: {shlex.join(show)}"
            )

    def _describe(self) -> BoardInfo:
        protocol, setting, data = self.protocol, self.plan.setting, self.choices.data
        earlier = self.output.boards.info(self.board)
        sources = [protocol.data.name if data is None else data]
        sources += filter(None, [protocol.data.source_data, protocol.classes.public_data])
        arguments = [str(self.source)]
        for key, value in self.settings.items():
            if key.split(".")[0] not in _NOT_THE_PROTOCOL:
                arguments += ["--set", f"{key}={_as_toml(value)}"]
        described = protocol.model_dump(exclude=_NOT_THE_PROTOCOL)
        if data is not None:
            described["data"]["name"] = f"({type(data).__name__} passed from Python)"
        if self.choices.model is not None:
            described["model"] = {"name": label(self.choices.model), "cut": protocol.model.cut}
        return BoardInfo(
            id=self.board,
            name=protocol.name,
            note=protocol.note,
            accuracy_budget=protocol.accuracy_budget,
            sheets=[track.sheet(setting) for track in TRACKS],
            protocol=described,
            image_counts={
                role: len(images)
                for role, images in setting.splits.roles.items()
                if len(images) and not role.startswith("evaluator_")
            },
            test_images=len(setting.splits["test"]),
            class_names=list(setting.splits.class_names),
            pictures_may_leave=protocol.share_pictures or all(map(is_public, sources)),
            versions=_versions(),
            arguments=arguments,
            from_python=data is not None or self.choices.model is not None,
            plugins=sorted(
                {*map(str, self.choices.plugins), *(earlier.plugins if earlier else ())}
            ),
            played=time.time(),
        )


def _run(job: Job, address: str | None, serial: bool) -> None:
    if serial:
        run_serially(job)
        return
    notice(f"Joining Ray at {address}" if address else "Starting Ray")
    data_bytes = sum(images.pixels.nbytes for images in job.splits.roles.values())
    with ray_session(address, data_bytes) as session:
        from arena.runners.tuning import run_with_tune  # Only now may Ray be imported.

        run_with_tune(job, session)


def _as_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(k)} = {_as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_toml, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _versions() -> dict[str, str]:
    versions = {"arena": __version__, "python": platform.python_version()}
    for package in ("torch", "ray", "mlflow"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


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
) -> Results:
    """Play a preset or protocol file, as `arena run` does, and return its boards.

    Defenses, attacks and scores are SPECs or instances. `data` is a name, a path, a torch Dataset
    or arrays. `settings` maps keys such as "training.epochs" to values. Bad input raises
    `InputError` before any training; a stage that fails leaves its rows incomplete.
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
    summary = Tournament(protocol, overrides, choices, out).play(address, serial)
    notice(str(summary))
    return Results(summary.played)
