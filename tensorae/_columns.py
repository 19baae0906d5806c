"""Each column's range, mean and spread, from one pass over the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from . import _core
from ._input import Array, Rows, refuse_non_finite
from ._runtime import thread_count

LARGEST_VALUE = 1e150  # its square must not overflow


@dataclass(frozen=True)
class ColumnStatistics:
    """Weighted statistics of the rows whose weight is not zero, in float64."""

    lowest: Array
    highest: Array
    mean: Array
    variance: Array
    density: Array  # the share of the weight on rows where the column is not zero
    has_nan: bool

    def sum_of_squares(self, rows: Rows, offset: Array, factor: Array) -> float:
        """Of ``(rows - offset) * factor``, as it is multiplied: sparse rows keep their zeros."""
        has_zeros = rows.is_sparse & (self.lowest <= 0) & (self.highest >= 0)
        gaps = self.mean - np.where(has_zeros, 0, offset)
        return rows.n_rows * float(
            ((np.sqrt(self.variance) * factor) ** 2 + (gaps * factor) ** 2).sum()
        )

    def largest(self, offset: Array, factor: Array) -> float:
        """The size of the largest entry of ``(rows - offset) * factor``."""
        return float((np.maximum(self.highest - offset, offset - self.lowest) * factor).max())

    @property
    def varies(self) -> Array:
        """Which columns are not constant, to rounding."""
        return np.sqrt(self.variance) > 4 * np.finfo(np.float64).eps * np.abs(self.mean)


def column_statistics(
    rows: Rows, weights: Array | None, n_threads: int, *, allow_nan: bool = False
) -> ColumnStatistics:
    """Raises ValueError on NaN, infinity, or a value beyond LARGEST_VALUE.

    With ``allow_nan``, NaN is left out; a column of nothing else has NaN for its mean.
    """
    if weights is None and rows.known_statistics is not None:
        return rows.known_statistics
    n, origin = rows.n_columns, np.zeros(_core.kernels(np.float64).padded(rows.n_columns))
    weights = None if weights is None else weights / weights.max()
    # Sums about a real sample keep their digits far from zero.
    first = 0 if weights is None else int(weights.argmax())
    sample = rows.dense_copy(slice(first, first + 1))[0]
    origin[:n] = np.where(np.abs(sample, dtype=np.float64) <= LARGEST_VALUE, sample, 0)
    statistics = rows.total(partial(_column_sums, origin, n_threads), weights, merge=_merged)

    lowest, highest, total, squares, occupied, missing = statistics[:, :n]
    total_weight = rows.n_rows if weights is None else weights.sum()
    if rows.is_sparse:
        has_zero = occupied + missing < total_weight * (1 - 1e-9)
        zeros = has_zero * (total_weight - occupied - missing)
        total, squares = total - zeros * origin[:n], squares + zeros * origin[:n] ** 2
        lowest = np.where(has_zero, np.minimum(lowest, 0), lowest)
        highest = np.where(has_zero, np.maximum(highest, 0), highest)
    is_too_large, has_nan = np.maximum(-lowest, highest).max() > LARGEST_VALUE, bool(missing.any())
    # The kernel does not look at rows without weight.
    has_unseen = weights is not None and not weights.all()
    if is_too_large or (has_nan and not allow_nan) or has_unseen:
        refuse_non_finite(rows, allow_nan=allow_nan)
    if is_too_large:
        raise ValueError(f"X has values beyond {LARGEST_VALUE:.0e} in size. Rescale it first.")
    known = np.where(lowest <= highest, np.maximum(total_weight - missing, 1e-300), np.nan)
    shift = total / known
    found = ColumnStatistics(
        lowest=lowest,
        highest=highest,
        mean=np.minimum(np.maximum(origin[:n] + shift, lowest), highest),
        variance=np.minimum(np.maximum(squares / known - shift**2, 0), (highest - lowest) ** 2),
        density=occupied / total_weight,
        has_nan=has_nan,
    )
    if weights is None and not has_nan:
        rows.known_statistics, rows.is_known_finite = found, True
    return found


def _column_sums(origin: Array, n_threads: int, rows: Rows, weights: Array | None) -> Array:
    kernels = _core.kernels(np.float64)
    is_wide = rows.n_columns > 1024 and not rows.is_sparse  # columns enough for the threads
    n_parts = (
        1 if is_wide else kernels.count_parts(min(2**16 // rows.n_columns, rows.n_rows // 1024))
    )
    statistics = np.zeros((n_parts, 6, len(origin)))
    statistics[:, 0], statistics[:, 1] = np.inf, -np.inf
    for span, block in rows.blocks(rows.n_rows if rows.is_sparse else 2**26 // rows.n_columns):
        shares = np.ones(block.shape[0]) if weights is None else weights[span]
        table = kernels.Table(block)
        kernels.add_column_statistics(table, shares, origin, statistics, thread_count(n_threads))
    return _merged_parts(statistics) if n_parts > 1 else statistics[0]


def _merged(*parts: Array) -> Array:
    return _merged_parts(np.array(parts))


def _merged_parts(every: Array) -> Array:
    return np.vstack([every[:, 0].min(axis=0), every[:, 1].max(axis=0), every[:, 2:].sum(axis=0)])


def unit_factor(size: float) -> float:
    """The power of two that brings a size to about 1, so that scaling by it rounds nothing."""
    return math.ldexp(1.0, -max(math.frexp(size)[1], -1000))


def safe_origin(samples: Array) -> Array:
    """The point of their box that is nearest zero. Unlike a mean, it costs no sample its digits."""
    return np.minimum(np.maximum(samples.min(axis=0), 0.0), samples.max(axis=0))
