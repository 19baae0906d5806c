"""The kernels' ways into a table: each type and layout has its own, and all must agree."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_close
from scipy.stats import chisquare

import tensorae as ta
from tensorae import _core
from tensorae._columns import column_statistics
from tensorae._input import Rows, as_rows
from tensorae._matrices import padded_copy, padded_zeros, scaled_copy

TYPES = np.uint8, np.int16, np.int64, np.float32, np.float64
LAYOUTS = np.asarray, np.asfortranarray, lambda X: X.repeat(2, axis=1)[:, ::2]
SHAPES = (1, 1), (3, 40), (40, 3), (16, 16), (37, 53)


def every_storage(X):
    return [layout(X.astype(dtype)) for dtype in TYPES for layout in LAYOUTS]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-2, 1e-20])
def test_type_and_layout_change_no_bit(variant, shape, dtype, unit, rng):
    X, n = rng.integers(256, size=shape), shape[1]
    scaling = np.stack([rng.uniform(0, 255, n).astype(dtype), unit * rng.uniform(0.5, 1, n)])
    for used, want in (scaling, (X - scaling[0]) * scaling[1]), (unit, X * unit), (0.25, X / 4):
        first, *others = (scaled_copy(Rows(A), used, dtype, 2) for A in every_storage(X))
        assert np.abs(first[:, :n] - want).max() <= 1000 * unit * np.finfo(dtype).eps
        assert not first[:, n:].any()
        assert all(np.array_equal(other, first) for other in others)


def test_an_offset_that_dwarfs_the_spread_costs_no_digit(variant, rng):
    X = 1e9 + rng.normal(size=(20, 30))
    scaling = np.stack([X.mean(axis=0), np.ones(30)])
    assert_close(scaled_copy(Rows(X), scaling, np.float32, 1)[:, :30], X - scaling[0], 1e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_products_with_a_table_where_it_lies(variant, shape, rng):
    kernels, (m, n), X = _core.kernels(np.float64), shape, rng.integers(256, size=shape)
    scaling, x = rng.random((2, n)), rng.normal(size=n)
    A = (X - scaling[0]) * scaling[1]
    for table in every_storage(X):
        operator = kernels.Operator(kernels.Table(table), n, 2, scaling)
        u, both, back = padded_zeros(m), padded_zeros(n), padded_zeros(n)
        operator.apply(padded_copy(x), u, both)
        operator.apply(None, u, back)
        assert_close(u[:m], A @ x, 1e-13)
        assert_close([both, back], [padded_copy(A.T @ A @ x)] * 2, 1e-13)


@pytest.mark.parametrize("n", [1, 7, 18, 601])
def test_a_gram_matrix_is_read_from_its_lower_triangle(variant, n, rng):
    lower, x, y = np.tril(rng.normal(size=(n, n))), rng.normal(size=n), padded_zeros(n)
    with_junk = lower + np.triu(np.full((n, n), np.nan), 1)
    _core.kernels(np.float64).Operator(with_junk, n, 3, is_gram=True).apply(padded_copy(x), None, y)
    assert_close(y[:n], (lower + np.tril(lower, -1).T) @ x, 1e-13)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics_leave_out_a_rare_nan(variant, layout, rng):
    X = rng.normal(size=(3000, 37))
    X[[0, 1500, 2999], [36, 5, 17]] = np.nan
    got = column_statistics(Rows(layout(X)), None, 2, allow_nan=True)
    want = [f(X, axis=0) for f in (np.nanmin, np.nanmax, np.nanmean, np.nanvar)]
    assert got.has_nan
    assert_close([got.lowest, got.highest, got.mean, got.variance], want, 1e-13)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_a_sparse_table_is_checked_again_at_each_call(kind, rng):
    X = kind(rng.random((30, 9)))
    model = ta.LanczosSVD(2).fit(X)
    for table in X, as_rows(X).data:
        want, table.indices[:9], table.data[:9] = (
            model.transform(X),
            X.indices[8::-1],
            X.data[8::-1],
        )
        assert_close(model.transform(table), want, 1e-14)
    X.indices[4] = 9
    with pytest.raises(ValueError, match="corrupt"):
        model.transform(table)


def test_a_shuffle_gives_every_order_alike():
    orders = [_core.kernels(np.float32).shuffled(np.arange(4), 0, step) for step in range(2400)]
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(distinct) == 24
    assert chisquare(counts).pvalue > 0.01
