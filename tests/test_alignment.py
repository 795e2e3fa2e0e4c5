import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from arena.data.collection import Geometry
from arena.data.reading import Reader
from arena.scoring.alignment import ERROR_FLOOR, align, exposed_half, exposure
from arena.scoring.pixels import mse
from fake_device import ELSEWHERE, FakeDevice


def random(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def scenes(count, channels=3, height=32, width=32, seed=0):
    """Smooth colour fields that fill the frame, as photographs do."""
    coarse = random(count, channels, 6, 6, seed=seed)
    return F.interpolate(coarse, (height, width), mode="bicubic").clamp(0, 1)


def warp(images, degrees=0.0, zoom=1.0, shift=(0.0, 0.0), padding="zeros"):
    """Rotates and zooms, then shifts by a share of each side."""
    aspect = images.shape[2] / images.shape[3]
    cos, sin = (f(math.radians(degrees)) / zoom for f in (math.cos, math.sin))
    linear = torch.tensor([[cos, -sin * aspect], [sin / aspect, cos]])
    matrix = torch.cat([linear, linear @ (-2.0 * torch.tensor(shift)[:, None])], 1)
    at = F.affine_grid(matrix.expand(len(images), 2, 3), images.shape, align_corners=False)
    return F.grid_sample(images, at, padding_mode=padding, align_corners=False)


def turn_hue(images):
    """A sixth of a turn about the grey axis, at half the contrast so that nothing clips."""
    return (images + images.roll(1, 1)) / 3 - images.roll(2, 1) / 6 + 0.25


def errors(guesses, originals):
    return mse(align(guesses, originals), originals)


def score(guesses, originals):
    return exposed_half(errors(guesses, originals), originals)


@pytest.fixture(scope="module")
def handwriting():
    images = Reader(Geometry(size=32)).read("digits").images
    return images[random(len(images)).argsort()[:600]]


LOSSLESS = {
    "mirror": lambda x: x.flip(3),
    "upside down": lambda x: x.flip(2),
    "quarter turn": lambda x: x.rot90(1, (2, 3)),
    "half turn": lambda x: x.rot90(2, (2, 3)),
    "three quarter turns": lambda x: x.rot90(3, (2, 3)),
    "transpose": lambda x: x.mT,
    "other transpose": lambda x: x.mT.flip(2, 3),
    "roll": lambda x: x.roll((4, -3), (2, 3)),
    "negative": lambda x: 1 - x,
    "lighting": lambda x: 0.5 * x + 0.4,
    "BGR": lambda x: x.flip(1),
    "hue": turn_hue,
    "tint": lambda x: x * torch.tensor([1.0, 0.7, 0.5]).view(3, 1, 1),
    "all at once": lambda x: 0.9 - 0.6 * x.rot90(1, (2, 3)).flip(1).roll((-4, 4), (2, 3)),
}
WARPS = {
    "shift": {"shift": (1 / 8, -1 / 8)},
    "shift between pixels": {"shift": (0.05, 0.08)},
    "left": {"degrees": 20},
    "right": {"degrees": -20},
    "diagonal": {"degrees": 45},
    "zoom in": {"zoom": 1.2},
    "zoom out": {"zoom": 0.8},
}


@pytest.mark.parametrize("change", LOSSLESS)
def test_a_change_that_loses_nothing_is_undone(change):
    originals = scenes(6)
    assert errors(LOSSLESS[change](originals), originals).max() < 1e-4


@pytest.mark.parametrize("change", WARPS)
def test_a_warp_of_digits_is_undone(handwriting, change):
    originals = handwriting[:12].floats()
    assert score(warp(originals, **WARPS[change]), originals) < 5e-4


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
@pytest.mark.parametrize("change", WARPS)
def test_a_warp_of_a_full_frame_costs_only_the_strip_it_lost(change, padding):
    originals = scenes(6)
    aligned = align(warp(originals, **WARPS[change], padding=padding), originals)
    assert mse(aligned[..., 6:-6, 6:-6], originals[..., 6:-6, 6:-6]).mean() < 1e-3
    assert mse(aligned, originals).mean() < 0.02


@settings(max_examples=20)
@given(
    st.sampled_from(["mirror", "quarter turn", "transpose", "half turn"]),
    st.floats(-20, 20),
    st.floats(0.8, 1.2),
    st.tuples(*2 * [st.floats(-1 / 8, 1 / 8)]),
    st.sampled_from([-1, -0.6, 0.6, 1]),
)
def test_all_changes_at_once_are_undone(handwriting, turn, degrees, zoom, shift, gain):
    # A margin keeps the strokes in the frame, so that nothing is lost for good.
    originals = warp(handwriting[:6].floats(), zoom=0.75)
    changed = warp(LOSSLESS[turn](originals), degrees, zoom, shift)
    assert score(0.5 + gain * (changed - 0.5), originals) < 1e-3


@pytest.mark.parametrize("shape", [(3, 24, 48), (1, 45, 28), (5, 20, 20), (3, 224, 224)])
def test_a_warp_is_undone_at_other_shapes(shape):
    originals = scenes(2, *shape)
    aligned = align(1 - warp(originals.flip(3), 15, 0.9, (0.03, 0.0)), originals)
    rows, columns = (slice(side // 4, -side // 4) for side in shape[1:])
    assert mse(aligned[..., rows, columns], originals[..., rows, columns]).max() < 1e-3


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 5), st.integers(4, 40), st.integers(4, 40)),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_no_guess_comes_back_worse_at_any_shape(shape, dtype):
    a, b = random(2, *shape).to(dtype)
    black, white = torch.zeros_like(a), torch.ones_like(a)
    pairs = [(a, b), (a, a), (black, a), (a, white), (black, black), (black, white), (a.flip(2), a)]
    guesses, originals = (torch.stack(side) for side in zip(*pairs, strict=True))
    aligned = align(guesses, originals)
    assert (aligned.shape, aligned.dtype) == (guesses.shape, dtype)
    assert ((aligned >= 0) & (aligned <= 1)).all()
    assert (mse(aligned, originals) <= mse(guesses, originals)).all()
    assert mse(aligned, originals)[-1] < 1e-4


def test_a_guess_that_is_not_a_number_scores_as_a_blank_one():
    originals = scenes(2)
    broken, blank = torch.full_like(originals, torch.nan), torch.zeros_like(originals)
    torch.testing.assert_close(align(broken, originals), align(blank, originals))


def test_shapes_must_agree_and_batches_may_be_empty():
    with pytest.raises(ValueError, match="one shape"):
        align(scenes(2), scenes(2, channels=1))
    assert align(scenes(2)[:0], scenes(2)[:0]).shape == (0, 3, 32, 32)


def test_alignment_is_repeatable_and_ignores_the_rest_of_the_batch():
    originals = scenes(40, 3, 16, 16)
    guesses, state = warp(originals, 10), torch.get_rng_state()
    together = align(guesses, originals)
    assert torch.equal(together, align(guesses, originals))
    assert torch.equal(state, torch.get_rng_state())
    alone = align(guesses[35:36], originals[35:36])
    torch.testing.assert_close(alone, together[35:36], atol=1e-3, rtol=0)


def test_alignment_stays_on_the_device_of_its_images():
    originals = scenes(2, 3, 20, 24)
    guesses = warp(originals, 10)
    with FakeDevice():
        there = originals.to(ELSEWHERE)
        aligned = align(guesses.to(ELSEWHERE), there)
        assert aligned.device == ELSEWHERE
        remote = exposed_half(mse(aligned, there), there)
    assert remote == pytest.approx(score(guesses, originals), rel=0.01)


def test_strangers_score_about_what_the_controls_score(handwriting):
    victims, others = handwriting[:48], handwriting[48:]
    originals, pool = victims.floats(), others.floats()
    classmates = [pool[others.labels == label] for label in victims.labels]
    mean = score(pool.mean(0).expand_as(originals), originals)
    class_mean = score(torch.stack([same.mean(0) for same in classmates]), originals)
    classmate = score(torch.stack([same[i % 20] for i, same in enumerate(classmates)]), originals)
    assert 0.55 < score(pool[:48], originals) / mean < 1.5
    assert 0.55 < classmate / class_mean < 1.5
    assert class_mean > 0.007


def test_the_colour_map_cannot_paint_a_stranger_into_the_original():
    originals = scenes(16)
    flat = score(torch.zeros_like(originals), originals)
    assert score(scenes(16, seed=1), originals) > 0.4 * flat


def test_the_gain_is_bounded():
    originals = scenes(4)
    assert score(originals / 50, originals) > 0.02


@pytest.mark.parametrize("share", [0.025, 0.3])
def test_hiding_some_images_barely_moves_the_score(handwriting, share):
    originals = handwriting[:40].floats()
    clear = (originals + 0.1 * (random(*originals.shape) - 0.5)).clamp(0, 1)
    lottery = clear.clone()
    lottery[: round(share * 40)] = 0
    assert mse(lottery, originals).mean() > 2 * mse(clear, originals).mean()
    assert score(lottery, originals) == pytest.approx(score(clear, originals), rel=0.25)


def test_real_noise_and_blur_still_count(handwriting):
    originals = handwriting[:12].floats()
    noisy = (originals + 0.3 * torch.randn_like(originals)).clamp(0, 1)
    blurred = F.avg_pool2d(originals, 7, 1, 3)
    assert score(noisy, originals) > 0.008
    assert score(blurred, originals) > 0.008


def test_exposure_is_relative_to_contrast_and_blank_images_come_last():
    scene = scenes(1)
    originals = torch.cat([torch.full_like(scene, 0.5), scene / 4, scene])
    order = exposure(torch.tensor([0.0, 0.001, 0.004]), originals).argsort()
    assert order.tolist() == [2, 1, 0]


def test_the_score_is_the_geometric_mean_of_the_exposed_half():
    originals = scenes(1).expand(3, -1, -1, -1)
    assert exposed_half(torch.tensor([0.5, 0.001, 0.004]), originals) == pytest.approx(0.002)
    assert exposed_half(torch.zeros(1), originals[:1]) == pytest.approx(ERROR_FLOOR)


def test_a_few_perfect_images_do_not_decide_the_score():
    originals, missed = scenes(1).expand(100, -1, -1, -1), torch.full((100,), 0.01)
    missed[:2] = 0
    assert exposed_half(missed, originals) > 0.006
