"""The map from the user's units to those a network trains in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._columns import ColumnStatistics
from .._input import Array

# Data with a lower share of non-zeros is not centred, so that it can stay sparse. The values
# decide, not the storage: a table gives the same model whether it comes dense or sparse.
SPARSE_DENSITY = 0.1


@dataclass(frozen=True)
class Scaling:
    """``scaled = (x - offset) * factor`` per element, and what is known of the scaled data."""

    offset_and_factor: Array
    keeps_zeros: bool  # all offsets are 0, and most values too
    mean: Array
    total_variance: float
    mean_square: float  # of one element
    l1_norm: float  # of a typical sample, roughly

    def undoing(self) -> Array:
        """The offsets, and the inverses of the factors."""
        return np.stack([self.offset_and_factor[0], 1 / self.offset_and_factor[1]])


def learn_scaling(statistics: ColumnStatistics, kind: str | None, to_unit_range: bool) -> Scaling:
    """Scale each element by its own range ("feature"), all alike ("shared"), or not at all (None).

    The result lies in [0, 1] if ``to_unit_range``; otherwise its elements have a mean variance of
    1. Ranges, not standard deviations, set the elements' relative scales, since a standard
    deviation would blow up a column that is nearly always the same.
    """
    lowest, highest = statistics.lowest, statistics.highest
    is_sparse = bool(statistics.density.mean() < SPARSE_DENSITY)
    offset, factor = np.zeros_like(lowest), np.ones_like(lowest)
    if kind is not None:
        if kind == "shared":
            lowest, highest = (
                np.full_like(lowest, lowest.min()),
                np.full_like(lowest, highest.max()),
            )
        if is_sparse:
            lowest, highest = np.minimum(lowest, 0), np.maximum(highest, 0)
        factor = 1 / _usable_ranges(lowest, highest)
        if to_unit_range:
            offset = lowest
        else:
            offset = offset if is_sparse else statistics.mean
            mean_variance = np.mean(statistics.variance * factor * factor)
            factor /= np.sqrt(mean_variance) if mean_variance > 0 else 1

    mean, variance = (statistics.mean - offset) * factor, statistics.variance * factor * factor
    keeps_zeros = is_sparse and not offset.any()
    squares = variance + mean**2
    return Scaling(
        offset_and_factor=np.stack([offset, factor]),
        keeps_zeros=keeps_zeros,
        mean=mean,
        total_variance=float(variance.sum()),
        mean_square=float(squares.mean()),
        l1_norm=float(np.sqrt(squares * (statistics.density if keeps_zeros else 1)).sum()),
    )


def _usable_ranges(lowest: Array, highest: Array) -> Array:
    """Each column's range. One that is constant, to rounding, borrows the others' typical range."""
    ranges, sizes = highest - lowest, np.maximum(-lowest, highest)
    varies = ranges > np.maximum(4 * np.finfo(np.float64).eps * sizes, 1e-290)
    typical = np.median(ranges[varies]) if varies.any() else sizes.max() or 1.0
    return np.where(varies, ranges, np.maximum(max(typical, 1e-290), 1e-9 * sizes))
