import os
from dataclasses import dataclass, fields

import numpy as np
import pytest
import torch
from torch import nn

from arena import ActivationView, Attack, Context, Defense, PriorView, SplitModel
from arena.attacks.gan_prior import GanPrior
from arena.attacks.inverters import L0
from arena.attacks.linear import Linear, ridges
from arena.attacks.optimize import Optimize
from arena.engine import tournament as play_module
from arena.models.small import Small
from arena.toolkit import Inverter, Prior, mse
from arena.tracks.activations.attempt import Attempt
from arena.training.deployment import equip
from arena.training.interception import intercept
from support import Arena, SilentPublisher, played_in


@pytest.fixture
def real(shared_store, monkeypatch):
    """The default data and model, trained briefly and only once."""
    monkeypatch.setattr(play_module, "Publisher", SilentPublisher)

    def play(defenses, attacks, **settings):
        tournament = Arena(shared_store, None, "digits").prepare(
            defenses,
            attacks,
            data__validation=0,
            training__epochs=2,
            activations__images=64,
            **settings,
        )
        summary = tournament.play(serial=True)
        assert summary.failed == 0
        return played_in(tournament, summary)

    return play


@pytest.mark.parametrize(
    ("level", "wide", "narrow"),
    [("l0", 23_625, 6345), ("l1", 28_451, 9011), ("l2", 107_619, 68_979), ("l3", 492_131, 415_091)],
)
def test_inverters_have_the_papers_parameter_counts(level, wide, narrow):
    for channels, expected in ((128, wide), (8, narrow)):
        inverter = Inverter(level, (channels, 8, 8), (3, 32, 32))
        assert sum(p.numel() for p in inverter.parameters()) == expected


@pytest.mark.parametrize(
    "cut", [(4, 7, 7), (4, 28, 20), (2, 3, 5), (9, 1, 1), (30,), (17, 8), (16, 8)]
)
@pytest.mark.parametrize("attack", [L0(steps=2), Linear()], ids=["l0", "linear"])
def test_any_cut_shape_is_attacked(cut, attack):
    def encode(x):
        return x.flatten(1).repeat(1, 5)[:, : torch.Size(cut).numel()].reshape(-1, *cut)

    images = torch.rand(12, 2, 28, 20)
    view = ActivationView(
        activations=encode(images[:3]), auxiliary=images, encode=encode, client=encode
    )
    assert attack.run(view, Context()).shape == (3, 2, 28, 20)


def test_a_prior_fills_in_what_the_activations_leave_out():
    basis = torch.randn(3, 64)

    def generate(z):
        return (z @ basis).sigmoid().view(-1, 1, 8, 8)

    def top_half(x):
        return x[:, :, :4]

    images = generate(torch.randn(8, 3).clamp(-2, 2))
    view = PriorView(
        activations=top_half(images),
        auxiliary=images[:1],
        encode=top_half,
        client=top_half,
        prior=Prior(generate=generate, realism=None, latent_size=3),
    )
    with_prior, without = (
        mse(attack.run(view, Context()), images).mean()
        for attack in (GanPrior(100, 50, smoothing=0), Optimize(100))
    )
    assert with_prior < 0.01 * without


@pytest.mark.parametrize(
    ("attack", "bound"),
    [(Linear(), 1e-5), (Optimize(200, smoothing=0), 1e-5), (L0(steps=200), 2e-3)],
)
def test_an_identity_client_is_reconstructed_almost_perfectly(digits, attack, bound):
    images, same = digits.sample(320).floats(), nn.Identity()
    view = ActivationView(activations=images[:20], auxiliary=images[20:], encode=same, client=same)
    assert mse(attack.run(view, Context()), images[:20]).mean() < bound


@dataclass
class Scale(Defense):
    def release(self, z, x):
        return 1000 * z + 50


@dataclass
class Shuffle(Defense):
    def release(self, z, x):
        order = torch.randperm(z[0].numel(), generator=torch.Generator().manual_seed(1))
        return z.flatten(1)[:, order].view(z.shape)


@dataclass
class SecretShuffle(Defense):
    def setup(self, ctx):
        self.order = torch.randperm(torch.Size(ctx.model.cut_shape).numel())

    def release(self, z, x):
        return z.flatten(1)[:, self.order].view(z.shape)


HER_GENERATOR = np.random.default_rng(7)  # Out of the arena's reach: each copy draws anew.


@dataclass
class UnseededOffset(Defense):
    size: float = 3.0

    def fit(self, client, data):
        shape = client(data[:1].floats()).shape
        offset = torch.from_numpy(HER_GENERATOR.normal(0, self.size, shape)).float()
        self.add = lambda z: z + offset  # Out of reach of any snapshot of her state, too.

    def release(self, z, x):
        return self.add(z)


def test_hiding_is_not_protecting(real):
    secrets = [SecretShuffle(), UnseededOffset(), UnseededOffset(0.3)]
    played = real([Scale(), Shuffle(), *secrets], ["linear"], data__size=16)
    plain = played["none", "linear"].scores["mse"]
    assert len(played) == 6
    for (name, _), match in played.items():
        assert match.scores["mse"] <= 1.02 * plain
        assert ("secret" in match.flags) == name.startswith(("Secret", "Unseeded")), name
        if "Offset" in name:
            assert match.scores["mse"] == pytest.approx(plain, rel=1e-3)


def test_a_fixed_offset_hides_nothing_from_an_attacker_with_few_images():
    """Twenty images are enough only for the regression that all patches share."""
    images, offset = torch.rand(24, 1, 16, 16), 3 * torch.randn(1, 16, 16)

    def encode(x):
        return x + offset

    view = ActivationView(
        activations=encode(images[:4]), auxiliary=images[4:], encode=encode, client=encode
    )
    assert mse(Linear().run(view, Context()), images[:4]).max() < 1e-6


@dataclass
class DeviceShuffle(Defense):
    """Like a generator on the device, which gives one seed other numbers on each kind."""

    def release(self, z, x):
        generator = torch.Generator().manual_seed(int(os.environ["DEVICE_KIND"]))
        return z.flatten(1)[:, torch.randperm(z[0].numel(), generator=generator)].view(z.shape)


def test_a_permutation_is_as_open_on_another_kind_of_device(real, monkeypatch):
    monkeypatch.setenv("DEVICE_KIND", "0")
    here = real([DeviceShuffle()], ["linear"], data__size=16)["DeviceShuffle", "linear"]
    monkeypatch.setenv("DEVICE_KIND", "1")  # The release stays in the store.
    again = "linear(draws=5)"
    there = real([DeviceShuffle()], [again], data__size=16)["DeviceShuffle", again]
    assert there.scores["mse"] == pytest.approx(here.scores["mse"], rel=0.1)


@dataclass
class LouderForTheVictim(Defense):
    def fit(self, client, data):
        self.scale = 3.0 if len(data) > 1000 else 0.0

    def release(self, z, x):
        return z + self.scale * torch.randn_like(z)


def test_a_weaker_copy_in_the_attackers_hands_is_no_secret(digits):
    model = SplitModel(Small(), 2, digits.shape, 10)
    private, auxiliary = digits[torch.randperm(5000)[:1200]], digits.sample(300)
    victim, own = (
        equip(model, [(LouderForTheVictim(), None)], data, 10).send for data in (private, auxiliary)
    )
    originals = private[:20].floats()
    attempt = Attempt(attack=Linear(), auxiliary=auxiliary, victims=private[:20], ctx=Context())
    answer = attempt.run(intercept(victim, originals), own, lambda: victim)
    guess = mse(auxiliary.floats().mean(0), originals).mean()
    assert mse(answer.reconstructions, originals).mean() > 0.5 * guess


def test_scaling_does_not_slow_the_trained_inverter(real):
    played = real([Scale()], ["l0(steps=60)"])
    plain, scaled = (played[name, "l0(steps=60)"].scores["mse"] for name in ("none", "Scale"))
    assert scaled == pytest.approx(plain, rel=0.1)


def test_the_adaptive_attacker_beats_the_naive_one_which_is_labelled(real):
    played = real(["dropout(p=0.5)"], ["l0(steps=60, adaptive=[true, false])"])
    adaptive, naive = (
        played["dropout(p=0.5)", f"l0(steps=60, adaptive={a})"] for a in ("true", "false")
    )
    assert adaptive.scores["mse"] < 0.8 * naive.scores["mse"]
    assert "naive" in naive.flags
    assert "naive" not in adaptive.flags


def test_the_default_recipe_converges_sooner_than_the_papers(real):
    played = real([], ["l0(recipe=[fast, paper], epochs=1)"])
    fast, paper = (played["none", f"l0(recipe={r}, epochs=1)"] for r in ("fast", "paper"))
    assert fast.scores["mse"] < 0.25 * paper.scores["mse"]


def test_a_masked_gradient_does_not_stop_optimisation(real):
    @dataclass
    class Rounded(Defense):
        def release(self, z, x):
            return (z * 100).round() / 100

    played = real([Rounded()], ["optimize(steps=40)"])
    plain, masked = (played[n, "optimize(steps=40)"].scores["mse"] for n in ("none", "Rounded"))
    assert masked < 1.5 * plain


@pytest.mark.parametrize("features", [5, 60])
def test_both_forms_of_ridge_regression_solve_the_normal_equations(features):
    x, y = torch.randn(20, features), torch.randn(20, 3)
    centred = x - x.mean(0)
    gram = centred.T @ centred
    weights = torch.linalg.solve(
        gram + 10 * gram.diagonal().mean() * torch.eye(features), centred.T @ y
    )
    *_, heaviest = ridges(x, y)
    torch.testing.assert_close(heaviest(x), centred @ weights + y.mean(0))


def test_a_view_holds_no_private_image_and_meets_new_noise(arena):
    views = []

    @dataclass
    class Peek(Attack):
        def run(self, view: ActivationView, ctx):
            Peek.keep(view)
            return view.auxiliary[: len(view.activations)]

    Peek.keep = views.append
    tournament = arena.prepare(["laplace"], [Peek()])
    tournament.play(serial=True)
    view, splits = views[-1], tournament.plan.resolved.splits
    assert [f.name for f in fields(view)] == ["activations", "auxiliary", "encode", "client"]
    assert torch.cdist(view.auxiliary.flatten(1), splits["private"].floats().flatten(1)).min() > 0.1
    assert not torch.equal(view.encode(view.auxiliary), view.encode(view.auxiliary))
