import tracemalloc

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from reference import assert_close
from scipy.ndimage import gaussian_filter

from tensorae import PatchAutoencoder
from tensorae._input import Rows
from tensorae.networks._geometry import Geometry


def literal_features(model, X):
    """Every patch and every code, stored whole, then the means over cells that overlap by half."""
    order, is_channel = X.ndim - 1, model._geometry.is_channel
    modes = tuple(range(1, order + 1))
    windows = sliding_window_view((X - model.offset_) / model.scale_, model.patch_shape_, modes)
    windows = windows[(slice(None), *(slice(None, None, step) for step in model.stride_))]
    patches = windows.reshape(*windows.shape[: order + 1], -1)
    if model.contrast_floor is not None:
        patches = patches - patches.mean(axis=-1, keepdims=True)
        patches = patches / np.sqrt(patches.var(axis=-1, keepdims=True) + model.contrast_floor)
    sums = patches @ model.filters_.reshape(model.n_filters, -1).T + model.biases_
    codes = reference.FUNCTIONS[model.activation](sums)
    codes = codes.squeeze(tuple(np.compress(is_channel, modes)))
    for axis, n_cells in enumerate(model.pool_shape_, 1):
        n = codes.shape[axis]
        n_segments = min(n_cells + 1, n)
        segment = np.floor((np.arange(n) + 0.5) * n_segments / n + 1e-9)
        cells = [(segment >= c) & (segment <= c + n_segments - n_cells) for c in range(n_cells)]
        codes = np.stack([codes.compress(cell, axis).mean(axis) for cell in cells], axis)
    return np.sqrt(codes) if model.activation in ("relu", "sigmoid") else codes


@st.composite
def geometries(draw):
    shape = draw(st.lists(st.integers(5, 11), min_size=1, max_size=3))
    patch = [draw(st.integers(1, n - 1)) for n in shape]
    stride = [draw(st.integers(1, 3)) for _ in shape]
    places = [(n - side) // step + 1 for n, side, step in zip(shape, patch, stride, strict=True)]
    pool, channels = [draw(st.integers(1, n)) for n in places], draw(st.sampled_from([[], [3]]))
    return shape + channels, {"patch_shape": patch + channels, "stride": stride, "pool_shape": pool}


@given(
    geometry=geometries(),
    n_filters=st.sampled_from([1, 2, 7, 70]),
    n_rows=st.sampled_from([1, 5]),
    activation=st.sampled_from(list(reference.FUNCTIONS)),
    contrast_floor=st.sampled_from([None, 0.1]),
)
def test_encode_is_the_literal_computation(
    geometry, n_filters, n_rows, activation, contrast_floor, variant, rng
):
    X = rng.normal(size=(n_rows, *geometry[0])) * 3 + 7
    model = PatchAutoencoder(**geometry[1], n_filters=n_filters, precision="float64", n_epochs=0)
    model.set_params(activation=activation, contrast_floor=contrast_floor, n_patches=50).fit(X)
    assert_close(model.encode(X) + 1, literal_features(model, X) + 1, 1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("auto", 2e-3)])
def test_many_filters_and_large_patches(precision, tolerance, variant, rng):
    X = rng.integers(256, size=(3, 30, 27, 3), dtype=np.uint8)
    model = PatchAutoencoder(10, 1101, precision=precision, n_epochs=0).fit(X)
    assert_close(model.encode(X) ** 2, literal_features(model, X) ** 2, tolerance)


@pytest.mark.parametrize(
    ("shape", "patch", "pool"),
    [
        ((32, 32, 3), (6, 6, 3), (3, 3)),
        ((3, 32, 32), (3, 6, 6), (3, 3)),
        ((12, 30, 40), (4, 5, 6), (3, 3, 3)),
        ((400,), (32,), (8,)),
        ((2, 3), (2, 3), (1, 1)),
    ],
)
def test_defaults_follow_the_shape(shape, patch, pool, rng):
    X = gaussian_filter(rng.normal(size=(6, *shape)), (0, *[1] * len(shape)))
    model = PatchAutoencoder(n_epochs=0).fit(X)
    assert model.filters_.shape == (512, *patch)
    assert model.encode(X).shape == (6, *pool, 512)


def test_a_second_model_takes_the_firsts_filters_for_channels(rng):
    X = gaussian_filter(rng.normal(size=(40, 24, 24)), (0, 2, 2))
    maps = PatchAutoencoder(4, 16, 9, n_epochs=1, random_state=0).fit(X).encode(X)
    assert PatchAutoencoder(n_filters=8, n_epochs=1).fit(maps).patch_shape_ == (3, 3, 16)


def test_learning_finds_the_shapes_that_the_samples_are_made_of(rng):
    atoms = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    X = (rng.laplace(size=(4000, 16)) * (rng.random((4000, 16)) < 0.15)) @ atoms

    def found(n_epochs):
        model = PatchAutoencoder(16, 64, contrast_floor=None, n_epochs=n_epochs, random_state=0)
        filters = model.fit(X).filters_
        return (filters @ atoms.T / np.linalg.norm(filters, axis=1)[:, None]).max(axis=0).mean()

    assert found(0) < 0.7
    assert found("auto") > 0.9


def test_responses_are_standardised(rng):
    X = gaussian_filter(rng.normal(size=(500, 8, 8)), (0, 1, 1))
    model = PatchAutoencoder(4, 10, 5, activation="linear", cutoff=0.7, n_epochs=1).fit(X)
    codes = model.encode(X).reshape(-1, 10)
    assert_close([codes.mean(axis=0), codes.std(axis=0)], [[-0.7] * 10, [1] * 10], 0.02)


def test_transform_stores_neither_patches_nor_maps(rng):
    X = rng.integers(256, size=(4, 200, 200), dtype=np.uint8)
    model = PatchAutoencoder(12, 256, stride=1, n_epochs=0, n_patches=500, n_threads=1).fit(X)
    tracemalloc.start()
    model.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 189 * 189 * 144 * 4 / 4  # a quarter of one sample's patches


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"patch_shape": 9}, "too large"),
        ({"pool_shape": 7}, "too large"),
        ({"stride": (1, 1, 1)}, "does not suit"),
        ({"patch_shape": (0, 2)}, "patch_shape"),
    ],
)
def test_shapes_that_cannot_be_met(arguments, words, digits):
    with pytest.raises(ValueError, match=words):
        PatchAutoencoder(**arguments).fit(digits[0][:20])


def test_many_channels_shorten_the_default_patch(rng):
    X = gaussian_filter(rng.normal(size=(5, 128, 300)), (0, 3, 0))
    assert Geometry.settle(Rows(X), None, None, None).patch_shape == (6, 300)


def test_partial_fit_keeps_its_geometry(digits):
    model = PatchAutoencoder(n_filters=4).partial_fit(digits[0][:20])
    with pytest.raises(ValueError, match="cannot change"):
        model.set_params(pool_shape=2).partial_fit(digits[0][:20])


def test_coarse_pictures_keep_both_modes(digits):
    assert PatchAutoencoder(n_epochs=0).fit(digits[0]).pool_shape_ == (3, 3)
