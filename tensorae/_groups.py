"""Rows in groups: equal rows, and sums by group."""

from __future__ import annotations

import numpy as np

from . import _core
from ._input import Array, Indices, Rows
from ._matrices import padded_zeros

_ELEMENTS_PER_CALL = 2**26


def distinct_rows(rows: Rows, n_threads: int) -> tuple[Indices, Indices]:
    """The first row of each set of equal rows, in order, and each row's place among those.

    Rows count as equal if their 64-bit hashes are. Among a million rows, the chance that any two
    are merged wrongly is 3e-8.
    """
    kernels, hashes = _core.kernels(np.float64), np.empty(rows.n_rows, np.uint64)
    for span, block in rows.blocks(_rows_per_call(rows)):
        kernels.fingerprint_rows(kernels.Table(block), hashes[span], n_threads)
    if np.diff(np.sort(hashes)).all():
        return np.arange(rows.n_rows), np.arange(rows.n_rows)
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[groups]


def group_sums(
    rows: Rows,
    groups: Indices,
    n_groups: int,
    weights: Array | None,
    n_threads: int,
    has_nan: bool = False,
) -> tuple[Array, Array]:
    """Each group's weighted sum of rows, and its weight: one, or with NaN one for each column."""
    kernels, n = _core.kernels(np.float64), rows.n_columns
    weights = np.ones(rows.n_rows) if weights is None else weights
    sums, masses = padded_zeros(n_groups, n), padded_zeros(n_groups, n) if has_nan else None
    for span, block in rows.blocks(_rows_per_call(rows)):
        table = kernels.Table(block)
        kernels.add_group_sums(table, groups[span], weights[span], sums, masses, n_threads)
    if masses is None:
        return sums[:, :n], np.bincount(groups, weights, n_groups)[:, None]
    return sums[:, :n], masses[:, :n]


def _rows_per_call(rows: Rows) -> int:
    return rows.n_rows if rows.is_sparse else _ELEMENTS_PER_CALL // rows.n_columns
