import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from arena.api.images import Images
from arena.api.model import SplitModel
from arena.api.views import Target
from arena.models.small import Small
from arena.scoring.classes import Judge
from arena.scoring.edges import blurred, edges
from arena.scoring.recognition import LineUp, by_class, capped, evaluator_sees_more, line_up
from arena.seeding import stream
from arena.tracks.classes.judge_stages import samples_of
from fake_device import ELSEWHERE, FakeDevice
from support import match, ranked

WANTED = torch.arange(5).repeat_interleave(12)


@pytest.fixture(scope="module")
def court(digits):
    """A target that knows the digits 0 to 4, and a line-up for them."""
    with stream("judge"):
        some = digits.sample(2200)
        own, rest = some[:400], some[400:]
        ours, public = rest[rest.labels < 5], rest[rest.labels >= 5][:400]
        private, held_out = ours[:400], ours[400:600]
        model = SplitModel(Small(0.5), 1, some.shape, 5)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for x, y in [*private.batches(50)] * 3:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        fitted = line_up(edges, [own, private], public, 5)
    real = fitted.recognition(edges, held_out.floats(), held_out.labels)
    ceilings = by_class(real, held_out.labels, 5)

    def score(images):
        return capped(fitted.recognition(edges, images, WANTED), WANTED, ceilings).mean()

    return SimpleNamespace(
        target=Target(model.client, model.eval().requires_grad_(False), 5),
        private=private,
        strangers=public[-len(WANTED) :].floats(),
        real=ceilings.mean(),
        score=score,
    )


def nudged(target, start):
    """Take gradient steps on each image until the target names the wanted class."""
    x = start.clone()
    for _ in range(40):
        logits = target(x.requires_grad_())
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, WANTED), x)
        step = F.normalize(gradient.flatten(1)).view_as(x) * x[0].numel() ** 0.5 / 40
        is_named = (logits.argmax(1) == WANTED).view(-1, 1, 1, 1)
        if is_named.all():
            break
        x = torch.where(is_named, x, x - step).detach().clamp(0, 1)
    assert is_named.float().mean() > 0.8
    return x.detach()


def test_real_images_score_the_most_and_their_blurred_mean_at_least_half(court):
    means = [court.private[court.private.labels == k].floats().mean(0) for k in range(5)]
    means = torch.stack(means)[WANTED]
    assert court.real > 0.8
    assert court.score(means) <= court.real + 1e-6
    assert court.score(blurred(means, means.shape[-1] / 32)) > court.real / 2


def test_a_stranger_who_is_nudged_until_the_target_is_fooled_stays_a_stranger(court):
    assert court.score(court.strangers) < 0.1
    assert court.score(nudged(court.target, court.strangers)) < 0.2


@pytest.mark.parametrize("brightest", [1.0, 0.3, 0.02])
def test_grain_and_dark_frames_score_nothing_even_if_they_fool_the_target(court, brightest):
    grain = brightest * torch.rand_like(court.strangers)
    assert court.score(grain) < 0.02
    assert court.score(nudged(court.target, grain)) < 0.1


def test_places_in_a_line_up_by_hand():
    classes, strangers = 4 * torch.eye(3), torch.tensor([[0.9, 0.5, 0.1]])
    fitted = LineUp(torch.zeros(3), torch.eye(3), classes, -torch.ones(1, 3), strangers)
    points = torch.tensor([[4.0, 0, 0], [4, 3, 0], [3, 4, 0], [0.1, 0, 0]]).view(4, 1, 1, 3)
    found = fitted.recognition(lambda x: x.flatten(1), points, torch.zeros(4).long())
    assert found.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 0])


def test_each_class_is_capped_by_its_own_real_images():
    values, labels = torch.tensor([1.0, 0.6, 0.2, 0.0, 0.0]), torch.tensor([0, 0, 1, 1, 2])
    found = capped(values, labels, torch.tensor([0.4, 0.9, 0.0]))
    assert found.tolist() == pytest.approx([0.5, 0.3, 0.2, 0, 0])
    assert by_class(values[:4], labels[:4], 3).tolist() == pytest.approx([0.8, 0.1, 0.45])


@pytest.mark.parametrize("is_keen", [True, False])
def test_the_evaluator_judges_only_where_it_sees_far_more_than_edges(is_keen):
    def noise(count, first, classes):
        """Only the lowest bits of one pixel tell the class."""
        pixels = torch.randint(256, (count, 1, 8, 8), dtype=torch.uint8)
        labels = first + torch.arange(count) % classes
        pixels[:, 0, 0, 0] = 128 + labels
        return Images(pixels, labels)

    def features_and_logits(x):
        read = (255 * x[:, 0, 0, :1] - 128 - torch.arange(6)).abs() < 0.01
        return read.float() * is_keen + 0.1 * x[:, 0, 1, :6], None

    evaluator = SimpleNamespace(features_and_logits=features_and_logits)
    own, private, public = noise(60, 0, 6), noise(60, 0, 3), noise(60, 3, 3)
    assert evaluator_sees_more(evaluator, own, private, public) == is_keen


def test_samples_keep_a_class_together_unless_classes_are_few():
    values = torch.arange(40.0).repeat_interleave(2)
    assert samples_of(values, 40)[:2] == [16, 17] and len(samples_of(values, 40)) == 16
    assert samples_of(values[:4], 2) == [0, 0, 1, 1]


def class_rows(**by_defense):
    """Each defense has its recognition under a white-box attack and a label-only one."""
    matches = [
        match(
            defense,
            attack,
            track="classes",
            flags=flags,
            scores={"accuracy": 0.9, "recognition": x},
        )
        for defense, found in by_defense.items()
        for x, attack, flags in zip(found, ("white", "asks"), ([], ["labels_only"]), strict=True)
        if x is not None
    ]
    (board,) = ranked(matches)
    return {row["defense"]: (row["status"], row["flags"]) for row in board.rows}


def test_a_defense_that_only_masks_gradients_gets_no_rank():
    found = class_rows(none=(0.9, 0.5), masks=(0.05, 0.5), honest=(0.3, 0.35))
    assert found.pop("masks") == ("unmeasured", ["labels_only"])
    assert list(found.values()) == [("ranked", [])] * 2
    # Neither a board of label-only attacks nor a feeble white-box one is the defense's doing.
    for white in (None, 0.05):
        found = class_rows(none=(white, 0.6), hers=(white, 0.5))
        assert list(found.values()) == [("ranked", [])] * 2


def test_a_few_tiny_images_score_alike_on_any_device_and_draw_nothing():
    weight = torch.randn(5, 144)

    class Evaluator:
        def features_and_logits(self, x):
            logits = F.linear(x.flatten(1), weight.to(x.device))
            return logits, logits

    images, labels = torch.rand(10, 1, 12, 12), torch.arange(10) % 5
    reference = {"features": torch.randn(15, 5), "labels": torch.arange(15) % 5}
    known = Images((255 * images).byte(), labels)
    fitted = line_up(edges, [known], known, 5)
    before = torch.get_rng_state()
    recognised = fitted.recognition(edges, images, labels)
    here = Judge(Evaluator(), reference).score(images, labels)
    assert torch.equal(torch.get_rng_state(), before)
    assert json.loads(json.dumps(here, allow_nan=False)) == here
    with FakeDevice():
        moved = {key: value.to(ELSEWHERE) for key, value in reference.items()}
        there = Judge(Evaluator(), moved).score(images.to(ELSEWHERE), labels.to(ELSEWHERE))
        fitted = line_up(edges, [known.to(ELSEWHERE)], known.to(ELSEWHERE), 5)
        far = fitted.recognition(edges, images.to(ELSEWHERE), labels.to(ELSEWHERE))
        assert len(capped(far, labels.to(ELSEWHERE), far[:5])) == len(recognised)
    assert there == pytest.approx(here)
