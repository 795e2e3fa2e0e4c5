"""A user's score comes in by the door that ours use."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from arena import InputError, Score, check, results
from arena.cli.main import main
from arena.leaderboards.pages.report import Report
from arena.ranking.boards import boards_of
from support import ROOT, matches_of, require_weights, rows

SCORE = '''
from dataclasses import dataclass
from arena import Score
from arena import register

@register("overlap")
@dataclass
class Overlap(Score):
    """How much {ink} the <two> share."""

    private = "lower"

    def measure(self, reconstructions, originals):
        return FACTOR * reconstructions.minimum(originals).flatten(1).mean(1)
'''


def test_her_score_joins_every_table_without_replaying_an_attack_and_may_rank(arena, capsys):
    def play(defenses, **settings):
        given = (defenses, ["linear", "l0"], ["overlap.py"])
        settings |= {"scores": ["overlap"], "accuracy_budget": 100}
        assert all(
            label.startswith(("score ", "guess ")) for label in arena.to_run(*given, **settings)
        )
        return arena.play(*given, **settings)

    board = arena.play(["laplace(scale=9)"], ["linear", "l0"]).played.info.id
    Path("overlap.py").write_text(SCORE.replace("FACTOR", "1"))
    summary = play(["laplace(scale=9)"])
    first = rows(summary)["none"]
    assert summary.played.info.id == board
    assert 0 < first["baseline_overlap"] != first["overlap"] > 0
    for form in ("table", "csv", "markdown", "latex", "json"):
        capsys.readouterr()
        assert main(["board", "--out", str(arena.out), "--format", form]) == 0
        assert "overlap" in capsys.readouterr().out
    page = Report(boards_of(summary.played)).files()["report.html"].decode()
    assert "overlap ↓" in page
    assert "How much {ink} the &lt;two&gt; share." in page

    Path("overlap.py").write_text(SCORE.replace("FACTOR", "2"))
    edited = rows(play([]))
    assert edited["none"]["overlap"] == pytest.approx(2 * first["overlap"])
    assert edited["laplace(scale=9.0)"]["overlap"] is None

    summary = play(["laplace(scale=9)"], activations__rank_by="overlap")
    for name, row in rows(summary).items():
        own = [m.scores["overlap"] for m in matches_of(summary) if m.defense == name]
        assert row["overlap"] == max(own)
    assert results(arena.out).board()["overlap_ci"].isna().all()


def test_scores_that_cannot_serve_are_refused(arena):
    Path("overlap.py").write_text(SCORE.replace('"overlap"', '"rank"'))
    with pytest.raises(InputError, match="has a field called rank"):
        arena.prepare(plugins=["overlap.py"], scores=["rank"])
    with pytest.raises(InputError, match="Did you mean 'aligned_mse'"):
        arena.prepare(activations__rank_by="aligned")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: x.mean(), r"returned shape \(\); return a tensor with one value per image"),
        (lambda x: x.flatten(1).mean(1) / 0 * 0, "returned NaN"),
        (lambda x: 0.5, "returned float"),
    ],
)
def test_the_check_knows_scores(answer, message):
    @dataclass
    class Bad(Score):
        def measure(self, reconstructions, originals):
            return answer(originals)

    with pytest.raises(AssertionError, match=rf"test_own_scores.py:\d+: measure\(\) {message}"):
        check(Bad())


@pytest.mark.slow
def test_the_perceptual_example_tells_noise_from_a_clear_image(arena):
    require_weights()
    plugins = [ROOT / "examples" / "perceptual.py"]
    summary = arena.play(["laplace"], ["linear"], plugins, scores=["perceptual"])
    found = {m.defense: m.scores for m in matches_of(summary) if "perceptual" in m.scores}
    plain, noisy = found["none"], found["laplace"]
    assert 0 < plain["perceptual"] < noisy["perceptual"]
    assert plain["perceptual"] < plain["baseline_perceptual"]
