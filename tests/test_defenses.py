import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from arena import Images, Step
from arena.defenses import bido
from arena.defenses.advnoise import AdversarialNoise
from arena.defenses.bottleneck import Bottleneck
from arena.defenses.disco import Disco
from arena.defenses.dropout import Dropout
from arena.defenses.label_smoothing import LabelSmoothing
from arena.defenses.laplace import Laplace
from arena.defenses.mid import divergence
from arena.defenses.nopeek import distance_correlation
from arena.defenses.shredder import Shredder
from arena.defenses.topk import TopK
from arena.models.small import Small
from arena.models.vgg import Vgg11, Vgg16
from arena.toolkit import mse
from arena.training.deployment import accuracy, equip
from arena.training.recipe import Blueprint, defense_context
from support import DEEP_AND_NARROW, last_release, trained

CPU = torch.device("cpu")


def test_laplace_noise_has_its_scale_and_tails():
    noise = Laplace(0.5).release(torch.zeros(400, 500), None)
    assert noise.mean().abs() < 0.01
    assert noise.abs().mean() == pytest.approx(0.5, rel=0.02)
    assert noise.var() == pytest.approx(2 * 0.5**2, rel=0.03)


def test_dropout_does_not_rescale():
    sent = Dropout(0.25).release(torch.ones(100, 1000), None)
    assert sent.unique().tolist() == [0, 1]
    assert sent.mean() == pytest.approx(0.75, abs=0.01)


def test_top_k_keeps_the_largest_magnitudes():
    sent = TopK(0.5).release(torch.tensor([[1.0, -5.0, 3.0, -0.5]]), None)
    assert sent.tolist() == [[0, -5, 3, 0]]


@given(st.floats(0.01, 1), st.integers(2, 6))
def test_top_k_ignores_the_rest_of_the_batch(keep, count):
    z = torch.randn(count, 3, 4, 4) * torch.arange(1.0, count + 1).view(-1, 1, 1, 1)
    assert torch.equal(TopK(keep).release(z, None)[:1], TopK(keep).release(z[:1], None))


def test_distance_correlation_equals_the_dcor_packages():
    """These are the values of dcor 0.7, whose import compiles for a minute."""
    random = np.random.RandomState(0)
    x, noise = (torch.tensor(one).float() for one in (random.rand(40, 30), random.randn(40, 7)))
    found = [distance_correlation(x, z).item() for z in (noise, x[:, :10] ** 2, 1e-4 * x, 1000 + x)]
    assert found == pytest.approx([0.7433, 0.8834, 1.0, 1.0], abs=2e-3)


@pytest.mark.parametrize("kind", ["duplicates", "constant", "zero"])
def test_distance_correlation_stays_finite(kind):
    x = torch.randint(256, (4, 1, 8, 8), dtype=torch.uint8).repeat(2, 1, 1, 1)
    z = {
        "duplicates": torch.randn(4, 9).repeat(2, 1),
        "constant": torch.ones(8, 9),
        "zero": torch.zeros(8, 9),
    }[kind].requires_grad_()
    value = distance_correlation(x, z)
    value.backward()
    assert value.isfinite()
    assert z.grad.isfinite().all()
    assert value == distance_correlation(x.float(), z)


def test_adversarial_noise_raises_the_surrogates_error(digits):
    data, defense = digits.sample(200), AdversarialNoise(0.05, "l0", steps=60)
    model, _ = Blueprint(Small(), 2, 0).build([], data, 10, CPU)
    send, x = equip(model, [(defense, None)], data, 10).send, data.floats()
    clean, noisy = (mse(defense.inverter(z), x).mean() for z in (model.client(x), send(x)))
    assert noisy > 1.5 * clean
    assert (send(x) - model.client(x)).abs().max() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("cut", "channels", "shape", "parameters"),
    [(1, 1, (1, 16, 16), 2497), (2, 8, (8, 8, 8), 85_256), (3, 12, (12, 8, 8), 399_372)],
)
def test_bottlenecks_are_the_papers(cut, channels, shape, parameters):
    data = Images(torch.zeros(1, 3, 32, 32), torch.zeros(1))
    model, _ = Blueprint(Vgg11(), cut, 0).build([Bottleneck(channels)], data, 100, CPU)
    assert model.cut_shape == shape
    assert sum(p.numel() for p in model.client.parameters()) == parameters


@pytest.mark.parametrize(("stride", "side"), [(2, 4), (4, 2), (8, 1)])
def test_strided_bottlenecks_give_the_server_its_shape_back(stride, side):
    data = Images(torch.zeros(1, 1, 28, 28), torch.zeros(1))
    model, _ = Blueprint(Small(), 2, 0).build([Bottleneck(3, stride)], data, 10, CPU)
    assert model.cut_shape == (3, side, side)
    assert model.server[0](model.client(torch.rand(2, 1, 28, 28))).shape == (2, 32, 7, 7)


def test_attacker_aware_training_worsens_the_simulated_attack(arena):
    def likeness(weight):
        spec = f"attacker_aware(weight={weight}, hinge=none, warmup_steps=40)"
        return trained(arena, spec, training__epochs=8)[0].values["curves"]["simulated_ssim"][-1]

    assert likeness(5) < likeness(0) - 0.1


def test_a_hinge_that_is_never_reached_is_logged_and_does_nothing(arena):
    idle, off = (trained(arena, f"attacker_aware(hinge=0.99, weight={w})")[0] for w in (5, 0))
    assert idle.values["curves"]["hinge_active"] == [0, 0]
    torch.testing.assert_close(idle.tensors["final"]["weights"], off.tensors["final"]["weights"])


def test_nopeek_lowers_the_correlation(arena):
    def correlation(alpha):
        release, inputs = last_release(
            arena, f"nopeek(alpha={alpha})", training__epochs=8, **DEEP_AND_NARROW
        )
        sent = inputs.tensors(release)["activations"]
        return distance_correlation(release.victims(inputs).floats(), sent)

    assert correlation(20) < correlation(0) - 0.02


def test_transfer_modes_share_one_expert_and_differ_as_described(arena):
    layer = "client.1.0.weight"
    frozen, expert = trained(arena, "ressfl(mode=freeze)")
    assert [s for s in arena.to_run(["ressfl(mode=[simple, aware])"]) if "pre-train" in s] == []
    simple, aware = (trained(arena, f"ressfl(mode={mode})")[0] for mode in ("simple", "aware"))
    start = expert.tensors["final"]["weights"][layer]
    assert torch.equal(frozen.tensors["final"]["weights"][layer], start)
    assert 0 < (simple.tensors["final"]["weights"][layer] - start).norm() < 0.2 * start.norm()
    assert "simulated_ssim" in aware.values["curves"]
    assert "simulated_ssim" not in simple.values["curves"]


@pytest.mark.parametrize("name", ["laplace", "dropout", "topk", "advnoise"])
def test_perturbations_can_be_trained_with(arena, name):
    plain, noisy = (trained(arena, spec)[0] for spec in ("none", f"{name}(in_training=true)"))
    assert plain.values["curves"]["loss"] != noisy.values["curves"]["loss"]


def test_mid_divergence_by_hand():
    value = divergence(torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 2.0]]))
    assert value.item() == pytest.approx(0.5 + 0.5 * (3 - 2 * math.log(2)))


@pytest.mark.parametrize(
    ("alpha", "progress", "ramp"), [(0.1, 0, 1), (-0.1, 0.4, 0), (-0.1, 0.625, 0.5), (-0.1, 0.9, 1)]
)
def test_label_smoothing_by_hand(alpha, progress, ramp):
    logits, y = torch.tensor([[0.75, 0.25]]).log(), torch.tensor([0])
    step = Step(x=None, y=y, z=None, features=None, logits=logits, progress=progress)
    # The uniform loss exceeds the cross-entropy by half the log of 3.
    assert LabelSmoothing(alpha).loss(step).item() == pytest.approx(ramp * alpha * math.log(3) / 2)


def test_bidos_measures_by_hand():
    kernel = bido.gaussian_kernel(torch.tensor([[0.0, 0.0], [10.0, 0.0]]))
    assert kernel[0].tolist() == pytest.approx([1, math.exp(-1)])
    # Centred, each kernel has one direction, with eigenvalues 1 − 1/e and 1.
    spread, labels = 1 - math.exp(-1), torch.eye(2).double()
    assert bido.coco(kernel, labels).item() == pytest.approx(math.sqrt(spread) / 2)
    expected = spread / (spread + 2e-5) / (1 + 2e-5)
    assert bido.hsic(kernel, labels).item() == pytest.approx(expected, abs=1e-8)


def test_bido_taps_the_five_stages_of_vgg16():
    data = Images(torch.zeros(4, 3, 32, 32), torch.zeros(4))
    model, hooks = Blueprint(Vgg16(0.1), 2, 0).build([bido.Bido()], data, 10, CPU)
    hooks.setup(defense_context(model, data, 10, CPU))
    model(data.pixels)
    assert [z.shape[-1] for z in hooks.parts[0].taps.outputs.values()] == [16, 8, 4, 2, 1]


@pytest.mark.parametrize(("measure", "weight"), [("hsic", 0.2), ("coco", 200)])
def test_bido_lowers_the_dependence_on_the_image(arena, measure, weight):
    def dependence(image_weight):
        spec = f"bido(measure={measure}, image_weight={image_weight}, label_weight=0)"
        release, inputs = last_release(
            arena, spec, data__limit=500, training__epochs=10, training__batch_size=32
        )
        model, x = release.victim(inputs).model, inputs.images("private").floats()[:32]
        hidden = model.server(model.client(x)).detach()
        return getattr(bido, measure)(bido.gaussian_kernel(x), bido.gaussian_kernel(hidden))

    assert dependence(weight) < 0.8 * dependence(0)


def test_tl_dmi_keeps_private_data_out_of_the_frozen_blocks(arena):
    tuned, public = (
        r.tensors["final"]["weights"]
        for r in trained(arena, "tl_dmi(frozen=0.75)", **DEEP_AND_NARROW)
    )
    body = [name for name in public if name.startswith(("client", "server"))]
    changed = {name for name in body if not torch.equal(tuned[name], public[name])}
    assert changed == {name for name in body if name.startswith("server.1.")} != set()
    assert [
        s for s in arena.to_run(["tl_dmi(frozen=0.25)"], **DEEP_AND_NARROW) if "pre-train" in s
    ] == []


def test_shredders_noise_is_larger_than_laplace_noise_could_be(arena):
    release, inputs = last_release(arena, "none", training__epochs=10, model__cut=2)
    data = inputs.images("private")
    model, x = release.victim(inputs).model, data.floats()
    usual = Images(data.pixels, model(x).argmax(1))
    shredded = equip(model, [(Shredder(0.05, steps=150), None)], data, 5)
    first, second = (shredded.send(x) - model.client(x) for _ in range(2))
    assert not torch.equal(first, second)
    size = (first - first.median()).abs().mean().item()
    assert accuracy(shredded, usual) > 0.88
    assert accuracy(equip(model, [(Laplace(size), None)], data, 5), usual) < 0.75


def test_disco_prunes_its_share_and_its_penalty_spares_the_client(digits):
    data = digits.sample(32)
    model, hooks = Blueprint(Small(), 2, 0).build([Disco(0.75)], data, 10, CPU)
    hooks.setup(defense_context(model, data, 10, CPU))
    x, z = data.floats(), model.client(data.floats())
    assert z.flatten(2).any(2).sum(1).tolist() == [8] * 32
    hooks.loss(Step(x=x, y=data.labels, z=z, features=z, logits=z, progress=0)).backward()
    moved = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert moved == {name for name, _ in model.named_parameters() if "scorer" in name}


@pytest.mark.parametrize(("sign", "kept"), [(1, 0), (-1, 32)], ids=["as it is", "reversed"])
def test_discos_pruner_learns_to_drop_the_channel_that_shows_the_image(digits, sign, kept):
    data = digits.sample(32)
    model, hooks = Blueprint(Small(0.25), 2, 0).build([Disco(0.5, proxy="l0")], data, 10, CPU)
    hooks.setup(defense_context(model, data, 10, CPU))
    (disco,), x = hooks.parts, data.floats()
    optimizer = torch.optim.SGD(disco.pruner.parameters(), 0.1, momentum=0.9)
    telling = disco.pruner(torch.randn(32, *model.cut_shape)).flatten(2).any(2).sum(0).argmax()
    shown = []
    for _ in range(60):
        z = 0.1 * torch.randn(32, *model.cut_shape)
        z[:, telling] = F.adaptive_avg_pool2d(x, z.shape[2:])[:, 0]
        z = disco.pruner(z)
        shown.append(int(z[:, telling].flatten(1).any(1).sum()))
        disco.update(x, z)
        optimizer.zero_grad()
        step = Step(x=x, y=data.labels, z=z, features=z, logits=z, progress=0)
        (sign * disco.loss(step)).backward()
        optimizer.step()
    assert (shown[0], shown[-1]) == (32, kept)
