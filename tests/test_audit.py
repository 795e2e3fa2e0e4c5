import copy
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.resnet import BasicBlock

from arena import InputError, audit
from arena.auditing.model.cuts import cut_at
from arena.auditing.model.subject import Subject
from arena.auditing.model.weights import load_weights
from arena.cli.main import main


@pytest.fixture(scope="module")
def shared_out(tmp_path_factory):
    return tmp_path_factory.mktemp("audits")


def convnet():
    layers = {
        "conv": nn.Conv2d(1, 8, 3, padding=1),
        "norm": nn.BatchNorm2d(8),
        "relu": nn.ReLU(inplace=True),
        "flat": nn.Flatten(),
        "dense": nn.Linear(8 * 16 * 16, 128),
        "narrow": nn.Linear(128, 1),
        "out": nn.Linear(1, 10),
    }
    return nn.Sequential(OrderedDict(layers))


def test_maps_and_vectors_get_their_verdicts_and_the_model_is_untouched(digits):
    model, data = convnet(), digits.sample(160)
    before = copy.deepcopy(model.state_dict())
    cuts, images = ["norm", "dense", "narrow"], (data.pixels, data.labels)
    found = audit(model, cuts, images, attacks=["linear"])
    assert list(found.mse < 0.8 * found.baseline_mse) == [True, True, False]
    assert found["shape"].tolist() == [[8, 16, 16], [128], [1]]
    assert found.accuracy.notna().all()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert model.conv.weight.requires_grad
    report = Path("arena-out/audit.html").read_text()
    assert report.count(".png") == 6 and "data:image" not in report
    assert "safe" not in report.replace("unsafe-inline", "")


@pytest.mark.parametrize("attack", ["linear", "optimize(steps=40)", "l0(steps=60)"])
def test_tokens_leak_without_labels_and_grey_images_feed_a_colour_model(
    digits, attack, shared_out, monkeypatch
):
    monkeypatch.setattr("arena.auditing.planning.track.DOUBLINGS", 0)
    model = timm.models.VisionTransformer(16, 4, num_classes=3, embed_dim=48, depth=1, num_heads=2)
    images = digits.sample(64).floats()
    found = audit(model, "blocks.0", images, attacks=[attack], victims=4, out=shared_out)
    assert (found["shape"][0], found.accuracy[0]) == ([17, 48], None)
    assert found.severity[0] in ("recognisable", "exact")


def test_release_only_defenses_go_on_top_and_others_are_refused(digits):
    images = digits.sample(32).pixels
    defenses = ["laplace(scale=3)", "advnoise(steps=3)"]
    found = audit(convnet(), "relu", images, defenses=defenses, attacks=["linear"], victims=4)
    assert found.mse[1] > 3 * found.mse[0]
    assert found.errors.tolist() == [[], [], []]
    assert found.agreement[0] == 1
    with pytest.raises(InputError, match="changes training"):
        audit(convnet(), "relu", images, defenses=["ressfl"])


def resnet():
    """Its residual branches start at zero, so they change no output."""
    downsampling = BasicBlock(4, 8, 2, nn.Conv2d(4, 8, 1, 2))
    blocks = BasicBlock(4, 4), BasicBlock(4, 4), downsampling
    for block in blocks:
        nn.init.zeros_(block.bn2.weight)
    layers = {
        "conv1": nn.Conv2d(3, 4, 3, 2),
        "maxpool": nn.MaxPool2d(2),
        "layer1": nn.Sequential(*blocks[:2]),
        "layer2": nn.Sequential(downsampling),
        "flat": nn.Flatten(),
    }
    return nn.Sequential(OrderedDict(layers))


def subject(model, size=32):
    return Subject(model.eval(), lambda x: 2 * x - 1, torch.rand(3, 3, size, size))


@pytest.mark.parametrize(
    ("cut", "reason"),
    [
        ("layer1.0.conv1", "skip connection"),
        ("layer2.0.downsample", "skip connection"),
        ("layer1.0.relu", "runs 2 times"),
        ("layer_1", "Did you mean 'layer1'"),
    ],
)
def test_a_bad_cut_is_refused_with_the_valid_ones(cut, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        cut_at(subject(resnet()), cut)
    valid = str(refusal.value).partition("Valid cuts")[2]
    assert "maxpool, layer1, layer1.0, layer1.1, layer2, " in valid
    assert "conv2" not in valid


def test_the_halves_make_the_whole_even_with_channels_last():
    model = timm.models.SwinTransformer(
        32, 4, embed_dim=12, depths=(1, 1), num_heads=(1, 1), window_size=2
    )
    halves, x = cut_at(subject(model), "layers.0").halves, torch.rand(5, 3, 32, 32)
    assert halves.cut_shape == (12, 8, 8)
    torch.testing.assert_close(halves(x), model(2 * x - 1))


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("pwned"),)


def test_weights_load_strictly_and_without_unpickling():
    state = convnet().state_dict()
    save_file(state, "plain.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, "run.pt")
    for name in ("plain.safetensors", "run.pt"):
        model = convnet()
        load_weights(model, Path(name))
        torch.testing.assert_close(model.state_dict(), state)
    torch.save({"conv.weight": Bomb()}, "bomb.pt")
    torch.save({k: v for k, v in state.items() if k != "out.bias"}, "short.pt")
    torch.save(state | {"out.bias": torch.zeros(3)}, "wrong.pt")
    faults = {
        "bomb": "never unpickled",
        "short": "missing: out.bias",
        "wrong": "wrong shape: out.bias",
    }
    for name, message in faults.items():
        with pytest.raises(InputError, match=message):
            load_weights(convnet(), Path(f"{name}.pt"))
    assert not Path("pwned").exists()


@pytest.mark.slow
def test_the_command_audits_at_224_pixels(digits, capsys):
    Path("net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Conv2d(3, 8, 4, 4), "
        "nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"
    )
    np.savez("images.npz", images=digits.sample(8).pixels.numpy())
    arguments = ["audit", "--model", "net.py:build", "--images", "images.npz", "--size", "224"]
    assert main([*arguments, "--cut", "0", "-a", "linear", "-a", "l0(steps=1)"]) == 0
    assert "leaks" in capsys.readouterr().out
    (row,) = json.loads(Path("arena-out/audit.json").read_text())
    assert row["shape"] == [8, 56, 56]
    assert row["mse"] < 0.001
    assert main([*arguments, "--cut", "nowhere"]) == 2
