"""Rows in groups: equal rows, and sums by group."""

from __future__ import annotations

from functools import partial

import numpy as np

from . import _core
from ._input import ELEMENTS_PER_CALL, Array, Indices, Rows
from ._matrices import aligned_zeros
from ._runtime import thread_count

_COUNTED_EXACTLY = 2**16


def row_hashes(rows: Rows, n_threads: int) -> Array:
    """64 bits for each row's values, whatever their type and storage."""
    kernels, hashes = _core.kernels(np.float64), np.empty(rows.n_rows, np.uint64)
    for span, block in rows.blocks(rows.rows_per_call):
        kernels.fingerprint_rows(kernels.Table(block), hashes[span], thread_count(n_threads))
    return hashes


def fingerprint(rows: Rows, n_threads: int) -> int:
    """64 bits for all the values in their order, however they are stored or cut into blocks."""
    return rows.total(partial(_placed_hashes, n_threads)) % 2**64


def _placed_hashes(n_threads: int, rows: Rows) -> int:
    total = 0
    for span, part in rows.parts():
        places = np.arange(span.start, span.stop, dtype=np.uint64) + (rows.first_row or 0)
        total += int(row_hashes(part, n_threads) @ (2 * places + 1))
    return total


def count_distinct(rows: Rows, weights: Array | None, n_threads: int) -> int:
    """How many different rows have weight: exactly up to 65,535, and then to about 0.4%.

    Hashes are spread evenly, so the lowest few show how densely all of them lie.
    """
    lowest = rows.total(partial(_lowest_hashes, n_threads), weights, merge=_lowest_of)
    if len(lowest) < _COUNTED_EXACTLY:
        return len(lowest)
    return min(rows.n_rows, len(lowest) * 2**64 // int(lowest[-1]))


def _lowest_hashes(n_threads: int, rows: Rows, weights: Array | None) -> Array:
    lowest = np.empty(0, np.uint64)
    for span, part in rows.parts():
        hashes = row_hashes(part, n_threads)
        lowest = _lowest_of(lowest, hashes if weights is None else hashes[weights[span] > 0])
    return lowest


def _lowest_of(some: Array, more: Array) -> Array:
    rising = np.sort(np.concatenate([some, more]))
    return np.append(rising[:1], rising[1:][np.diff(rising) > 0])[:_COUNTED_EXACTLY]


def distinct_rows(rows: Rows, n_threads: int) -> tuple[Indices, Indices]:
    """The first row of each set of equal rows, in order, and each row's place among those.

    Rows count as equal if their 64-bit hashes are. Among a million rows, the chance that any two
    are merged wrongly is 3e-8.
    """
    hashes = rows.gather(partial(row_hashes, n_threads=n_threads))
    return _core.kernels(np.float64).number_distinct(hashes)


def group_sums(
    rows: Rows,
    groups: Indices,
    n_groups: int,
    weights: Array | None,
    n_threads: int,
    has_nan: bool = False,
) -> tuple[Array, Array]:
    """Each group's weighted sum of rows, and its weight: one, or with NaN one for each column."""
    add_up = partial(padded_group_sums, n_groups=n_groups, n_threads=n_threads, has_nan=has_nan)
    sums, masses = rows.total(add_up, groups, weights)
    return sums[:, : rows.n_columns], masses


def padded_group_sums(
    rows: Rows, groups: Indices, weights: Array | None, n_groups: int, n_threads: int, has_nan: bool
) -> tuple[Array, Array]:
    kernels, n = _core.kernels(np.float64), rows.n_columns
    stride = kernels.padded(n)
    totals = aligned_zeros((n_groups * (stride + (stride if has_nan else 1)),), np.float64)
    for span, block in rows.blocks(ELEMENTS_PER_CALL // n if has_nan else rows.rows_per_call):
        own = groups[span], None if weights is None else weights[span], n_groups, has_nan
        kernels.add_group_sums(kernels.Table(block), *own, totals, thread_count(n_threads))
    sums, masses = totals[: n_groups * stride], totals[n_groups * stride :]
    return sums.reshape(n_groups, -1), masses.reshape(n_groups, -1)[:, :n]
