import copy
import math
import re
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from arena import Defense, Images, InputError
from arena.defenses import dpsgd
from arena.engine.protocol.loading import load_protocol
from arena.leaderboards.tables.formats import as_latex
from arena.leaderboards.tables.listing import board_table
from arena.models.mobilenet import MobileNetV2
from arena.models.small import Small
from arena.models.vgg import Vgg16
from arena.ranking.boards import boards_of
from arena.training.recipe import Blueprint, defense_context
from arena.training.shards import poisson_batches
from support import rows, trained

CPU = torch.device("cpu")


def prepared(architecture, clip):
    data = Images(torch.randint(256, (6, 3, 16, 16), dtype=torch.uint8), torch.arange(6))
    model, hooks = Blueprint(architecture, 2, 0).build([dpsgd.DpSgd(clip=clip)], data, 6, CPU)
    plain = copy.deepcopy(model)
    hooks.setup(defense_context(model, data, 6, CPU))
    return data, model, plain, hooks.parts[0]


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("architecture", [Small(0.5), Vgg16(0.125), MobileNetV2(0.1)], ids=repr)
def test_the_gradient_is_the_mean_of_each_images_clipped_one(architecture):
    data, model, plain, defense = prepared(architecture, clip=0.01)
    defense.noise, expected = 0.0, 0
    defense.backward(F.cross_entropy(model(data.floats()), data.labels, reduction="none"), model)
    for x, y in data.batches(1):
        plain.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        expected += 0.01 * F.normalize(gradient(plain), dim=0) / 6
    assert (gradient(model) - expected).norm() < 0.02 * expected.norm()


def test_the_noise_has_the_accounted_size():
    data, model, _, defense = prepared(Small(), clip=3.0)
    defense.backward(0 * model(data.floats()).sum(1), model)
    assert gradient(model).std().item() == pytest.approx(defense.noise * 3 / 6, rel=0.02)


def test_the_bound_is_that_of_the_sampled_gaussian_mechanism():
    # Its Rényi divergence at whole orders (Mironov et al., 2019), converted as by Balle et al.
    rate, steps, delta = 1 / 234, 234 * 60, 1e-5
    noise, spent = dpsgd.calibrate(2.6, delta, rounds=234, epochs=60)

    def epsilon(a):
        chances = [math.comb(a, k) * rate**k * (1 - rate) ** (a - k) for k in range(a + 1)]
        moment = sum(p * math.exp(k * (k - 1) / (2 * noise**2)) for k, p in enumerate(chances))
        return (steps * math.log(moment) - math.log(delta * a)) / (a - 1) + math.log(1 - 1 / a)

    assert spent == pytest.approx(min(map(epsilon, range(2, 20))), rel=0.005)
    assert 2.59 <= spent <= 2.6


@given(st.integers(2, 8))
def test_poisson_batches_are_independent_draws(rounds):
    shard = torch.arange(4000) + 7
    uses = torch.cat(poisson_batches(shard, rounds)).bincount(minlength=4007)[7:].float()
    assert uses.mean().item() == pytest.approx(1, abs=0.07)
    assert uses.var().item() == pytest.approx(1 - 1 / rounds, abs=0.12)


def test_every_accounted_step_is_taken_even_when_its_batch_is_empty(arena, monkeypatch):
    backward, sizes, accounted = dpsgd.DpSgd.backward, [], []

    def count(self, losses, model):
        sizes.append(int((losses != 0).sum()))
        backward(self, losses, model)

    def calibrate(epsilon, delta, rounds, epochs):
        accounted.append(rounds * epochs)
        return 1.0, epsilon

    monkeypatch.setattr(dpsgd.DpSgd, "backward", count)
    monkeypatch.setattr(dpsgd, "calibrate", calibrate)
    weights = trained(arena, "dpsgd", training__batch_size=2)[0].tensors["final"]["weights"]
    assert len(sizes) == sum(accounted)
    assert min(sizes) == 0 and max(sizes) > 2
    assert not any("running" in name for name in weights)
    assert (weights["client.0.mean"].item(), weights["client.0.std"].item()) == (0, 1)


@pytest.mark.slow
def test_the_board_shows_the_bound_unless_another_part_voids_it(arena):
    summary = arena.play(["dpsgd", "dpsgd+laplace", "dpsgd+nopeek", "dpsgd+tl_dmi"], ["gmi"])
    board = rows(summary, "classes")
    assert summary.failed == 0
    assert re.fullmatch(r"weights \(ε=(8|7\.99), δ=1e-05\)-DP", board["dpsgd"]["guarantee"])
    assert board["dpsgd+laplace"]["guarantee"] == board["dpsgd+tl_dmi"]["guarantee"] is not None
    assert board["dpsgd+nopeek"]["guarantee"] is board["none"]["guarantee"] is None
    (ranked,) = boards_of(summary.played)
    assert r"$\delta$=1e-05" in as_latex(board_table(ranked))


@dataclass
class Replan(Defense):
    sampling: str
    fit_normalisation: bool

    def plan(self, phases):
        return [replace(phase, **vars(self)) for phase in phases]


@pytest.mark.parametrize("undoing", [Replan("shuffle", False), Replan("poisson", True)], ids=repr)
def test_the_bound_is_withheld_if_another_part_undoes_its_plan(arena, undoing):
    assert trained(arena, dpsgd.DpSgd() + undoing)[0].values["guarantee"] is None


def test_public_pre_training_gets_no_noise(arena):
    tight, loose = (
        [result.tensors["final"]["weights"]["classifier.weight"] for result in reversed(results)]
        for results in (trained(arena, f"tl_dmi+dpsgd(epsilon={e})") for e in (1, 8))
    )
    assert list(map(torch.equal, tight, loose)) == [True, False]


def test_an_epsilon_that_no_noise_meets_is_refused_before_any_training(arena):
    with pytest.raises(ValueError, match="budget is too low"):
        dpsgd.calibrate(0.36, 1e-12, rounds=1, epochs=2)
    with pytest.raises(InputError, match=r"raise delta, or epsilon to 0\.37"):
        arena.prepare(["dpsgd(epsilon=0.36, delta=1e-12)"])
    assert dpsgd.calibrate(dpsgd.DpSgd(0.37, 1e-12).epsilon, 1e-12, 1, 2)[1] <= 0.37


def test_without_opacus_it_is_refused_by_name_and_smoke_goes_on(arena, monkeypatch, capsys):
    monkeypatch.setattr(dpsgd, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install opacus"):
        arena.prepare(["dpsgd"])
    with pytest.raises(InputError, match="pip install opacus"):
        arena.prepare(None, skip_uninstalled=False)
    playing = {group.defense.label for group in arena.prepare(None).plan.groups}
    assert playing == {"none", *load_protocol("smoke").defenses} - {"dpsgd"}
    assert "Skipping dpsgd" in capsys.readouterr().err
