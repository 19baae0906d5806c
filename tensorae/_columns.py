"""Each column's range, mean and spread, from one pass over the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from . import _core
from ._input import Array, Rows, refuse_non_finite

LARGEST_VALUE = 1e150  # its square must not overflow


@dataclass(frozen=True)
class ColumnStatistics:
    """Weighted statistics of the rows whose weight is not zero, in float64."""

    lowest: Array
    highest: Array
    mean: Array
    variance: Array
    density: Array  # the share of the weight on rows where the column is not zero


def column_statistics(rows: Rows, weights: Array | None, n_threads: int) -> ColumnStatistics:
    """Raises ValueError on NaN, infinity, or a value beyond LARGEST_VALUE."""
    kernels = _core.kernels(np.float64)
    n, stride = rows.n_columns, kernels.padded(rows.n_columns)
    weights = np.ones(rows.n_rows) if weights is None else weights / weights.max()
    statistics, origin = np.zeros((5, stride)), np.zeros(stride)
    statistics[0], statistics[1] = np.inf, -np.inf
    if not rows.is_sparse:  # sums about a real sample keep their digits far from zero
        origin[:n] = rows.copy_of(np.array([weights.argmax()]))[0]
    for span, block in rows.blocks(2**18 if rows.is_sparse else 2**26 // n):
        table = kernels.Table(block)
        kernels.add_column_statistics(table, weights[span], origin, statistics, n_threads)

    lowest, highest, total, squares, occupied = statistics[:, :n]
    total_weight = weights.sum()
    if rows.is_sparse:
        has_zero = occupied < total_weight * (1 - 1e-9)
        lowest = np.where(has_zero, np.minimum(lowest, 0), lowest)
        highest = np.where(has_zero, np.maximum(highest, 0), highest)
    is_usable = np.isfinite(total).all() and max(-lowest.min(), highest.max()) <= LARGEST_VALUE
    if not is_usable or not weights.all():  # the kernel skips rows without weight
        refuse_non_finite(rows)
    if not is_usable:
        raise ValueError(f"X has values beyond {LARGEST_VALUE:.0e} in size. Rescale it first.")
    shift = total / total_weight
    return ColumnStatistics(
        lowest=lowest,
        highest=highest,
        mean=np.clip(origin[:n] + shift, lowest, highest),
        variance=np.clip(squares / total_weight - shift**2, 0, (highest - lowest) ** 2),
        density=occupied / total_weight,
    )
