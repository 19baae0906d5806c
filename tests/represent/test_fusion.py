import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tensorae import TensorAutoencoder, TensorMetric
from tensorae.represent import fuse

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


def places_of(number, parts, rng):
    """Where the fused tensor changes when only that modality does."""
    changed = [rng.normal(size=X.shape) if k == number else X for k, X in enumerate(parts)]
    return (fuse(changed) != fuse(parts)).any(axis=0)


@settings(max_examples=30)
@given(st.lists(shapes, min_size=2, max_size=3))
def test_every_element_is_kept_and_the_metric_stops_at_the_seam(rng, sample_shapes):
    parts = [rng.normal(size=(12, *shape)) for shape in sample_shapes]
    fused = fuse(*parts)
    places = [places_of(number, parts, rng) for number in range(len(parts))]
    assert np.sum(places, axis=0).max() == 1
    default = TensorAutoencoder(1, n_epochs=0).fit(fused).metric_
    for number, X in enumerate(parts):
        rows = X.reshape(12, -1)
        mean, rms = rows.mean(axis=1)[:, None], np.sqrt((rows**2).mean(axis=1))[:, None]
        scores = (rows - mean) / rows.std(axis=1)[:, None] if rows.shape[1] > 1 else rows[:, :0]
        expected, own = np.hstack([scores, mean / rms, np.log(rms)]), fused[:, places[number]]
        assert np.abs(expected[:, :, None] - own[:, None]).max(axis=0).min(axis=1).max() < 1e-5
        for metric in default, TensorMetric(fused.shape[1:], 1.0):
            blurred = metric.apply(places[number][None].astype(float))[0]
            assert blurred[places[number - 1]].max() < 1e-7 * blurred.max()


@pytest.mark.parametrize("small", [(24, 26), (50, 3, 2), (40,), (12, 30, 40)])
def test_neither_modality_drowns_the_other(rng, small):
    parts = [rng.integers(256, size=(50, 12, 30, 40)), 5 + 1e-4 * rng.normal(size=(50, *small))]
    variance = fuse(parts).var(axis=0)
    first, second = (variance[places_of(number, parts, rng)].sum() for number in (0, 1))
    assert first / second == pytest.approx(1, abs=0.1)


def test_samples_are_fused_independently(rng, tmp_path):
    lips, audio = rng.integers(256, size=(9, 4, 6, 5), dtype=np.uint8), rng.normal(size=(9, 3, 5))
    together = fuse(lips, audio)
    assert_array_equal(fuse(lips[3:4], audio[3:4]), together[3:4])
    assert_array_equal(fuse(np.asfortranarray(lips), audio, out=tmp_path / "a.npy"), together)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_change_of_unit_only_shifts(rng, unit):
    a, b = rng.normal(size=(2, 9, 6, 6))
    shift = fuse(a * unit, b) - fuse(a, b)
    assert_allclose(shift - shift[0], 0, atol=1e-4)
    assert (np.abs(shift[0]) > 1e-4).sum() == 1


def test_constant_samples_stay_distinct():
    fused = fuse(np.array([0, 0.1, -0.1, 7])[:, None] * np.ones(6), np.zeros((4, 3)))
    assert np.isfinite(fused).all()
    assert len(np.unique(fused, axis=0)) == 4


@pytest.mark.parametrize(
    ("modalities", "cause"),
    [
        ([np.ones((3, 2))], "at least two"),
        ([np.ones((3, 2)), np.ones((4, 2))], r"same samples; they have \[3, 4\]"),
        ([np.ones((2, 2)), [[1, 2], [3, np.nan]]], "Modality 1 contains NaN, first in sample 1"),
        ([np.ones((2, 0)), np.ones((2, 2))], "empty"),
        ([["a.png"], ["a.wav"]], "real numbers"),
    ],
)
def test_bad_input(modalities, cause):
    with pytest.raises(ValueError, match=cause):
        fuse(*modalities)
