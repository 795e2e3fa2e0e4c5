"""The defenses that bound what is sent and then add Gaussian noise."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from arena import InputError
from arena.defenses.cem import CENTRES, k_means, spread_out
from arena.defenses.gaussian_channel import GaussianChannel
from arena.defenses.local_dp import LocalDp, delta_of, largest_mu
from arena.defenses.sieve import Sieve
from arena.plugins.documents import meanings_of
from arena.tracks.training.replay import kept_moments, replay
from support import last_release, rows, trained


@pytest.mark.parametrize("loudness", [1e-4, 1.0, 1e4])
def test_no_client_can_shout_over_the_channel(loudness):
    z = loudness * torch.randn(4, 50, 20, 20)
    sent = GaussianChannel(sigma=2).release(z, z)
    torch.testing.assert_close(sent.flatten(1).std(1), torch.ones(4), atol=0.03, rtol=0)
    likeness = torch.cosine_similarity(sent.flatten(), z.flatten(), dim=0)
    assert likeness == pytest.approx(1 / math.sqrt(5), abs=0.02)
    assert GaussianChannel().release(0 * z, z).isfinite().all()


def test_a_sieve_is_noisy_from_its_first_step_and_wastes_no_power_on_a_mean(arena):
    release, inputs = last_release(arena, "sieve(sigma=1)", activations__epochs=None)
    images = inputs.splits["auxiliary"]
    send = replay(kept_moments(release.train, inputs)[:1], inputs, images).send
    with torch.no_grad():
        first, second = (send(images.floats()) for _ in range(2))
    assert torch.cosine_similarity(first.flatten(), second.flatten(), 0) == pytest.approx(
        0.5, abs=0.1
    )
    assert first.mean((0, 2, 3)).abs().max() < 0.15


def test_an_inherited_parameter_keeps_its_meaning():
    assert meanings_of(Sieve)["sigma"] == meanings_of(GaussianChannel)["sigma"] != ""


def test_the_gaussian_bound_is_exact():
    assert largest_mu(4.38, 1e-5) == pytest.approx(1, abs=0.002)

    def excess(t):
        return max(0, stats.norm.pdf(t, 1.5) - math.e**2 * stats.norm.pdf(t))

    assert delta_of(2, 1.5) == pytest.approx(integrate.quad(excess, 0, 12)[0], rel=1e-4)


@given(st.floats(0.001, 1e6), st.floats(1e-12, 0.5))
def test_the_noise_is_enough_and_no_more(epsilon, delta):
    mu = largest_mu(epsilon, delta)
    assert delta_of(epsilon, 0.999 * mu) <= delta < delta_of(epsilon, 1.001 * mu)


def test_two_images_differ_by_at_most_mu_standard_deviations():
    defense, loud = LocalDp(epsilon=8, clip=3), torch.full((40_000, 1), 1e6)
    up, down = defense.release(loud, loud), defense.release(-loud, loud)
    assert (up.mean() - down.mean()) / up.std() == pytest.approx(largest_mu(8, 1e-5), rel=0.03)


def test_a_small_epsilon_leaves_a_guess_and_the_board_says_what_is_covered(arena):
    board = rows(arena.play(["bottleneck+local_dp(epsilon=[0.1, 100000])"]))
    private, open_ = (board[f"bottleneck+local_dp(epsilon={e})"] for e in (0.1, 100000.0))
    assert open_["mse"] < 0.8 * private["mse"]
    assert private["mse"] > 0.9 * private["baseline_mse"]
    assert (
        private["guarantee"] == "one release (ε=0.1, δ=1e-05)-DP; not labels, weights or training"
    )
    with pytest.raises(InputError, match="put local_dp last"):
        arena.prepare(["local_dp+advnoise"])


def test_k_means_finds_separate_clusters():
    truth = 100 * torch.eye(CENTRES)
    points = truth.repeat(20, 1) + torch.randn(20 * CENTRES, CENTRES)
    assert torch.cdist(truth, k_means(points, spread_out(points))).amin(1).max() < 2


def test_cem_draws_clusters_together_where_its_control_does_not(arena):
    def variances(weight):
        (phase,) = trained(arena, f"cem(weight={weight})", training__epochs=8)
        return phase.values["curves"].get("cluster_variance")

    assert variances(0) is None
    assert variances(100)[-1] < 0.6 * variances(1e-9)[-1]
