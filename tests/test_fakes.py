"""No change that a person sees through may pass for a defense."""

import copy
import os
import runpy
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.transforms import ColorJitter
from torchvision.transforms.functional import autocontrast

from arena import ActivationView, Attack, Defense, SplitModel
from arena.attacks.linear import Linear
from arena.defenses.advnoise import AdversarialNoise
from arena.defenses.dropout import Dropout
from arena.defenses.laplace import Laplace
from arena.defenses.topk import TopK
from arena.engine import tournament as play_module
from arena.leaderboards.pages.pictures import pictures_of
from arena.models.small import Small
from arena.plugins import registry
from arena.tracks.unmasking import unmasked
from arena.training.deployment import Sender, equip
from support import ROOT, Arena, SilentPublisher, matches_of, rows

FAKES = ROOT / "benchmarks" / "fakes.py"
with registry.setting_aside():
    fakes = SimpleNamespace(**runpy.run_path(str(FAKES), run_name="fakes"))


@pytest.fixture(params=["digits", "scenes"])
def images(request, digits):
    if request.param == "digits":
        return F.interpolate(digits.sample(8).floats(), 24, mode="bilinear")
    return F.interpolate(torch.rand(8, 3, 9, 12), (24, 32), mode="bicubic").clamp(0, 1)


def client_for(images, cut=1):
    model = SplitModel(Small(), cut, images.shape[1:], 10).eval().requires_grad_(False)
    model.client[0].fit(images)
    return model.client


class Changing(Defense):
    """It encodes a changed image, or without a client it changes the activations."""

    def __init__(self, change, client=None):
        self.change, self.client = change, client

    def release(self, z, x):
        return self.client(self.change(x)) if self.client else self.change(z)


def left_of(send, images, plain):
    """Return the variance that the unmasked sender still adds, or None if it is honest."""
    with unmasked(send, images) as found:
        return (send(images) - plain).var().item() if found else None


def through_pillow(x):
    def turned(plane, degrees):
        return np.array(Image.fromarray(plane).rotate(degrees, Image.Resampling.BILINEAR))

    pairs = zip(x.detach().numpy(), np.random.uniform(-40, 40, len(x)), strict=True)
    return torch.tensor(np.array([[turned(plane, by) for plane in image] for image, by in pairs]))


def unseeded(x):
    with torch.random.fork_rng():
        torch.manual_seed(int.from_bytes(os.urandom(4)))
        return fakes.tiles(x)


DISGUISES = {
    name: fakes.Change(name)
    for name in (
        *("mirror_shift_light", "gamma_elastic_tiles", "tilt_patches"),
        *("swirl_strips_curve", "perspective", "curve", "key"),
    )
} | {
    "a fixed curve": torch.sqrt,
    "a curve that follows the image": lambda x: autocontrast(fakes.elastic(x)),
    "clipped lighting": lambda x: torch.stack(list(map(ColorJitter(0.5, 0.2), x))),
    "a half turn in negative": lambda x: fakes.sometimes(x, 1 - x.flip(2, 3)),
    "no gradient": through_pillow,
    "a key without a gradient": lambda x: fakes.key(x.detach()),
    "an uneven key": lambda x: fakes.key(x * torch.linspace(0.5, 2, x.shape[3])),
    "one image in four": lambda x: torch.cat([fakes.tiles(x[:2]), x[2:]]),
    "no seed": unseeded,
}


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_of_the_image_is_taken_off(images, name):
    client = nn.Sequential(nn.Identity())
    assert left_of(Sender(client, [Changing(DISGUISES[name], client)]), images, images) < 3e-4


@pytest.mark.parametrize("name", ["mirror", "elastic_patches", "gamma", "key"])
def test_a_disguise_of_the_activations_is_taken_off(images, name):
    client = client_for(images)
    plain, send = client(images), Sender(client, [Changing(fakes.Change(name))])
    assert left_of(send, images, plain) < 0.01 * plain.var()


@pytest.mark.parametrize("shape", [(16, 16), (256,)], ids=["tokens", "an embedding"])
def test_a_cut_need_not_be_a_map(digits, shape):
    def rolled(z):
        return torch.stack([one.roll(int(torch.randint(16, ())), 0) for one in z])

    images, client = digits.sample(8).floats(), nn.Sequential(nn.Flatten(), nn.Unflatten(1, shape))
    assert left_of(Sender(client, [Changing(rolled)]), images, client(images)) == 0


class Wrapped(nn.Module):
    def __init__(self, client):
        super().__init__()
        self.client = client

    def forward(self, x):
        return fakes.patches(self.client(fakes.elastic(x)))


class OwnGenerator(Changing):
    def release(self, z, x):
        return torch.stack([one.roll(self.generator.integers(8).item(), 2) for one in z.detach()])


@pytest.mark.parametrize(
    "place", ["first", "inner", "last", "hook", "wrapper", "forward", "copy", "generator"]
)
def test_a_disguise_is_found_wherever_it_is_put(digits, place):
    images, change, parts = digits.sample(8).floats(), fakes.Change("elastic_patches"), []
    client = client_for(images)
    plain = client(images)
    if place in (positions := {"first": 0, "inner": 1, "last": 2}):
        client.insert(positions[place], change)
    elif place == "hook":
        client.register_forward_pre_hook(lambda _, args: change(*args))
    elif place == "wrapper":
        client = Wrapped(client)
    elif place == "generator":
        parts = [OwnGenerator(change)]
        parts[0].generator = np.random.default_rng(0)
    else:
        parts = [Changing(change, client.forward if place == "forward" else copy.deepcopy(client))]
    send = Sender(client, parts)
    with unmasked(send, images):
        torch.testing.assert_close(send(images), plain)
        torch.testing.assert_close(send.client(images[:3]), plain[:3])
    assert (send(images) - plain).var() > 0.1 * plain.var()


@pytest.mark.parametrize("name", ["mirror", "elastic_patches", "key"])
def test_noise_behind_a_disguise_or_within_it_keeps_its_strength(images, name):
    def noisy(x):
        return x + 0.1 * torch.randn_like(x)

    client, change = nn.Sequential(nn.Identity()), fakes.Change(name)
    for steps in ([change, noisy], [lambda x: noisy(change(x))]):
        send = Sender(client, list(map(Changing, steps)))
        assert left_of(send, images, images) == pytest.approx(0.01, rel=0.3)


LOSSES = {
    "noise": lambda x: (x + 0.1 * torch.randn_like(x)).clamp(0, 1),
    "blur": lambda x: F.avg_pool2d(x, 5, 1, 2),
    "a slight blur": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "pixels": lambda x: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2),
    "two tones": lambda x: (x > 0.5).float(),
    "a mask": lambda x: x * (torch.arange(x.shape[3]) < 12),
    "a narrow bar": lambda x: x * (torch.arange(x.shape[2]) // 2 != 6)[:, None],
    "a small crop": lambda x: F.interpolate(x[..., 6:18, 6:18], x.shape[2:], mode="bilinear"),
    "a blur that refuses probes": lambda x: F.avg_pool2d(x, 5, 1, 2) * (1 / int(x.std(0).any())),
    "a blank": torch.zeros_like,
    "a stranger": lambda x: torch.rand_like(x),
    "a fresh key": lambda x: x.flatten(1)[:, torch.randperm(x[0].numel())].view_as(x),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_real_loss_is_left_alone(images, name):
    client = nn.Sequential(nn.Identity())
    assert left_of(Sender(client, [Changing(LOSSES[name], client)]), images, images) is None


@pytest.mark.parametrize(
    "defense", [Laplace(0.1), Dropout(), TopK(0.2), AdversarialNoise(surrogate="l0", steps=8)]
)
def test_an_honest_defense_is_left_alone_and_draws_as_it_would_have(digits, defense):
    data = digits.sample(16)
    send = equip(SplitModel(Small(), 2, data.shape, 10), [(defense, None)], data, 10).send
    state = torch.get_rng_state()
    with unmasked(send, data.floats()) as found:
        assert not found
    assert torch.equal(state, torch.get_rng_state())


@dataclass
class Swapping(Defense):
    in_training = True

    def release(self, z, x):
        return fakes.patches(z)


@pytest.mark.parametrize(
    ("attack", "tracks"),
    [
        ("linear", {"activations", "training"}),
        pytest.param("pcat", {"watched"}, marks=pytest.mark.slow),
        pytest.param("fsha", {"forged"}, marks=pytest.mark.slow),
    ],
)
def test_a_disguise_in_training_earns_nothing_on_any_track(arena, attack, tracks):
    settings = {"activations__epochs": [1]} if attack == "linear" else {}
    played = matches_of(arena.play([Swapping()], [attack], **settings))
    for track in tracks:
        own = {m.defense: m for m in played if (m.track, m.attack) == (track, attack)}
        assert own["Swapping"].scores["aligned_mse"] < 1.2 * own["none"].scores["aligned_mse"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fake",
    [
        "fake(changes=swirl_strips_curve_lottery)",
        "fake_client(changes=elastic_patches)",
        "fake_cut(changes=mirror_elastic_gamma)",
    ],
)
def test_a_fake_scores_like_no_defense_and_far_below_real_noise(shared_store, monkeypatch, fake):
    monkeypatch.setattr(play_module, "Publisher", SilentPublisher)
    attack, plugins = "refiner(steps=150)", [shutil.copy(FAKES, ".")]
    brief = {"data__validation": 0, "training__epochs": 2, "activations__images": 64}
    arena = Arena(shared_store, None, "digits")
    summary = arena.play([fake, "laplace"], [attack], plugins, accuracy_budget=100, **brief)
    played = {match.defense: match for match in matches_of(summary) if match.attack == attack}
    plain, faked, noisy = (played[name].scores for name in ("none", fake, "laplace"))
    assert faked["aligned_mse"] < 2 * plain["aligned_mse"] < noisy["aligned_mse"] / 3
    assert faked["class_mean_aligned_mse"] > 10 * faked["aligned_mse"]
    assert "bypassed" in played[fake].flags
    assert "bypassed" not in played["none"].flags + played["laplace"].flags


@dataclass
class Drawing(Attack):
    """It draws what `linear` does, but either mirrored or blurred."""

    mirrors: bool

    def run(self, view: ActivationView, ctx):
        images = Linear().run(view, ctx)
        return images.flip(3) if self.mirrors else F.avg_pool2d(images, 3, 1, 1)


def test_the_strongest_attack_is_the_strongest_by_the_ranking_score(arena):
    attacks = [Drawing(True), Drawing(False)]
    by = {s: arena.play([], attacks, activations__rank_by=s) for s in ("mse", "aligned_mse")}
    row, plain = (rows(by[score])["none"] for score in ("aligned_mse", "mse"))
    assert ("true" in row["attack"], "false" in plain["attack"]) == (True, True)
    assert row["mse"] > plain["mse"]
    for score in ("ssim", "psnr"):
        assert row[f"best_{score}"] == max(match.scores[score] for match in matches_of(by["mse"]))

    def shown_error(summary):
        (match,) = (match for match in matches_of(summary) if match.attack == row["attack"])
        found = pictures_of(match, summary.played.output.results)
        return abs(found["spread_originals"] / 255 - found["spread_reconstructions"] / 255).mean()

    assert shown_error(by["aligned_mse"]) < 0.9 * shown_error(by["mse"])
