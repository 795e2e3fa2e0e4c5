import copy
import math
from dataclasses import replace

import pytest
import torch

from arena import Context, Images, InputError, LabelView
from arena.attacks import brepmi, kedmi, plgmi
from arena.attacks.lomma import Lomma, logit_loss
from arena.attacks.multi_target import MultiTarget
from arena.attacks.portrait import Portrait
from arena.engine.stages.stage import StageInputs
from arena.scoring.classes import Judge, reference_of
from arena.toolkit import Discriminator, Generator, Prior, cross_entropy_loss, search_points
from arena.toolkit.gan import critic_loss
from arena.training.deployment import label_oracle
from support import matches_of, rows

CLASS_ATTACKS = ["gmi", "kedmi", "multi_target", "lomma"]
CLASS_ATTACKS += ["plgmi", "brepmi", "ppa", "ifgmi", "portrait"]


class Transparent:
    """A classifier whose features and logits are the image's pixels."""

    def features_and_logits(self, x):
        return x.flatten(1), x.flatten(1)

    def __call__(self, x):
        return x.flatten(1)


def test_kedmi_losses_by_hand():
    real, fake = torch.tensor([[3.0, 1.0]]).log(), torch.tensor([[0.5, 0.5]]).log()
    supervised = -0.5 * math.log(0.75) - 0.5 * math.log(0.25)
    unsupervised = -math.log(4 / 5) - math.log(1 - 1 / 2)
    loss = kedmi.discriminator_loss(real, fake, torch.tensor([[0.5, 0.5]]))
    assert loss.item() == pytest.approx(supervised + 0.5 * unsupervised)
    matching = kedmi.feature_matching(
        torch.tensor([[0.0, 4.0], [2.0, 0.0]]), torch.tensor([[2.0, -1]])
    )
    assert matching.item() == pytest.approx(2)
    assert kedmi.mean_entropy(torch.zeros(3, 4)).item() == pytest.approx(math.log(4))


def test_soft_labels_average_probabilities_not_logits():
    targets = [lambda x, p=p: torch.tensor([p]).log() for p in ([0.9, 0.1], [0.5, 0.5])]
    torch.testing.assert_close(
        kedmi.soft_labels(targets, torch.zeros(1, 1, 1, 1))[0], torch.tensor([0.7, 0.3])
    )


def test_wgan_loss_by_hand():
    def critic(x):
        return x.flatten(1) @ torch.tensor([[3.0], [4.0]])

    real, fake = torch.ones(2, 1, 1, 2), torch.zeros(2, 1, 1, 2)
    assert critic_loss(critic, real, fake).item() == pytest.approx(0 - 7 + 10 * (5 - 1) ** 2)


def test_identity_losses_by_hand():
    x, label = torch.tensor([3.0, 1.0]).view(1, 1, 1, 2), torch.tensor([0])
    assert cross_entropy_loss([Transparent()])(x.log(), label).item() == pytest.approx(
        -math.log(0.75)
    )
    public = torch.tensor([[0.0, 0.0], [2.0, 2.0]]).view(2, 1, 1, 2)  # Mean 1 and variance 1.
    loss = logit_loss(Transparent(), [lambda x: torch.tensor([[5.0, 0.0]])], public, 0.5)
    assert loss(x, label).item() == pytest.approx(-(3 + 5) / 2 + 0.5 * (4 + 0) / 2)


def test_plgmi_by_hand():
    logits = torch.tensor([[3.0, 1.0, 2.0], [0.0, 5.0, 1.0], [9.0, 9.0, 9.0]])
    assert plgmi.margin_loss(logits, torch.tensor([0, 2, 1])).tolist() == [-1, 4, 0]
    assert plgmi.pseudo_labelled(logits, 1).tolist() == [[0], [1], [2]]
    assert plgmi.hinge_loss(torch.tensor([2.0, 0.0]), torch.tensor([-3.0, 1.0])) == 0.5 + 1


def test_brepmi_steps_away_from_the_misses_by_hand():
    directions = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).expand(2, 2, 2)
    missed = torch.tensor([[True, False], [True, True]])
    step = brepmi.repulsion(directions, missed, torch.tensor([3.0, 30.0]))
    assert step.tolist() == [[-0.5, 0], [-1.5, -1.5]]


def test_brepmi_walks_deep_into_a_class_within_its_budget():
    def predict(x):  # Class 2 is never the answer.
        return torch.stack([x[:, 0, 0, 0], -x[:, 0, 0, 0], x[:, 0, 0, 0] - 1], 1)

    def depths(queries):
        labels = torch.tensor([0, 1] * 10 + [2])
        prior = Prior(generate=lambda z: z.view(-1, 1, 1, 50), realism=None, latent_size=50)
        classify = label_oracle(predict, queries * len(labels))
        view = LabelView(labels=labels, classify=classify, public=None, prior=prior)
        found = brepmi.BrepMi(queries).run(view, Context())[:20, 0, 0, 0]
        return found * (1 - 2 * labels[:20])

    assert 0 < depths(10).min() < 0.3
    assert depths(6000).min() > 1.2


def test_copies_of_one_target_give_the_single_target_losses():
    x, labels, one = torch.randn(6, 1, 1, 4), torch.arange(6) % 4, Transparent()
    torch.testing.assert_close(*(cross_entropy_loss([one] * n)(x, labels) for n in (1, 3)))
    torch.testing.assert_close(*(kedmi.soft_labels([one] * n, x) for n in (1, 3)))


def test_a_latent_moves_alike_alone_and_among_sixty():
    prior = Prior(generate=lambda z: z, realism=lambda x: -x.square().sum(1), latent_size=64)
    found = []
    for count in (1, 60):
        torch.manual_seed(0)
        loss = cross_entropy_loss([lambda x: x])
        found.append(search_points(prior, loss, torch.arange(count), 3, Context())[0])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (1, 64, 64), (3, 64, 64), (2, 7, 40)])
def test_gans_fit_the_images(shape):
    images = Generator(shape, 4).sample(3)
    assert images.shape == (3, *shape)
    assert Discriminator(shape, 4, 5)(images).shape == (3, 5)


def view_of(arena, attack):
    tournament = arena.prepare([], [attack])
    assert tournament.play(serial=True).failed == 0
    stage = tournament.plan.planned_matches[-1].stage.attempt
    return stage.view(StageInputs(tournament.plan.resolved.splits, tournament.output.results))[0]


def attack_directly(attack, view):
    torch.manual_seed(0)
    prepared = {name: need.run(view, Context()) for name, need in attack.needs().items()}
    return attack.run(view, Context(prepared=prepared))


def test_multi_target_with_one_model_is_kedmi_and_another_model_counts(arena):
    view = view_of(arena, "multi_target")
    first, second = view.targets

    def found(attack, *targets):
        return attack_directly(attack, replace(view, targets=targets))

    single = found(kedmi.KedMi(steps=3), first)
    assert torch.equal(found(MultiTarget(1, steps=3), first), single)
    copies, unlike = (
        (found(MultiTarget(2, steps=3), first, other) - single).abs().mean()
        for other in (first, second)
    )
    assert unlike > 100 * copies


@pytest.mark.parametrize(
    "attack",
    [kedmi.KedMi(steps=3, entropy_under="target"), Lomma(steps=3, distill_steps=2), Portrait(2)],
)
def test_an_attack_leaves_the_target_and_the_prior_as_they_were(arena, attack):
    view = view_of(arena, "gmi")
    both = torch.nn.ModuleList([view.targets[0], view.prior.generate])
    before = copy.deepcopy(both.state_dict())
    attack_directly(attack, view)
    assert any("running_mean" in name for name in before)
    torch.testing.assert_close(both.state_dict(), before, atol=0, rtol=0)
    assert not any(layer._forward_hooks or layer.training for layer in both[0].model.modules())


def test_a_new_target_retrains_kedmis_gan_but_not_the_public_one(arena):
    arena.play([], ["gmi", "kedmi"])
    stages = arena.to_run(["mid"], ["gmi", "kedmi"])
    assert "gan for kedmi against mid" in stages
    assert not {"public GAN", "train the evaluator", "train none"} & set(stages)


def test_a_release_only_defense_reuses_the_undefended_result(arena):
    arena.play([], ["kedmi"])
    assert arena.to_run(["laplace"], ["kedmi"]) == ["release laplace"]
    board = rows(arena.play(["laplace"], ["kedmi"]), "classes")
    assert board["laplace"]["knn_squared_distance"] == board["none"]["knn_squared_distance"]
    assert "bypassed" in board["laplace"]["flags"]


def test_each_model_is_trained_once_for_both_tracks(arena):
    stages = arena.to_run(["mid"], ["l0", *CLASS_ATTACKS])
    assert [s for s in stages if s.startswith("train mid")] == [
        "train mid",
        "train mid on strided(width=0.25)",
    ]


def test_the_ablation_is_one_sweep(arena):
    sweep = "kedmi(soft_labels=[true, false], entropy=[true, false], distributional=[true, false])"
    summary = arena.play([], [sweep])
    assert len({m.scores["knn_squared_distance"] for m in matches_of(summary)}) == 6


def test_three_private_classes_at_28_pixels_run_through_every_attack(arena):
    summary = arena.play([], CLASS_ATTACKS, data__size=28, classes__private=["2", "7", 4])
    assert summary.played.info.class_names == ["2", "7", "4"]
    assert [m.scores["images"] for m in matches_of(summary)] == [6] * len(CLASS_ATTACKS)


@pytest.mark.parametrize(
    ("attack", "settings", "message"),
    [
        ("multi_target(targets=3)", {}, "needs 3 targets, and the protocol defines 2"),
        ("gmi", {"classes__private": None}, "needs public images"),
        ("gan_prior", {"classes__private": None}, "needs public images"),
        ("brepmi", {"classes__private": None}, "needs public images"),
        ("gmi", {"classes__public": [4, 5]}, "both private and public: 4"),
        (
            "gmi",
            {"classes__public_data": "digits", "data__size": 16},
            "both private and public: 0, 1",
        ),
        ("gmi", {"classes__evaluator": {"name": "small"}}, "has a target's architecture"),
        ("gmi", {"classes__attacked": 6}, "Only 5 classes"),
        # Every target is trained on the protocol's labels; none can be given others.
        ("gmi", {"classes__extra_models": [{"name": "strided", "classes": 3}]}, "'classes'"),
    ],
)
def test_impossible_class_tracks_are_refused_before_any_work(arena, attack, settings, message):
    with pytest.raises(InputError, match=message):
        arena.play([], [attack], **settings)
    assert not (arena.out / "store").exists()


def test_judging_counts_successes_and_attributes():
    def images(rows, labels, marks):
        pixels = 255 * torch.tensor(rows, dtype=torch.uint8).view(len(rows), 1, 1, -1)
        return Images(pixels, torch.tensor(labels), torch.tensor(marks).view(-1, 1).bool())

    private = images([[1, 0]] * 3 + [[0, 1]] * 3, [0] * 3 + [1] * 3, [1, 1, 0, 0, 0, 0])
    own = images([[1, 0], [0, 1]], [0, 1], [1, 0])
    judge = Judge(Transparent(), reference_of(Transparent(), private, own, own))
    wanted = torch.tensor([0, 1] * 15)
    right, wrong = (judge.score(own[labels].floats(), wanted) for labels in (wanted, 1 - wanted))
    assert (right["attack_accuracy"], right["attribute_accuracy"]) == (1, 1)
    assert (wrong["attack_accuracy"], wrong["attribute_accuracy"]) == (0, 0)
    assert right["attribute_majority_rate"] == 0.5
    assert right["fid"] == pytest.approx(0, abs=0.01)
    assert wrong["fid"] is None
    assert right["top5_accuracy"] is None


def test_top_five_is_scored_among_many_classes():
    logits = torch.arange(30.0).view(1, 1, 1, 30).expand(2, -1, -1, -1)
    known = {"features": torch.zeros(2, 30), "labels": torch.tensor([25, 24])}
    assert Judge(Transparent(), known).score(logits, known["labels"])["top5_accuracy"] == 0.5
