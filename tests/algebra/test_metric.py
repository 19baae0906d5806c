import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, metric_matrix, metric_matrix_by_mode
from scipy.ndimage import correlate1d
from scipy.spatial.distance import cdist

from tensorae import TensorMetric

shapes = (
    st.lists(st.integers(1, 4) | st.integers(1, 40), min_size=1, max_size=6)
    .map(tuple)
    .filter(lambda shape: math.prod(shape) <= 400)
)
sigmas = st.sampled_from([0, 0.2, 0.5, 1.0, 1.7, 3.0, 50.0])


def matrix_of(metric, dtype=np.float64):
    basis = np.eye(metric.size, dtype=dtype).reshape(-1, *metric.shape)
    return metric.apply(basis).reshape(metric.size, -1)


@given(shape=shapes, sigma=sigmas)
def test_g_is_equation_2(variant, shape, sigma):
    metric, G = TensorMetric(shape, sigma), metric_matrix(shape, sigma)
    assert_close(matrix_of(metric), G, 1e-14)
    assert_close(matrix_of(metric, np.float32), G, 1e-6)
    assert_close(metric.to_sparse().toarray(), G, 1e-14)


@given(shape=shapes, data=st.data())
def test_one_sigma_per_mode(variant, shape, data):
    by_mode = tuple(data.draw(sigmas) for _ in shape)
    G = metric_matrix_by_mode(shape, by_mode)
    assert_close(matrix_of(TensorMetric(shape, by_mode)), G, 1e-14)


@given(shapes, sigmas, st.sampled_from([np.float32, np.float64]))
def test_g_is_positive_semidefinite(shape, sigma, dtype):
    values = np.linalg.eigvalsh(matrix_of(TensorMetric(shape, sigma), dtype).astype(float))
    assert values[0] >= -20 * np.finfo(dtype).eps * values[-1]


@given(shapes, sigmas)
def test_every_distance_is_equation_1(variant, shape, sigma):
    X, Y = np.random.default_rng(0).normal(size=(2, 5, *shape))
    metric, gaps = TensorMetric(shape, sigma), (X[:, None] - Y).reshape(5, 5, -1)
    want = np.sqrt(np.einsum("abi,ij,abj->ab", gaps, metric_matrix(shape, sigma), gaps))
    assert_close(metric.distance(X, Y), want.diagonal(), 1e-9)
    assert_close(metric.distance(X[0], Y), want[0], 1e-9)
    assert metric.distance(X[1], Y[2]) == pytest.approx(want[1, 2])
    assert_close(metric.pairwise(X, Y), want, 1e-9)
    assert_close(np.linalg.norm(metric.embed(X)[:, None] - metric.embed(Y), axis=2), want, 1e-9)


@pytest.mark.parametrize("shape", [(100_000,), (300, 3), (3, 300), (50_000, 5)])
def test_long_modes_stay_banded(variant, shape, rng):
    X, metric = rng.normal(size=(3, *shape)), TensorMetric(shape, 2.0)
    want = X / (8 * np.pi)
    for axis in range(1, X.ndim):
        want = correlate1d(want, np.exp(-(np.arange(-20, 21) ** 2) / 8), axis, mode="constant")
    assert_close(metric.apply(X), want, 1e-13)
    assert_close((metric.embed(X) ** 2).sum(1), (X * want).reshape(3, -1).sum(1), 1e-11)


@pytest.mark.parametrize("shape", [(7, 5), (19, 18)])
def test_many_pairs_of_many_samples(variant, shape, rng):
    X, metric = rng.normal(size=(700, *shape)), TensorMetric(shape, 3.0)
    flat = X.reshape(700, -1)
    want = cdist(flat[::50], flat, "mahalanobis", VI=metric_matrix(shape, 3.0))
    D = metric.pairwise(X)
    assert np.array_equal(D, D.T)
    assert_close(D[::50], want, 1e-9)
    assert_close(metric.pairwise(X[::50], X), want, 1e-9)
    assert_close(metric.embed(np.float32(X)), metric.embed(X), 1e-5)


def test_pairwise_resolves_near_pairs_far_from_the_origin(rng):
    X = 1e6 + 100 * rng.normal(size=(6, 5, 4))
    X[1], X[3] = X[0], X[2] + 1e-4 * rng.normal(size=(5, 4))
    metric = TensorMetric((5, 4))
    D = metric.pairwise(X)
    assert not D.diagonal().any()
    assert D[0, 1] < 1e-10
    assert D[2, 3] == pytest.approx(metric.distance(X[2], X[3]), rel=1e-6)


def test_an_outlier_costs_the_other_pairs_no_digits(rng):
    X, metric = rng.normal(size=(6, 5, 4)), TensorMetric((5, 4))
    want, X[3] = metric.pairwise(X[:3]), 1e20
    assert_close(metric.pairwise(X)[:3, :3], want, 1e-12)


def test_unsigned_samples_do_not_wrap(rng):
    X, Y = rng.integers(256, size=(2, 4, 6, 6), dtype=np.uint8)
    metric = pickle.loads(pickle.dumps(TensorMetric((6, 6))))
    assert_close(metric.distance(X, Y), metric.distance(1.0 * X, 1.0 * Y), 0)
    assert_close(metric.apply(np.asfortranarray(X)), metric.apply(1.0 * X), 0)


@pytest.mark.parametrize("method", ["apply", "embed", "pairwise", "distance"])
def test_bad_samples_are_refused(method):
    call, extra = getattr(TensorMetric((2, 3)), method), [np.ones((2, 3))] * (method == "distance")
    for value, message in (np.nan, "NaN, first in sample 1"), (-np.inf, "infinity"):
        X = np.ones((2, 2, 3))
        X[1, 1, 2] = value
        with pytest.raises(ValueError, match=message):
            call(X, *extra)
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        call(np.ones((4, 3, 2)), *extra)
    assert len(call(np.ones((0, 2, 3)), *extra)) == 0


@pytest.mark.parametrize("sigma", [-1, np.nan, np.inf, (1, 1, 1), "wide", None])
def test_bad_sigma_is_refused(sigma):
    with pytest.raises(ValueError, match="sigma"):
        TensorMetric((2, 3), sigma)


def test_a_matrix_too_large_is_refused():
    with pytest.raises(MemoryError, match="apply"):
        TensorMetric((192, 144, 3, 100)).to_sparse()
