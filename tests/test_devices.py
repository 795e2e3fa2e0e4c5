"""Device placement, as far as it can be tested without a GPU."""

import sys

import pytest
import torch

from arena import Context
from arena.engine.protocol.loading import load_protocol
from arena.engine.stages.stage import StageInputs
from arena.seeding import stream
from arena.store.codec import pack
from fake_device import ELSEWHERE, FakeDevice
from support import last_planned_group, write_plugin

SMOKE = load_protocol("smoke")
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


@pytest.fixture(autouse=True)
def fused_anywhere(monkeypatch):
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)


def rerun_elsewhere(tournament, stage):
    splits, results = tournament.plan.resolved.splits, tournament.output.results
    with FakeDevice() as device, stream(stage.seed, stage.name):
        values, tensors = stage.run(StageInputs(splits, results, Context(ELSEWHERE)))
        pack(tensors)
    return values, device.syncs


def test_a_tensor_left_on_the_cpu_is_caught(arena):
    plugin = write_plugin("hers.py", "return z + torch.randn(z.shape)")
    tournament = arena.prepare(["hers"], plugins=[plugin])
    assert tournament.play(serial=True).failed == 0
    with pytest.raises(RuntimeError, match="two devices"):
        rerun_elsewhere(tournament, last_planned_group(tournament).release)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("defenses", "attacks"),
    [(SMOKE.defenses, ["linear"]), ([], [a for a in SMOKE.attacks if a not in ("l2", "l3")])],
    ids=["defenses", "attacks"],
)
def test_every_stage_runs_on_another_device(arena, defenses, attacks):
    tournament = arena.prepare(defenses, attacks, training__augment=["crop", "flip", "rotate"])
    tournament.play(serial=True)
    for key, stage in tournament.plan.stages.items():
        values = rerun_elsewhere(tournament, stage)[0]
        assert vars(values).keys() == tournament.output.results.stage_result(key).values.keys()


def test_a_training_step_never_waits_for_the_device(arena):
    def syncs(batch_size):
        defense = "nopeek+mid+label_smoothing+attacker_aware+laplace(in_training=true)"
        tournament = arena.prepare([defense], training__batch_size=batch_size)
        return rerun_elsewhere(tournament, last_planned_group(tournament).release.train)[1]

    assert syncs(8) == syncs(32) > 0
