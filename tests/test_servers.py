"""Servers that watch the training or forge its gradients, and the detectors of the latter."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import torch
from sklearn.neighbors import LocalOutlierFactor

from arena import Attack, Defense, Forger, ForgeView, InputError, Turn, Watcher, WatchView, results
from arena.attacks.fora import mmd
from arena.cli.main import main
from arena.defenses.splitout import outlier_factor
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.stage import StageInputs
from arena.engine.stages.training import Train
from arena.leaderboards.pages.report import Report
from arena.leaderboards.tables.wording import notes
from arena.ranking.boards import boards_of
from arena.toolkit.stand_in import as_positives
from support import last_planned_group, matches_of, rows, trained

SEEN = {}
PRIVATE = {"activations__victims": "private"}
DIGITS = {"data__validation": 0, "data__size": 16, "activations__images": 64}


@dataclass
class Meddler(Watcher):
    """Does all that it can to disturb the training."""

    def begin(self, view, ctx):
        self.server = view.server
        SEEN["clone"] = [weight.detach().clone() for weight in view.clone.parameters()]
        SEEN["turns"] = 0

    def watch(self, turn):
        self.server(turn.z.requires_grad_()).sum().backward()
        turn.z.detach().normal_()
        turn.y.zero_()
        SEEN["turns"] += 1

    def run(self, view: WatchView, ctx):
        SEEN["activations"], SEEN["logits"] = view.activations, view.server(view.activations)
        return view.auxiliary[: len(view.activations)]


@dataclass
class Constant(Forger):
    value: float = 0.0

    def forge(self, turn):
        return torch.full_like(turn.z, self.value)

    def run(self, view: ForgeView, ctx):
        SEEN[self.value] = view.activations
        return view.auxiliary[: len(view.activations)]


@dataclass
class Nervous(Defense):
    """Stops at the third gradient that is the same everywhere, or at any third."""

    always: bool = False

    def setup(self, ctx):
        self.count = 0

    def judge_gradient(self, reply):
        self.count += self.always or len(reply.gradient.unique()) == 1
        return "stop" if self.count == 3 else "step"


@pytest.mark.parametrize("defense", ["none", "ressfl", "disco+dropout(p=0, in_training=true)"])
def test_a_watcher_leaves_the_model_bit_for_bit_and_has_none_of_its_weights(arena, defense):
    tournament = arena.prepare([defense], [Meddler()], **PRIVATE, training__augment=["crop"])
    assert tournament.play(serial=True).failed == 0
    planned_group = last_planned_group(tournament)
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    planned_group.planned_matches[0].stage.attempt.run(inputs)
    honest = inputs.tensors(planned_group.release)["activations"]
    assert torch.equal(SEEN["activations"], honest)
    model = planned_group.release.victim(inputs).model
    assert torch.equal(SEEN["logits"], model.finish(honest)[1])
    first = planned_group.release.train.blueprint.build(
        planned_group.release.parts, inputs.images("test"), 5, "cpu"
    )
    for real in (model, first[0]):
        assert not torch.allclose(SEEN["clone"][0], next(real.client.parameters()), atol=0.05)
    assert SEEN["turns"] == 8
    held = inputs.tensors(planned_group.planned_matches[0].stage.attempt)
    assert (set(held), held["loops"]) == ({"reconstructions", "rehearsed", "loops"}, {})


def test_a_replay_that_rounds_otherwise_is_attacked_as_it_came_out(arena, monkeypatch):
    tournament = arena.prepare([], [Meddler()], **PRIVATE)
    assert tournament.play(serial=True).failed == 0
    planned_group = last_planned_group(tournament)
    inputs = StageInputs(tournament.plan.resolved.splits, tournament.output.results)
    play, models = Train.play, []

    def drifting(self, federation, inputs):
        models.append(federation.clients[0].model)
        federation.phase = replace(federation.phase, client_lr=0.1)
        return play(self, federation, inputs)

    monkeypatch.setattr(Train, "play", drifting)
    planned_group.planned_matches[0].stage.attempt.run(inputs)
    own = models[0].eval().client(planned_group.release.victims(inputs).floats())
    assert torch.equal(SEEN["activations"], own)
    assert not torch.allclose(own, inputs.tensors(planned_group.release)["activations"])


def test_no_view_has_a_field_for_the_client_or_its_images(arena):
    shared = {"activations", "labels", "auxiliary", "auxiliary_labels", "classes", "clone"}
    assert {field.name for field in fields(ForgeView)} == shared
    assert {field.name for field in fields(WatchView)} == shared | {"server"}
    assert {field.name for field in fields(Turn)} == {"z", "y", "client", "progress"}

    @dataclass
    class Plain(Attack):
        def run(self, view: WatchView, ctx): ...

    with pytest.raises(InputError, match=r"must subclass arena\.Watcher"):
        arena.prepare([], [Plain()])


def test_the_client_descends_exactly_what_the_forger_returns(arena):
    class Bias(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.bias.expand(len(x), 1)

    @dataclass
    class OneWeight(Defense):
        def build(self, model, ctx):
            model.client = torch.nn.Sequential(model.client[0], Bias())
            model.server = torch.nn.Linear(1, model.classifier.in_features)

    one_step = {"epochs": 1, "clients": 1, "batch_size": 999, "weight_decay": 0.0, "lr": 0.5}
    one_step["schedule"] = "constant"
    tournament = arena.prepare([OneWeight()], [Constant(), Constant(0.01)], training=one_step)
    splits = tournament.plan.resolved.splits
    planned_group = last_planned_group(tournament)
    execute(planned_group.release.train, splits, tournament.output.results, Request())
    for planned_match in planned_group.planned_matches:
        planned_match.stage.attempt.run(StageInputs(splits, tournament.output.results))
    assert SEEN[0.0].unique().tolist() == [0]
    assert SEEN[0.01].unique().tolist() == pytest.approx([-0.5 * 0.01 * len(splits["private"])])


def test_what_cannot_act_is_bypassed_and_ties_with_no_defense(arena):
    defenses = ["laplace(scale=9)", "label_smoothing", "mid", "scrutinizer(threshold=0)", "nopeek"]
    summary = arena.play(defenses, ["pcat", "fsha", "linear"], accuracy_budget=100)
    assert summary.failed == 0
    for track, bypassed in (
        ("activations", {"scrutinizer(threshold=0.0)"}),
        ("watched", {"laplace(scale=9.0)", "scrutinizer(threshold=0.0)"}),
        ("forged", {"laplace(scale=9.0)", "label_smoothing", "mid"}),
    ):
        own = {match.defense: match for match in matches_of(summary) if match.track == track}
        assert {name for name, match in own.items() if "bypassed" in match.flags} == bypassed
        assert {own[name].scores["mse"] for name in bypassed} == {own["none"].scores["mse"]}
        assert own["nopeek"].scores["mse"] != own["none"].scores["mse"]
        for name, row in rows(summary, track).items():
            assert row["accuracy"] == rows(summary)[name]["accuracy"]
    images = results(arena.out).reconstructions("nopeek", track="forged")
    error = ((images["originals"] - images["reconstructions"]) ** 2).mean()
    assert error == pytest.approx(rows(summary, "forged")["nopeek"]["mse"], rel=1e-4)


def test_an_alarm_stops_the_training_and_a_false_one_has_its_price(arena, capsysbinary):
    attacks = [Constant(), "fsha", "pcat"]
    summary = arena.play([Nervous(), Nervous(always=True)], attacks, training__epochs=3)
    board = rows(summary, "forged")
    alarms = ("caught", "alarm_step", "false_alarms")
    assert [board["Nervous"][name] for name in alarms] == [0.5, 5, 0]
    assert [board["Nervous(always=true)"][name] for name in alarms] == [1, 5, 1]
    assert [board["none"][name] for name in alarms] == [None] * 3
    (caught,) = (m for m in matches_of(summary) if (m.defense, m.attack) == ("Nervous", "Constant"))
    assert board["Nervous"]["mse_at_alarm"] == caught.scores["mse"]
    assert board["Nervous"]["accuracy"] == board["none"]["accuracy"]
    stopped = next(m for m in matches_of(summary) if m.defense == "Nervous(always=true)")
    assert (
        len(summary.played.output.results.stage_result(stopped.stages[1]).values["curves"]["loss"])
        == 2
    )
    boards = boards_of(summary.played)
    assert any("accuracy means little" in note for note in notes(boards[-1]))
    assert b"caught 50.0%" in Report(boards).files()["report.html"]

    arena.play(["laplace"], data__size=8)
    arena.play([], attacks, training__epochs=3)
    capsysbinary.readouterr()
    assert main(["board", "--threats", "--format", "json", "--out", str(arena.out)]) == 0
    table = {row["Defense"]: row for row in json.loads(capsysbinary.readouterr().out)}
    assert table["laplace"]["watched: Aligned MSE ↑"] == "not played"
    assert table["laplace"]["in use: Aligned MSE ↑"].startswith("0.")


def test_what_a_watcher_recovers_counts_against_forgers_and_in_training(arena):
    @dataclass
    class Lucky(Watcher):
        def watch(self, turn): ...

        def run(self, view: WatchView, ctx):
            return SEEN["private"]

    tournament = arena.prepare(
        [Nervous(True)], [Lucky(), Constant(), "linear"], activations__epochs=None
    )
    SEEN["private"] = tournament.plan.resolved.splits["private"][:12].floats()
    summary = tournament.play(serial=True)
    for track in ("watched", "forged", "training"):
        assert {(r["attack"], r["mse"]) for r in rows(summary, track).values()} == {("Lucky", 0)}
    assert rows(summary)["none"]["attack"] == "linear"
    groups = arena.prepare([], [Constant()]).plan.groups
    assert {g.track.name: g.attacks[0].label for g in groups} == {
        "watched": "pcat",
        "forged": "Constant",
    }


@dataclass
class LateSecret(Defense):
    """At its second step it draws one key for `release`, and one for a layer."""

    in_training = True
    key = None

    def build(self, model, ctx):
        model.client.append(torch.nn.Identity())

    def setup(self, ctx):
        self.model, self.steps = ctx.model, 0

    def loss(self, step):
        self.steps += 1
        if self.steps == 2:
            self.key = torch.randperm(step.z[0].numel()).tolist()
            self.model.client[-1].key = torch.rand(3)
            SEEN["keys"].append((self.key, self.model.client[-1].key))
        return 0.0

    def release(self, z, x):
        return z if self.key is None else z.flatten(1)[:, self.key].view_as(z)


def test_a_secret_made_during_training_reaches_the_clone_and_no_weight_does(arena):
    @dataclass
    class Keeper(Watcher):
        def watch(self, turn): ...

        def run(self, view: WatchView, ctx):
            SEEN["own"] = view.clone
            return view.auxiliary[: len(view.activations)]

    SEEN["keys"] = []
    (stage,) = trained(arena, LateSecret(), training__clients=1)
    assert arena.play([LateSecret()], [Keeper()], training__clients=1).failed == 0
    key, layers_key = SEEN["keys"][-1]
    assert SEEN["own"].parts[0].key == key
    assert torch.equal(SEEN["own"].client[-1].key, layers_key)
    victims = stage.tensors["final"]["weights"]["client.1.0.weight"]
    assert not torch.allclose(next(SEEN["own"].parameters()), victims, atol=0.05)


def test_a_bad_gradient_or_judgement_names_its_line(arena):
    @dataclass
    class Vague(Defense):
        def judge_gradient(self, reply):
            return True

    summary = arena.play([Vague()], [Constant(float("inf"))])
    board = rows(summary, "forged")
    assert "forge() must return finite values" in board["none"]["reason"]
    assert f"{Path(__file__).name}:" in board["Vague"]["reason"]
    assert 'return "step", "skip" or "stop"' in board["Vague"]["reason"]


def test_the_outlier_factor_and_the_discrepancy_are_the_textbook_ones():
    known, points = (
        torch.randn(12, 5).double(),
        torch.randn(6, 5).double() * torch.arange(6)[:, None],
    )
    theirs = -LocalOutlierFactor(11, novelty=True).fit(known).score_samples(points)
    assert [float(outlier_factor(p, known)) for p in points] == pytest.approx(theirs.tolist())
    a, b = torch.randn(2, 400, 3)
    assert abs(mmd(a, b)) < 0.05 < 0.5 < mmd(a + 2, b)


@pytest.mark.parametrize("change", [{"precision": "bfloat16"}, {"fused": True}])
def test_the_fast_path_trains_what_the_plain_one_does(arena, change):
    def learnt(**training):
        (stage,) = trained(arena, "nopeek+laplace(scale=0.1, in_training=true)", training=training)
        weights = stage.tensors["final"]["weights"]
        assert {w.dtype for w in weights.values() if w.is_floating_point()} == {torch.float32}
        return weights["classifier.weight"], stage.values["curves"]["loss"]

    (plain, losses), (fast, own_losses) = learnt(), learnt(**change)
    moved = (plain - learnt(lr=1e-9)[0]).norm()
    assert (fast - plain).norm() < (1e-3 if "fused" in change else 0.3) * moved
    assert own_losses == pytest.approx(losses, rel=0.05)
    assert "fused" in change or not torch.equal(fast, plain)


def test_a_server_turns_negatives_back_and_leaves_other_images_alone(digits):
    found, own = digits.sample(200).floats().split(100)
    assert torch.equal(as_positives(found, found.mean(0), own.mean(0)), found)
    restored = as_positives(1 - found, 1 - found.mean(0), own.mean(0))
    assert (restored - found).abs().max() < 0.05


@pytest.mark.slow
def test_learning_from_the_client_is_what_makes_these_attacks_work(arena):
    arena.protocol, arena.data = "digits", None
    short = "decoder_steps=100"
    attacks = [f"fora(steps=100, {short})", f"fora(steps=0, every=9999, {short})"]
    attacks += [f"fsha({short})", f"fsha(push=0, {short})"]
    found = {m.attack: m.scores["mse"] for m in matches_of(arena.play([], attacks, **DIGITS))}
    learnt, untrained, forged, unforged = (
        next(v for k, v in found.items() if k.startswith(name) and (word in k) == has)
        for name, word, has in (
            ("fora", "every", False),
            ("fora", "every", True),
            ("fsha", "push", False),
            ("fsha", "push", True),
        )
    )
    assert learnt < untrained / 2
    assert forged < unforged / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("detector", "push"), [("splitguard", 5), ("scrutinizer", 5), ("splitout", 5000)]
)
def test_a_detector_catches_fsha_and_spares_honest_servers(arena, detector, push):
    arena.protocol, arena.data = "digits", None
    attack = f"fsha(push={push}, steps=20, decoder_steps=1)"
    watcher = "pcat(steps=1, decoder_steps=1)"
    row = rows(arena.play([detector], [attack, watcher], **DIGITS), "forged")[detector]
    assert row["caught"] == 1
    assert row["false_alarms"] < 0.5
