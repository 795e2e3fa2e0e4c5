"""What people's models return, and how they are wrapped, compressed and labelled."""

import copy
import functools
import threading
import warnings
import weakref
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torchvision import transforms

from arena import InputError, audit
from arena.auditing.model.cuts import cut_at
from arena.auditing.model.loading import frozen_copy, subject_of
from arena.auditing.model.preprocessing import batch_function
from arena.auditing.model.subject import Subject
from arena.auditing.model.utility import Reading
from arena.models.copying import private_copy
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


class Shuffling(nn.Module):
    """It sends `keep` of its 64 tokens in a random order, and what `state` says about them."""

    def __init__(self, state, keep=64, leading=0, draw=lambda z: torch.rand(z.shape[:2])):
        super().__init__()
        self.state, self.keep, self.leading, self.draw = state, keep, leading, draw

    def forward(self, z):
        ids = self.draw(z).argsort(1)
        sent = z[torch.arange(len(z))[:, None], ids[:, : self.keep]]
        return F.pad(sent, (0, 0, self.leading, 0)), *self.state(ids)


def shuffling(*arguments, **keywords):
    mask = Shuffling(*arguments, **keywords)
    return chain(map=nn.Conv2d(3, 64, 4, 4), tokens=Apply(tokens), mask=mask)


def half_in_place(z):
    kept = torch.rand(z.shape[:2]).argsort(1) < 32
    return torch.arange(64) + 64 * ~kept


ORDERS = {
    "ids_shuffle": {"state": lambda ids: [ids]},
    "ids_restore": {"state": lambda ids: [ids.argsort(1)]},
    "both": {"state": lambda ids: [ids, ids.argsort(1)]},
    "floats": {"state": lambda ids: [ids.float()]},
    "lists": {"state": lambda ids: [ids.tolist()]},
    "for gather": {"state": lambda ids: [ids[..., None].expand(-1, -1, 64)]},
    "one for the batch": {"state": lambda ids: [ids[0]], "draw": lambda z: torch.rand(1, 64)},
    "by content": {"state": lambda ids: [ids], "draw": lambda z: z.norm(dim=2)},
    "ids_keep": {"state": lambda ids: [ids[:, :32]], "keep": 32},
    "masked autoencoder": {
        "state": lambda ids: [(ids.argsort(1) >= 16).float(), ids.argsort(1)],
        "keep": 16,
        "leading": 1,
    },
    "mask": {"state": lambda ids: [ids.argsort(1) >= 32], "keep": 32, "draw": half_in_place},
}


@pytest.mark.parametrize("how", ORDERS.values(), ids=ORDERS)
def test_tokens_are_attacked_in_their_places_however_their_order_is_sent(how):
    model = shuffling(**how)
    cut = cut_of(model, "output", (3, 32, 32))
    seen = as_map(cut.layout(cut.sample) if cut.layout else cut.sample)[:, :64]
    in_place = (seen - model.map(cut.probe)).abs().amax(1) < 1e-5
    assert in_place.sum((1, 2)).tolist() == [how.get("keep", 64)] * 3
    assert (cut.doubts, cut.reading.name) == ((), "0")


def test_shuffled_tokens_with_their_order_are_exact_and_noise_spares_the_order():
    model = shuffling(lambda ids: [ids.argsort(1)])
    images = F.interpolate(torch.rand(24, 3, 8, 8), 32, mode="bilinear")
    defenses = ["laplace(scale=0.001)"]
    found = audit(model, "output", images, defenses=defenses, attacks=["linear"], victims=4)
    assert found.severity.tolist() == ["exact"] * 2


def test_the_server_gets_the_tokens_in_the_order_that_it_is_told():
    model = shuffling(lambda ids: [ids.argsort(1)])
    model.append(Apply(lambda sent: sent[0].take_along_dim(sent[1][..., None], 1)[:, 5]))
    cut = cut_of(model, "mask", (3, 32, 32))
    torch.testing.assert_close(cut.halves(cut.probe), model(cut.probe))


UNREAD = {
    "random order": lambda z: Shuffling(lambda _: [])(tokens(z)),
    "codes or indices": lambda z: z.flatten(1).topk(40),
    "no axis of images": lambda z: (z.mean((2, 3)), z[z > 0]),
}


@pytest.mark.parametrize("doubt", UNREAD)
def test_a_part_that_no_attack_can_read_is_a_doubt(doubt):
    model = chain(map=nn.Conv2d(1, 16, 4, 4), pack=Apply(UNREAD[doubt]))
    for name in ("pack", "output"):
        (found,) = cut_of(model, name).doubts
        assert doubt in found


def test_a_loss_a_ranking_or_noise_is_neither_an_order_nor_a_doubt():
    assert cut_of(Net(lambda f, y: (f, y.mean(), y.topk(5), torch.ones(20))), "output").doubts == ()
    noisy = chain(map=nn.Conv2d(1, 16, 4, 4), form=Apply(tokens), noise=Apply(RANDOM["dropout"]))
    assert cut_of(noisy, "output").doubts == ()
    noisy.noise = Apply(lambda z: (z, z.norm(dim=2).argsort(1)))
    assert not cut_of(noisy, "output").notes


class Branches(nn.Module):
    """Like a stage of HRNet, `stage` returns a list of maps, and the rest needs them all."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(1, 1, 2, 2), nn.Conv2d(1, 24, 4, 4)
        self.stage, self.fc = nn.Identity(), nn.Linear(64 + 384, 7)

    def forward(self, x):
        maps = self.stage([self.fine(x), {"last": self.coarse(x).permute(0, 2, 3, 1)}])
        return self.fc(torch.cat([maps[0].flatten(1), maps[1]["last"].flatten(1)], 1))


def test_a_layer_may_return_several_maps(digits):
    model = Branches()
    cut = cut_of(model, "stage")
    torch.testing.assert_close(cut.halves(cut.probe), model(cut.probe))
    maps = [model.fine(cut.probe), F.interpolate(model.coarse(cut.probe), 8)]
    torch.testing.assert_close(cut.layout(cut.sample), torch.cat(maps, 1))
    images, defenses = digits.sample(48).pixels, ["laplace(scale=3)"]
    found = audit(model, "stage", images, defenses=defenses, attacks=["linear"], victims=4)
    assert found.errors.tolist() == [[]] * 2
    assert found.mse[1] > 5 * found.mse[0]
    assert found.agreement[0] == 1 > 0.8 > found.agreement[1]


def test_a_projection_is_read_by_neighbours_unless_the_labels_or_the_user_say_otherwise():
    options = {"embed_dim": 8, "depth": 1, "num_heads": 1, "in_chans": 1}
    clip = timm.models.VisionTransformer(16, 8, num_classes=512, **options)
    for name in ("blocks.0", "output"):
        assert cut_of(clip, name).reading.kind == "neighbours"
        assert cut_of(clip, name, classes=512).reading.kind == "top class"
        for word in ("logits", "top-class", "top class"):
            assert cut_of(clip, name, agreement_of=word).reading.kind == "top class"
    assert cut_of(Net(), "conv", agreement_of="embedding").reading.kind == "neighbours"
    both = Net(lambda f, y: [f, y])
    wrapped = cut_of(both, "module.conv", prefix="module.", agreement_of="neighbours")
    assert wrapped.reading == Reading("0", "neighbours")
    assert cut_of(both, "conv", agreement_of="logits").reading == Reading("1", "top class")
    with pytest.raises(InputError, match="Did you mean 'logits'"):
        cut_of(both, "conv", agreement_of="logit")


def with_block():
    block = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.BatchNorm2d(4), nn.Dropout())
    return chain(block=block, flat=nn.Flatten(), fc=nn.Linear(64, 3))


def timed(forward):
    lock, calls = threading.Lock(), []

    @functools.wraps(forward)
    def wrapper(*inputs):
        with lock:
            calls.append(wrapper)
        return forward(*inputs)

    return wrapper


def in_a_script(block):
    scope = {"original": block.forward}
    exec("def forward(x): return original(x)", scope)
    return scope["forward"]


class Timer:
    def __init__(self, forward):
        self.steps = (lambda x: forward(x),)

    def __call__(self, x):
        return self.steps[0](x)


def hooked(block):
    block.register_forward_hook(lambda _, inputs, __: nn.Sequential.forward(block, *inputs))
    return lambda x: x


PATCHES = {
    "closure": lambda block: timed(timed(block.forward)),
    "default": lambda block: lambda x, forward=block.forward: forward(x),
    "global": in_a_script,
    "method": lambda block: (lambda f: MethodType(lambda _, x: f(x), block))(block.forward),
    "partial": lambda block: functools.partial(timed(block.forward)),
    "reentrant": lambda b: functools.partial(checkpoint, timed(b.forward), use_reentrant=True),
    "checkpoint": lambda block: functools.partial(checkpoint, block.forward, use_reentrant=False),
    "weak": lambda block: (lambda r: lambda x: nn.Sequential.forward(r(), x))(weakref.ref(block)),
    "autocast": lambda block: torch.autocast("cpu", enabled=False)(block.forward),
    "object": lambda block: Timer(block.forward),
    "hook": hooked,
    "compiled": lambda block: torch.compile(block.forward, backend="eager"),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patched_forward_runs_the_copy_with_its_weights(digits, patch):
    model, trained, cpu = with_block(), with_block().eval(), torch.device("cpu")
    torch.save(trained.state_dict(), "trained.pt")
    model.block.forward = patch(model.block)
    before = copy.deepcopy(model.state_dict())
    subject = subject_of(frozen_copy(model, "trained.pt", cpu), model, lambda x: x, digits, cpu)
    cut, x = cut_at(subject, "block"), subject.probe.clone().requires_grad_()
    torch.testing.assert_close(cut.halves(x), trained(x))
    slopes = [torch.autograd.grad(f(x).sum(), x) for f in (cut.client, trained.block)]
    torch.testing.assert_close(*slopes)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(layer.training for layer in model.modules())


def test_a_copy_that_still_reaches_the_original_is_refused_before_it_changes_it(digits):
    model = with_block()
    block = model.block
    model.block = type("Wrapper", (nn.Module,), {"forward": lambda _, x: block(x)})()
    model.block.inner = block
    with pytest.raises(InputError, match=r"still uses your model's block\.inner"):
        audit(model, "block", digits.sample(16).pixels)
    assert block[1].num_batches_tracked == 0


@dataclass
class Processor:
    """Like Hugging Face's, it resizes through PIL, rescales whatever it gets, and gives lists."""

    do_rescale: bool = True

    def __call__(self, images, return_tensors=None):
        return UserDict(pixel_values=[self.one(image.numpy()) for image in images])

    def one(self, image):
        scale = 1 if image.dtype == np.uint8 else 255
        picture = Image.fromarray((scale * image).round().astype(np.uint8).transpose(1, 2, 0))
        array = np.array(picture.resize((24, 24), Image.BILINEAR))[4:20, 4:20] / scale
        return (array / (255 if self.do_rescale else 1) - 0.5).transpose(2, 0, 1) / 0.25


def by_torch(x):
    return (F.interpolate(x, 24, mode="bilinear")[..., 4:20, 4:20] - 0.5) / 0.25


STEPS = transforms.Resize(24), transforms.CenterCrop(16), transforms.ToTensor()
PREPROCESSORS = {
    "processor": Processor(),
    "told not to rescale": Processor(do_rescale=False),
    "with a tokenizer": SimpleNamespace(image_processor=Processor()),
    "mapping": lambda x: {"pixel_values": by_torch(x)},
    "lists": lambda x: {"pixel_values": by_torch(x).tolist()},
    "for PIL": transforms.Compose([*STEPS, transforms.Normalize(0.5, 0.25)]),
}


@pytest.mark.parametrize("preprocess", PREPROCESSORS.values(), ids=PREPROCESSORS)
def test_a_processor_gives_the_values_and_the_gradient_of_the_same_steps_in_torch(preprocess):
    x = (torch.randint(256, (2, 3, 12, 12)) / 255).requires_grad_()
    found, wanted = batch_function(preprocess, x.detach())(x), by_torch(x)
    torch.testing.assert_close(found, wanted, atol=0.04, rtol=0)
    slope, true = (torch.autograd.grad(y, x, wanted.detach())[0] for y in (found, wanted))
    assert (slope - true).norm() < 0.05 * true.norm()


def test_an_audit_takes_a_processor(digits):
    model, images = chain(conv=nn.Conv2d(3, 8, 3)), digits.sample(32).pixels
    found = audit(model, "conv", images, preprocess=Processor(), attacks=["linear"], victims=4)
    assert (found["shape"][0], found.errors[0]) == ([8, 14, 14], [])
    assert found.detail[0] > 0.6
