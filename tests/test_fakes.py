"""No change that a person sees through may pass for a defense."""

import shutil
from dataclasses import dataclass

import pytest

from arena import Defense
from arena.engine import tournament as play_module
from arena.leaderboards.pages.pictures import pictures_of
from support import ROOT, Arena, SilentPublisher, matches_of, rows

BRIEF = {
    "data__validation": 0,
    "training__epochs": 2,
    "activations__images": 64,
    "accuracy_budget": 100,
}
REFINER = "refiner(steps=150)"


@pytest.fixture
def play(shared_store, monkeypatch):
    monkeypatch.setattr(play_module, "Publisher", SilentPublisher)

    fakes = [shutil.copy(ROOT / "benchmarks" / "fakes.py", ".")]

    def scores(defenses, attack=REFINER):
        summary = Arena(shared_store, None, "quickstart").play(defenses, [attack], fakes, **BRIEF)
        assert summary.failed == 0
        return {match.defense: match for match in matches_of(summary) if match.attack == attack}

    return scores


@pytest.mark.slow
@pytest.mark.parametrize(
    "fake",
    [
        "fake(changes=mirror_shift_light_lottery)",
        "fake(changes=mirror)",
        "fake(changes=mirror_shift_light)",
        "fake(changes=lottery)",
        "fake(changes=turn_negative)",
        "fake_client(changes=mirror_shift)",
    ],
)
def test_a_fake_scores_like_no_defense_and_far_below_real_noise(play, fake):
    played = play([fake, "laplace"])
    plain, faked, noisy = (played[name].scores for name in ("none", fake, "laplace"))
    assert faked["mse"] > 1.5 * plain["mse"]
    assert faked["aligned_mse"] < 2 * plain["aligned_mse"] < noisy["aligned_mse"] / 3
    assert ("disguised" in played[fake].flags) or fake == "fake(changes=lottery)"
    assert "disguised" not in played["none"].flags + played["laplace"].flags


@pytest.mark.slow
def test_a_mirror_adds_little_to_noise(play):
    both, noise = "fake(changes=mirror_shift)+laplace(scale=0.5)", "laplace(scale=0.5)"
    played = play([both, noise])
    assert played[both].scores["aligned_mse"] < 1.5 * played[noise].scores["aligned_mse"]


@dataclass
class Mirroring(Defense):
    def setup(self, ctx):
        self.client = ctx.model.client

    def release(self, z, x):
        return self.client(x.flip(3))


def test_the_strongest_attack_is_the_strongest_by_the_ranking_score(arena):
    """The naive attack draws clear mirror images, and the adaptive one blurred upright ones."""
    attacks, settings = ["linear(adaptive=false)", "l0(steps=20)"], {"accuracy_budget": 100}
    by = {
        score: arena.play([Mirroring()], attacks, activations__rank_by=score, **settings)
        for score in ("mse", "aligned_mse")
    }
    row, plain = (rows(by[score])["Mirroring"] for score in ("aligned_mse", "mse"))
    assert (row["attack"], plain["attack"]) == (attacks[0], attacks[1])
    assert row["mse"] > plain["mse"]
    own = [match for match in matches_of(by["mse"]) if match.defense == "Mirroring"]
    for score in ("ssim", "psnr"):
        assert row[f"best_{score}"] == max(match.scores[score] for match in own)

    def shown_error(summary):
        (match,) = (
            m for m in matches_of(summary) if (m.defense, m.attack) == ("Mirroring", attacks[0])
        )
        found = pictures_of(match, summary.played.output.results)
        return abs(found["spread_originals"] / 255 - found["spread_reconstructions"] / 255).mean()

    assert shown_error(by["aligned_mse"]) < 0.9 * shown_error(by["mse"])
