"""Leakage in use and in training, the client alone, and the limit on the client's arithmetic."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from arena import ActivationView, Attack, Defense, results, tournament
from arena.cli.main import main
from arena.engine.stages.moments import epochs_to_keep
from arena.leaderboards.tables.threats import side_by_side
from arena.tracks.training.repeats import matched_means
from arena.tracks.training.replay import kept_moments, replay
from support import last_release, matches_of, rows, trained

BOTH = {"activations__epochs": None}


@dataclass
class NoisyOnceTrained(Defense):
    def loss(self, step):
        return 0.0

    def release(self, z, x):
        return z + 5 * torch.randn_like(z)


class _NoiseInEvalMode(nn.Module):
    def forward(self, z):
        return z if self.training else z + 5 * torch.randn_like(z)


@dataclass
class NoisyLayerInUse(Defense):
    def build(self, model, ctx):
        model.client.append(_NoiseInEvalMode())


@dataclass
class NoisyOnceFitted(Defense):
    in_training = True
    scale = 0

    def fit(self, client, data):
        self.scale = 5

    def release(self, z, x):
        return z + self.scale * torch.randn_like(z) if self.scale else z


@dataclass
class Noisy(Defense):
    """It adds noise in training too, except to the batches in this part of the run."""

    quiet_from: float = 1.0
    quiet_until: float = 1.0
    in_training = True

    def setup(self, ctx):
        self.progress, self.step = 0.0, 1 / (ctx.epochs * ctx.rounds)

    def loss(self, step):
        self.progress = step.progress + self.step
        return 0.0

    def release(self, z, x):
        is_quiet = self.quiet_from <= self.progress < self.quiet_until
        return z if is_quiet else z + 5 * torch.randn_like(z)


@dataclass
class NoisyAfterAPhase(Defense):
    in_training = True

    def plan(self, phases):
        return [type(phases[0])(**vars(phases[0]) | {"defense": Defense()}), *phases]

    def release(self, z, x):
        return z + 5 * torch.randn_like(z)


@dataclass
class NoisyAfterTwoBatches(Defense):
    in_training, batches = True, 0

    def release(self, z, x):
        self.batches += 1
        return z + 5 * torch.randn_like(z) if self.batches > 2 else z


def test_noise_that_comes_late_in_any_way_earns_nothing_in_training(arena):
    late = ["laplace(scale=5)", NoisyOnceTrained(), NoisyLayerInUse(), NoisyOnceFitted()]
    summary = arena.play(late, accuracy_budget=100, **BOTH)
    in_use, in_training = rows(summary), rows(summary, "training")
    for name in in_use.keys() - {"none"}:
        assert in_use[name]["mse"] > 1.5 * in_use["none"]["mse"]
        assert in_training[name]["mse"] == pytest.approx(in_training["none"]["mse"], rel=0.02)
        assert in_training[name]["rank"] == 1
    assert "bypassed" in in_training["laplace(scale=5.0)"]["flags"]


def test_the_worst_moment_counts_wherever_it_lies(arena):
    defenses = [Noisy(0, 0.01), Noisy(0.25, 0.5), NoisyAfterAPhase(), NoisyAfterTwoBatches()]
    defenses.append(Noisy())
    board = rows(arena.play(defenses, training__epochs=4, **BOTH), "training")
    steady, plain = board.pop("Noisy"), board.pop("none")
    assert steady["mse"] > 2 * plain["mse"]
    for row in board.values():
        assert row["mse"] < 1.3 * plain["mse"], row
    assert [board[n]["epoch"] for n in sorted(board) if "(" in n] == [1, 2]


def test_the_last_epoch_is_attacked_even_if_it_resists_a_linear_decoder(arena, monkeypatch):
    errors = itertools.count()  # The later a moment is screened, the safer it looks.
    monkeypatch.setattr("arena.tracks.training.stages._linear_error", lambda *_: next(errors))
    board = rows(arena.play([Noisy(0.75, 2)], training__epochs=4, **BOTH), "training")
    plain, (lapsing,) = board.pop("none"), board.values()
    assert (lapsing["epoch"], lapsing["mse"] < 1.3 * plain["mse"]) == (4, True)


def test_noise_that_only_the_attackers_copy_adds_earns_nothing_in_use(arena):
    board = rows(arena.play([Noisy(0.5, 2)]))
    plain, (quiet,) = board.pop("none"), board.values()
    assert quiet["mse"] < 1.3 * plain["mse"]
    assert "secret" in quiet["flags"]


def test_a_learnt_message_is_sent_again_with_the_statistics_of_a_batch(arena):
    release, inputs = last_release(arena, "vq(codes=64)", **BOTH)
    images = inputs.splits["auxiliary"]
    send = replay(kept_moments(release.train, inputs)[:1], inputs, images).send
    again = send(images.floats())
    send.parts[0].normalise.train()
    assert (again == send(images.floats())).float().mean() > 0.95


@pytest.mark.parametrize("epochs", [None, [16]])
def test_the_step_of_an_alarm_is_attacked(arena, epochs):
    @dataclass
    class Nervous(Noisy):
        def judge_gradient(self, reply):
            return "stop" if self.progress > 2.5 / 16 else "step"

    summary = arena.play([Nervous(2 / 16)], training__epochs=16, activations__epochs=epochs)
    (own,) = (m for m in matches_of(summary) if m.epoch == 16 and m.defense != "none")
    assert (own.status, own.scores["epoch"]) == ("done", 3)


def test_an_image_repeats_only_as_often_as_its_client_takes_part(arena):
    settings = {"training__epochs": 10, "training__clients": 4, "training__participation": 0.25}
    board = rows(arena.play(["gaussian_channel(sigma=3)"], **settings, **BOTH), "training")
    assert {row["repeats"] for row in board.values()} == {None, 3}


def test_an_interrupted_training_keeps_its_moments(arena, monkeypatch):
    settings = {"training__clients": 2, "training__epochs": 3, **BOTH}
    settings["resources__checkpoint_seconds"] = 0
    (whole,), loss, calls = trained(arena, Noisy(), **settings), Noisy.loss, []

    def interrupted(self, step):
        if step.progress > 0.7 and not calls:
            calls.append(self)
            raise KeyboardInterrupt
        assert step.progress > 0.6 or not calls
        return loss(self, step)

    monkeypatch.setattr(Noisy, "loss", interrupted)
    arena.out = arena.out.parent / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        arena.play([Noisy()], **settings)
    (resumed,) = trained(arena, Noisy(), **settings)
    for ours, theirs in zip(resumed.tensors["moments"], whole.tensors["moments"], strict=True):
        torch.testing.assert_close(ours.pop("weights"), theirs.pop("weights"))
        assert ours == theirs


def test_complete_rows_are_shown_while_others_still_train(arena, capsys, monkeypatch):
    monkeypatch.setattr("arena.engine.interim.PAUSE_SECONDS", 0)
    choices = {"defenses": ["nopeek", "laplace"], "attacks": ["linear"], "data": arena.data}
    tournament("smoke", **choices, out=arena.out, serial=True)
    out, err = capsys.readouterr()
    early, late = err.split("train nopeek")
    assert out == "" and "nopeek" not in early
    for question in ("in use", "in training"):
        table = early.split(f"So far, with 2 of 3 entries. smoke: leakage {question}\n")[1]
        assert "Aligned MSE" in table and "laplace" in "".join(table.splitlines()[2:4])
    assert "3 of 3 entries. smoke: leakage in use" in late
    tournament("smoke", **choices, out=arena.out, serial=True)
    assert "So far" not in capsys.readouterr().err


def test_named_epochs_are_each_attacked_and_the_first_from_its_start(arena):
    summary = arena.play([Noisy(0, 0.01)], activations__epochs=[1, 2])
    played = [m for m in matches_of(summary) if (m.track, m.defense[0]) == ("training", "N")]
    error = {match.epoch: match.scores["mse"] for match in played}
    assert error[2] > 2 * error[1]
    row = rows(summary, "training")[played[0].defense]
    assert (row["epoch"], row["mse"]) == (1, error[1])


def test_each_question_has_its_own_victims_and_one_training(arena):
    @dataclass
    class Mine(Attack):
        def run(self, view: ActivationView, ctx):
            return view.auxiliary[: len(view.activations)]

    run = arena.prepare([], [Mine()], **BOTH)
    trainings = [s.label for s in run.plan.open if s.kind == "train"]
    assert trainings == ["train none", "train the client alone"]
    run.play(serial=True)
    splits = run.plan.resolved.splits

    def victims(track):
        return torch.tensor(results(arena.out).reconstructions("none", track=track)["originals"])

    assert torch.equal(victims("activations"), splits["test"][:12].floats())
    assert torch.equal(victims("training"), splits["private"][:12].floats())
    arena.play([], [Mine()], activations__victims="private")
    assert torch.equal(victims("activations"), splits["private"][:12].floats())


def test_repeats_are_matched_by_likeness_alone():
    images = torch.randn(40, 200)
    epochs = [images + torch.randn_like(images) for _ in range(10)]
    shuffled = [epochs[0], *(epoch[torch.randperm(40)] for epoch in epochs[1:])]
    torch.testing.assert_close(matched_means(shuffled), torch.stack(epochs).mean(0))
    # Where the messages say nothing, the order of their rows must not pair them either.
    marked = [torch.zeros(40, 1), torch.arange(40.0)[:, None]]
    assert not torch.equal(matched_means(marked), torch.stack(marked).mean(0))


def test_averaging_repeats_takes_fresh_noise_away(arena):
    settings = {"training__epochs": 10, "activations__victims": "private", "data__limit": 300}
    summary = arena.play(["gaussian_channel(sigma=1)"], **settings, **BOTH)
    (name,) = rows(summary).keys() - {"none"}
    once, repeated = rows(summary)[name], rows(summary, "training")[name]
    assert repeated["repeats"] > 1
    assert repeated["mse"] < 0.85 * once["mse"]
    assert rows(summary, "training")["none"]["repeats"] is None


@dataclass
class NarrowAndNoisy(Defense):
    """Its message is too narrow to be solved for, so its noise is taken for no disguise."""

    repeats: bool = False
    in_training = True

    def release(self, z, x):
        sent = z[:, : z.shape[1] // 4]
        seeds = (255 * x.sum((1, 2, 3))).long() if self.repeats else torch.randint(2**30, (len(x),))
        generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
        return sent + 5 * torch.stack(
            [torch.randn(sent.shape[1:], generator=g) for g in generators]
        )

    def server_restore(self, sent):
        return sent.repeat(1, 4, 1, 1)


def test_subtracting_repeats_takes_away_noise_that_repeats(arena):
    summary = arena.play([NarrowAndNoisy(), NarrowAndNoisy(True)], training__epochs=3, **BOTH)
    fresh, repeating = (row for _, row in sorted(rows(summary, "training").items())[:2])
    assert repeating["repeats"] == 2
    assert repeating["mse"] < 0.6 * fresh["mse"]


def test_what_is_kept_does_not_grow_with_the_run_and_changes_no_weight(arena):
    assert len(epochs_to_keep(None, 100)) == len(epochs_to_keep(None, 100_000)) == 13
    (kept,), (plain,) = trained(arena, "none", **BOTH), trained(arena, "none")
    assert [moment["epoch"] for moment in kept.tensors["moments"]] == [1, 1, 2]
    assert plain.tensors["moments"] == []
    torch.testing.assert_close(*(one.tensors["final"]["weights"] for one in (kept, plain)))


def test_a_defense_that_takes_the_server_is_over_budget(arena):
    @dataclass
    class TakesAll(Defense):
        def build(self, model, ctx):
            model.client.extend(model.server)
            model.server = nn.Sequential()

    board = rows(arena.play([TakesAll(), "laplace(scale=0.01)"], accuracy_budget=100))
    assert [row["status"] for row in board.values()] == ["ranked", "ranked", "over_budget"]
    assert "compute_budget allows 50%" in board["TakesAll"]["reason"]
    assert board["TakesAll"]["mse"] > board["none"]["mse"]
    allowed = rows(arena.play([TakesAll()], accuracy_budget=100, compute_budget=1.0))
    assert (allowed["TakesAll"]["status"], allowed["TakesAll"]["rank"]) == ("ranked", 1)


def test_the_terminal_shows_both_answers_and_the_client_alone(arena, capsys):
    summary = arena.play(["laplace(scale=5)"], training__epochs=6, training__lr=0.1, **BOTH)
    every = [*rows(summary).values(), *rows(summary, "training").values()]
    (alone,) = {row["client_alone_accuracy"] for row in every}
    assert alone > 0.5
    for row in every:
        guess = min(row[f"{name}_aligned_mse"] for name in ("baseline", "class_mean", "stranger"))
        assert row["recovered"] == pytest.approx(max(0, 1 - row["aligned_mse"] / guess))
    assert main(["board", "--out", str(arena.out)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any("in use: Aligned MSE" in line and "in training: " in line for line in lines)
    assert any(line.startswith("(the client alone)") and f"{alone:.1%}" in line for line in lines)
    assert any("pointless" in line and "laplace" in line for line in lines)


def test_the_price_is_reckoned_by_balanced_accuracy(arena, digits):
    @dataclass
    class Zeros(Defense):
        def release(self, z, x):
            return 0 * z

    uneven = digits[(digits.labels == 0) | (digits.labels == 1) & (torch.rand(len(digits)) < 0.1)]
    arena.data = {"images": uneven.pixels, "labels": uneven.labels}
    settings = {"classes__private": 2, "data__limit": 550, "data__test": 0.2, "data__source": 0}
    summary = arena.play([Zeros()], accuracy_budget=15, training__epochs=4, **settings, **BOTH)
    board, (both,) = rows(summary), side_by_side(summary.boards)
    assert (both.headings[2], both.cells[1][2]) == ("Balanced accuracy ↑", "50.0%")
    assert board["Zeros"]["balanced_accuracy"] == 0.5
    assert board["none"]["accuracy"] - board["Zeros"]["accuracy"] < 0.14
    assert board["Zeros"]["points_lost"] > 30
    assert board["Zeros"]["status"] == "over_budget"
