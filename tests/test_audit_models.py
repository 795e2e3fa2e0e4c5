"""What people's models return, and how they are wrapped, compressed and labelled."""

import copy
import threading
import warnings
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from arena import InputError, audit
from arena.auditing.copying import private_copy
from arena.auditing.cuts import cut_at
from arena.auditing.subject import Subject
from arena.auditing.utility import Reading
from arena.toolkit import as_map


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Its top class stands firm under noise, while its largest feature does not."""

    def __init__(self, pack=lambda features, logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.hidden, self.fc = nn.Conv2d(1, 4, 4, 4), nn.Linear(64, 32), nn.Linear(32, 7)
        self.fc.bias.data[3] = 50
        self.pack = pack

    def forward(self, x):
        features = self.hidden(self.conv(x).flatten(1))
        return self.pack(features, self.fc(features))


def cut_of(model, name, shape=(1, 16, 16), **counts):
    subject = Subject(model.eval().requires_grad_(False), lambda x: x, torch.rand(3, *shape))
    return cut_at(subject, name, **counts)


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


@dataclass(frozen=True)
class Returned:
    first: torch.Tensor
    second: torch.Tensor


PACKS = {
    "list": (lambda f, y: [f, y], "1"),
    "logits first": (lambda f, y: (y, f), "0"),
    "dict": (lambda f, y: {"features": f, "logits": y}, "logits"),
    "unhelpful keys": (lambda f, y: {"a": f, "b": y}, "b"),
    "nested": (lambda f, y: (None, y.mean(), {"maps": [f], "out": y}), "2.out"),
    "namedtuple": (lambda f, y: namedtuple("Pair", "z y")(f, y), "y"),
    "dataclass": (Returned, "second"),
    "object": (lambda f, y: SimpleNamespace(z=f, y=y), "y"),
    "softmax": (lambda f, y: [f, y.softmax(1)], "1"),
    "decision": (lambda f, y: [f, y.argmax(1)], "1"),
    "numpy": (lambda f, y: [f.numpy(), y.numpy()], "1"),
}


@pytest.mark.parametrize(("pack", "name"), PACKS.values(), ids=PACKS)
def test_the_class_scores_are_found_among_the_outputs(pack, name):
    for cut in ("conv", "fc"):  # The features go around the second.
        assert cut_of(Net(pack), cut).reading == Reading(name, "top class")


def test_agreement_is_that_of_the_logits_alone_or_else_unknown(digits, capsys):
    def agreement(pack):
        images, defenses = digits.sample(48).pixels, ["laplace(scale=1)"]
        return audit(Net(pack), "conv", images, defenses=defenses, attacks=["linkage"]).agreement[1]

    assert agreement(lambda f, y: [f, y]) == agreement(lambda f, y: y) == 1
    assert agreement(lambda f, y: F.normalize(f)) < 0.6
    assert agreement(lambda f, y: [{"boxes": row} for row in y]) is None
    assert "agreement is unknown" in capsys.readouterr().err


def test_one_logit_and_several_labels_are_not_read_by_argmax():
    one = cut_of(chain(flat=nn.Flatten(), fc=nn.Linear(256, 1)), "flat", classes=2).reading
    many = cut_of(Net(), "conv", attributes=7).reading
    logits = torch.tensor([[9.0, 1], [9, -1]])
    assert one.agreement(logits[:, 1:], -logits[:, 1:]).tolist() == [0, 0]
    assert many.agreement(logits, logits.abs()).tolist() == [1, 0]


def test_an_embedding_is_judged_by_its_neighbours():
    reading = cut_of(Net(lambda f, y: f), "output").reading
    points = torch.randn(100, 32)
    turned = points @ torch.linalg.qr(torch.randn(32, 32)).Q
    assert reading.agreement(points, turned).mean() > 0.99
    assert reading.agreement(points, torch.randn(100, 32)).mean() < 0.15


def test_the_output_is_cut_whole_or_by_key_unless_a_layer_has_its_name():
    model = Net(lambda f, y: {"features": f, "logits": y})
    widths = {"output": 39, "output.features": 32, "output.logits": 7}
    assert {name: cut_of(model, name).sample.shape[1] for name in widths} == widths
    with pytest.raises(InputError, match=r"Did you mean 'output\.features'"):
        cut_of(model, "output.feature")
    named = chain(output=nn.Flatten(), fc=nn.Linear(256, 3))
    assert cut_of(named, "output").sample.shape[1] == 256


def pruned(model):
    prune.l1_unstructured(model.conv, "weight", 0.3)


def with_extras(model):
    model.lock, model.kept = threading.Lock(), {"last": [model.fc.weight * 2]}


def quantised(model):
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def scripted(model):
    model.hidden = torch.jit.script(model.hidden)


CHANGES = {
    "pruned": pruned,
    "old weight_norm": lambda model: nn.utils.weight_norm(model.conv),
    "new weight_norm": lambda model: nn.utils.parametrizations.weight_norm(model.conv),
    "spectral_norm": lambda model: nn.utils.spectral_norm(model.conv),
    "a lock and a computed tensor": with_extras,
    "quantised": quantised,
    "partly scripted": scripted,
    "half": lambda model: model.half(),
    "lazy": lambda model: setattr(model, "fc", nn.LazyLinear(7)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_compressed_model_gets_a_verdict_and_stays_as_it_was(digits, change):
    model = Net()
    with warnings.catch_warnings(action="ignore"):
        change(model)
    mode = model.training
    before, weight = copy.deepcopy(model.conv.state_dict()), model.conv.weight.detach().clone()
    found = audit(model, "conv", digits.sample(64).pixels, attacks=["linkage"])
    assert (found.severity[0], found.errors[0]) == ("linkable", [])
    torch.testing.assert_close(model.conv.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(model.conv.weight, weight)
    assert model.training == mode and model.conv.bias.requires_grad


def test_the_copy_of_a_pruned_model_is_pruned_and_its_own():
    model, x = Net(), torch.rand(2, 1, 16, 16)
    pruned(model)
    twin = private_copy(model)
    assert torch.equal(twin(x), model(x))
    twin.conv.weight_orig.data.zero_()
    assert not torch.equal(twin(x), model(x))


def test_a_wrapped_model_is_cut_by_either_name(digits):
    images = digits.sample(32).pixels
    found = audit(nn.DataParallel(Net()), ["conv", "module.conv"], images, attacks=["linkage"])
    assert found.cut.tolist() == ["conv", "module.conv"]
    assert found["shape"].tolist() == [[4, 4, 4]] * 2


OWN_GENERATOR = np.random.default_rng(0)
RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.2, training=True),
    "refuses NaN": lambda x: torch.bernoulli(x.sigmoid()),
    "draws by the data": lambda x: torch.poisson(20 * x.abs()),
    "numpy": lambda x: x + np.random.rand(),
    "own generator": lambda x: x + OWN_GENERATOR.random(),
}


@pytest.mark.parametrize("noise", RANDOM.values(), ids=RANDOM)
def test_a_random_layer_is_no_skip_connection_and_hides_none(noise):
    def model(middle):
        return chain(a=Apply(noise), b=middle, c=Apply(noise), d=nn.Flatten(), e=nn.Linear(256, 3))

    for name in "abc":
        assert cut_of(model(nn.Identity()), name).name == name
    skipping = Apply(lambda x: x + skipping.inner(x))
    skipping.inner = nn.Tanh()
    with pytest.raises(InputError, match="skip connection"):
        cut_of(model(skipping), "b.inner")


def test_a_random_model_agrees_with_itself(digits):
    model = chain(a=nn.Flatten(), b=Apply(RANDOM["dropout"]), c=nn.Linear(256, 9))
    images, defenses = digits.sample(64).pixels, ["laplace(scale=0)"]
    found = audit(model, ["a", "b"], images, defenses=defenses, attacks=["linkage"])
    assert found.agreement.tolist() == [1] * 4
    assert found.severity.tolist() == ["linkable"] * 4


def tokens(z):
    return z.flatten(2).mT


FORMS = {
    "tokens": tokens,
    "class token": lambda z: F.pad(tokens(z), (0, 0, 1, 0)),
    "registers": lambda z: F.pad(tokens(z), (0, 0, 5, 0)),
    "class token last": lambda z: F.pad(tokens(z), (0, 0, 0, 1)),
    "channels first": lambda z: z.flatten(2),
    "by columns": lambda z: tokens(z.mT),
    "sequence first": lambda z: z.flatten(2).permute(2, 0, 1),
    "channels last": lambda z: z.permute(0, 2, 3, 1),
    "flat": lambda z: z.flatten(1),
    "flat tokens": lambda z: tokens(z).flatten(1),
}


@pytest.mark.parametrize("shape", [(3, 32, 48), (3, 32, 32)], ids=["oblong", "square"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_attacks_get_the_same_map_in_whatever_form_it_is_sent(form, shape):
    model = chain(map=nn.Conv2d(3, 8, 4, 4), form=Apply(form))
    cut = cut_of(model, "form", shape)
    seen = as_map(cut.layout(cut.sample) if cut.layout else cut.sample)
    torch.testing.assert_close(seen[:, :8], model.map(cut.probe))


def test_a_vector_without_positions_is_left_alone():
    assert cut_of(chain(a=nn.Flatten(), b=nn.Linear(256, 144)), "b").layout is None


def test_oblong_images_leak_the_same_as_a_map_and_as_tokens():
    model = chain(map=nn.Conv2d(3, 64, 4, 4), tokens=Apply(tokens))
    images = F.interpolate(torch.rand(24, 3, 8, 12), (32, 48), mode="bilinear")
    found = audit(model, ["map", "tokens"], images, attacks=["linear"], victims=2)
    assert found["shape"].tolist() == [[64, 8, 12], [96, 64]]
    assert found.severity.tolist() == ["exact", "exact"]
    assert found.mse[1] == pytest.approx(found.mse[0], rel=0.01)


def test_many_labels_to_an_image_are_attributes(digits):
    some = digits.sample(200).floats()
    marks = torch.rand(200, 14) < 0.3
    ink = some.flatten(1).mean(1)
    marks[:, 9] = ink > ink.median()
    data = torch.utils.data.TensorDataset(some, marks.float())
    row = audit(Net(), "conv", data, attacks=["attribute"]).iloc[0]
    assert (row.attribute_name, row.attribute_found, row.accuracy) == ("attribute 9", True, None)
    assert row.attribute > row.attribute_majority + 0.2
