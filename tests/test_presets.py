import re
from fnmatch import fnmatch

import numpy as np
import pytest

from arena import Attack, Defense
from arena.data.named import CelebA, FromTorchvision
from arena.engine.protocol.loading import load_protocol, preset_names
from arena.plugins.registry import registered
from arena.ranking.boards import boards_of
from support import AUDITS_ONLY, ROOT, Arena, SilentPublisher, is_settled, require_weights, rows

DOWNLOADING, RESNET = "kedmi-cifar10-timm", "timm/resnet18.a1_in1k"
OFFLINE = ("digits", "digits-v2", "field", "frontier", "grand", "quickstart", "servers", "smoke")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """Noise in place of the data sets that would be downloaded."""

    def load(dataset, root):
        name = type(dataset).__name__
        classes, each = (2500, 6) if name == "CelebA" else (10, 40)
        random = np.random.default_rng(list(name.encode()))
        train, test = (random.integers(0, 256, (classes * n, 8, 8, 3)) for n in (each, 2))
        labels = np.arange(len(train)) % classes
        return {"x_train": train, "y_train": labels, "x_test": test, "y_test": labels[: len(test)]}

    monkeypatch.setattr(FromTorchvision, "load", load)
    monkeypatch.setattr(CelebA, "load", load)
    monkeypatch.setattr("arena.engine.tournament.Publisher", SilentPublisher)


def amounts_for(protocol):
    """The stand-ins are too few for a preset that counts its images."""
    roles = ("validation", "auxiliary", "source")
    return {f"data__{role}": 0.1 for role in roles if getattr(protocol.data, role) > 1}


def data_for(protocol):
    return "cifar10" if protocol.classes.people else None


@pytest.mark.parametrize("preset", [name for name in preset_names() if name != DOWNLOADING])
def test_presets_resolve(preset, tmp_path):
    protocol = load_protocol(preset)
    arena = Arena(tmp_path, data_for(protocol), preset)
    graph = arena.prepare(None, None, data__size=8, **amounts_for(protocol)).plan
    assert len(graph.planned_matches) >= (1 + len(protocol.defenses)) * len(protocol.attacks) > 0


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in preset_names() if name not in OFFLINE])
def test_presets_run_at_a_tiny_budget(preset, tmp_path):
    protocol, token = load_protocol(preset), {"width": 0.1}
    budgets = {
        name: {"steps": 1} for name in ("gmi", "kedmi", "multi_target", "portrait", "refiner")
    }
    budgets |= {f"l{level}": {"epochs": 1} for level in range(4)}
    budgets |= {
        "vq": {"channels": 1},
        "lomma": {"steps": 1, "distill_steps": 1},
        "advnoise": {"surrogate": "l0", "steps": 1},
        "attacker_aware": {"inverter": "l0", "warmup_steps": 1},
        "ressfl": {"expert": "l0", "warmup_steps": 1, "source_epochs": 1},
    }
    settings = {
        "data": {"size": 8},
        "model__width": 0.1,
        "training": {"epochs": 2, "min_steps": 0},
        "activations": {"images": 4, "doublings": 0},
        "activations__epochs": (protocol.activations.epochs or [])[:2],
        "defaults": budgets,
        "seeds": 1,
        **amounts_for(protocol),
    }
    if preset == DOWNLOADING:
        require_weights()
    if protocol.classes.private:
        settings["classes"] = {
            "private": 5,
            "public": 5,
            "attacked": 2,
            "images_per_class": 1,
            "extra_models": [m.model_dump() | token for m in protocol.classes.extra_models],
            "evaluator": {"name": RESNET, "size": 8} if preset == DOWNLOADING else token,
            "evaluator_epochs": 1,
            "gan": {"width": 2, "steps": 5},
        }
    summary = Arena(tmp_path, data_for(protocol), preset).play(None, None, **settings)
    board = rows(summary, "classes" if protocol.classes.private else "activations")
    assert summary.failed == 0
    assert len(board) > len(protocol.defenses)
    assert all(map(is_settled, board.values()))


@pytest.mark.slow
def test_every_built_in_defense_meets_every_attack(tmp_path):
    summary = Arena(tmp_path, None).play(None, None)
    boards = boards_of(summary.played)
    assert summary.failed == 0 and len(boards) == 4
    assert all(len(board.rows) > 20 and all(map(is_settled, board.rows)) for board in boards)
    assert all(row["rank"] for row in boards[0].rows)


def test_the_papers_presets_and_the_reference_board_keep_their_schedules():
    for name in preset_names():
        training = load_protocol(name).training
        if name.startswith(("ressfl", "cifar100-v1")):
            assert training.schedule == "steps"
        elif name.startswith("kedmi") and "cifar10-" not in name:
            assert training.schedule == "constant"
    assert load_protocol("cifar100-v1").training.precision == "float32"


def test_the_evaluator_does_not_take_a_papers_schedule(tmp_path):
    stages = Arena(tmp_path, None).prepare([], ["gmi"], training__schedule="constant").plan.stages
    schedules = {one.role: one.recipe.schedule for one in stages.values() if one.name == "Train"}
    assert schedules == {"private": "constant", "evaluator_training": "linear"}


def test_the_manual_lists_every_preset():
    listed = re.findall(r"`([\w*-]+)`", (ROOT / "docs" / "presets.md").read_text())
    assert all(any(fnmatch(name, one) for one in listed) for name in preset_names())


def test_smoke_plays_every_built_in():
    smoke = load_protocol("smoke")
    for kind, listed in ((Defense, ["none", "trained", *smoke.defenses]), (Attack, smoke.attacks)):
        built_in = {n for n, c in registered(kind).items() if c.__module__.startswith("arena.")}
        assert set(listed) == built_in - AUDITS_ONLY
