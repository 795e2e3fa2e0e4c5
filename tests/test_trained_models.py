"""A split model that other code has trained, as an entry."""

import copy
import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from arena import ArchitectureView, Attack, InputError, TrainedModel
from arena.cli.main import main
from arena.defenses.laplace import Laplace
from arena.engine.stages.given import GivenBlueprint
from arena.exporting.frames import Results
from arena.leaderboards.tables.listing import board_table
from arena.leaderboards.tables.threats import side_by_side
from arena.plugins.identity import identify
from arena.ranking.boards import boards_of
from support import ROOT, rows

HERS = 'trained(model="my_model:load")'
WIDER = {"model__width": 0.5}  # A token attack then beats a guess, so that rows are ranked.
CPU = torch.device("cpu")
_weights = {}


@pytest.fixture
def hers(arena):
    """The docs' model, as its own script trains it on the board's private images."""
    page = (ROOT / "docs" / "trained-model.md").read_text()
    code = re.search(r"```python\n(# my_model.py\n.*?)```", page, re.S)[1]
    Path("my_model.py").write_text(code.replace("range(600)", "range(60)"))
    if not _weights:
        private = arena.prepare().plan.resolved.splits["private"]
        Path("roles").mkdir()
        np.savez("roles/private.npz", images=private.pixels, labels=private.labels)
        runpy.run_path("my_model.py", run_name="__main__")
        _weights.update(torch.load("my_model.pt"))
    torch.save(_weights, "my_model.pt")
    return runpy.run_path("my_model.py")["load"]()


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def then(*steps):
    return nn.Sequential(*(one if isinstance(one, nn.Module) else Doing(one) for one in steps))


def test_it_is_measured_and_ranked_where_no_training_is_needed_and_absent_elsewhere(arena, hers):
    noisy = f"{HERS}+laplace(scale=3.0)"
    attacks = ["linear", "multi_target", "pcat"]
    tournament = arena.prepare([HERS, noisy], attacks, activations__epochs=[2], **WIDER)
    summary = tournament.play(serial=True)
    assert summary.failed == 0
    plain, loud = (rows(summary)[label.replace('"', "'")] for label in (HERS, noisy))
    test, whole = tournament.plan.resolved.splits["test"], nn.Sequential(*hers)
    assert plain["accuracy"] == (whole(test.floats()).argmax(1) == test.labels).double().mean()
    assert (plain["bytes_sent"], plain["client_macs"]) == (4 * 4 * 9, 16 * 36 * 9 + 4 * 9 * 144)
    assert plain["rank"] and loud["mse"] > 1.5 * plain["mse"]
    assert "trained_elsewhere" in plain["flags"]
    assert plain["cut"] is plain["training_seconds"] is None
    labels = sorted([plain["defense"], loud["defense"]])
    for board in boards_of(summary.played):
        plays = board.track.name in ("activations", "classes")
        assert {row["defense"] for row in board.rows} == {"none", *labels * plays}
        assert all(row["status"] != "incomplete" for row in board.rows)
        said = f"Absent, {', '.join(labels)}: trained elsewhere, so there is no training to attack."
        assert (said in board_table(board).notes) != plays
    (table,) = side_by_side(summary.boards)
    cells = next(cells for cells in table.cells if cells[0] == plain["defense"])
    assert [cell == "trained elsewhere" for cell in cells[2:]] == [False, True, False, True]
    exported = Results([summary.played]).model(plain["defense"])
    torch.testing.assert_close(exported(test.floats()), whole(test.floats()))


def test_retraining_replaces_the_row_that_is_played_and_makes_its_sums_stale(arena, hers):
    settings = WIDER | {"activations__epochs": []}
    before = rows(arena.play([HERS, f"{HERS}+topk"], **settings))
    assert arena.to_run([HERS], **settings) == []
    torch.save(
        _weights | {"0.narrow.weight": 0 * _weights["0.narrow.weight"] + 0.01}, "my_model.pt"
    )
    after, label = rows(arena.play([HERS], **settings)), HERS.replace('"', "'")
    assert after.keys() == before.keys()
    assert after[label]["rank"] and after[label]["mse"] > before[label]["mse"]
    assert after[f"{label}+topk"]["status"] == "stale"
    assert "its weights or code have changed" in after[f"{label}+topk"]["reason"]


def test_modules_from_python_stay_as_they_are_and_give_attackers_no_weights(arena, hers):
    @dataclass
    class Peeking(Attack):
        def run(self, view: ArchitectureView, ctx):
            sums = [weight.sum().item() for weight in view.clone.parameters()]
            Path(f"clone-{len(sums)}.json").write_text(json.dumps(sums))
            return torch.rand(len(view.activations), *view.image_shape)

    client, server = hers
    large = then(client, lambda z: z + 0 * (z.view(len(z), -1) @ z.new_ones(36, 9999)).mean())
    seen = copy.deepcopy(client.state_dict())
    entries = [TrainedModel((large, server), name="large") + Laplace(), (client, server)]
    board = rows(arena.play(entries, [Peeking(), "linear"], activations__epochs=[], **WIDER))
    assert board["trained(model=<modules>)"]["rank"]
    assert "compute_budget" in board["trained(model=<modules>, name=large)+laplace"]["reason"]
    assert client.training and all(weight.requires_grad for weight in client.parameters())
    torch.testing.assert_close(client.state_dict(), seen)
    sums = json.loads(Path("clone-4.json").read_text())
    assert not set(sums) & {weight.sum().item() for weight in seen.values()}


def test_its_identity_covers_weights_settings_and_code(hers):
    client, server = hers

    def version(*steps):
        return identify(TrainedModel((then(client, *steps), server)))

    versions = [version(nn.LeakyReLU(0.1)), version(nn.LeakyReLU(0.2))]
    versions += [version(lambda z: z + 1), version(lambda z: z - 1), version()]
    assert version() == versions[-1]
    client.narrow.bias.data[0] += 1e-6
    assert len({*versions, version()}) == 6


def test_attacks_get_logits_and_features_from_a_server_that_gives_probabilities(hers, digits):
    client, server = hers
    blueprint = GivenBlueprint.of(TrainedModel((client, then(server, nn.Softmax(1)))))
    model, x = blueprint.build([], digits, 5, CPU)[0], digits[:4].floats()
    features, logits = model.finish(model.client(x))
    torch.testing.assert_close(logits, server(client(x)).log_softmax(1))
    torch.testing.assert_close(features, server[:-1](client(x)))


def sharing(client, server):
    class Stash(nn.Module):
        def forward(self, z):
            self.last = z
            return z

    class Peek(nn.Module):
        def __init__(self, stash):
            super().__init__()
            self.stash = stash

        def forward(self, z):
            return z + self.stash.last.detach()

    return then(client, stash := Stash()), then(Peek(stash), server)


UNFIT = {
    "cannot take .* 1×12×12. Set data.size": lambda c, s: (then(nn.Linear(28, 12), c), s),
    "1×12×12.* data.channels": lambda c, s: (then(nn.Conv2d(3, 1, 1), c), s),
    "if they are resized to 48×48": lambda c, s: (then(lambda x: F.avg_pool2d(x, 4), c), s),
    "if they are from 0 to 255": lambda c, s: (then(lambda x: x / 255, c), s),
    "has 7 classes, and this board has 5": lambda c, s: (c, then(s, nn.Linear(5, 7))),
    "another order.* output 1 for 0 ": lambda c, s: (c, then(s, lambda y: y.roll(1, 1))),
    r"output 3 for 1 \(label 1\), output 1 for 3 \(label 3\)\. ": lambda c, s: (
        c,
        then(s, lambda y: y[:, [0, 3, 2, 1, 4]]),
    ),
    "one tensor .* not tuple": lambda c, s: (then(c, lambda z: (z, z)), s),
    "sends torch.int64.* bits_per_value": lambda c, s: (then(c, lambda z: z.long()), s),
    "no gradient passes the client": lambda c, s: (then(c, torch.round), s),
    "no gradient passes the server": lambda c, s: (c, then(s, lambda y: y.detach())),
    "more than the client's message": sharing,
    r"\(client, server\), two nn.Modules, and not Client, int": lambda c, s: (c, 3),
    "two nn.Modules, and not Sequential$": nn.Sequential,
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_model_that_does_not_fit_is_refused_before_any_work(arena, hers, message):
    with pytest.raises(InputError, match=message):
        arena.prepare([UNFIT[message](*hers)])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{HERS}+nopeek", "nopeek changes the training"),
        (f"ressfl+{HERS}", "ressfl changes the training"),
        (f"{HERS}+{HERS}", "only one trained model"),
        ("trained", "name your function"),
        ('trained(model="my_model:lode")', "Did you mean 'load'"),
        ('trained(model="my_model:build")', "Cannot build the model: TypeError"),
        ('trained(model="my_model:Client")', r"must return \(client, server\).* not Client"),
    ],
)
def test_a_spec_that_cannot_be_played_says_why(arena, hers, spec, message):
    with pytest.raises(InputError, match=message):
        arena.prepare([spec])


def test_the_roles_are_the_boards_own_and_hold_no_other_image(arena, capsys):
    np.savez("own.npz", **arena.data)
    arena.data = None
    tournament = arena.prepare(data__name="own.npz", activations__epochs=[])
    results = Results(tournament.play(serial=True).boards, tournament.plan)
    assert main(["export", "--roles", "--to", "last", "--out", str(arena.out)]) == 0
    assert main(["export", "smoke", "--data", "own.npz", "--roles", "--to", "named"]) == 0
    splits = tournament.plan.resolved.splits
    for folder in ("last", "named"):
        written = {path.stem: dict(np.load(path)) for path in Path(folder).glob("*.npz")}
        assert written.keys() == {"private", "source", "validation"}
        np.testing.assert_equal(written, results.roles())
    for role, arrays in written.items():
        assert np.array_equal(arrays["images"], splits[role].pixels)
        assert np.array_equal(arrays["labels"], splits[role].labels)
    without = ["export", "smoke", "--set", "data.validation=0", "--data", "own.npz", "--roles"]
    assert main([*without, "--to", "named"]) == 0
    assert not Path("named/validation.npz").exists()
    Path("last/source.npz").write_text("precious")
    assert main([*without, "--to", "last"]) == 2
    assert Path("last/source.npz").read_text() == "precious"
    for words in (
        [],
        ["--roles", "-d", "none"],
        ["smoke", "-d", "none"],
        ["--roles", "--data", "x"],
    ):
        assert main(["export", *words, "--to", "never"]) == 2
