import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from arena import ActivationView, Context, InputError
from arena.attacks.linear import Linear
from arena.attacks.refiner import Refiner
from arena.models.small import Small
from arena.toolkit import Muon, decoder_training, finishing, mse, train_decoder
from fake_device import ELSEWHERE, FakeDevice, aten

VICTIMS = 24


def small(steps, **changes):
    return Refiner(steps, rounds=2, width=16, **changes)


@pytest.fixture
def images(digits):
    return digits.sample(224).floats()


@pytest.fixture
def client():
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers).requires_grad_(False)


def view_of(images, encode, client=None):
    return ActivationView(
        activations=encode(images[:VICTIMS]),
        auxiliary=images[VICTIMS:],
        encode=encode,
        client=client or encode,
    )


def error(attack, images, encode, client=None):
    return mse(attack.run(view_of(images, encode, client), Context()), images[:VICTIMS]).mean()


def test_it_beats_ridge_regression(images, client):
    assert error(Refiner(60, width=24), images, client) < 0.8 * error(Linear(), images, client)


def test_the_clients_gradient_helps(images, client):
    blind = error(small(60), images, lambda x: client(x).detach())
    assert error(small(60), images, client) < 0.9 * blind


def test_further_rounds_and_descent_each_lower_the_error(images, client, monkeypatch):
    trained = []
    monkeypatch.setattr(decoder_training, "finished", lambda *given, spare: trained.extend(given))
    train_decoder(client, client, images[VICTIMS:], steps=30, rounds=2, width=16)

    def error_with(spare):
        guesses = finishing.finished(*trained, spare)(client(images[:VICTIMS]))
        return mse(guesses.clamp(0, 1), images[:VICTIMS]).mean()

    plain, both = error_with(0), error_with(8)
    monkeypatch.setattr(finishing, "_DESCENTS_PER_ROUND", 0)
    assert both < 0.9 * error_with(8) < 0.8 * plain


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_batch_may_hold_one_image_in_each_round(images, client, rounds):
    assert error(Refiner(2, rounds, width=8, batch_size=1), images, client) < 0.05


def test_shuffling_and_scaling_hide_nothing(images):
    order = torch.randperm(256)

    def encode(x):
        return 1000 * x.flatten(1)[:, order].view(-1, 16, 4, 4) + 50

    assert error(small(2), images, encode) < 1e-3


def test_the_adaptive_attacker_beats_the_naive_one(images, client):
    def encode(x):
        return F.dropout(client(x), 0.3)

    adaptive, naive = (error(small(2, adaptive=a), images, encode, client) for a in (True, False))
    assert adaptive < 0.5 * naive


@pytest.mark.parametrize(
    "cut", [(4, 7, 7), (4, 27, 20), (2, 3, 5), (1, 70, 66), (9, 1, 1), (30,), (17, 8), (16, 8)]
)
def test_any_cut_shape_is_attacked(cut):
    def encode(x):
        return x.flatten(1).repeat(1, 5)[:, : torch.Size(cut).numel()].reshape(-1, *cut)

    guesses = small(2).run(view_of(torch.rand(VICTIMS + 6, 2, 27, 20), encode), Context())
    assert guesses.shape == (VICTIMS, 2, 27, 20)
    assert 0 <= guesses.min() <= guesses.max() <= 1


@pytest.mark.parametrize("auxiliary", [1, 2, 30])
def test_activations_that_tell_nothing_give_a_plain_guess(images, auxiliary):
    some = images[: VICTIMS + auxiliary]
    assert error(small(2), some, lambda x: 0 * F.avg_pool2d(x, 4)) < 0.2


def test_without_a_defense_the_naive_attacker_does_the_same_work(images, client):
    def play(attack):
        torch.manual_seed(1)
        return attack.run(view_of(images[:64], lambda x: client(x), client), ctx)

    ctx, naive = Context(), small(2, adaptive=False)
    assert torch.equal(play(naive), play(naive.unopposed()))
    assert set(ctx.curves) == {"validation"}


class Watching(Context):
    """Reads a counter before each step."""

    def __init__(self, read, device="cpu"):
        super().__init__(device)
        self.read, self.counts = read, []

    def repeat(self, count, **state):
        for step in super().repeat(count, **state):
            self.counts.append(self.read())
            yield step


class StrictDevice(FakeDevice):
    """On CUDA, `eigh`, the check of a solver's status and a blocking upload wait too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = kwargs or {}
        uploads = func is aten._to_copy.default and given.get("device") == ELSEWHERE
        self.syncs += uploads and args[0].is_cpu and not given.get("non_blocking")
        self.syncs += func.overloadpacket in (aten._linalg_eigh, aten._linalg_check_errors)
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_step_never_waits_for_the_device(images, monkeypatch):
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *_: None)
    with StrictDevice() as device:
        ctx = Watching(lambda: device.syncs, ELSEWHERE)
        view = view_of(images[:64].to(ELSEWHERE), lambda x: F.pixel_unshuffle(x, 2))
        assert small(3).run(view, ctx).device == ELSEWHERE
    assert ctx.counts[0] == ctx.counts[2] > 0  # The first step draws pairs too.


def test_a_step_is_under_300_operations(images):
    class Counter(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operations += not func.is_view
            return func(*args, **(kwargs or {}))

    client = nn.Sequential(*(layer for block in Small().blocks(1)[:2] for layer in block))
    view = view_of(images[:64], client.eval().requires_grad_(False))
    with Counter() as counter:
        ctx = Watching(lambda: counter.operations)
        Refiner(steps=9, width=24).run(view, ctx)
    assert 100 < (ctx.counts[8] - ctx.counts[0]) / 8 < 300  # One step in eight draws pairs.


@pytest.mark.parametrize("parameter", ["steps", "rounds", "width", "batch_size"])
def test_an_empty_budget_is_refused(parameter):
    with pytest.raises(InputError, match=parameter):
        Refiner(**{parameter: 0})


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (6, 4, 3, 3)])
def test_muon_steps_alike_in_every_direction_of_the_gradient(shape):
    weight = nn.Parameter(torch.zeros(shape))
    left, _, right = torch.linalg.svd(torch.randn(shape).flatten(1), full_matrices=False)
    weight.grad = (left * torch.logspace(3, 2, 6) @ right).view(shape)
    Muon([weight], lr=1).step()
    along = left.T @ -weight.detach().flatten(1) @ right.T
    torch.testing.assert_close(along, torch.eye(6), rtol=0, atol=0.4)


def test_muon_moves_each_weight_as_the_plain_iteration_would():
    shapes = [(6, 20), (20, 6), (6, 4, 3, 3), (5, 5), (3, 7)]
    weights = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for number, weight in enumerate(weights):
        weight.grad = torch.randn_like(weight) * 100.0**-number
    Muon(weights, lr=1).step()
    for weight in weights:
        x = weight.grad.flatten(1).double() / weight.grad.norm()
        for _ in range(4):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        torch.testing.assert_close(-weight.detach().flatten(1), x.float(), rtol=0, atol=2e-3)


def test_muon_refuses_biases():
    with pytest.raises(ValueError, match="matrices"):
        Muon(nn.Linear(2, 2).parameters())
