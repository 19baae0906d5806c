"""Searches against brute force, on data made to mislead a low-precision screen."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from scipy.spatial.distance import cdist

from tensorae._groups import distinct_rows
from tensorae._input import as_rows
from tensorae.features._neighbours import CelledPoints, Points, SparsePoints

KINDS = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)),
    "far": lambda rng, n, d: 1e9 + rng.normal(size=(n, d)),
    "tight clusters": lambda rng, n, d: (
        1e6 * rng.normal(size=(5, d))[np.arange(n) % 5] + 1e-3 * rng.normal(size=(n, d))
    ),
    "sphere": lambda rng, n, d: np.sign(rng.normal(size=(n, d))) + 1e-6 * rng.normal(size=(n, d)),
    "outlier": lambda rng, n, d: (
        rng.normal(size=(n, d)) * np.where(np.arange(n) == 3, 1e25, 1)[:, None]
    ),
    "uneven columns": lambda rng, n, d: rng.normal(size=(n, d)) * np.logspace(-6, 6, d),
    "ties": lambda rng, n, d: 1.0 * rng.integers(2, size=(n, d)),
    "tiny": lambda rng, n, d: 1e-120 * rng.normal(size=(n, d)),
}


def check(found, all_distances, k):
    distances, ids = found
    want = np.sort(all_distances, axis=1)[:, :k]
    np.testing.assert_allclose(distances, want, rtol=1e-10)
    np.testing.assert_allclose(np.take_along_axis(all_distances, ids, axis=1), want, rtol=1e-10)
    assert np.diff(np.sort(ids, axis=1), axis=1).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_columns", [2, 37])
def test_cells_lose_no_neighbour(variant, kind, n_columns, rng):
    X = KINDS[kind](rng, 900, n_columns)
    index = CelledPoints(X[:800], 40, 9, rng, 2)
    points = X[:800][index.order]
    assert len(index.centres) > 1 or kind == "outlier"
    check(index.search_own(9, 2), cdist(points, points), 9)
    check(index.search(as_rows(X[800:] * 1.001), 9, 2), cdist(X[800:] * 1.001, points), 9)


@given(
    kind=st.sampled_from(list(KINDS)),
    n_points=st.integers(1, 600),
    n_columns=st.integers(1, 40) | st.just(300),
    k=st.integers(1, 20) | st.integers(21, 150),
)
def test_exhaustive_search(variant, kind, n_points, n_columns, k):
    X, k = KINDS[kind](np.random.default_rng(0), n_points + 23, n_columns), min(k, n_points)
    distances = cdist(X[:23], X[23:])
    found = Points(X[23:]).search(as_rows(X[:23]), k, 2)
    check(found, distances, k)
    unmeasured = Points(X[23:]).search(as_rows(X[:23]), k, 2, measures=False)[1]
    assert np.array_equal(np.sort(unmeasured), np.sort(found[1]))
    if kind == "ties":
        assert np.array_equal(found[1], np.argsort(distances, kind="stable")[:, :k])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("n_points", "n_columns"), [(1, 5), (9, 1), (530, 3), (1100, 13), (70, 64)]
)
def test_the_one_nearest_point_among_near_ties(variant, kind, n_points, n_columns, rng):
    X = KINDS[kind](rng, n_points + 100, n_columns)
    points, pairs = X[100:], rng.integers(n_points, size=(2, 200))
    leanings = 0.5 + np.logspace(-12, -2, 200)[:, None]
    between = leanings * points[pairs[0]] + (1 - leanings) * points[pairs[1]]
    queries = as_rows(rng.permutation(np.vstack([X[:100], between])))
    found = Points(points).search(queries, 1, 2)
    check(found, cdist(queries.data, points), 1)
    assert np.array_equal(Points(points).nearest(queries, 2), found[1][:, 0])
    assert np.array_equal(Points(points).search(queries, min(2, n_points), 2)[1][:, :1], found[1])


@pytest.mark.parametrize("kind", KINDS)
def test_gaps_and_sparse_storage(variant, kind, rng):
    X = KINDS[kind](rng, 400, 70)
    gappy = np.where(rng.random((50, 70)) < np.linspace(0, 0.9, 50)[:, None], np.nan, X[:50])
    want = np.sqrt(np.nansum((gappy[:, None] - X[50:]) ** 2, axis=2))
    check(Points(X[50:]).search(as_rows(gappy), 2, 2, allow_nan=True), want, 2)

    X[:, 1:] *= rng.random((400, 69)) < 0.05
    queries, want = as_rows(sp.csr_array(X[:90])), cdist(X[:90], X[50:])
    check(Points(X[50:]).search(queries, 3, 2), want, 3)
    for rows in queries, as_rows(X[:90]):
        check(SparsePoints(sp.csr_array(X[50:])).search(rows, 3, 2), want, 3)


def test_sparse_queries_among_points_too_long_to_screen(variant, rng):
    points = np.column_stack([np.full(50, 1e25), rng.normal(size=(50, 39))])
    queries = sp.csr_array(points[:9] * (np.arange(40) < 3))
    check(Points(points).search(as_rows(queries), 2, 1), cdist(queries.toarray(), points), 2)


def test_points_at_the_edge_of_the_subnormals(variant, rng):
    X = rng.normal(size=(600, 3))
    ids = Points(1e-306 * X[300:]).nearest(as_rows(1e-306 * X[:300]), 1)
    assert np.array_equal(ids, cdist(X[:300], X[300:]).argmin(axis=1))


def test_a_hashed_table_costs_its_entries_not_its_columns(rng):
    narrow = sp.csr_array(rng.random((3000, 40)) * (rng.random((3000, 40)) < 0.3))
    wide = sp.csr_array((narrow.data, narrow.indices * 100_000, narrow.indptr), (3000, 4_000_000))
    for got, want in zip(*(SparsePoints(X).search_own(3, 2) for X in (wide, narrow)), strict=True):
        assert np.array_equal(got, want)


def test_a_query_far_beyond_float32(rng):
    X = rng.normal(size=(40, 20))
    assert_close(
        Points(X).search(as_rows(1e60 * X), 1, 1)[0][:, 0], 1e60 * np.linalg.norm(X, axis=1), 1e-12
    )


def test_a_shortened_reach_keeps_its_recall(rng):
    X = rng.normal(size=(12_000, 12))
    index = CelledPoints(X, 128, 16, rng, 2)
    index.shorten_reach(16, rng, 2)
    points = X[index.order]
    distances = index.search_own(16, 2)[0]
    radii = np.sort(cdist(points[::10], points), axis=1)[:, 15:16]
    assert index.reach < 1
    assert 0.98 <= (distances[::10, 1:] <= radii * (1 + 1e-12)).mean() < 1
    assert_close(index.search(as_rows(points[5::700]), 16, 1)[0], distances[5::700], 0)


@pytest.mark.parametrize("storage", [np.asarray, np.int8, sp.csr_array])
def test_distinct_rows(storage):
    X = np.array([[1, -1], [0, 0], [-1, 1], [1, -1], [-0.0, 0], [1, 0], [0, 1]])
    firsts, places = distinct_rows(as_rows(storage(X)), 2)
    assert (firsts.tolist(), places.tolist()) == ([0, 1, 2, 5, 6], [0, 1, 2, 0, 1, 3, 4])
