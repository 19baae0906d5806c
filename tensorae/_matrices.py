"""Matrices in the kernels' layout: rows that start on a cache line and are padded with zeros."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from . import _core
from ._input import ELEMENTS_PER_CALL, Array, Rows

if TYPE_CHECKING:
    from ._core.interface import SparseMatrix


def aligned_zeros(shape: tuple[int, ...], dtype: _core.FloatType) -> Array:
    return _aligned(np.zeros, shape, dtype)


def _aligned(make: Callable[..., Array], shape: tuple[int, ...], dtype: _core.FloatType) -> Array:
    buffer = make(math.prod(shape) + 16, dtype)
    return np.ndarray(shape, dtype, buffer, -_core.kernels(dtype).address_of(buffer) % 64)


def padded_zeros(*shape: int, dtype: _core.FloatType = np.float64) -> Array:
    return aligned_zeros((*shape[:-1], _core.kernels(dtype).padded(shape[-1])), dtype)


def padded_empty(n_rows: int, n_columns: int, dtype: _core.FloatType) -> Array:
    return _aligned(np.empty, (n_rows, _core.kernels(dtype).padded(n_columns)), dtype)


def padded_copy(array: Array, dtype: _core.FloatType = np.float64) -> Array:
    out = padded_zeros(*array.shape, dtype=dtype)
    out[..., : array.shape[-1]] = array
    return out


def scaled_copy(
    rows: Rows, scaling: Array | float, dtype: _core.FloatType, n_threads: int
) -> Array:
    """``(rows - offsets) * factors``, or the rows times one number; dense and padded."""
    kernels, out = _core.kernels(dtype), padded_empty(rows.n_rows, rows.n_columns, dtype)
    for span, block in rows.blocks(ELEMENTS_PER_CALL // rows.n_columns):
        kernels.copy_rows(kernels.Table(block), scaling, out[span], n_threads)
    return out


def sparse_kernel(matrix: sp.csr_array, dtype: _core.FloatType) -> SparseMatrix:
    return _core.kernels(dtype).SparseMatrix(
        matrix.indptr.astype(np.intp, copy=False),
        matrix.indices.astype(np.int32, copy=False),
        matrix.data.astype(dtype, copy=False),
        matrix.shape[1],
    )


def lower_gram(
    left: Rows,
    right: Rows | None,
    dtype: _core.FloatType,
    n_threads: int,
    scaling: Array | None = None,
    holds_bytes: bool = False,
) -> Array:
    """The lower triangle of ``left' right`` (or ``left' left``) in float64, from products in dtype.

    holds_bytes: the scaled values are whole numbers from -255 to 255, and the result is exact.
    """
    kernels, n = _core.kernels(dtype), left.n_columns
    total, step = np.zeros((n, n)), 256 * max(1, 2**25 // n**2)
    number_format = "int16" if holds_bytes and _core.has_fast_int16() else "full"
    for span, block in left.blocks(step):
        other = None if right is None else kernels.Table(right.data[span])
        table = kernels.Table(block)
        kernels.add_gram(table, other, scaling, total, n_threads, holds_bytes, number_format)
    return total


def mirrored(lower: Array) -> Array:
    """The symmetric matrix, from a triangle with zeros above it."""
    whole = lower + lower.T
    np.fill_diagonal(whole, lower.diagonal())
    return whole
