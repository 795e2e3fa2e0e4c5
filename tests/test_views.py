"""Each view holds what its threat model grants, and no more."""

from dataclasses import dataclass, fields

import pytest
import torch
from torch import nn

from arena import (
    ArchitectureView,
    Attack,
    Defense,
    InputError,
    LabelView,
    Preparation,
    audit,
)
from arena.engine.stages.stage import StageInputs
from support import last_planned_group, last_release, matches_of, rows


@dataclass
class Asker(Attack):
    asks: int = 1
    queries = 3

    def run(self, view: LabelView, ctx):
        answers = view.classify(view.public[: self.asks])
        assert answers.dtype == torch.long and answers.shape == (self.asks,)
        assert not any(isinstance(getattr(view, f.name), nn.Module) for f in fields(view))
        return view.public[: len(view.labels)]


def test_queries_stop_at_the_budget(arena):
    within, over = sorted(matches_of(arena.play([], [Asker(30), Asker(31)])), key=str)
    assert (within.status, "labels_only" in within.flags) == ("done", True)
    assert over.status == "failed"
    assert "budget of 30 queries" in over.error


@dataclass
class SecretOffset(Defense):
    def fit(self, client, data):
        self.offset = 3 * torch.randn_like(client(data[:1].floats()))

    def release(self, z, x):
        return z + self.offset


@dataclass
class LazyOffset(Defense):
    def release(self, z, x):
        return z + vars(self).setdefault("offset", 3 * torch.randn_like(z[:1]))


@pytest.mark.parametrize("defense", [SecretOffset, LazyOffset])
def test_queries_pass_through_the_very_copy_whose_accuracy_is_shown(arena, defense):
    tournament = arena.prepare([defense()], ["brepmi"], training__epochs=6)
    board = rows(tournament.play(serial=True), "classes")
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    view, _ = tournament.plan.planned_matches[-1].stage.attempt.attackers_view(inputs)
    test = inputs.images("test")
    right = (view.classify(test.floats()) == test.labels).double().mean()
    assert right == board[defense.__name__]["accuracy"] < board["none"]["accuracy"]
    release = last_planned_group(tournament).release
    again = release.victim(inputs).send(release.victims(inputs).floats())
    torch.testing.assert_close(again, inputs.tensors(release)["activations"])
    assert "bypassed" not in board[defense.__name__]["flags"]


@dataclass
class LearntOffset(Defense):
    in_training = True

    def setup(self, ctx):
        self.offset = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.SGD([self.offset], 0.01)

    def update(self, x, z):
        self.optimizer.zero_grad()
        (self.offset - 1).square().backward()
        self.optimizer.step()

    def release(self, z, x):
        return z + self.offset.detach()


def test_a_release_that_learns_can_be_copied_for_the_class_track(arena):
    assert rows(arena.play([LearntOffset()], ["gmi"]), "classes")["LearntOffset"]["attack"]


def test_a_clone_has_the_defended_architecture_and_none_of_its_weights(arena, monkeypatch):
    seen = []

    def spy(self, view: ArchitectureView, ctx):
        seen.append(view)
        return torch.zeros(len(view.activations), *view.image_shape)

    monkeypatch.setattr("arena.attacks.unsplit.UnSplit.run", spy)
    # At this rate, the initial weights would be recognised too.
    settings = {"training__lr": 1e-9, "model__cut": 2}
    release, inputs = last_release(arena, "bottleneck", **settings)
    assert arena.play(["bottleneck"], ["unsplit"], **settings).failed == 0
    real = release.victim(inputs).model.client.state_dict()
    (clone,) = (c for c in (v.clone.state_dict() for v in seen) if c.keys() == real.keys())
    telling = [n for n in real if real[n].ndim > 1 or n.endswith("running_mean")]
    assert len(telling) == 7
    assert not any(torch.allclose(clone[name], real[name], atol=1e-4) for name in telling)


def test_one_public_gan_serves_both_tracks(arena):
    assert arena.to_run(["mid"], ["gan_prior", "gmi", "brepmi"]).count("public GAN") == 1


def test_a_label_only_attack_cannot_get_weights_through_a_preparation(arena):
    @dataclass
    class Smuggler(Asker):
        def needs(self):
            return {"weights": Preparation()}

    with pytest.raises(InputError, match="sees the whole model"):
        arena.prepare([], [Smuggler()])


@pytest.mark.parametrize("attack", ["gan_prior", "unsplit", "brepmi"])
def test_an_audit_refuses_views_that_it_lacks(attack):
    with pytest.raises(InputError, match=r"which an audit lacks|needs --cut weights"):
        audit(nn.Sequential(nn.ReLU()), "0", "no images are read", attacks=[attack])
