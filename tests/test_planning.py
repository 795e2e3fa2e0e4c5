"""The engine takes new tracks and growing plans, and no order of arrival changes a board."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from arena import ActivationView, Attack, ClassView, LabelView, PriorView
from arena.engine.runners.schedule import Schedule
from arena.engine.stages.graph import PlannedMatch
from arena.engine.stages.release import Release
from arena.engine.stages.stage import MatchScores, Stage
from arena.leaderboards.pages.report import Report
from arena.leaderboards.tables.listing import board_table
from arena.ranking.boards import boards_of
from arena.store.tracks import Column, Note, TrackInfo
from arena.tracks.catalogue import TRACKS, view_of
from arena.tracks.track import Track
from support import rows, untimed


@dataclass
class BrightnessView:
    activations: torch.Tensor


@dataclass
class Peer(Attack):
    fails_at: int = 0

    def run(self, view: BrightnessView, ctx):
        assert len(view.activations) != self.fails_at
        return view.activations.flatten(1).abs().mean()


@dataclass(frozen=True, eq=False, kw_only=True)
class Look(Stage):
    name, kind, values_type = "Look", "attack", MatchScores
    release: Release
    attack: Attack
    images: int

    parents = property(lambda self: [self.release])
    plugins = property(lambda self: [self.attack])

    def settings(self):
        return self.images

    def run(self, inputs):
        view = BrightnessView(inputs.tensors(self.release)["activations"][: self.images])
        glow = self.attack.run(view, inputs.ctx).item()
        return MatchScores(scores={"glow": glow, "looked_at": self.images, "dark": 0.0}), None


class Toy(Track):
    """Looks at one more image until their number times their glow passes 1."""

    name, views = "toy", (BrightnessView,)

    def track_info(self, resolved):
        glow = Column(name="glow", heading="Glow", private="lower", digits=2, shown="always")
        return TrackInfo(
            name=self.name,
            title="How brightly the cut glows",
            columns=[glow, Column(name="looked_at", digits=0), Column(name="dark", digits=1)],
            ranks_by="glow",
            axis="Glow",
            controls=["dark"],
            notes=[Note("Darkness scores {}.", ["dark"])],
        )

    def planned_matches(self, graph, attacks):
        for attack in attacks:
            for images in range(1, 7):
                fields = {"release": graph.release(), "attack": attack.plugin, "images": images}
                stage = graph.add(Look, f"look at {images}", **fields)
                found = graph.values([stage])
                if not found or not found[0] or images * found[0].scores["glow"] > 1:
                    break
            yield PlannedMatch(attack=attack, stage=stage)


@pytest.fixture
def toy():
    TRACKS.append(Toy())
    yield
    TRACKS.pop()


DEFENSES = ["laplace(scale=5)", "topk(keep=0.01)"]


def test_a_new_track_with_a_growing_plan_needs_no_change_to_the_engine(arena, toy):
    assert arena.to_run(DEFENSES, [Peer()]).count("look at 1") == 3
    summary = arena.play(DEFENSES, [Peer(), "linear"], accuracy_budget=100)
    board = rows(summary, "toy")
    assert [(name, row["rank"]) for name, row in board.items()] == [
        ("topk(keep=0.01)", 1),
        ("none", 2),
        ("laplace(scale=5.0)", 3),
    ]
    assert [board[name]["looked_at"] for name in [*DEFENSES[1:], "laplace(scale=5.0)"]] == [6, 1]
    TRACKS[-1:] = []  # Boards need nothing of a track but what they have stored.
    boards = boards_of(summary.played)
    assert "Glow ↓" in board_table(boards[-1]).headings
    page = Report(boards, summary.played.output.results).files()["report.html"]
    assert b"Darkness scores 0.0." in page
    TRACKS.append(Toy())
    again = arena.play(DEFENSES, [Peer(), "linear"], accuracy_budget=100)
    assert (again.run, again.cached, rows(again, "toy")) == (0, summary.run, board)


def test_a_failure_in_a_later_step_leaves_its_row_unranked(arena, toy):
    board = rows(arena.play(DEFENSES, [Peer(fails_at=6)]), "toy")
    assert board["topk(keep=0.01)"]["rank"] is None
    assert board["laplace(scale=5.0)"]["rank"]


def test_neither_the_order_of_arrival_nor_an_interruption_changes_the_board(
    arena, toy, tmp_path, monkeypatch
):
    def boards():
        attacks = [Peer(), "optimize(steps=[1, 2])"]
        summary = arena.play(DEFENSES, attacks, activations__doublings=2)
        return summary.run + summary.cached, [untimed(b.rows) for b in boards_of(summary.played)]

    expected, dice, taken = boards(), random.Random(0), []

    def take_any(schedule):
        taken.append(None)
        if len(taken) % 17 == 0:
            raise KeyboardInterrupt
        if not schedule.ready:
            return None
        schedule.ready.remove(key := dice.choice(sorted(schedule.ready)))
        return schedule.open[key]

    monkeypatch.setattr(Schedule, "take", take_any)
    arena.out, found = tmp_path / "shuffled", None
    while found is None:
        try:
            found = boards()
        except KeyboardInterrupt:
            continue
    assert len(taken) > 34
    assert found == expected


def test_renaming_a_stage_changes_no_key_and_no_seed(arena, tmp_path, request):
    before = arena.play(["laplace"], ["l0", "gmi"])
    stages = arena.prepare(["laplace"], ["l0", "gmi"]).plan.stages
    for kind in {type(stage) for stage in stages.values()}:
        for attribute in ("__name__", "__qualname__"):
            request.addfinalizer(partial(setattr, kind, attribute, kind.__name__))
        kind.__name__ = kind.__qualname__ = "Renamed"
    assert arena.to_run(["laplace"], ["l0", "gmi"]) == []
    arena.out = tmp_path / "renamed"
    after = arena.play(["laplace"], ["l0", "gmi"])
    for track in ("activations", "classes"):
        assert untimed(rows(after, track).values()) == untimed(rows(before, track).values())


Alias = ClassView


class NotAClassViewAtAll:
    pass


@pytest.mark.parametrize(
    ("annotation", "view"),
    [
        (ClassView, ClassView),
        ("arena.LabelView", LabelView),
        ("'ClassView'", ClassView),
        ("Alias", ClassView),
        (ActivationView | PriorView, PriorView),
        ("Optional[LabelView]", LabelView),
        (NotAClassViewAtAll, ActivationView),
        ("NotAClassViewAtAll", ActivationView),
    ],
)
def test_a_view_is_read_from_the_annotations_type_not_its_text(annotation, view):
    def run(self, view, ctx):
        pass

    run.__annotations__["view"] = annotation
    assert view_of(type("Any", (Attack,), {"run": run})) is view
