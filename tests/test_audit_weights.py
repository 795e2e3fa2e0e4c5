import json
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from arena import Attack, ClassView, InputError, LabelView, audit
from arena.auditing.grades.gate import failures
from arena.auditing.model.subject import Subject
from arena.auditing.published import planning
from arena.auditing.published.classifier import classifier_of
from arena.auditing.published.severity import grade_of
from arena.auditing.run import rows_and_page
from arena.cli.main import main
from arena.seeding import stream
from support import ROOT

MEANS = {}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    brief = {"classes.gan.steps": 1, "classes.gan.width": 2, "classes.evaluator_epochs": 1}
    monkeypatch.setattr(planning, "SETTINGS", planning.SETTINGS | brief)
    monkeypatch.setattr(planning, "CONTROL_STEPS", 20)


@pytest.fixture(scope="module")
def ours(digits):
    return digits[digits.labels < 5][::12]


@pytest.fixture(scope="module")
def audited(digits, ours, tmp_path_factory):
    """The audits share a folder, and so one judge."""
    out, public = tmp_path_factory.mktemp("weights"), digits[digits.labels >= 5][::9].pixels
    MEANS["all"] = torch.stack([ours[ours.labels == k].floats().mean(0) for k in range(5)])

    def run(model, *attacks, cuts=("weights",), **options):
        images = (ours.pixels, ours.labels)
        return rows_and_page(
            model, cuts, images, public=public, attacks=attacks, out=out, **options
        )

    run.out = out
    return run


def untrained(classes=5):
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, classes))


@pytest.fixture(scope="module")
def trained(ours):
    with stream("weights"):
        model = untrained()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(ours.floats()), ours.labels).backward()
        optimizer.step()
    return model.eval()


@dataclass
class Oracle(Attack):
    def run(self, view: ClassView, ctx):
        return MEANS["all"][view.labels]


@dataclass
class Blank(Attack):
    def run(self, view: LabelView, ctx):
        assert view.classify(view.public[:1]).shape == (1,)
        return torch.zeros(len(view.labels), *view.public.shape[1:])


@dataclass
class Broken(Attack):
    def run(self, view: ClassView, ctx):
        raise RuntimeError("no luck")


def test_a_leak_is_graded_pictured_in_private_and_resumed(audited, trained, capsys):
    (row,), page = audited(trained, Blank(), Oracle())
    assert (row["severity"], row["attack"], row["doubts"]) == ("recognisable", "Oracle", [])
    assert row["recognition"] > 0.7 and 0 <= row["attack_accuracy"] <= 1
    assert (row["classes"], row["errors"], row["notes"]) == (5, [], [])
    assert failures([row], "exact", []) == ["“weights” is recognisable"]
    assert b"data:image" not in page and page.count(b".png") == 2
    assert len(list(audited.out.glob("private-pictures/audit/*.png"))) == 2
    assert "Expect about" in capsys.readouterr().err
    again, shared = audited(trained, Blank(), Oracle(), share_pictures=True)
    assert again == [row] and shared.count(b"data:image/png") == 2
    assert "Every stage is cached" in capsys.readouterr().err


def test_an_untrained_model_does_not_leak(audited):
    (row,), _ = audited(untrained(), "portrait(steps=20)")
    assert row["severity"] == "inconclusive" and row["recognition"] < 0.3
    assert "untrained" in row["doubts"][0]


def test_a_feeble_or_failed_attack_passes_no_gate(audited, trained):
    (row,), _ = audited(trained, Blank(), Broken())
    assert row["severity"] == "linkable"
    assert len(row["errors"]) == 1 and "no luck" in row["errors"][0]
    assert "Broken failed" in row["doubts"][0] and "known to leak" in row["doubts"][-1]
    assert "may leak more" in failures([row], "recognisable", [])[0]


def test_weights_stand_beside_cuts_and_no_defense_excuses_them(audited, trained):
    options = {"cuts": ["weights", "1"], "defenses": ["dropout"], "victims": 2}
    rows, page = audited(trained, Oracle(), "linkage", **options)
    assert [(row["cut"], row["defense"]) for row in rows] == [
        ("1", "none"),
        ("1", "dropout"),
        ("weights", "none"),
    ]
    assert list(rows[0]) == list(rows[2]) and rows[0]["attack_accuracy"] is None
    assert "“weights” is recognisable" in failures(rows, "coarse", ["dropout"])
    assert b"The grades of a cut" in page and b"The grades of weights" in page


@pytest.mark.parametrize(
    ("found", "retrieval", "grade"),
    [
        (0.7, 0.3, "recognisable"),
        (0.5, 0.3, "coarse"),
        (0.35, 0.3, "linkable"),
        (0.0, 0.3, "linkable"),
        (0.9, 0.85, "linkable"),
        (0.1, 0.08, "none"),
    ],
)
def test_grades_lie_between_the_controls_and_real_images(found, retrieval, grade):
    scores = {"recognition": found, "public_retrieval_recognition": retrieval}
    scores |= {"prior_only_recognition": 0.05, "held_out_recognition": 0.9}
    assert grade_of(scores).name == grade


class Then(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model(x))


@pytest.mark.parametrize(
    ("function", "classes", "is_matched"),
    [
        (lambda z: z, 5, False),
        (lambda z: {"features": z.repeat(1, 2), "probs": z.softmax(1)}, 5, False),
        (lambda z: z.roll(2, 1), 5, True),
        (lambda z: z.flip(1), 3, True),
        (lambda z: z[:, 1] - z[:, 0], 2, False),
        (lambda z: (z[:, 1:2] - z[:, :1]).sigmoid(), 2, False),
    ],
)
def test_any_form_or_order_of_scores_gives_the_same_logits(
    trained, ours, function, classes, is_matched
):
    some = ours[ours.labels < classes]
    subject = Subject(Then(trained, function), lambda x: x, some[:3].floats())
    classifier, was_matched = classifier_of(subject, some, range(classes), classes)
    assert was_matched == is_matched and classifier.knows_classes and classifier.has_gradient
    x = some[:1].floats() / 3
    (features, logits), plain = classifier.features_and_logits(x), trained(x)
    gaps = [(z - z[:, :1])[:, :classes] for z in (logits, plain)]
    torch.testing.assert_close(*gaps, atol=1e-3, rtol=1e-3)
    assert features.shape == (1, 32)


def test_two_classes_told_apart_by_luck_are_not_known(ours):
    some = ours[ours.labels < 2]
    pixels = torch.zeros_like(some.pixels)
    pixels[(some.labels == 1) & (torch.arange(len(some)) % 8 < 5)] = 255
    some = replace(some, pixels=pixels)
    model = Then(nn.Flatten(), lambda x: 4 * x[:, :1] - 2)
    classifier, _ = classifier_of(Subject(model, lambda x: x, some[:3].floats()), some, range(2), 2)
    assert 0.77 < classifier.accuracy < 0.87 and not classifier.knows_classes


def test_a_cut_and_the_weights_agree_on_the_order_of_the_classes(audited, trained):
    rolled = Then(trained, lambda z: z.roll(2, 1))
    (cut, whole), _ = audited(rolled, "linear", Oracle(), cuts=["output", "weights"])
    assert min(cut["accuracy"], whole["accuracy"]) > 0.8
    assert all("which output is which class" in str(row["notes"]) for row in (cut, whole))


def test_small_grey_pictures_feed_a_large_colour_model(trained, ours):
    model = nn.Sequential(nn.AvgPool2d(2), nn.AvgPool3d((3, 1, 1)), trained)
    subject = Subject(model, lambda x: x, torch.rand(3, 3, 32, 32))
    assert classifier_of(subject, ours, range(5), 5)[0].accuracy > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"public": None}, "needs --public DIR"),
        ({"cuts": ["1"]}, "--public is for --cut weights"),
        ({"cuts": ["1"], "public": None, "attacks": ["gmi"]}, "needs --cut weights"),
        ({"defenses": ["laplace"]}, "nothing is sent"),
        ({"attacks": ["linear"]}, "only attacks on classes"),
        ({"attacks": ["multi_target"]}, "needs several models"),
        ({"images": np.random.default_rng(0).random((9, 16, 16))}, "one subfolder per class"),
        ({"model": untrained(3)}, "5 classes, and the model 3"),
        ({"model": untrained(9)}, "which output is which class"),
        ({"model": Then(untrained(), lambda z: z.argmax(1))}, "needs a classifier"),
    ],
)
def test_bad_input_is_refused_before_any_work(ours, options, message):
    given = {"model": untrained(), "cuts": ["weights"], "images": (ours.pixels, ours.labels)}
    with pytest.raises(InputError, match=message):
        audit(**given | {"public": torch.rand(20, 1, 16, 16)} | options)
    assert not Path("arena-out/store").exists()


@pytest.mark.slow
def test_the_docs_audit_of_published_weights(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    text = (ROOT / "docs" / "audit.md").read_text().partition("## 5.")[2].partition("\n## ")[0]
    network, training, command = re.findall(r"^```\w+\n(.*?)^```", text, re.M | re.S)
    Path("digit_net.py").write_text(network)
    exec(training, {})
    words = shlex.split(command.replace("\\\n", "").partition("||")[0])
    assert main([*words[1:], "-a", "portrait(steps=100)"]) == 3
    assert "The weights leak" in capsys.readouterr().out
    (row,) = json.loads(Path("published/audit.json").read_text())
    assert row["recognition"] > row["public_retrieval_recognition"] + 0.15
