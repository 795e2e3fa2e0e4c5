import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from arena import Context, Defense, Images, Model, SplitModel
from arena.errors import StageError
from arena.models.small import Small
from arena.plugins.registry import lookup, registered
from arena.training import shards
from arena.training.augment import augment
from arena.training.costs import client_macs
from arena.training.deployment import Sender
from arena.training.federated import Federation, average
from arena.training.recipe import Blueprint, Recipe, plan_phases
from support import rows


def federation(data, defenses=(), clients=1, epochs=1, lr=0.05, **recipe):
    ctx = Context()
    model, hooks = Blueprint(Small(0.5), 2, 0).build(defenses, data, 10, ctx.device)
    (phase,) = plan_phases(Defense(), epochs, clients, lr)
    return Federation(
        model, hooks, data, 10, phase, Recipe(precision="float32", **recipe), ctx
    ), model


def spy(seen):
    @dataclass
    class Spy(Defense):
        def setup(self, ctx):
            self.me = len(seen.setdefault("clients", []))
            seen["clients"].append(ctx)

        def loss(self, step):
            seen.setdefault("turns", []).append((self.me, step.x, step.y))
            return 0.0

    return Spy()


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ({"schedule": "steps"}, [1 / 3, 2 / 3 * 0.2, 0.04]),  # Warm-up times the milestones.
        ({"schedule": "constant"}, [1, 1, 1]),
        ({}, [1 / 3, 2 / 3, 1, *(left / 17 for left in range(17, 0, -1))]),
    ],
    ids=["steps", "constant", "linear by default"],
)
def test_one_client_learns_what_the_unsplit_model_does(digits, recipe, rates):
    seen = {}
    split, model = federation(digits.sample(8 * len(rates)), [spy(seen)], batch_size=8, **recipe)
    whole = copy.deepcopy(model).train()
    list(split.epochs())
    optimizer = torch.optim.SGD(whole.parameters(), 0, 0.9, weight_decay=5e-4)
    for (_, x, y), rate in zip(seen["turns"], rates, strict=True):
        optimizer.param_groups[0]["lr"] = 0.05 * rate
        optimizer.zero_grad()
        F.cross_entropy(whole(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())


def test_clients_take_turns_share_a_server_and_end_equal(digits):
    seen = {}
    list(federation(digits.sample(32), [spy(seen)], clients=2, batch_size=8)[0].epochs())
    assert [turn[0] for turn in seen["turns"]] == [0, 1, 0, 1]
    first, second = (ctx.model for ctx in seen["clients"])
    assert first.server is second.server
    assert first.client is not second.client
    torch.testing.assert_close(first.client.state_dict(), second.client.state_dict())


@pytest.mark.parametrize(("weights", "expected"), [((5, 5), 1.0), ((1, 3), 1.5)])
def test_batch_norm_statistics_are_averaged(weights, expected):
    norms = [nn.BatchNorm2d(1), nn.BatchNorm2d(1)]
    norms[1].running_mean.fill_(2)
    average(norms, weights)
    assert [norm.running_mean.item() for norm in norms] == [expected, expected]


def test_a_single_epoch_learns_despite_the_warm_up(digits):
    data = digits.sample(1000)
    split, model = federation(data, batch_size=16)
    before = copy.deepcopy(model)
    list(split.epochs())
    losses = [F.cross_entropy(net.train()(data.floats()), data.labels) for net in (before, model)]
    assert losses[1] < 0.8 * losses[0]
    assert not torch.equal(before.client[1][0].weight, model.client[1][0].weight)


def test_sampling_seats_a_share_of_the_clients_and_reaches_all_shards(digits):
    seen, data = {}, Images(digits.pixels[:40], torch.arange(40) % 10)
    split, _ = federation(data, [spy(seen)], clients=10, epochs=30, participation=0.2)
    list(split.epochs())
    assert len(seen["clients"]) == 2
    assert len(seen["turns"]) == 60
    assert len(torch.cat([x for _, x, _ in seen["turns"]]).unique(dim=0)) == 40


def test_a_huge_learning_rate_fails_and_is_never_ranked(arena):
    summary = arena.play(["laplace"], training__lr=1e6)
    assert summary.failed == 7  # One training, and for each defense a release, attack and score.
    for row in rows(summary).values():
        assert (row["status"], row["rank"]) == ("incomplete", None)
        assert "diverged" in row["reason"]


def test_divergence_is_caught_before_it_reaches_infinity(digits):
    with pytest.raises(StageError, match="diverged"):
        list(federation(digits.sample(32), lr=1e6, batch_size=16)[0].epochs())


@given(st.integers(1, 7), st.sampled_from([None, 0.2, 0.5]), st.integers(70, 200))
def test_shards_partition_the_data(clients, class_share, count):
    dealt = shards.deal(torch.arange(count) % 10, clients, class_share)
    assert len(dealt) == clients
    assert sorted(torch.cat(dealt).tolist()) == list(range(count))


def test_shards_are_mixed_unless_skew_is_asked_for():
    labels = torch.arange(1000) // 100
    assert all(len(labels[shard].unique()) == 10 for shard in shards.deal(labels, 10))
    assert all(len(labels[shard].unique()) <= 2 for shard in shards.deal(labels, 10, 0.2))


@given(st.integers(2, 40), st.integers(2, 16), st.integers(1, 9))
def test_batches_are_full_and_without_repeats(count, size, rounds):
    drawn = shards.batches(torch.arange(count), size, rounds)
    assert drawn.shape == (rounds, min(size, count))
    assert all(len(row.unique()) == len(row) for row in drawn)


def test_augmentation_shifts_by_whole_pixels_and_mirrors():
    image = torch.rand(1, 3, 16, 24)
    padded = F.pad(image, (3, 3, 2, 2))
    crops = [padded[0, :, y : y + 16, x : x + 24] for y in range(5) for x in range(7)]
    shifted = augment(image.expand(40, -1, -1, -1), ["crop"])
    assert all(any(torch.equal(out, crop) for crop in crops) for out in shifted)
    assert len(shifted.unique(dim=0)) > 10
    mirrored = augment(image.expand(40, -1, -1, -1), ["flip"]).unique(dim=0)
    assert torch.equal(mirrored, torch.cat([image, image.flip(3)]).unique(dim=0))


@pytest.mark.parametrize("whole_layer", [False, True])
def test_attention_costs_its_matrix_products_even_where_it_is_fused(whole_layer):
    tokens, width = 6, 8

    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])

    layer = nn.TransformerEncoderLayer(width, 2, width, batch_first=True)
    send = Sender(layer if whole_layer else Attention(), []).eval()
    projections = whole_layer * 6 * tokens * width**2
    assert client_macs(send, torch.rand(2, tokens, width)) == 2 * tokens**2 * width + projections
    assert torch.backends.mha.get_fastpath_enabled()


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "cut", "shape", "client", "total"),
    [
        ("vgg11", 1, (64, 16, 16), 1920, 9_802_596),
        ("vgg11", 2, (128, 8, 8), 76_032, 9_802_596),
        ("vgg11", 3, (256, 8, 8), 371_712, 9_802_596),
        ("resnet20", 2, (16, 32, 32), 5136, 275_572),
        ("resnet20", 4, (16, 32, 32), 14_480, 275_572),
        ("mobilenetv2", 2, (16, 32, 32), 3456, 2_412_212),
        ("mobilenetv2", 3, (24, 32, 32), 17_856, 2_412_212),
        ("mobilenetv2", 4, (32, 16, 16), 57_552, 2_412_212),
    ],
)
def test_models_are_the_papers(name, cut, shape, client, total):
    model = SplitModel(lookup(Model, name)(), cut, (3, 32, 32), 100)
    assert (model.cut_shape, count(model.client), count(model)) == (shape, client, total)


@pytest.mark.parametrize("name", registered(Model))
@pytest.mark.parametrize("shape", [(1, 28, 28), (5, 9, 21), (3, 64, 64)])
def test_models_take_any_images(name, shape):
    model = SplitModel(lookup(Model, name)(width=0.1), 2, shape, 7)
    assert model(torch.rand(2, *shape)).shape == (2, 7)
