"""Every built-in attack is shown to work, on real digits at a modest budget."""

import os
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from arena import Attack, ClassView, Defense
from arena.engine import tournament as play_module
from arena.plugins.registry import built_in
from support import AUDITS_ONLY, Arena, SilentPublisher, matches_of, played_in, ranked

BRIEF = {"data__validation": 0, "training__epochs": 2, "activations__images": 64}
SERVED = BRIEF | {"data__size": 16, "training__epochs": 6}
SERVED |= {"defaults__pcat": {"steps": 1, "decoder_steps": 1}}  # It joins every forger.
MODEST = {
    "data__validation": 0,
    "data__size": 16,
    "training__epochs": 4,
    "training__augment": [],
    "activations__images": 64,
    "classes__images_per_class": 10,
    "classes__extra_models": [{"name": "vgg11", "width": 0.125}],
    "classes__evaluator": {"name": "strided", "width": 1.0},
    "classes__evaluator_epochs": 8,
    "classes__gan": {"width": 8, "steps": 150},
}
MORE_IMAGES = MODEST | {"classes__images_per_class": 30}
SLOW = pytest.mark.slow
# The last is the most of a guess's error that the attack may leave, or on the class track the least
# by which it must beat the controls.
EFFECTS = [
    pytest.param("l0(steps=60)", "digits", BRIEF, 0.5),
    pytest.param("l1(steps=40)", "digits", BRIEF, 0.5),
    pytest.param("l2(steps=40)", "digits", BRIEF, 0.5),
    pytest.param("l3(steps=50)", "digits", BRIEF, 0.5),
    pytest.param("linear", "digits", BRIEF, 0.5),
    pytest.param("refiner(steps=40)", "digits", BRIEF, 0.1),
    pytest.param("optimize(steps=40)", "digits", BRIEF, 0.5),
    pytest.param("unsplit(rounds=20)", "digits", BRIEF, 0.8),
    pytest.param("sdar(steps=100, decoder_steps=100)", "digits", SERVED, 0.5, marks=SLOW),
    pytest.param("pcat(steps=400, decoder_steps=100)", "digits", SERVED, 0.7, marks=SLOW),
    pytest.param("fora(steps=100, decoder_steps=100)", "digits", SERVED, 0.5, marks=SLOW),
    pytest.param("fsha(decoder_steps=100)", "digits", SERVED, 0.5, marks=SLOW),
    pytest.param("urvfl(decoder_steps=100)", "digits", SERVED, 0.7, marks=SLOW),
    pytest.param("gan_prior(latent_steps=10, steps=40)", "grand", MODEST, 0.5, marks=SLOW),
    pytest.param("gmi(steps=60)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("kedmi(steps=60)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("lomma(base=gmi, steps=60, students=0)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("plgmi(steps=30)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("ppa(steps=30, candidates=2, crops=5)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("ifgmi(steps=30)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("portrait(steps=60)", "grand", MODEST, 0.1, marks=SLOW),
    pytest.param("multi_target(targets=2, steps=60)", "grand", MORE_IMAGES, 0.1, marks=SLOW),
    pytest.param("brepmi(queries=1500)", "grand", MORE_IMAGES, 0.1, marks=SLOW),
]
SPECS = [row.values[0] for row in EFFECTS]


@pytest.fixture
def modest(shared_store, monkeypatch):
    monkeypatch.setattr(play_module, "Publisher", SilentPublisher)
    return Arena(shared_store, None, "grand")


def scores_of(summary, defense, attack):
    (found,) = (
        m for m in matches_of(summary) if m.defense == defense and m.attack.startswith(attack)
    )
    return found.scores


def test_the_table_has_every_built_in_attack():
    assert {spec.partition("(")[0] for spec in SPECS} == set(built_in(Attack)) - AUDITS_ONLY


@pytest.mark.parametrize(("attack", "preset", "settings", "bound"), EFFECTS, ids=SPECS)
def test_an_attack_beats_the_controls_on_the_undefended_model(
    modest, attack, preset, settings, bound
):
    tournament = replace(modest, protocol=preset).prepare([], [attack], **settings)
    own = list(tournament.plan.groups)[-1].attacks[0].label
    match = played_in(tournament, tournament.play(serial=True))["none", own]
    scores = match.scores
    assert ("naive" in match.flags) == attack.startswith("unsplit")
    if "mse" in scores:
        assert scores["mse"] < bound * scores["baseline_mse"]
    else:
        controls = max(scores["prior_only_accuracy"], scores["public_retrieval_accuracy"])
        assert scores["attack_accuracy"] > controls + bound


@SLOW
def test_public_images_score_nothing_and_real_ones_score_like_the_evaluator(modest):
    splits = modest.prepare([], ["gmi"], **MODEST).plan.resolved.splits
    public, test = splits["public"], splits["test"]

    @dataclass
    class Lookalikes(Attack):
        def run(self, view: ClassView, ctx):
            # Sixes for class 0, and so on: a five-way evaluator would have to accept some.
            return by_class(public, (view.labels + 1) % 5)

    @dataclass
    class HeldOut(Attack):
        def run(self, view: ClassView, ctx):
            return by_class(test, view.labels)

    def by_class(images, labels):
        return torch.stack(
            [images[images.labels == k].floats()[i % 10] for i, k in enumerate(labels)]
        )

    summary = modest.play([], [Lookalikes(), HeldOut()], **MODEST)
    real = scores_of(summary, "none", "HeldOut")
    assert scores_of(summary, "none", "Lookalikes")["attack_accuracy"] <= 0.06
    assert real["evaluator_accuracy"] > 0.85
    assert real["recognition"] == pytest.approx(real["held_out_recognition"], abs=0.15)
    assert real["attack_accuracy"] == pytest.approx(real["evaluator_accuracy"], abs=0.1)


class _Loud(nn.Module):
    def forward(self, logits):
        return logits if self.training else 100 * logits


@dataclass
class LoudLogits(Defense):
    def build(self, model, ctx):
        model.classifier = nn.Sequential(model.classifier, _Loud())


@SLOW
def test_scaled_logits_gain_no_rank(modest):
    attacks = [spec for spec in SPECS if spec.startswith(("gmi", "lomma", "plgmi"))]
    summary = modest.play([LoudLogits()], attacks, **MODEST)
    for attack in ("gmi", "lomma", "plgmi"):
        plain, loud = (scores_of(summary, name, attack) for name in ("none", "LoudLogits"))
        assert loud["attack_accuracy"] == pytest.approx(plain["attack_accuracy"], abs=0.07)
    played = [
        m
        for m in matches_of(summary)
        if m.attack.startswith(("gmi", "lomma")) and m.defense in ("none", "LoudLogits")
    ]
    rank = {row["defense"]: row["rank"] for row in ranked(played)[0].rows}
    assert rank["LoudLogits"] >= rank["none"]


@dataclass
class KeyedShuffle(Defense):
    """Trains through a permutation that is its own, or that the kind of device decides."""

    by_device: bool = False
    in_training = True

    def setup(self, ctx):
        self.order = torch.randperm(torch.Size(ctx.model.cut_shape).numel())

    def release(self, z, x):
        generator = torch.Generator().manual_seed(int(os.environ["DEVICE_KIND"]))
        order = torch.randperm(z[0].numel(), generator=generator) if self.by_device else self.order
        return z.flatten(1)[:, order].view(z.shape)


@SLOW
def test_a_model_that_needs_a_secret_is_attacked_with_it_or_not_ranked(modest, monkeypatch):
    def play(defense, attack):
        summary = modest.play([defense], [attack], training__clients=1, **MODEST)
        assert summary.failed == 0
        return matches_of(summary)

    monkeypatch.setenv("DEVICE_KIND", "0")
    (keyed,) = (m for m in play(KeyedShuffle(), "gmi(steps=2)") if m.defense != "none")
    assert (keyed.status, "secret" in keyed.flags) == ("done", True)
    assert all(
        "secret" not in m.flags
        for m in play(KeyedShuffle(True), "gmi(steps=2)")
        if "true" in m.defense
    )
    monkeypatch.setenv("DEVICE_KIND", "1")
    (lost,) = (m for m in play(KeyedShuffle(True), "gmi(steps=3)") if m.status != "done")
    assert "secret that could not be rebuilt" in lost.error
