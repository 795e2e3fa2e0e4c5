"""Training in bfloat16. A processor without the instructions emulates them."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from arena import Context, Defense
from arena.api.defense import training_parts
from arena.defenses.attacker_aware import AttackerAware
from arena.engine.protocol.loading import load_protocol
from arena.models.small import Small
from arena.plugins.entrants import resolve
from arena.training import precision
from arena.training.federated import Federation
from arena.training.precision import has_bfloat16
from arena.training.recipe import Blueprint, Recipe, plan_phases
from support import last_planned_group

CPU = torch.device("cpu")


@pytest.mark.parametrize("native", [False, True])
def test_emulation_does_not_count(monkeypatch, native):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    card = type("Card", (), {"major": 8 if native else 7})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert has_bfloat16(torch.device("cuda")) == native
    assert has_bfloat16(CPU) <= torch.cpu._is_avx512_bf16_supported()
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert has_bfloat16(CPU) == (native and torch.backends.mkldnn.is_available())


class Convolutions(TorchDispatchMode):
    """Counts the multiplications of convolutions, by their type."""

    def __init__(self):
        super().__init__()
        self.work = {torch.float32: 0, torch.bfloat16: 0}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.convolution.default:
            self.work[result.dtype] += result.numel() * args[1][0].numel()
        return result


def federation(data, defense, used):
    (phase,) = plan_phases(defense, 2, 2, 0.05)
    torch.manual_seed(0)
    model, hooks = Blueprint(Small(0.25), 2, 0).build(training_parts(defense), data, 10, CPU)
    return Federation(model, hooks, data, 10, phase, Recipe(precision=used), Context())


@pytest.mark.parametrize(
    "spec",
    [
        "bottleneck+attacker_aware(hinge=none)+nopeek+label_smoothing",
        "disco+mid+bido",
        "cem+advnoise(in_training=true)+gaussian_channel+local_dp",
        "splitguard+splitout+scrutinizer",
        pytest.param("dpsgd", marks=pytest.mark.slow),
    ],
)
def test_built_in_defenses_convolve_in_bfloat16_and_learn_alike(digits, spec):
    (defense,) = resolve(Defense, [spec], load_protocol("smoke").defaults)
    plain, fast = (federation(digits[::400], defense.plugin, p) for p in ("float32", "bfloat16"))
    for one in (plain, fast):
        torch.manual_seed(0)
        epochs = one.epochs()
        next(epochs)
        with Convolutions() as seen:
            next(epochs)
    assert seen.work[torch.bfloat16] > 10 * seen.work[torch.float32]
    assert fast.ctx.curves["loss"] == pytest.approx(plain.ctx.curves["loss"], rel=0.1)


def test_the_simulated_attacker_warms_up_in_bfloat16_but_its_optimizer_does_not(digits):
    stepped = []
    hook = register_optimizer_step_pre_hook(
        lambda *_: stepped.append(torch.is_autocast_enabled("cpu"))
    )
    with hook, Convolutions() as seen:
        federation(digits[::400], AttackerAware(inverter="l0", warmup_steps=1), "bfloat16")
    assert set(stepped) == {False} and seen.work[torch.bfloat16] > 0


def test_all_that_a_defense_wrote_sees_float32(digits):
    seen = {}

    def note(name, *tensors):
        seen.setdefault(name, set()).update(tensor.dtype for tensor in tensors)

    class Layer(nn.Module):
        def forward(self, z):
            note("layer", z, z @ z.mT)
            return z

    @dataclass
    class Everywhere(Defense):
        in_training = True

        def build(self, model, ctx):
            model.client.append(Layer())
            model.server.append(Layer())

        def setup(self, ctx):
            block = ctx.model.server[0]
            block[1].register_forward_pre_hook(lambda _, given: note("before", *given))
            block.register_forward_hook(lambda _, given, out: note("after", *given, out))

        def release(self, z, x):
            note("release", z, x, z @ z.mT)
            return z

        def update(self, x, z):
            note("update", x, z)

        def loss(self, step):
            note("loss", step.x, step.z, step.features, step.logits, step.z @ step.z.mT)
            return 0.0

        def judge_gradient(self, reply):
            note("reply", reply.gradient, reply.first_layer)
            return "step"

    list(federation(digits[::400], Everywhere(), "bfloat16").epochs())
    names = ("layer", "before", "after", "release", "update", "loss", "reply")
    assert seen == {name: {torch.float32} for name in names}


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
def test_a_training_keeps_its_precision_on_another_machine(arena, monkeypatch, first):
    """The machine changes after one epoch of the first phase. A replay and a phase are to come."""
    train_epoch, used = Federation._train_epoch, []

    def machine(kind):
        monkeypatch.setattr(precision, "has_bfloat16", lambda _: kind == "bfloat16")

    def prepare():
        settings = {"training__precision": "auto", "resources__checkpoint_seconds": 0}
        return arena.prepare(["ressfl(mode=simple)"], ["pcat"], data__size=8, **settings)

    def moving(self, epoch):
        if self.phase.data == "source" and epoch == 1 and "moved" not in used:
            used.append("moved")
            raise KeyboardInterrupt
        if "moved" in used and self.clients[0].hooks.parts:
            used.append(self.server.precision)
        train_epoch(self, epoch)

    monkeypatch.setattr(Federation, "_train_epoch", moving)
    machine(first)
    keys = set((before := prepare()).plan.stages)
    with pytest.raises(KeyboardInterrupt):
        before.play(serial=True)
    machine("float32" if first == "bfloat16" else "bfloat16")
    after = prepare()
    assert after.play(serial=True).failed == 0
    assert used == ["moved", *[first] * 5]
    assert set(after.plan.stages) == keys
    group = last_planned_group(after)
    stages = [group.release.train, group.planned_matches[0].stage.attempt, group.release]
    recorded = [after.output.results.stage_result(one.key).machine["precision"] for one in stages]
    assert recorded == [first, first, "float32"]
