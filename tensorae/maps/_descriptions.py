"""Clusters in words: their sizes, and the columns that set each apart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._columns import column_statistics
from .._groups import group_sums
from .._input import Samples, as_rows, column_names
from .._runtime import thread_count
from ..features._weighting import TfIdf, sparse_table, usual_weighting


class Cluster(NamedTuple):
    """One row of the table. The scores say how far each column is above its overall mean."""

    label: object
    size: int
    columns: tuple[str, ...]
    scores: tuple[float, ...]


class ClusterTable(list[Cluster]):
    """A list of clusters that prints as a table. ``pandas.DataFrame(table)`` takes it as it is."""

    def names(self, n_columns: int = 2) -> dict[object, str]:
        """A short name for each label, from its first columns."""
        return {row.label: ", ".join(row.columns[:n_columns]) or "(nothing)" for row in self}

    def __repr__(self) -> str:
        cells = [("cluster", "size", "most distinctive columns")]
        cells += [(str(row.label), str(row.size), ", ".join(row.columns)) for row in self]
        first, second = (max(len(line[i]) for line in cells) for i in (0, 1))
        return "\n".join(f"{a:>{first}}  {b:>{second}}  {c}".rstrip() for a, b, c in cells)


def describe_clusters(
    X: Samples,
    labels: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    n_columns: int = 5,
    n_threads: int | None = None,
) -> ClusterTable:
    """Each cluster's size and most distinctive columns.

    In a table of counts a column's score is the cluster's mean tf-idf less the table's, since the
    commonest words are the same everywhere. Otherwise it is the difference of the means in standard
    deviations. A column is listed only if its score is positive, and over a twentieth of the best.

    Parameters
    ----------
    X : array, DataFrame or sparse table
        The original table, not the features that were clustered.
    labels : array of shape (n_samples,)
    names : sequence of str, optional
        By default a DataFrame's columns, or ``x0``, ``x1``, ...
    n_columns : int
        The most columns to list for a cluster.
    n_threads : int, optional

    Returns
    -------
    ClusterTable
        One ``(label, size, columns, scores)`` for each label, in sorted order.
    """
    rows, labels, n_threads = as_rows(X), np.asarray(labels), thread_count(n_threads)
    if labels.shape != (rows.n_rows,):
        raise ValueError(f"X has {rows.n_rows} samples, but labels has shape {labels.shape}.")
    if not isinstance(n_columns, Integral) or n_columns < 1:
        raise ValueError(f"n_columns must be a positive whole number; got {n_columns!r}.")
    known = column_names(X, names, rows.n_columns)
    statistics = column_statistics(rows, None, n_threads)
    spreads = np.sqrt(np.where(statistics.varies, statistics.variance, np.inf))
    if usual_weighting(rows, statistics) == "tfidf":
        rows = rows.mapped(sparse_table)
        rows, spreads = (
            rows.mapped(partial(TfIdf.learn(rows).apply, n_threads=n_threads)),
            np.ones(rows.n_columns),
        )

    distinct, groups = np.unique(labels, return_inverse=True)
    sums, sizes = group_sums(rows, groups, len(distinct), None, n_threads)
    excess = (sums / sizes - sums.sum(axis=0) / rows.n_rows) / spreads
    last = max(0, rows.n_columns - int(n_columns))
    bars = np.maximum(excess.max(axis=1, keepdims=True) / 20, 1e-9)
    are_high = (excess > bars) & (excess >= np.partition(excess, last, axis=1)[:, last, None])
    owners, high = are_high.nonzero()
    high = high[np.lexsort((-excess[owners, high], owners))]
    scores, edges = excess[owners, high].tolist(), owners.searchsorted(range(len(distinct) + 1))
    words = [f"x{j}" if known is None else known[j] for j in high.tolist()]
    tops = (slice(a, min(b, a + int(n_columns))) for a, b in pairwise(edges.tolist()))
    return ClusterTable(
        Cluster(label, int(size), tuple(words[top]), tuple(scores[top]))
        for label, size, top in zip(distinct.tolist(), sizes[:, 0].tolist(), tops, strict=True)
    )
