"""The SVD's matrix for rows that are streamed: every product is a sum over parts of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import numpy as np
from scipy.linalg.lapack import dtpqrt

from .. import _core
from .._columns import ColumnStatistics, column_statistics
from .._input import Array, Rows
from .._matrices import padded_zeros
from .._runtime import thread_count
from ._operators import LARGEST_GRAM, DenseMatrix, Matrix, StoredMatrix, stored_matrix


@dataclass(frozen=True)
class _Scaled:
    """``(rows - offset) * factor``, and its products for any share of the rows."""

    statistics: ColumnStatistics
    offset: Array
    factor: Array
    n_threads: int

    def _matrix(self, rows: Rows, statistics: ColumnStatistics) -> StoredMatrix:
        n_threads = thread_count(self.n_threads)
        return stored_matrix(rows, statistics, self.offset, self.factor, False, n_threads)

    def _parts(self, rows: Rows) -> Iterator[tuple[slice, StoredMatrix]]:
        return ((span, self._matrix(part, self.statistics)) for span, part in rows.parts())

    def gram(self, dtype: _core.FloatType, n_rows: int, rows: Rows) -> Array:
        if rows.is_sparse:
            return reduce(add, (matrix.gram(dtype) for _, matrix in self._parts(rows)))
        # The exact route for 8-bit data needs the mean of the very rows that it multiplies.
        statistics = self.statistics if rows.n_rows == n_rows else column_statistics(rows, None, 1)
        return self._matrix(rows, statistics).gram(dtype)

    def normal(self, x: Array, rows: Rows) -> Array:
        total, out = np.zeros_like(x), padded_zeros(rows.n_columns)
        for _, matrix in self._parts(rows):
            matrix.normal(x, out)
            total += out
        return total

    def times(self, x: Array, rows: Rows) -> Array:
        out = padded_zeros(rows.n_rows)
        self._matrix(rows, self.statistics).times(x, out)
        return out[: rows.n_rows]

    def transposed_times(self, rows: Rows, u: Array) -> Array:
        total, out = padded_zeros(rows.n_columns), padded_zeros(rows.n_columns)
        for span, matrix in self._parts(rows):
            own = padded_zeros(matrix.n_rows)
            own[: matrix.n_rows] = u[span]
            matrix.transposed_times(own, out)
            total += out
        return total

    def project(self, matrix: Array, dtype: _core.FloatType, rows: Rows) -> Array:
        return self._matrix(rows, self.statistics).project(matrix, dtype)

    def triangle(self, rows: Rows) -> Array:
        n = rows.n_columns
        triangle = np.zeros((n, n), order="F")
        for _, block in rows.blocks(max(32, min(2**17 // n, 2**30 // n**2))):
            dense = block.toarray() if rows.is_sparse else block
            triangle = _absorbed(triangle, (dense - self.offset) * self.factor)
        return triangle


def _absorbed(triangle: Array, more: Array) -> Array:
    """R of the QR decomposition of an upper triangle with more rows below it."""
    return dtpqrt(0, min(32, len(triangle)), triangle, more)[0]


class StreamedMatrix(StoredMatrix):
    def __init__(
        self, rows: Rows, statistics: ColumnStatistics, offset: Array, factor: Array, n_threads: int
    ) -> None:
        self.rows, self.scaled = rows, _Scaled(statistics, offset, factor, n_threads)
        self.n_rows, self.n_columns, self.n_threads = rows.n_rows, rows.n_columns, n_threads
        self.has_float32_gram = not rows.is_sparse
        self.squared_norm = statistics.sum_of_squares(rows, offset, factor)

    def times(self, x: Array, out: Array) -> None:
        out[: self.n_rows] = self.rows.gather(partial(self.scaled.times, x))

    def transposed_times(self, u: Array, out: Array) -> None:
        out[:] = self.rows.total(self.scaled.transposed_times, u[: self.n_rows].copy())

    def normal(self, x: Array, out: Array) -> None:
        out[:] = self.rows.total(partial(self.scaled.normal, x))

    def prefers_gram(self, n_steps: int, dtype: _core.FloatType) -> bool:
        """One pass over the rows, in place of hundreds."""
        return self.n_columns <= LARGEST_GRAM

    def gram(self, dtype: _core.FloatType) -> Array:
        return self.rows.total(partial(self.scaled.gram, dtype, self.n_rows))

    def project(self, matrix: Array, dtype: _core.FloatType) -> Array:
        return self.rows.gather(partial(self.scaled.project, matrix, dtype))

    def triangle(self) -> Matrix:
        """R of A = QR. It has A's singular values and right vectors, and was never squared."""
        rows = Rows(self.rows.total(self.scaled.triangle, merge=_absorbed).copy())
        zeros = np.zeros(self.n_columns)
        return DenseMatrix(rows, zeros, zeros + 1, self.squared_norm, self.n_threads, None)


class Transposed(Matrix):
    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self.n_threads = matrix, matrix.n_threads
        self.n_rows, self.n_columns = matrix.n_columns, matrix.n_rows

    def times(self, x: Array, out: Array) -> None:
        self.matrix.transposed_times(x, out)

    def transposed_times(self, u: Array, out: Array) -> None:
        self.matrix.times(u, out)

    def normal(self, x: Array, out: Array) -> None:
        u = padded_zeros(self.n_rows)
        self.times(x, u)
        self.transposed_times(u, out)


def scaled_matrix(
    rows: Rows,
    statistics: ColumnStatistics,
    offset: Array,
    factor: Array,
    transpose: bool,
    n_threads: int,
) -> Matrix:
    """``(rows - offset) * factor`` or its transpose; the offset is all zeros or the mean."""
    if not rows.is_streamed:
        return stored_matrix(rows, statistics, offset, factor, transpose, n_threads)
    matrix = StreamedMatrix(rows, statistics, offset, factor, n_threads)
    return Transposed(matrix) if transpose else matrix
