"""Device placement, as far as it can be tested without a GPU."""

import sys
from dataclasses import dataclass

import pytest
import torch

from arena import Context, Defense
from arena.defenses.dropout import Dropout
from arena.defenses.laplace import Laplace
from arena.defenses.topk import TopK
from arena.engine.protocol.loading import load_protocol
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.stage import NoValues, Stage, StageInputs
from arena.errors import Diverged
from arena.seeding import stream
from arena.store.codec import pack
from arena.training.deployment import Sender, Wire
from arena.training.finite import checking_later
from fake_device import ELSEWHERE, FakeDevice, pretend_cuda
from support import last_planned_group, write_plugin

SMOKE, SLOW = load_protocol("smoke"), pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


@pytest.fixture(autouse=True)
def fused_anywhere(monkeypatch):
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)


def rerun_elsewhere(tournament, stage):
    splits, results = tournament.plan.resolved.splits, tournament.output.results
    with FakeDevice() as device, stream(stage.seed, stage.name), checking_later():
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


@pytest.mark.parametrize(
    ("defense", "attack"),
    [
        ("nopeek+mid+label_smoothing+attacker_aware+vq+laplace(in_training=true)", None),
        pytest.param("disco+bido+advnoise(in_training=true)+local_dp", None, marks=SLOW),
        pytest.param("dpsgd", None, marks=SLOW),
        pytest.param("gaussian_channel", "fsha", marks=SLOW),
    ],
)
def test_a_training_step_never_waits_for_the_device(arena, defense, attack):
    def syncs(batch_size):
        training = {"epochs": 1, "batch_size": batch_size}
        tournament = arena.prepare([defense], [attack or "linear"], training=training)
        group = last_planned_group(tournament)
        if attack:
            tournament.play(serial=True)
        stage = group.planned_matches[0].stage.attempt if attack else group.release.train
        return rerun_elsewhere(tournament, stage)[1]

    assert syncs(16) == syncs(32) > 0


@pytest.mark.parametrize("form", [lambda sender: sender, Wire], ids=["restored", "as sent"])
def test_a_pass_through_a_defense_never_waits_for_the_device(form):
    with FakeDevice() as device, checking_later():
        send = form(Sender(torch.nn.Identity(), [Laplace(), TopK(), Dropout()]))
        x = torch.rand(2, 1, 4, 4, device=ELSEWHERE, requires_grad=True)
        send(x)  # The first pass finds out which parts let a gradient through.
        before = device.syncs
        send(x).sum().backward()
        assert device.syncs == before


def test_logging_a_tensor_never_waits_for_the_device():
    with FakeDevice() as device:
        ctx, total = Context(ELSEWHERE), torch.zeros(1, device=ELSEWHERE)
        for _ in ctx.repeat(2):
            ctx.log("objective", total.add_(1))
        ctx.log("objective", 7)
        assert device.syncs == 0
        assert ctx.curves == {"objective": [1, 2, 7]}


@dataclass
class Spoiling(Defense):
    """It returns NaN once, in one hook."""

    hook: str
    in_training = True
    calls = 0

    def _spoil(self, hook, values):
        self.calls += hook == self.hook
        return values * torch.nan if hook == self.hook and self.calls == 2 else values

    def release(self, z, x):
        return self._spoil("release", z)

    def loss(self, step):
        return self._spoil("loss", step.z.mean())


@pytest.mark.parametrize("hook", ["release", "loss"])
def test_nan_in_training_on_the_device_is_blamed_on_its_hook(arena, hook):
    tournament = arena.prepare([Spoiling(hook) + Laplace(in_training=True)])
    with pytest.raises(Diverged, match=rf"test_devices.py:\d+: {hook}\(\) returned NaN"):
        rerun_elsewhere(tournament, last_planned_group(tournament).release.train)


@pytest.mark.parametrize("then", ["ends", "fails", "saves"])
def test_nan_in_an_attack_on_the_device_fails_the_stage(arena, monkeypatch, then):
    steps = []

    class Attacking(Stage):
        name = "Attacking"

        def run(self, inputs):
            send = Sender(torch.nn.Identity(), [Spoiling("release")])
            for step in inputs.ctx.repeat(4, steps=steps):
                send(torch.ones(2, device=inputs.ctx.device))
                steps.append(step)
            if then == "fails":
                raise FloatingPointError("the inverter diverged")
            return NoValues(), None

    tournament, stage = arena.prepare(), Attacking(label="", seed=0, data="")
    request = Request(gpu=1, checkpoint_seconds=0 if then == "saves" else 1e9)
    pretend_cuda(device := FakeDevice(), assign=monkeypatch.setattr)
    with device:
        failure = execute(
            stage, tournament.plan.resolved.splits, tournament.output.results, request
        )
    assert failure.endswith("release() returned NaN or infinity")
    assert len(steps) == (2 if then == "saves" else 4)
