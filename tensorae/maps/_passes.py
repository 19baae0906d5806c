"""A pass of training over the rows: each one's winner, and each node's sum of the rows it won."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._groups import padded_group_sums
from .._input import Array, Indices, Rows, portable
from .._input._rows import add
from .._runtime import thread_count
from ._winners import SketchedRows

if TYPE_CHECKING:
    from ._som import SelfOrganizingMap

Tally = tuple[Array, Array, float]  # the nodes' padded sums, their weights, the summed distances


class Passes:
    """Passes over rows in memory or in a file."""

    def __init__(self, som: SelfOrganizingMap, rows: Rows, has_nan: bool, n_passes: int) -> None:
        self.som, self.rows, self.has_nan = som, rows, has_nan
        self.kept = None if rows.is_streamed else self._prepared(rows, n_passes)

    def _prepared(self, part: Rows, n_passes: int) -> Rows | SketchedRows:
        queries, n_nodes = self.som._queries(part), self.som._lattice.n_nodes
        if not self.has_nan and SketchedRows.would_pay(queries, n_nodes, n_passes):
            return SketchedRows(queries, thread_count(self.som.n_threads))
        return queries

    def _nearest(self, part: Rows, measures: bool) -> tuple[Array, Indices]:
        queries = self.kept or self._prepared(part, 1)
        if isinstance(queries, SketchedRows):
            return queries.search(self.som._searchable())
        return self.som._nearest(queries, 1, self.has_nan, measures)

    def tally(self, weights: Array | None) -> Tally:
        n_nodes, n_threads = self.som._lattice.n_nodes, thread_count(self.som.n_threads)
        total = None
        for span, part in self.rows.parts():
            distances, ids = self._nearest(part, measures=True)
            own = None if weights is None else weights[span]
            sums = padded_group_sums(part, ids[:, 0], own, n_nodes, n_threads, self.has_nan)
            found = *sums, distances.sum() if own is None else own @ distances[:, 0]
            total = found if total is None else add(total, found)
        return total  # type: ignore[return-value]

    def labels(self) -> Indices:
        labels = np.empty(self.rows.n_rows, np.intp)
        for span, part in self.rows.parts():
            labels[span] = self._nearest(part, measures=False)[1][:, 0]
        return labels


class BlockPasses:
    """The same for a Dask array: a copy of the map goes to each block, and its sums come back."""

    def __init__(self, som: SelfOrganizingMap, rows: Rows, has_nan: bool, n_passes: int) -> None:
        self.som, self.rows, self.has_nan = som, rows, has_nan

    def tally(self, weights: Array | None) -> Tally:
        return self.rows.total(partial(_tally, portable(self.som), self.has_nan), weights)

    def labels(self) -> Indices:
        return self.rows.gather(partial(_labels, portable(self.som), self.has_nan))


def _tally(som: SelfOrganizingMap, has_nan: bool, rows: Rows, weights: Array | None) -> Tally:
    return Passes(som, rows, has_nan, 1).tally(weights)


def _labels(som: SelfOrganizingMap, has_nan: bool, rows: Rows) -> Indices:
    return Passes(som, rows, has_nan, 1).labels()
