"""Helpers that several test files share."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from arena.engine.planning.resolution import Choices
from arena.engine.stages.stage import StageInputs
from arena.engine.tournament import Tournament
from arena.leaderboards.mlflow.tracking import Tracking
from arena.ranking.boards import boards_of, rank_all
from arena.store.records import BoardInfo, Entry, Match, Part
from arena.store.roster import Roster
from arena.tracks.activations import track_info as activation_info
from arena.tracks.classes import track_info as class_info

ROOT = Path(__file__).parents[1]
ARENA = [sys.executable, "-P", "-m", "arena"]
AUDITS_ONLY = {"linkage", "attribute"}  # test_audit_verdicts.py shows their effects.
DEEP_AND_NARROW = {"model__cut": 2, "model__width": 0.25}
BLANK_PLOT = dict.fromkeys(("svg", "phone", "pdf"), b"plot")
HOSTILE_NAMES = ["<script>alert(1)</script>", "=1+1", "a_b & 5%", "a|b", "[red]", "$x^$ 'q' \\"]


class SilentPublisher(nullcontext):
    def __init__(self, output):
        super().__init__()

    def claim(self, tracks):
        pass

    def log(self, info, match, roster):
        pass

    def finish(self, run, also=()):
        pass


@dataclass
class Arena:
    out: Path
    data: object
    protocol: str = "smoke"

    def prepare(self, defenses=(), attacks=("linear",), plugins=(), model=None, **settings):
        """Settings are spelt with __ for the dot."""
        choices = Choices(
            defenses=defenses, attacks=attacks, plugins=plugins, data=self.data, model=model
        )
        dotted = {key.replace("__", "."): value for key, value in settings.items()}
        dotted.setdefault("activations.epochs", [])  # Most tests need only one track.
        return Tournament(self.protocol, dotted, choices, self.out)

    def play(self, *arguments, **settings):
        return self.prepare(*arguments, **settings).play(serial=True)

    def to_run(self, *arguments, **settings):
        tournament = self.prepare(*arguments, **settings)
        return [stage.label for stage in tournament.plan.open]


def rows(summary, track="activations"):
    boards = boards_of(summary.played)
    return {row["defense"]: row for b in boards if b.track.name == track for row in b.rows}


def is_settled(row):
    """At a token budget, attacks may not beat the controls, and their rows then get no rank."""
    return bool(row["rank"]) or row["status"] == "unmeasured"


def matches_of(summary):
    """The matches on the board, with labels in place of their entries' versions."""
    label = summary.played.roster.label
    return [
        replace(match, defense=label(match.defense), attack=label(match.attack))
        for match in summary.played.roster.matches
    ]


def played_in(tournament, summary):
    """This run's matches, by the labels that it typed, on a board that other tests share."""
    typed = {
        (group.defense.version, attack.version): (group.defense.label, attack.label)
        for group in tournament.plan.groups
        for attack in group.attacks
    }
    matches = summary.played.roster.matches
    return {typed[m.defense, m.attack]: m for m in matches if (m.defense, m.attack) in typed}


def last_planned_group(tournament):
    return list(tournament.plan.groups.values())[-1]


def last_release(arena, defense, **settings):
    tournament = arena.prepare([defense], **settings)
    assert tournament.play(serial=True).failed == 0
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    return last_planned_group(tournament).release, inputs


def trained(arena, defense, **settings):
    """The results of the defense's training stages, last first."""
    release, inputs = last_release(arena, defense, **settings)
    stage, found = release.train, []
    while stage:
        found.append(
            SimpleNamespace(values=vars(inputs.values(stage)), tensors=inputs.tensors(stage))
        )
        stage = stage.previous
    return found


def info(**changes):
    tracks = [
        activation_info.describe("activations", {}, "mse", 0),
        class_info.describe("classes", "resnet20"),
    ]
    fields = {"id": "0123456789ab", "name": "test", "accuracy_budget": 3.0, "tracks": tracks}
    return BoardInfo(**fields | changes)


def ranked(matches, described=None):
    """The boards of made-up matches. Each entry's label is its version up to any @."""
    entries = [
        Entry(role=role, version=version, label=version.split("@")[0], played=m.played)
        for m in sorted(matches, key=lambda m: m.played)
        for role, version in (("defense", m.defense), ("attack", m.attack))
    ]
    entries = [replace(entry, parts=[Part(entry.label)]) for entry in entries]
    return rank_all(described or info(), Roster(entries, matches))


def match(defense, attack="l0", mse=0.01, accuracy=0.9, seed=0, status="done", **changes):
    guesses = {
        f"{guess}_{score}": value
        for guess in ("baseline", "class_mean")
        for score, value in (("mse", 0.06), ("ssim", 0.1), ("psnr", 12.0))
    }
    scores = {"accuracy": accuracy, "mse": mse, "ssim": 0.5, "psnr": 20.0, **guesses}
    fields = {
        "track": "activations",
        "defense": defense,
        "attack": f"{attack}@attack",
        "seed": seed,
        "status": status,
        "scores": scores if status == "done" else {},
        "error": "it broke" if status == "failed" else None,
    }
    return Match(**fields | changes)


def cli(*arguments, status=0, prefix=(), **options):
    command = [*prefix, *ARENA, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def board_json(*arguments):
    return untimed(json.loads(cli("board", "--format", "json", *arguments).stdout))


def untimed(board):
    """Without the time that training took, which no seed decides."""
    return [{k: v for k, v in row.items() if not k.startswith("training_")} for row in board]


def missing(reason):
    """Users may lack what a test needs, but CI must not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_weights():
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        missing("the weights of timm/resnet18.a1_in1k have not been downloaded")


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        missing(f"{names[0]} is not on the PATH")
    return found


def wait_for(condition, seconds=240):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def write_plugin(path, body, name="hers", fields=""):
    """A defense file whose `release` has this body, on line 11."""
    Path(path).write_text(
        "import os, time, torch\nfrom pathlib import Path\nfrom dataclasses import dataclass\n"
        f"from arena import Defense, register\n\n@register({name!r})\n@dataclass\n"
        f"class Hers(Defense):\n    {fields or 'strength: float = 1.0'}\n"
        f"    def release(self, z, x):\n        {body}\n"
    )
    return Path(path)


def tiny_reference(folder="records"):
    """An unplayed reference board called tiny, with two tracks and two seeds."""
    home = Path(folder, "tiny")
    home.mkdir(parents=True)
    (home / "about.toml").write_text(
        'title = "Tiny"\nprotocol = "tiny.toml"\n'
        "[tolerance]\nactivations = 0.1\nwatched = 0.1\naccuracy = 1\n"
    )
    (home / "tiny.toml").write_text(
        'extends = "smoke"\nseeds = 2\naccuracy_budget = 100\nattacks = ["l0", "sdar"]\n'
        'defenses = ["laplace(scale=tune)", "topk", "dropout"]\n'
        "[defaults]\nl0 = { steps = 20 }\n"
    )
    return home


class Logged:
    """What MLflow holds for an output folder."""

    def __init__(self, folder):
        self.tracking = Tracking(folder)
        self.client = self.tracking.client

    def runs(self, word):
        (experiment,) = (e for e in self.client.search_experiments() if word in e.name)
        return list(self.tracking.runs(experiment))

    def matches(self):
        return self.runs(" matches ")

    def ranks(self):
        runs = self.runs("activations board")
        ranks = {run.data.tags["defense"]: run.data.metrics.get("rank", math.nan) for run in runs}
        assert len(ranks) == len(runs)
        return {name: None if math.isnan(rank) else rank for name, rank in ranks.items()}

    def artifacts(self):
        runs = self.matches() + self.runs("activations board")
        return {file.path for run in runs for file in self.client.list_artifacts(run.info.run_id)}


@contextmanager
def background(command, log, **options):
    """A process that is gone after the block, with all that it started."""
    with Path(log).open("w") as sink:
        process = psutil.Popen(list(map(str, command)), stdout=sink, stderr=sink, **options)
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=3)
