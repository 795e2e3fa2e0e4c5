import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from skimage import metrics

from arena import Images
from arena.scoring.answers import still_improving
from arena.scoring.classes import frechet_distance, knn_distance
from arena.scoring.pixels import mse, psnr, ssim
from arena.scoring.reconstructions import control_scores, measure
from arena.tracks.activations.track_info import BUILT_IN

PLAIN = {name: BUILT_IN[name] for name in ("mse", "ssim", "psnr")}


def pixel_scores(guesses, originals):
    return {name: measure(score, guesses, originals).summary for name, score in PLAIN.items()}


def test_constant_images():
    scores = pixel_scores(torch.full((2, 3, 32, 32), 0.5), torch.full((2, 3, 32, 32), 0.6))
    assert scores["mse"] == pytest.approx(0.01)
    assert scores["psnr"] == pytest.approx(20)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 45)])
def test_scores_equal_scikit_images_on_a_blurred_pair(shape):
    sharp = torch.rand(1, *shape)
    blurred = F.avg_pool2d(sharp, 5, 1, 2)
    a, b = sharp[0].double().numpy(), blurred[0].double().numpy()
    expected = metrics.structural_similarity(
        a, b, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    scores = pixel_scores(blurred, sharp)
    assert scores["ssim"] == pytest.approx(expected, abs=1e-9)
    assert scores["mse"] == pytest.approx(metrics.mean_squared_error(a, b))
    assert scores["psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(a, b, data_range=1))


def test_padded_ssim_equals_the_plain_convolution():
    a, b = torch.rand(2, 4, 1, 20, 20, dtype=torch.double)
    taps = torch.exp(-((torch.arange(11.0).double() - 5) ** 2) / 4.5)
    window = torch.outer(taps, taps) / taps.sum() ** 2
    ma, mb, aa, bb, ab = (
        F.conv2d(x, window[None, None], padding=5) for x in (a, b, a * a, b * b, a * b)
    )
    plain = (2 * ma * mb + 1e-4) * (2 * (ab - ma * mb) + 9e-4)
    plain /= (ma**2 + mb**2 + 1e-4) * (aa - ma**2 + bb - mb**2 + 9e-4)
    torch.testing.assert_close(ssim(a, b, padded=True), plain.mean((1, 2, 3)))


@given(st.integers(1, 4), st.integers(4, 20), st.integers(4, 20))
def test_an_image_matches_itself_at_any_size(channels, height, width):
    a, b = torch.rand(2, 2, channels, height, width, dtype=torch.double)
    torch.testing.assert_close(ssim(a, a), torch.ones(2).double())
    torch.testing.assert_close(ssim(a, b), ssim(b, a))
    assert mse(a, a).max() == 0
    assert psnr(a, a).isfinite().all()


def test_psnr_is_averaged_over_images_not_taken_of_the_mean_error():
    guesses = torch.tensor([0.1, 0.01]).view(2, 1, 1, 1).expand(2, 1, 12, 12)
    assert pixel_scores(guesses, torch.zeros_like(guesses))["psnr"] == pytest.approx(30)


def test_guesses_come_from_the_auxiliary_images():
    def flat(values, labels):
        pixels = torch.tensor(values, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 1, 12, 12)
        return Images(pixels, torch.tensor(labels))

    # Class 2 has no auxiliary image, so its guess is the overall mean.
    scores = control_scores(BUILT_IN, flat([0, 255], [0, 1]), flat([0, 255], [0, 2]))
    assert scores["baseline_mse"] == pytest.approx(0.25)
    assert scores["class_mean_mse"] == pytest.approx(0.125)


def test_frechet_distance_equals_the_textbook_formula():
    a, b = torch.randn(50, 6).double(), torch.randn(80, 6).double() @ torch.randn(6, 6).double() + 1
    ca, cb = np.cov(a.numpy().T), np.cov(b.numpy().T)
    expected = float((a.mean(0) - b.mean(0)).square().sum())
    expected += np.trace(ca + cb - 2 * scipy.linalg.sqrtm(ca @ cb).real)
    assert frechet_distance(a, b) == pytest.approx(expected)


def test_knn_distance_is_squared_and_within_the_class():
    known, labels = torch.tensor([[3.0, 4.0], [0.0, 0.1], [9.0, 9.0]]), torch.tensor([0, 1, 0])
    assert knn_distance(torch.zeros(1, 2), torch.tensor([0]), known, labels) == pytest.approx(25)


def test_convergence():
    assert still_improving([0.05 * 0.8**step for step in range(10)])
    assert not still_improving([0.05, 0.02, 0.0101, 0.01, 0.01, 0.0102])
    assert not still_improving([-10, -200, -300, -301, -301.5])
    assert not still_improving([])
