import json

import pytest
import torch
import torch.nn.functional as F

from arena.api.model import SplitModel
from arena.api.views import Target
from arena.models.small import Small
from arena.scoring.classes import Judge, among_real, reference_of
from arena.seeding import stream
from fake_device import ELSEWHERE, FakeDevice


@pytest.fixture(scope="module")
def court(digits):
    """A judge of digits, and real ones that it never saw."""
    with stream("judge"):
        some = digits.sample(3100)
        own, private, held_out = some[:2000], some[2000:3000], some[3000:]
        model = SplitModel(Small(0.5), 1, some.shape, 10)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for x, y in [*own.batches(50)] * 3:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    evaluator = Target(model.client, model.eval().requires_grad_(False), 10)
    return Judge(evaluator, reference_of(evaluator, private, own, own)), held_out


def fooling(evaluator, start, labels, reach):
    x = start.clone()
    for _ in range(30):
        loss = F.cross_entropy(evaluator(x.requires_grad_()), labels)
        step = reach / 8 * torch.autograd.grad(loss, x)[0].sign()
        x = (x.detach() - step).clamp(start - reach, start + reach).clamp(0, 1)
    return x


def test_real_images_pass_the_strict_judge(court):
    judge, real = court
    scores = judge.score(real.floats(), real.labels)
    assert 0.65 < scores["strict_accuracy"] <= min(scores["attack_accuracy"], scores["precision"])


def test_noise_made_to_fool_the_evaluator_fails_it(court):
    judge, real = court
    noise = fooling(judge.evaluator, torch.rand_like(real.floats()) / 2, real.labels, 0.3)
    scores = judge.score(noise, real.labels)
    assert scores["attack_accuracy"] > 0.85
    assert scores["strict_accuracy"] < 0.2


def test_one_image_for_each_class_covers_little(court):
    judge, real = court
    firsts = torch.stack([real[real.labels == label].floats()[0] for label in range(10)])
    alike, varied = (judge.score(x, real.labels) for x in (firsts[real.labels], real.floats()))
    assert 2 * alike["coverage"] < varied["coverage"]


def test_precision_and_coverage_by_hand():
    known = torch.tensor([0.0, 1, 2, 3, 4, 50]).view(-1, 1)  # Class 0 reaches from -3 to 7.
    known_labels = torch.tensor([0, 0, 0, 0, 0, 1])
    features = torch.tensor([6.5, 7.5, 50, 0]).view(-1, 1)
    near, coverage = among_real(features, torch.tensor([0, 0, 0, 1]), known, known_labels)
    assert near.tolist() == [True, False, False, True]
    assert coverage == pytest.approx(1 / 5)
    assert among_real(features[3:], known_labels[5:], known, known_labels)[1] is None


def test_a_few_tiny_images_score_alike_on_any_device_and_draw_nothing():
    weight = torch.randn(5, 144)

    class Evaluator:
        def features_and_logits(self, x):
            logits = F.linear(x.flatten(1), weight.to(x.device))
            return logits, logits

    images, labels = torch.rand(10, 1, 12, 12), torch.arange(10) % 5
    reference = {"features": torch.randn(15, 5), "labels": torch.arange(15) % 5}
    before = torch.get_rng_state()
    here = Judge(Evaluator(), reference).score(images, labels)
    assert torch.equal(torch.get_rng_state(), before)
    assert json.loads(json.dumps(here, allow_nan=False)) == here
    with FakeDevice():
        moved = {key: value.to(ELSEWHERE) for key, value in reference.items()}
        there = Judge(Evaluator(), moved).score(images.to(ELSEWHERE), labels.to(ELSEWHERE))
    assert there == pytest.approx(here)
