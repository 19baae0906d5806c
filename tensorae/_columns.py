"""Each column's range, mean and spread, from one pass over the rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial, reduce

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
    kernels, n = _core.kernels(np.float64), rows.n_columns
    weights = None if weights is None else weights / weights.max()
    # Sums about a real sample keep their digits far from zero.
    first = 0 if weights is None else int(weights.argmax())
    sample, origin = rows.dense_copy(slice(first, first + 1))[0], np.zeros(kernels.padded(n))
    np.copyto(origin[:n], sample, where=np.abs(sample, dtype=np.float64) <= LARGEST_VALUE)
    sums = rows.total(partial(_column_sums, origin, n_threads), weights, merge=_merged).copy()
    total_weight = rows.n_rows if weights is None else weights.sum()
    largest, has_nan = kernels.summarise_columns(sums, origin[:n], total_weight, rows.is_sparse)

    # The kernel does not look at rows without weight.
    has_unseen = weights is not None and not weights.all()
    if largest > LARGEST_VALUE or (has_nan and not allow_nan) or has_unseen:
        refuse_non_finite(rows, allow_nan=allow_nan)
    if largest > LARGEST_VALUE:
        raise ValueError(f"X has values beyond {LARGEST_VALUE:.0e} in size. Rescale it first.")
    lowest, highest, mean, variance, density, _ = sums[:, :n]
    found = ColumnStatistics(lowest, highest, mean, variance, density, has_nan)
    rows.is_known_finite |= not (has_nan or has_unseen)
    if weights is None and not has_nan:
        rows.known_statistics = found
    return found


def _column_sums(origin: Array, n_threads: int, rows: Rows, weights: Array | None) -> Array:
    kernels, n_threads = _core.kernels(np.float64), thread_count(n_threads)
    parts = (
        kernels.column_sums(
            kernels.Table(block), None if weights is None else weights[span], origin, n_threads
        )
        for span, block in rows.blocks(rows.rows_per_call)
    )
    return reduce(_merged, parts)


def _merged(some: Array, more: Array) -> Array:
    return _core.kernels(np.float64).merged_column_sums(some, more)


def unit_factor(size: float) -> float:
    """The power of two that brings a size to about 1, so that scaling by it rounds nothing."""
    return math.ldexp(1.0, -max(math.frexp(size)[1], -1000))


def safe_origin(samples: Array) -> Array:
    """The point of their box that is nearest zero. Unlike a mean, it costs no sample its digits."""
    return np.minimum(np.maximum(samples.min(axis=0), 0.0), samples.max(axis=0))


def handy_offset(offset: Array, factor: Array | float) -> Array:
    """Rounded to float32, which kernels subtract faster, where that hardly moves scaled values."""
    rounded = offset.clip(-1e38, 1e38).astype(np.float32)
    return np.where(np.abs(rounded - offset) * factor <= 1e-6, rounded, offset)


def quantile(values: Array, share: float) -> Array:
    """Along the last axis, as NumPy's. That takes 60 µs to start, and sorts without vectors."""
    rising, place = np.sort(values), share * (values.shape[-1] - 1)
    low, high = rising[..., math.floor(place)], rising[..., math.ceil(place)]
    return low + place % 1 * (high - low)
