"""Nearest neighbours. Distances are always exact: low precision only screens the candidates."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import scipy.sparse as sp
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import pdist

from .. import _core
from .._columns import unit_factor
from .._estimator import Derived
from .._groups import group_sums
from .._input import Array, Block, Indices, Rows, refuse_non_finite
from .._matrices import sparse_kernel
from .._runtime import short_steps

if TYPE_CHECKING:
    from .._core import interface

# An order of the rows, where each task starts in it, and each task's own cell.
Tasks: TypeAlias = tuple[Indices, Indices, Indices]

TARGET_RECALL = 0.99
_CALIBRATION_ROWS = 600
_SPARSE_DENSITY = 0.1  # below this, sparse queries are multiplied as they are stored


def checked_distances(rows: Rows, squares: Array, factor: float, allow_nan: bool = False) -> Array:
    """Distances in the rows' units. A bad query has found nothing at a finite distance."""
    if not squares[:, -1].max(initial=0) < np.inf:
        refuse_non_finite(rows, allow_nan=allow_nan)
        raise ValueError("X has values so far from the fitted data that distances overflow.")
    np.sqrt(squares, out=squares)
    squares /= factor
    return squares


def exact_rows(array: Array, factor: float) -> Array:
    out = np.zeros((len(array), -(-array.shape[1] // 8) * 8))
    np.multiply(array, factor, out=out[:, : array.shape[1]], dtype=np.float64)
    return out


class Points:
    """Dense points in one cell, searched exhaustively. Ties go to the lower number."""

    def __init__(self, points: Array) -> None:
        self.n_points, self.n_columns = points.shape
        lowest, highest = points.min(axis=0).astype(float), points.max(axis=0).astype(float)
        size = max(-lowest.min(), highest.max())
        self.factor = unit_factor(max((highest - lowest).max(), 1e-30 * size))
        self.points = exact_rows(points, self.factor)
        self.centres = self.points.mean(axis=0, keepdims=True)
        self.starts = np.array([0, self.n_points])
        self.reach = 1.0
        self._derived = Derived()

    def search(
        self,
        rows: Rows,
        k: int,
        n_threads: int,
        *,
        allow_nan: bool = False,
        hints: Indices | None = None,
    ) -> tuple[Array, Indices]:
        """The distances to each row's k nearest points, rising, and those points' numbers.

        allow_nan leaves NaN elements out of the distance. hints, for k = 1, are likely winners.
        """
        kind = "with_gaps" if allow_nan else "complete"
        if rows.is_sparse and not allow_nan and len(self.centres) == 1:
            kind = (
                "sparse" if rows.data.nnz < _SPARSE_DENSITY * rows.n_rows * rows.n_columns else kind
            )
        squares, ids = np.empty((rows.n_rows, k)), np.empty((rows.n_rows, k), np.intp)
        for span, block in rows.blocks(rows.n_rows):
            tasks, likely = (
                self._tasks(Rows(block), n_threads),
                None if hints is None else hints[span],
            )
            self._run(kind, block, self.factor, tasks, likely, squares[span], ids[span], n_threads)
        return checked_distances(rows, squares, self.factor, allow_nan), ids

    def _run(
        self,
        kind: str,
        block: Block,
        factor: float,
        tasks: Tasks,
        hints: Indices | None,
        squares: Array,
        ids: Indices,
        n_threads: int,
    ) -> None:
        kernel = self._derived.get(kind, lambda: self._kernel(kind, n_threads))
        table, (order, edges, homes) = _core.kernels(np.float32).Table(block), tasks
        for step in short_steps(len(homes), 2 * n_threads):
            some = order, edges[step.start : step.stop + 1], homes[step]
            kernel.search(table, factor, *some, self.reach, hints, squares, ids, n_threads)

    def _kernel(self, kind: str, n_threads: int) -> interface.DenseIndex:
        # With few columns the product is cheap, and a finer screen saves more than 16 bits would.
        is_narrow = kind == "complete" and self.n_columns >= 12 and _core.has_fast_int16()
        return _core.kernels(np.float32).DenseIndex(
            self.points,
            self.n_columns,
            self.starts,
            0 * self.centres if kind == "sparse" else self.centres,
            kind,
            "int16" if is_narrow else "full",
            n_threads,
        )

    def _task_rows(self, n_rows: int, n_threads: int) -> int:
        """Few enough to stay in cache, and to give each thread some."""
        in_cache = max(2**15 // self.n_columns, min(96, 2**20 // self.n_columns), 1)
        return min(480, in_cache, -(-n_rows // n_threads))

    def _tasks(self, rows: Rows, n_threads: int) -> Tasks:
        step = self._task_rows(rows.n_rows, n_threads)
        edges = np.arange(0, rows.n_rows + step, step)
        edges[-1] = rows.n_rows
        return np.arange(rows.n_rows), edges, np.zeros(len(edges) - 1, np.intp)


class CelledPoints(Points):
    """Points sorted into k-means cells of about a given size, so that a search can pass over most.

    ``order`` gives each sorted point's original number; searches return sorted numbers.
    """

    def __init__(
        self, points: Array, cell_size: int, k: int, rng: np.random.Generator, n_threads: int
    ) -> None:
        super().__init__(points)
        self.order, self.recall = np.arange(self.n_points), 1.0
        if self.n_points >= 8 * cell_size:
            self._sort_into_cells(points, self.n_points // cell_size, 2 * k, rng, n_threads)

    @classmethod
    def from_cells(
        cls, points: Array, centres: Array, counts: Indices, order: Indices, reach: float
    ) -> CelledPoints:
        """From points that are sorted already, into cells of those sizes."""
        self = cls.__new__(cls)
        Points.__init__(self, points)
        self.order, self.reach, self.recall = order, reach, 1.0
        self._set_cells(centres, counts)
        return self

    def _set_cells(self, centres: Array, counts: Indices) -> None:
        self.signposts, self.centres = Points(centres), exact_rows(centres, self.factor)
        self.starts = np.append(0, np.cumsum(counts))

    def search_own(self, k: int, n_threads: int) -> tuple[Array, Indices]:
        """search for every point, in sorted order."""
        rows = Rows(self.points[:, : self.n_columns])  # scaled already, and their cells are known
        tasks = self._tasks_by_cell(np.arange(self.n_points), np.diff(self.starts), n_threads)
        squares, ids = np.empty((self.n_points, k)), np.empty((self.n_points, k), np.intp)
        self._run("complete", rows.data, 1.0, tasks, None, squares, ids, n_threads)
        return checked_distances(rows, squares, self.factor), ids

    def _sort_into_cells(
        self, points: Array, n_cells: int, fewest: int, rng: np.random.Generator, n_threads: int
    ) -> None:
        n_sampled = min(self.n_points, 48 * n_cells)
        sample = Rows(points[rng.choice(self.n_points, n_sampled, replace=False)])
        centres = sample.data[:n_cells].astype(np.float64)
        for _ in range(4):
            cells = Points(centres).search(sample, 1, n_threads)[1][:, 0]
            sums, counts = group_sums(sample, cells, len(centres), None, n_threads)
            centres = sums[counts[:, 0] > 0] / counts[counts[:, 0] > 0]
        if len(centres) > 1:  # near cells next to each other, so that their points share the cache
            centres = centres[leaves_list(linkage(pdist(centres * self.factor), "ward"))]

        cells = Points(centres).search(Rows(points), 1, n_threads)[1][:, 0]
        # A query needs k points in its own cell to start from.
        is_kept = np.bincount(cells, minlength=len(centres)) >= fewest
        moved = np.flatnonzero(~is_kept[cells])
        cells = (np.cumsum(is_kept) - 1)[cells]
        if len(moved):
            cells[moved] = Points(centres[is_kept]).search(Rows(points[moved]), 1, n_threads)[1][
                :, 0
            ]
        self.order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
        self.points = self.points[self.order]
        self._set_cells(centres[is_kept], np.bincount(cells))

    def shorten_reach(self, k: int, rng: np.random.Generator, n_threads: int) -> None:
        """Give up exactness: search only as far as a sample needs for TARGET_RECALL."""
        chosen = rng.choice(self.n_points, _CALIBRATION_ROWS, replace=False)
        sample = Rows(self.points[chosen, : self.n_columns] / self.factor)
        radii = self.search(sample, k, n_threads)[0][:, -1:]
        for reach in np.geomspace(0.1, 1, 25).tolist():
            self.reach = reach
            # The first neighbour is the point itself.
            self.recall = float((self.search(sample, k, n_threads)[0][:, 1:] <= radii).mean())
            if self.recall >= TARGET_RECALL:
                break

    def _tasks(self, rows: Rows, n_threads: int) -> Tasks:
        if len(self.centres) == 1:
            return super()._tasks(rows, n_threads)
        cells = self.signposts.search(rows, 1, n_threads)[1][:, 0]
        order = np.argsort(cells, kind="stable")
        counts = np.bincount(cells, minlength=len(self.centres))
        return self._tasks_by_cell(order, counts, n_threads)

    def _tasks_by_cell(self, order: Indices, counts: Indices, n_threads: int) -> Tasks:
        n_tasks = -(-counts // self._task_rows(len(order), n_threads))
        homes = np.repeat(np.arange(len(counts)), n_tasks)
        parts = np.arange(len(homes)) - (np.cumsum(n_tasks) - n_tasks)[homes]
        starts = (np.cumsum(counts) - counts)[homes] + parts * counts[homes] // n_tasks[homes]
        return order, np.append(starts, len(order)), homes


class SparsePoints:
    """CSR points, always searched exactly."""

    def __init__(self, points: sp.csr_array) -> None:
        self.points, self.order, self.recall = points, np.arange(points.shape[0]), 1.0
        self.factor = unit_factor(float(np.abs(points.data).max(initial=0)))
        self._derived = Derived()

    def search_own(self, k: int, n_threads: int) -> tuple[Array, Indices]:
        return self.search(Rows(self.points), k, n_threads)

    def search(self, rows: Rows, k: int, n_threads: int) -> tuple[Array, Indices]:
        kernel = self._derived.get("kernel", self._kernel)
        squares, ids = np.empty((rows.n_rows, k)), np.empty((rows.n_rows, k), np.intp)
        for span, block in rows.blocks(rows.n_rows if rows.is_sparse else 2**22 // rows.n_columns):
            queries = block if rows.is_sparse else sp.csr_array(block, dtype=np.float64)
            table = _core.kernels(np.float32).Table(queries)
            for step in short_steps(queries.shape[0], 8 * n_threads):
                kernel.search(table, step.start, step.stop, squares[span], ids[span], n_threads)
        return checked_distances(rows, squares, self.factor), ids

    def _kernel(self) -> interface.SparseIndex:
        kernels, by_column = _core.kernels(np.float32), self.points.T.tocsr().astype(np.float64)
        by_column.data *= self.factor
        return kernels.SparseIndex(
            kernels.Table(self.points), sparse_kernel(by_column, np.float32), self.factor
        )
