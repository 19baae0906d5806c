"""The matrix ``(A - offset) * factor``, as the products that the Krylov methods need.

Vectors are float64 and padded. The matrix is never formed: a sparse A stays sparse.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from .. import _core
from .._columns import ColumnStatistics
from .._input import Array, Rows, spans, with_values
from .._matrices import lower_gram, padded_copy, padded_zeros, scaled_copy, sparse_kernel
from .._runtime import require_memory
from ..networks._projection import Projection

if TYPE_CHECKING:
    from .._core.interface import Operator

LARGEST_GRAM = 6000
_CACHED_ELEMENTS = 2**21


class Matrix(ABC):
    n_rows: int
    n_columns: int
    n_threads: int

    @abstractmethod
    def times(self, x: Array, out: Array) -> None:
        """out = A x"""

    @abstractmethod
    def transposed_times(self, u: Array, out: Array) -> None:
        """out = A' u"""

    @abstractmethod
    def normal(self, x: Array, out: Array) -> None:
        """out = A' A x"""

    def there_and_back(self, x: Array, u: Array, out: Array) -> bool:
        """u += A x. Where the same pass can give out = A' u, it does, and this returns True."""
        product = np.zeros_like(u)
        self.times(x, product)
        u += product
        return False


class OperatorMatrix(Matrix):
    """A user's LinearOperator."""

    def __init__(self, operator: LinearOperator, n_threads: int) -> None:
        self.operator, self.n_threads = operator, n_threads
        self.n_rows, self.n_columns = operator.shape

    def times(self, x: Array, out: Array) -> None:
        out[: self.n_rows] = self._checked(self.operator.matvec(x[: self.n_columns].copy()))

    def transposed_times(self, u: Array, out: Array) -> None:
        out[: self.n_columns] = self._checked(self.operator.rmatvec(u[: self.n_rows].copy()))

    def normal(self, x: Array, out: Array) -> None:
        u = np.empty(self.n_rows)
        self.times(x, u)
        self.transposed_times(u, out)

    @staticmethod
    def _checked(product: Array) -> Array:
        if np.iscomplexobj(product) or not np.isfinite(product).all():
            raise ValueError("The operator's products must be real and finite.")
        return product


class StoredMatrix(Matrix):
    """A table, with entries of size 1 at most.

    squared_norm sums the squares of the numbers that its products really multiply, and so sets the
    scale of their rounding errors.
    """

    squared_norm: float
    has_float32_gram = False

    @abstractmethod
    def prefers_gram(self, n_steps: int, dtype: _core.FloatType) -> bool:
        """Whether forming A'A, and that many products with it, beats that many with A and A'."""

    @abstractmethod
    def gram(self, dtype: _core.FloatType) -> Array:
        """The lower triangle of A'A in float64, from products in that type."""

    @abstractmethod
    def project(self, matrix: Array, dtype: _core.FloatType) -> Array:
        """A @ matrix"""


class DenseMatrix(StoredMatrix):
    has_float32_gram = True

    def __init__(
        self,
        rows: Rows,
        offset: Array,
        factor: Array,
        squared_norm: float,
        n_threads: int,
        statistics: ColumnStatistics | None,
    ) -> None:
        self.rows, self.offset, self.factor = rows, offset, factor
        self.n_rows, self.n_columns = rows.n_rows, rows.n_columns
        self.squared_norm, self.n_threads, self.statistics = squared_norm, n_threads, statistics

    @cached_property
    def _kernel(self) -> Operator:
        kernels, table = _core.kernels(np.float64), self.rows.in_place
        scaling = np.stack([self.offset, self.factor])
        # Converting would be a good part of each pass.
        if self.n_rows * self.n_columns <= _CACHED_ELEMENTS:
            scaled = scaled_copy(self.rows, scaling, np.float64, self.n_threads)
            return kernels.Operator(scaled, self.n_columns, self.n_threads)
        if table is None or table.strides[1] != table.itemsize:  # many passes repay one copy
            table = self.rows.copy_of(slice(None))
        return kernels.Operator(kernels.Table(table), self.n_columns, self.n_threads, scaling)

    def times(self, x: Array, out: Array) -> None:
        self._kernel.apply(x, out, None)

    def transposed_times(self, u: Array, out: Array) -> None:
        self._kernel.apply(None, u, out)

    def normal(self, x: Array, out: Array) -> None:
        self._kernel.apply(x, None, out)

    def normal_once(self, x: Array) -> Array:
        """A'A x, without the copy that many products would repay."""
        kernels, scaling = _core.kernels(np.float64), np.stack([self.offset, self.factor])
        total, part = padded_zeros(2, self.n_columns)
        for _, block in self.rows.blocks(max(64, _CACHED_ELEMENTS // 8 // self.n_columns)):
            scaled = scaled_copy(Rows(block), scaling, np.float64, self.n_threads)
            kernels.Operator(scaled, self.n_columns, self.n_threads).apply(x, None, part)
            total += part
        return total

    def there_and_back(self, x: Array, u: Array, out: Array) -> bool:
        self._kernel.apply(x, u, out, adds_to_u=True)
        return True

    def prefers_gram(self, n_steps: int, dtype: _core.FloatType) -> bool:
        if self.n_columns > LARGEST_GRAM:
            return False
        # In float64, the tile does half of A'A at 14 times the rate of a product with a vector.
        rate = 14 * (3 if self._byte_grid else 2 if dtype == np.float32 else 1)
        cost = self.n_columns * (self.n_rows / rate + n_steps / 2)
        return cost < n_steps * self.n_rows

    def gram(self, dtype: _core.FloatType) -> Array:
        if (grid := self._byte_grid) is None:
            scaling = np.stack([self.offset, self.factor])
            return lower_gram(self.rows, None, dtype, self.n_threads, scaling)
        # Counted in steps from the level nearest the mean, the values multiply exactly in 16 bits.
        # Two outer products then move the origin to the mean, and from there to the offset.
        lowest, step, mean = grid
        level = lowest + step * np.round((mean - lowest) / step)
        scaling = np.stack([level, np.full_like(level, 1 / step)])
        gram = lower_gram(self.rows, None, np.float32, self.n_threads, scaling, holds_bytes=True)
        moves, factor = np.stack([mean - level, mean - self.offset]) / step, step * self.factor
        for band in spans(len(gram), 64):  # which stay in cache
            part, columns = gram[band, : band.stop], slice(band.stop)
            part += moves[:, band].T * [-self.n_rows, self.n_rows] @ moves[:, columns]
            part *= np.outer(factor[band], factor[columns])
        return gram

    @cached_property
    def _byte_grid(self) -> tuple[float, float, Array] | None:
        """The lowest value, the step and the mean, if all values lie on 256 even levels.

        8-bit images do, in whatever type and scale they come; so do small counts.
        """
        if self.statistics is None or self.n_rows * self.n_columns**2 < 10**8:
            return None
        lowest, highest = self.statistics.lowest.min(), self.statistics.highest.max()
        if self.rows.dtype in (np.uint8, np.bool_):
            return 0.0, 1.0, self.statistics.mean
        first = next(self.rows.parts())[1]
        sample = first.copy_of(slice(None, None, max(1, first.n_rows * self.n_columns // 20_000)))
        if len(np.unique(sample.flat[:400])) > 256:
            return None
        levels = np.unique(np.append(sample, [lowest, highest]))
        if len(levels) < 2 or highest - lowest > 255.5 * np.diff(levels).min():
            return None
        step = (highest - lowest) / round((highest - lowest) / np.diff(levels).min())
        if max(-lowest, highest) > 4096 * step:  # the mean's own rounding would show
            return None
        kernels, is_single = _core.kernels(np.float64), self.rows.dtype == np.float32
        tolerance = 512 * float(np.finfo(np.float32).eps if is_single else np.finfo(np.float64).eps)
        scaling = np.repeat([[lowest], [1 / step]], self.n_columns, axis=1)
        for _, block in self.rows.blocks(self.rows.rows_per_call):
            if not kernels.are_whole_numbers(
                kernels.Table(block), scaling, tolerance, self.n_threads
            ):
                return None
        return lowest, step, self.statistics.mean

    def project(self, matrix: Array, dtype: _core.FloatType) -> Array:
        projection = Projection(matrix, (self.offset, self.factor), dtype)
        return projection.apply(self.rows, self.n_threads)


class SparseMatrix(StoredMatrix):
    """``table - outer(left, right)``, where the outer product, if any, does the centring."""

    def __init__(
        self, table: sp.csr_array, centring: tuple[Array, Array] | None, n_threads: int
    ) -> None:
        self.table, self.n_threads, self.is_centred = table, n_threads, centring is not None
        self.n_rows, self.n_columns = table.shape
        self.squared_norm = float(table.data @ table.data)
        if centring is not None:
            self.left, self.right = map(padded_copy, centring)
            # A'A = table' table - outer(right, cross) - outer(cross, right)
            self.cross = padded_copy(centring[0] @ table)
            self.cross -= self.left @ self.left / 2 * self.right

    @cached_property
    def _kernel(self) -> Operator:
        matrix = sparse_kernel(self.table, np.float64)
        return _core.kernels(np.float64).Operator(matrix, self.n_columns, self.n_threads)

    def times(self, x: Array, out: Array) -> None:
        self._kernel.apply(x, out, None)
        if self.is_centred:
            out -= (self.right @ x) * self.left

    def transposed_times(self, u: Array, out: Array) -> None:
        self._kernel.apply(None, u, out)
        if self.is_centred:
            out -= (self.left @ u) * self.right

    def normal(self, x: Array, out: Array) -> None:
        self._kernel.apply(x, None, out)
        if self.is_centred:
            out -= (self.cross @ x) * self.right + (self.right @ x) * self.cross

    def there_and_back(self, x: Array, u: Array, out: Array) -> bool:
        if self.is_centred:
            return super().there_and_back(x, u, out)
        self._kernel.apply(x, u, out, adds_to_u=True)
        return True

    def prefers_gram(self, n_steps: int, dtype: _core.FloatType) -> bool:
        # In units of one stored entry's share of a product with A and A'.
        forming = (
            np.square(np.diff(self.table.indptr), dtype=np.float64).sum() / 2 + 10 * self.table.nnz
        )
        cost = forming + (2 + n_steps / 14) * self.n_columns**2
        return self.n_columns <= LARGEST_GRAM and cost < n_steps * (self.table.nnz + self.n_rows)

    def gram(self, dtype: _core.FloatType) -> Array:
        kernels, n = _core.kernels(np.float64), self.n_columns
        gram = np.zeros((n, n))
        kernels.add_sparse_gram(kernels.Table(self.table), gram, self.n_threads)
        if self.is_centred:
            gram -= (
                np.stack([self.right, self.cross], 1)[:n]
                @ np.stack([self.cross, self.right])[:, :n]
            )
        return gram

    def project(self, matrix: Array, dtype: _core.FloatType) -> Array:
        zeros = np.zeros(self.n_columns)
        projection = Projection(matrix, (zeros, zeros + 1), np.float64, for_sparse=True)
        out = projection.apply(Rows(self.table), self.n_threads)
        if self.is_centred:
            out -= np.outer(self.left[: self.n_rows], self.right[: self.n_columns] @ matrix)
        return out.astype(dtype, copy=False)


def stored_matrix(
    rows: Rows,
    statistics: ColumnStatistics,
    offset: Array,
    factor: Array,
    transpose: bool,
    n_threads: int,
) -> StoredMatrix:
    """``(rows - offset) * factor`` or its transpose, for rows in memory."""
    if rows.is_sparse:
        return _sparse_matrix(rows.data, statistics, offset, factor, transpose, n_threads)
    squared_norm = statistics.sum_of_squares(rows, offset, factor)
    if transpose:  # the kernels scale columns only, so apply the scaling while turning the table
        require_memory(
            (16 if rows.in_place is None else 8) * rows.n_rows * rows.n_columns,
            "A table with more columns than rows, copied in float64,",
            "Use fewer rows or columns.",
        )
        kernels, turned = _core.kernels(np.float64), np.empty((rows.n_columns, rows.n_rows))
        table = kernels.Table(rows.whole().T)
        kernels.copy_rows(table, np.stack([offset, factor]), turned, n_threads, by_row=True)
        rows, offset, factor = Rows(turned), np.zeros(rows.n_rows), np.ones(rows.n_rows)
    return DenseMatrix(
        rows, offset, factor, squared_norm, n_threads, None if transpose else statistics
    )


def _sparse_matrix(
    table: sp.csr_array,
    statistics: ColumnStatistics,
    offset: Array,
    factor: Array,
    transpose: bool,
    n_threads: int,
) -> SparseMatrix:
    values = table.data.astype(np.float64)
    # Only a column without zeros can lie far from the origin, and that one can be centred in place.
    is_full = (offset != 0) & ((statistics.lowest > 0) | (statistics.highest < 0))
    if is_full.any():
        values -= (offset * is_full)[table.indices]
    values *= factor[table.indices] if np.ptp(factor) else factor[0]
    table = with_values(table, values)
    left, right = np.ones(table.shape[0]), offset * ~is_full * factor
    is_centred = right.any()
    if transpose:
        table, left, right = table.T.tocsr(), right, left
    return SparseMatrix(table, (left, right) if is_centred else None, n_threads)


def gram_product(lower: Array, n_threads: int) -> Callable[[Array, Array], None]:
    """`Matrix.normal`, from a formed A'A."""
    kernel = _core.kernels(np.float64).Operator(lower, len(lower), n_threads, is_gram=True)
    return lambda x, out: kernel.apply(x, None, out)
