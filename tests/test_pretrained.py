import json
import pickle
import sys
from argparse import Namespace
from pathlib import Path

import huggingface_hub as hub
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from arena import InputError, Model
from arena.api.model import SplitModel
from arena.auditing.model.loading import frozen_copy, model_named
from arena.cli.main import main
from arena.errors import StageError
from arena.models import pretrained
from arena.models.pretrained import architecture_of, whole_network
from arena.plugins.entrants import instantiate
from arena.plugins.identity import identify, label
from arena.plugins.registry import lookup
from arena.seeding import stream
from support import require_weights

RESNET, VIT = "timm/test_resnet.r160_in1k", "timm/test_vit.r160_in1k"
REAL = "timm/resnet18.a1_in1k"
JUDGED = f"""
training = {{ epochs = 1 }}
[classes]
private = 5
evaluator = {{ name = "{RESNET}", size = 16, frozen = 1 }}
evaluator_epochs = 1
gan = {{ width = 2, steps = 2 }}
"""


def named(name, **parameters):
    return instantiate(lookup(Model, name), parameters)


def start_another_process():
    pretrained._weights.cache_clear()
    pretrained._blocks.cache_clear()


class Hub:
    """A cache of random weights, and no network."""

    def __init__(self, folder):
        self.folder, self.cached, self.contacts = folder, {}, 0

    def publish(self, name, seed=0):
        with stream(seed):
            network = timm.create_model(name.removeprefix("timm/")).eval()
            for weight in network.parameters():  # Residual branches may start at zero.
                weight.data += 0.05 * torch.randn_like(weight)
        self.cached[name] = str(self.folder / "model.safetensors")
        save_file(network.state_dict(), self.cached[name])
        start_another_process()
        return network

    def contact(self, *_, **__):
        self.contacts += 1
        raise ConnectionError("no route to host")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    fake = Hub(tmp_path)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda name, file: fake.cached.get(name))
    monkeypatch.setattr(hub, "get_hf_file_metadata", fake.contact)
    monkeypatch.setattr(hub, "hf_hub_download", fake.contact)
    start_another_process()
    yield fake
    start_another_process()


@pytest.mark.parametrize(
    "name",
    [
        RESNET,
        VIT,
        "timm/test_convnext.r160_in1k",
        "timm/test_efficientnet.r160_in1k",
        "timm/mobilenetv3_small_050.lamb_in1k",
    ],
)
def test_the_blocks_compute_the_networks_features_and_all_learn(offline, name):
    network = offline.publish(name)
    config = network.pretrained_cfg
    x = torch.rand(2, *config["input_size"])
    model = SplitModel(named(name), 2, x.shape[1:], 5).eval()
    model.client[0].mean.copy_(torch.tensor(pretrained.PHOTO_MEAN).view(3, 1, 1))
    model.client[0].std.copy_(torch.tensor(pretrained.PHOTO_STD).view(3, 1, 1))
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    wanted = network.forward_head(network.forward_features((x - mean) / std), pre_logits=True)
    features, logits = model.finish(model.client(x))
    torch.testing.assert_close(features, wanted, atol=1e-3, rtol=1e-3)
    logits.sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert len(model.server) >= 3
    assert offline.contacts == 0


@pytest.mark.parametrize(("name", "cut_shape"), [(RESNET, (16, 16, 16)), (VIT, (5, 64))])
def test_grey_images_of_any_shape_are_scaled_inside(offline, name, cut_shape):
    offline.publish(name)
    model = SplitModel(named(name, size=32), 2, (1, 12, 40), 5)
    assert model.cut_shape == cut_shape
    assert model(torch.rand(3, 1, 12, 40)).shape == (3, 5)


def test_only_the_frozen_blocks_keep_their_weights(offline):
    offline.publish(RESNET)
    for frozen in (2, 0):
        blocks = named(RESNET, size=32, frozen=frozen).blocks(3)
        learning = [any(w.requires_grad for w in block.parameters()) for block in blocks[:3]]
        assert learning == [index >= frozen for index in range(3)]


def test_every_build_starts_from_the_published_weights_and_draws_alike(offline):
    offline.publish(RESNET)
    model, states = named(RESNET, size=32), []
    for _ in range(2):
        with stream("build"):
            built = SplitModel(model, 2, (3, 16, 16), 5)
        states.append({key: value.clone() for key, value in built.state_dict().items()})
        for weight in built.parameters():
            weight.data.zero_()
        Path(offline.cached[RESNET]).unlink(missing_ok=True)  # It is read only once.
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_other_weights_are_another_model_and_stop_a_worker(offline):
    offline.publish(RESNET)
    model = named(RESNET, size=32)
    sent = pickle.dumps(model)
    assert label(model) == f"{RESNET}(size=32)"
    assert identify(pickle.loads(sent)) == identify(model) != identify(named(RESNET, size=48))
    offline.publish(RESNET, seed=1)
    assert identify(named(RESNET, size=32)) != identify(model)
    with pytest.raises(StageError, match="other weights"):
        pickle.loads(sent).blocks(3)


def test_an_architecture_is_the_same_whatever_its_weights():
    first, second, deeper = (
        architecture_of(object.__new__(lookup(Model, f"timm/{name}")))
        for name in ("resnet18.a1_in1k", "resnet18.a2_in1k", "resnet50.a1_in1k")
    )
    assert first == second == architecture_of(named("resnet18", width=0.5)) != deeper


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("timm/resnet18.a1_in1", {}, f"Did you mean '{REAL}'"),
        ("timm/resnet18", {}, "Did you mean 'timm/resnet18[.]"),
        ("timm/hf-hub:some/one", {}, "no weights of that name"),
        (REAL, {"size": 0}, "size must be"),
        (REAL, {"weights_hash": "0"}, "Unknown parameter"),
    ],
)
def test_mistakes_are_refused_without_the_network(offline, name, parameters, message):
    with pytest.raises(InputError, match=message):
        named(name, **parameters)
    assert offline.contacts == 0


def test_a_missing_network_or_extra_is_explained(offline, monkeypatch):
    with pytest.raises(InputError, match=f"{REAL}: cannot download .*no route to host"):
        named(REAL)
    assert offline.contacts == 1
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"inversion-arena\[timm\]"):
        named(REAL)


def test_a_pickle_is_never_read(offline):
    torch.save(offline.publish(RESNET).state_dict(), offline.cached[RESNET])
    with pytest.raises(InputError, match="cannot read"):
        named(RESNET)


def test_it_plays_as_the_model_and_as_the_evaluator(offline, arena):
    offline.publish(RESNET)
    summary = arena.play([], ["linear", "unsplit"], model=named(RESNET, size=16))
    assert summary.failed == 0
    Path("judged.toml").write_text(JUDGED)
    arena.protocol = "judged.toml"
    assert arena.play([], ["gmi(steps=2)"]).failed == 0
    with pytest.raises(InputError, match="has a target's architecture"):
        arena.prepare([], ["gmi"], model=named(RESNET))


def test_an_audit_normalises_and_scales_as_the_model_expects(offline, digits, capsys):
    config = offline.publish(VIT).pretrained_cfg
    _, preprocess = whole_network(VIT, download=True)
    white = (1 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    torch.testing.assert_close(
        preprocess(torch.ones(1, 1, 16, 16))[0], white.view(3, 1, 1).expand(config["input_size"])
    )
    np.savez("images.npz", images=digits.sample(8).pixels.numpy())
    arguments = ["audit", "--images", "images.npz", "--cut", "blocks.0", "-a", "linkage"]
    assert main([*arguments, "--model", VIT]) == 0
    (row,) = json.loads(Path("arena-out/audit.json").read_text())
    assert row["shape"] == [101, 64]
    assert main([*arguments, "--model", VIT, "--weights", offline.cached.pop(VIT)]) == 0
    assert main([*arguments, "--model", "timm/nothing"]) == 2
    assert "timm/nothing: timm has no weights" in capsys.readouterr().err
    assert offline.contacts == 0


@pytest.mark.parametrize(("name", "classes"), [(RESNET, 7), (VIT, 7), (VIT, 0)])
def test_fine_tuned_weights_bring_their_own_head(offline, name, classes):
    tuned = timm.create_model(name.removeprefix("timm/"), num_classes=classes).eval()
    state = {f"model._orig_mod.{key}": value for key, value in tuned.state_dict().items()}
    torch.save({"state_dict": state, "args": Namespace(lr=0.1)}, "tuned.pt")
    network = frozen_copy(model_named(name, "tuned.pt")[0], "tuned.pt", torch.device("cpu"))
    x = torch.rand(1, 3, 160, 160)
    torch.testing.assert_close(network(x), tuned(x))
    assert (network.num_classes, offline.contacts) == (classes, 0)


@pytest.mark.slow
def test_the_published_resnet_tells_digits_apart_untrained(digits):
    require_weights()
    some = digits.sample(500)
    model = SplitModel(named(REAL, size=64), 1, some.shape, 10).eval()
    model.client[0].fit(some.floats())
    with torch.no_grad():
        features = model.finish(model.client(some.floats()))[0]
    nearest = torch.cdist(features, features).fill_diagonal_(torch.inf).argmin(1)
    assert (some.labels[nearest] == some.labels).double().mean() > 0.5
