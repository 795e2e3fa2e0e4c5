"""ResSFL against the figures of its authors' code. docs/papers.md says how they were made."""

import math

import pytest
import torch
import torch.nn.functional as F

from arena import Context, Images
from arena.api.defense import training_parts
from arena.defenses.ressfl import ResSFL
from arena.engine.protocol.loading import load_protocol, preset_names
from arena.models.small import Small
from arena.models.vgg import Vgg11
from arena.training.federated import Federation
from arena.training.recipe import Blueprint, Recipe, plan_phases

CPU = torch.device("cpu")
BATCH, ROUNDS = 8, 3
CIFAR_MEAN, CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)
# Each turn has the inverter's SSIM if it learns, its SSIM in the penalty, the penalty, the
# cross-entropy, and the client's gradient as its length and its product with a fixed vector.
EXPERT = [
    (0.235693, 0.514073, 0.004222, 2.297985, 2.251372, -0.205788),
    (0.302036, 0.523155, 0.006946, 2.301241, 1.720455, -0.498767),
    (0.371019, 0.50995, 0.002985, 2.340865, 1.177151, 0.539184),
]
TRANSFER = [
    (0.231538, 0.512108, 0.0, 2.297985, 2.251926, -0.205393),
    (0.230885, 0.517095, 0.000329, 2.28927, 1.875899, 1.003575),
    (0.525215, 0.002765, 2.306037, 1.339658, 0.502525),
    (0.518524, 0.000757, 2.321036, 1.374565, -0.336936),
    (0.241245, 0.513315, 0.0, 2.343939, 0.908599, -0.009395),
    (0.248825, 0.518179, 0.000654, 2.306756, 0.740717, 0.398748),
    (0.259238, 0.511292, 0.0, 2.242254, 0.629609, 0.43416),
    (0.260342, 0.515835, 0.0, 2.259237, 0.655928, 0.064818),
    (0.524396, 0.002519, 2.283752, 0.38841, 0.586299),
    (0.517752, 0.000525, 2.228051, 0.81175, 0.04155),
    (0.266112, 0.511698, 0.0, 2.241584, 1.182636, 0.12578),
    (0.275011, 0.5172, 0.00036, 2.235322, 1.928311, 0.702998),
]


def smooth_images(count):
    generator = torch.Generator().manual_seed(0)
    knots = torch.randint(64, 192, (count, 3, 4, 4), generator=generator).float()
    pixels = F.interpolate(knots, scale_factor=8).to(torch.uint8)
    return Images(pixels, torch.arange(count) % 10)


@torch.no_grad()
def fill(*modules):
    """Draw every weight from a seed, in the order of the layers."""
    generator = torch.Generator().manual_seed(1)
    for module in modules:
        for name, weight in module.named_parameters():
            draw = 2 * torch.rand(weight.shape, generator=generator) - 1
            if weight.ndim > 1:
                weight.copy_(draw / math.sqrt(weight[0].numel()))
            else:
                weight.copy_(0.1 * draw + name.endswith("weight"))


def turns_of(phase):
    """Train on fixed batches, and return each turn's figures."""
    data = smooth_images(phase.clients * ROUNDS * BATCH)
    net, hooks = Blueprint(Vgg11(0.125), 2, 0).build(training_parts(phase.defense), data, 10, CPU)
    fill(net)
    net.client[0].mean[:, 0, 0] = torch.tensor(CIFAR_MEAN)
    net.client[0].std[:, 0, 0] = torch.tensor(CIFAR_STD)
    for layer in net.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    recipe = Recipe(batch_size=BATCH, schedule="constant")
    federation = Federation(net, hooks, data, 10, phase, recipe, Context())
    federation.shards = torch.arange(len(data)).chunk(phase.clients)
    federation._batches = lambda shard: shard.chunk(ROUNDS)
    seen, turns, take_turn = [], [], federation._turn

    def noting(function):
        def noted(*arguments):
            value = function(*arguments)
            seen.append(value.item())
            return value

        return noted

    for client in federation.clients:
        aware = client.hooks.parts[-1]
        fill(aware.rival)
        aware._likeness, client.hooks.loss = noting(aware._likeness), noting(client.hooks.loss)
        client.hooks.update = lambda x, z: None

    def turn(number, batch, *schedule):
        client, x = federation.clients[number], batch.floats()
        seen.clear()
        # The authors' inverter learns from a second pass, in eval mode.
        client.hooks.parts[-1].update(x, client.model.client.eval()(x).detach())
        client.model.train()
        take_turn(number, batch, *schedule)
        gradient = torch.cat([w.grad.flatten() for w in client.model.client.parameters()])
        along = gradient @ torch.arange(len(gradient)).double().cos()
        task = federation.logged["loss"][-1]
        turns.append((*seen, task.item(), gradient.norm().item(), along.item()))

    federation._turn = turn
    list(federation.epochs())
    return turns


@pytest.fixture
def in_double(monkeypatch):
    """In float32, rounding alone moves the gradient by percents within three turns."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("phase", "hinge", "expected"),
    [(0, 0.5, EXPERT), (1, 0.516, TRANSFER)],
    ids=["expert", "transfer"],
)
def test_each_turn_equals_the_authors(in_double, phase, hinge, expected):
    defense = ResSFL(hinge=hinge, source_epochs=1, warmup_steps=0, every=2, inverter_lr=0.001)
    turns = turns_of(plan_phases(defense, 2, 2, 0.05)[phase])
    assert turns == [pytest.approx(turn, abs=1e-5) for turn in expected]


def test_the_penalty_acts_in_a_short_transfer_where_the_papers_inverter_is_too_slow(digits):
    def likeness(**settings):
        defense = ResSFL(channels=4, warmup_steps=20, inverter_batch=8, **settings)
        phase, data, ctx = plan_phases(defense, 2, 1, 0.05)[1], digits[::20], Context()
        torch.manual_seed(0)
        net, hooks = Blueprint(Small(0.5), 1, 0).build(training_parts(phase.defense), data, 10, CPU)
        list(Federation(net, hooks, data, 10, phase, Recipe(batch_size=8), ctx).epochs())
        return ctx.curves["hinge_active"][-1]

    assert likeness() > 0.8
    assert likeness(every=5, inverter_lr=0.001) < 0.2


def test_weights_share_an_expert_if_its_own_is_given():
    def experts(**settings):
        return [plan_phases(ResSFL(weight=w, **settings), 2, 2, 0.05)[0].defense for w in (0, 3)]

    idle, strong = map(training_parts, experts())
    assert len(idle) == 1 and strong[-1].weight == 3
    assert [training_parts(one)[-1] for one in experts(source_weight=3)] == [strong[-1]] * 2


@pytest.mark.parametrize("preset", [name for name in preset_names() if name.startswith("ressfl")])
def test_the_papers_presets_transfer_as_the_authors_scripts_do(preset):
    protocol = load_protocol(preset)
    phase = plan_phases(ResSFL(**protocol.defaults["ressfl"]), 200, 2, protocol.training.lr)[1]
    aware = training_parts(phase.defense)[-1]
    assert (aware.weight, aware.every, aware.inverter_lr) == (0.3, 5, 0.001)
    assert phase.server_lr == (0.05 if protocol.model.name == "vgg11" else 0.02)
