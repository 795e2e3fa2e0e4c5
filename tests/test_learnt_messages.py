"""Defenses that own weights, add a loss from their forward pass, and declare their bits."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from arena import Context, Defense, Images, Phase, add_loss
from arena.api.defense import Sum
from arena.defenses.bottleneck import Bottleneck
from arena.defenses.dpsgd import DpSgd
from arena.defenses.laplace import Laplace
from arena.defenses.nopeek import NoPeek
from arena.defenses.vq import VectorQuantiser
from arena.engine.stages.stage import StageInputs
from arena.errors import InputError, StageError
from arena.exporting.frames import Results
from arena.models.small import Small
from arena.plugins.gradients import gradient_faults
from arena.training.costs import bytes_sent
from arena.training.deployment import Trained
from arena.training.federated import Federation
from arena.training.hooks import Hooks
from arena.training.recipe import Blueprint, Recipe
from support import ROOT, last_planned_group, last_release, rows

CPU = torch.device("cpu")
BLUEPRINT = Blueprint(Small(0.25), 2, 0)


def federation(data, *parts, epochs=1):
    model, hooks = BLUEPRINT.build(parts, data, 10, CPU)
    rates = {"client_lr": 0.05, "server_lr": 0.05}
    phase = Phase(data="private", defense=Sum(parts), epochs=epochs, clients=2, **rates)
    recipe = Recipe(batch_size=16, precision="float32", weight_decay=0)
    return Federation(model, hooks, data, 10, phase, recipe, Context())


def defense(in_training=True, **hooks):
    return dataclass(type("Hers", (Defense,), {"in_training": in_training, **hooks}))()


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


class Codebook(nn.Module):
    def __init__(self, straight, learnt):
        super().__init__()
        self.book, self.straight, self.learnt = nn.Parameter(torch.rand(4)), straight, learnt

    def forward(self, z):
        chosen = self.book[(z[..., None] - self.book).abs().argmin(-1)]
        add_loss(F.mse_loss(z, chosen if self.learnt else chosen.detach()))
        return z + (chosen - z).detach() if self.straight else chosen


def appending(layer, side="client", **more):
    return defense(build=lambda self, model, ctx: getattr(model, side).append(layer()), **more)


def make_gain(self, *_):
    self.gain = nn.Parameter(torch.ones(8, 1, 1))


def scaled(self, z, x):
    return z * self.gain


def make_mixer(self, *_):
    self.mixer = nn.Conv2d(8, 8, 1)


class Holder:
    def __init__(self, owner):
        self.gain, self.owner, self.itself = nn.Parameter(torch.ones(8, 1, 1)), owner, self


def make_holder(self, *_):
    self.holder = Holder(self)


def scaled_by_holder(self, z, x):
    return z * self.holder.gain


def test_weights_in_a_plain_object_train_too(digits):
    training = federation(digits.sample(64), defense(build=make_holder, release=scaled_by_holder))
    list(training.epochs())
    first, second = (client.hooks.parts[0].holder.gain for client in training.clients)
    assert (first != 1).all() and torch.equal(first, second)


def test_a_learnt_server_restore_is_refused_without_a_release(arena):
    hers = defense(build=make_mixer, server_restore=lambda self, sent: self.mixer(sent))
    with pytest.raises(InputError, match=r"server_restore\(\) never runs without a release"):
        arena.prepare([Laplace() + hers])


def test_weights_from_build_train_and_are_averaged_and_those_from_setup_stay_private(digits):
    def build(self, model, ctx):
        make_gain(self)
        self.layers, self.client = [nn.BatchNorm2d(8)], model.client

    def release(self, z, x):
        return self.mixer(self.layers[0](z)) * self.gain

    training = federation(
        digits.sample(64), defense(build=build, setup=make_mixer, release=release)
    )
    first, second = (client.hooks.parts[0] for client in training.clients)
    secret = first.mixer.weight.clone()
    list(training.epochs())
    assert first.gain is not second.gain and torch.equal(first.gain, second.gain)
    assert (first.gain != 1).all() and first.layers[0].running_mean.any()
    torch.testing.assert_close(first.layers[0].state_dict(), second.layers[0].state_dict())
    assert torch.equal(first.mixer.weight, secret) and not torch.equal(second.mixer.weight, secret)
    assert not any("mixer" in name for name in training.clients[0].model.state_dict())


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_layers_loss_counts_once_and_only_in_the_step(digits, side):
    class Pulled(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Parameter(torch.zeros(()))

        def forward(self, z):
            add_loss((self.value - 1).square())
            return z

    def update(self, x, z):
        self.model(x)

    def setup(self, ctx):
        self.model = ctx.model

    hers = appending(Pulled, side, setup=setup, update=update)
    training = federation(digits.sample(64), hers, epochs=3)
    list(training.epochs())
    curve = training.ctx.curves["added_loss"]
    assert 1 > curve[0] > 0.4 > curve[-1]


def test_a_bad_term_is_traced_to_its_line(digits):
    training = federation(digits.sample(32), defense(release=lambda s, z, x: add_loss(z) or z))
    with pytest.raises(StageError, match=r"messages.py:\d+: add_loss\(\) got shape \(16, 8,"):
        list(training.epochs())


def test_a_layers_loss_voids_another_parts_proof(arena):
    proving = defense(build=lambda *_: None, guarantee=lambda self: "proven")
    release, inputs = last_release(arena, proving + appending(lambda: Codebook(True, True)))
    assert inputs.values(release).guarantee is None
    assert Hooks([proving, appending(nn.Identity)]).guarantee() == "proven"


@pytest.mark.parametrize("hers", [VectorQuantiser(), defense(build=make_gain, release=scaled)])
def test_dpsgd_refuses_weights_whose_gradient_it_cannot_clip(digits, hers):
    with pytest.raises(InputError, match="dpsgd needs each image's gradient"):
        list(federation(digits.sample(32), hers, DpSgd()).epochs())


def two_bits(z):
    return z + ((z.clamp(0, 1) * 3).round() / 7 - z).detach()


ROUNDING = appending(lambda: Layer(two_bits), bits_per_value=2)


def sent_bytes(data, *parts):
    model, _ = BLUEPRINT.build(parts, data, 10, CPU)
    send = Trained(BLUEPRINT, parts, 10, model.state_dict(), []).deploy(data, fresh=True).send
    return bytes_sent(send, data.floats())


def test_declared_bits_count_until_a_later_part_changes_the_message():
    data = Images(torch.randint(256, (2, 1, 32, 32), dtype=torch.uint8), torch.zeros(2))
    values = 8 * 8 * 8
    assert sent_bytes(data, ROUNDING) == sent_bytes(data, ROUNDING, NoPeek()) == values / 4
    assert sent_bytes(data, ROUNDING, Laplace()) == 4 * values
    assert sent_bytes(data, ROUNDING, Bottleneck(8)) == 4 * values
    assert sent_bytes(data, VectorQuantiser(8)) == 8 * 8 * 3 / 8
    assert sent_bytes(data, VectorQuantiser(2, channels=2), Bottleneck(4)) == 8 * 8 * 2 / 8
    for declared, message in [
        ({"bits_per_value": 2}, r"has \d+ different values"),
        ({"bits_per_value": 0.5, "values_per_code": 8}, r"hold \d+ different vectors"),
        ({"bits_per_value": 2, "values_per_code": 3}, "must divide the 8 channels"),
    ]:
        with pytest.raises(StageError, match=message):
            sent_bytes(data, appending(nn.Identity, **declared))


def integers(self, z, x):
    return (4 * z).round().to(torch.uint8)


BROKEN = {
    r"the layer Layer that build\(\) added, so the client .* straight through": [
        appending(lambda: Layer(torch.round)),
        appending(lambda: Layer(torch.Tensor.detach), "server"),
    ],
    "no gradient passes the layer Codebook": [appending(lambda: Codebook(False, True))],
    r"Codebook.book gets no gradient.*add_loss": [appending(lambda: Codebook(True, False))],
    r"no gradient passes what build\(\) changed": [
        defense(build=lambda s, m, c: m.client.register_forward_hook(lambda *a: a[2].round()))
    ],
    r"carries no gradient from server_restore\(\).* straight through.* as floats": [
        defense(build=make_mixer, release=integers, server_restore=lambda s, m: s.mixer(m / 4))
    ],
    r"no gradient passes server_restore\(\)": [
        defense(release=lambda s, z, x: z, server_restore=lambda s, sent: sent.round())
    ],
    r"self.mixer.weight gets no gradient.* straight through": [
        defense(build=make_mixer, release=lambda s, z, x: z + s.mixer(z).round())
    ],
    "self.gain gets no gradient.* Set in_training": [
        defense(False, build=make_gain, release=scaled)
    ],
    r"self.gain is private state.* make it in build\(\)": [
        defense(setup=make_gain, release=scaled),
        defense(__post_init__=make_gain, release=scaled),
    ],
    "self.holder.gain is private state": [defense(setup=make_holder, release=scaled_by_holder)],
    r"add_loss\(\) has no gradient": [
        defense(release=lambda s, z, x: add_loss(z.detach().mean()) or z)
    ],
}


@pytest.mark.parametrize(("message", "hers"), [(m, d) for m, own in BROKEN.items() for d in own])
def test_the_check_names_what_keeps_weights_from_learning(digits, message, hers):
    (fault,) = gradient_faults(federation(digits.sample(32), hers))
    assert re.match(rf".*messages.py:\d+: .*{message}", fault)


def start_at_zero(self, *_):
    self.mixer = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))
    nn.init.zeros_(self.mixer[1].weight)


def freeze_a_secret(self, ctx):
    self.mixer = nn.Conv2d(8, 8, 1).requires_grad_(False)


def learn_locally(self, model, ctx):
    self.head = nn.Linear(8, 10)
    model.server.insert(0, Layer(torch.Tensor.detach))


def follow_by_hand(self, z, x):
    self.gain.data.lerp_(z.detach().mean(), 0.1)
    return z * self.gain.detach()


@pytest.mark.parametrize(
    "hers",
    [
        appending(lambda: Codebook(True, True)),
        defense(build=start_at_zero, release=lambda s, z, x: s.mixer(z)),
        defense(setup=freeze_a_secret, release=lambda s, z, x: s.mixer(z)),
        defense(build=make_gain, release=follow_by_hand),
        defense(release=integers, server_restore=lambda s, sent: sent / 4),
        defense(build=lambda s, model, ctx: model.client.insert(0, Layer(torch.round))),
        defense(
            build=learn_locally, loss=lambda s, t: F.cross_entropy(s.head(t.z.mean((2, 3))), t.y)
        ),
    ],
)
def test_the_check_accepts_other_ways_to_learn(digits, hers):
    assert list(gradient_faults(federation(digits.sample(64), hers))) == []


def test_the_codec_in_the_docs_learns_and_its_attackers_and_export_have_what_it_learnt(arena):
    page = (ROOT / "docs" / "plugins.md").read_text()
    Path("codec.py").write_text(re.search(r"```python\n(# codec.py\n.*?)```", page, re.S)[1])
    tournament = arena.prepare(["codec"], ["linear", "pcat"], ["codec.py"])
    summary = tournament.play(serial=True)
    assert summary.failed == 0
    board = rows(summary)
    assert "secret" not in str(board["codec"]["flags"])
    release = last_planned_group(tournament).release
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    x = release.victims(inputs).floats()
    positions = inputs.tensors(release)["activations"].shape[2:].numel()
    assert board["codec"]["bytes_sent"] == positions  # Each has two values of four bits.
    attackers = release.deploy(inputs, inputs.images("auxiliary"), fresh=True).send
    initial = release.train.blueprint.build(release.parts, inputs.images("test"), 10, CPU)[1]
    for name in ("encode", "decode"):
        before, after = (getattr(own.parts[0], name).weight for own in (initial, attackers))
        assert (before - after).norm() > 0.02 * before.norm()
    torch.testing.assert_close(attackers(x), inputs.tensors(release)["activations"])
    exported = Results([summary.played]).model("codec")
    torch.testing.assert_close(exported(x), release.victim(inputs)(x))


def test_vq_learns_the_task_with_all_its_codewords_and_fewer_leak_less(arena):
    settings = {"data__limit": 600, "training__epochs": 4, "activations__images": 32}
    board = rows(arena.play(["vq(codes=[2, 32])"], **settings))
    few, many = board["vq(codes=2)"], board["vq(codes=32)"]
    assert few["mse"] > 1.1 * many["mse"] > 1.1**2 * board["none"]["mse"]
    assert many["accuracy"] > 0.5
    release, inputs = last_release(arena, "vq(codes=32)", **settings)
    sent = inputs.tensors(release)["activations"].movedim(1, -1).flatten(0, 2)
    assert 24 <= len(sent.unique(dim=0)) <= 32
