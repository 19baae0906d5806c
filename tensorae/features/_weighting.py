"""What kind of table this is, and the weighting of its columns that suits it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .. import _core
from .._columns import ColumnStatistics
from .._input import Array, Rows, with_values
from .._runtime import thread_count

_SAMPLED_ELEMENTS = 2**16


def usual_weighting(rows: Rows, statistics: ColumnStatistics) -> str | None:
    """For counts "tfidf"; for columns in different units "std"; else None.

    The values decide, not the storage, so a table gives one result whether it is dense or sparse.
    """
    if len(rows.sample_shape) > 1:
        return None
    if _holds_counts(rows, statistics):
        return "tfidf"
    ranges = (statistics.highest - statistics.lowest)[statistics.varies]
    if len(ranges) and ranges.max() > 10 * np.sort(ranges)[(len(ranges) - 1) // 4]:
        return "std"
    return None


def _holds_counts(rows: Rows, statistics: ColumnStatistics) -> bool:
    """Nearly all zeros; or mostly zeros, and small whole numbers, which pixels are not."""
    density = statistics.density.mean()
    if statistics.lowest.min() < 0 or not 0 < density < 0.5:
        return False
    if density < 0.1:
        return True
    step = max(1, rows.n_rows * rows.n_columns // _SAMPLED_ELEMENTS)
    sample = rows.copy_of(slice(None, None, step))
    values = sample.data if rows.is_sparse else sample
    return statistics.mean.mean() <= 5 * density and not (values % 1).any()


def sparse_table(rows: Rows) -> sp.csr_array:
    """The rows as a CSR array without stored zeros. It may share memory with them."""
    if not rows.n_rows:
        return sp.csr_array((0, rows.n_columns))
    if not rows.is_sparse:
        blocks = rows.blocks(2**22 // rows.n_columns)
        return sp.vstack([sp.csr_array(block, dtype=np.float64) for _, block in blocks], "csr")
    table = rows.data
    if not table.data.all():
        table = table.copy()
        table.eliminate_zeros()
    return table


def are_empty(rows: Rows) -> Array:
    return rows.gather(_are_empty)


def _are_empty(rows: Rows) -> Array:
    return np.diff(sparse_table(rows).indptr) == 0


def count_holders(rows: Rows) -> Array:
    """For each column, the rows in which it is not zero."""
    return rows.total(_count_holders)


def _count_holders(rows: Rows) -> Array:
    counts = np.zeros(rows.n_columns, np.intp)
    for _, part in rows.parts():
        counts += np.bincount(sparse_table(part).indices, minlength=rows.n_columns)
    return counts


def refuse_negative(table: sp.csr_array, whom: str, first_row: int | None) -> None:
    if table.data.min(initial=0) < 0:
        row = (
            np.searchsorted(table.indptr, table.data.argmin(), side="right") - 1 + (first_row or 0)
        )
        raise ValueError(
            f"Negative values in data passed to {whom}, in row {row}: it takes counts."
        )


@dataclass(frozen=True)
class TfIdf:
    """``(1 + ln count) idf``, in rows of unit length. A value below 1 stands for itself."""

    idf: Array

    @classmethod
    def learn(cls, rows: Rows) -> TfIdf:
        return cls(1 + np.log((1 + rows.n_rows) / (1 + count_holders(rows))))

    def apply(self, rows: Rows, n_threads: int | None) -> sp.csr_array:
        table = sparse_table(rows)
        refuse_negative(table, "tf-idf", rows.first_row)
        kernels, values = _core.kernels(np.float64), np.empty(table.nnz, np.float32)
        kernels.weigh_counts(kernels.Table(table), self.idf, values, thread_count(n_threads))
        return with_values(table, values)
