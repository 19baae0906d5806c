"""Nearest neighbours. Distances are always exact: low precision only screens the candidates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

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

if TYPE_CHECKING:
    from .._core import interface

Found: TypeAlias = tuple[Array, Indices]  # distances, and the numbers of the points

TARGET_RECALL = 0.99
_CALIBRATION_ROWS = 600
_SPARSE_DENSITY = 0.1  # below this, sparse queries are multiplied as they are stored


def search_blocks(
    search: Callable[[slice, Block], Found | None],
    rows: Rows,
    k: int,
    allow_nan: bool = False,
    at_most: int | None = None,
) -> Found:
    """The results for all the rows. A search gives None if a row is at no finite distance."""
    if rows.in_place is not None and not (at_most or rows.is_streamed):
        return search(slice(None), rows.in_place) or _refuse(rows, allow_nan)
    parts = [
        search(*part) or _refuse(rows, allow_nan) for part in rows.blocks(at_most or rows.n_rows)
    ]
    distances, ids = zip((np.empty((0, k)), np.empty((0, k), np.intp)), *parts, strict=True)
    return np.concatenate(distances), np.concatenate(ids)


def _refuse(rows: Rows, allow_nan: bool) -> NoReturn:
    refuse_non_finite(rows, allow_nan=allow_nan)
    raise ValueError("X has values so far from the fitted data that distances overflow.")


def exact_rows(
    array: Array, factor: float, n_threads: int = 1, order: Indices | None = None
) -> Array:
    kernels, out = _core.kernels(np.float64), np.empty((len(array), -(-array.shape[1] // 8) * 8))
    kernels.copy_rows(kernels.Table(array), factor, out, n_threads, chosen=order)
    return out


class Points:
    """Dense points in one cell, searched exhaustively. Ties go to the lower number."""

    def __init__(self, points: Array) -> None:
        self.n_points, self.n_columns = points.shape
        self.points = exact_rows(points, 1.0)
        self.centres = np.empty((1, self.points.shape[1]))
        self.factor = _core.kernels(np.float32).normalise_points(self.points, self.centres[0])
        self.starts = np.array([0, self.n_points])
        self.reach = 1.0
        self._derived = Derived()

    def search(
        self, rows: Rows, k: int, n_threads: int, *, allow_nan: bool = False, measures: bool = True
    ) -> Found:
        """The distances to each row's k nearest points, rising, and those points' numbers.

        allow_nan leaves NaN elements out of the distance. Without ``measures`` only the numbers
        count, and they come in any order.
        """
        kind = "with_gaps" if allow_nan else "complete"
        if rows.is_sparse and not allow_nan and len(self.centres) == 1:
            is_thin = rows.data.nnz < _SPARSE_DENSITY * rows.n_rows * rows.n_columns
            kind = "sparse" if is_thin else kind
        kernel, factor = self._index(kind, n_threads), self.factor

        def search(_span: slice, block: Block) -> Found | None:
            table, homes = _core.kernels(np.float32).Table(block), self._homes(block, n_threads)
            return kernel.search(
                table, k, factor, 1 / factor, homes, self.reach, measures, n_threads
            )

        return search_blocks(search, rows, k, allow_nan)

    def nearest(self, rows: Rows, n_threads: int) -> Indices:
        return self.search(rows, 1, n_threads, measures=False)[1][:, 0]

    def _homes(self, block: Block, n_threads: int) -> Indices | None:
        """Each row's own cell, if there are several."""
        return None

    def _index(self, kind: str, n_threads: int) -> interface.DenseIndex:
        return self._derived.get(kind, lambda: self._kernel(kind, n_threads))

    def _kernel(self, kind: str, n_threads: int) -> interface.DenseIndex:
        # With few columns the product is cheap, and a finer screen saves more than 16 bits would.
        is_narrow = kind != "sparse" and self.n_columns >= 12 and _core.has_fast_int16()
        return _core.kernels(np.float32).DenseIndex(
            self.points,
            self.n_columns,
            self.starts,
            0 * self.centres if kind == "sparse" else self.centres,
            kind,
            "int16" if is_narrow else "full",
            n_threads,
        )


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

    def search_own(self, k: int, n_threads: int) -> Found:
        """search for every point, in sorted order."""
        table = _core.kernels(np.float32).Table(self.points[:, : self.n_columns])  # scaled already
        homes = np.repeat(np.arange(len(self.centres)), np.diff(self.starts))
        kernel = self._index("complete", n_threads)
        found = kernel.search(table, k, 1.0, 1 / self.factor, homes, self.reach, True, n_threads)
        assert found is not None
        return found

    def _sort_into_cells(
        self, points: Array, n_cells: int, fewest: int, rng: np.random.Generator, n_threads: int
    ) -> None:
        n_sampled = min(self.n_points, 48 * n_cells)
        sample = Rows(points[rng.choice(self.n_points, n_sampled, replace=False)])
        centres = sample.data[:n_cells].astype(np.float64)
        for _ in range(4):
            cells = Points(centres).nearest(sample, n_threads)
            sums, counts = group_sums(sample, cells, len(centres), None, n_threads)
            centres = sums[counts[:, 0] > 0] / counts[counts[:, 0] > 0]
        if len(centres) > 1:  # near cells next to each other, so that their points share the cache
            centres = centres[leaves_list(linkage(pdist(centres * self.factor), "ward"))]

        cells = Points(centres).nearest(Rows(points), n_threads)
        # A query needs k points in its own cell to start from.
        is_kept = np.bincount(cells, minlength=len(centres)) >= fewest
        moved = np.flatnonzero(~is_kept[cells])
        cells = (np.cumsum(is_kept) - 1)[cells]
        if len(moved):
            cells[moved] = Points(centres[is_kept]).nearest(Rows(points[moved]), n_threads)
        self.order = np.argsort(cells.astype(np.min_scalar_type(n_cells)), kind="stable")
        self.points = exact_rows(points, self.factor, n_threads, self.order)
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

    def _homes(self, block: Block, n_threads: int) -> Indices | None:
        return self.signposts.nearest(Rows(block), n_threads) if len(self.centres) > 1 else None


class SparsePoints:
    """CSR points, always searched exactly."""

    def __init__(self, points: sp.csr_array) -> None:
        self.points, self.order, self.recall = points, np.arange(points.shape[0]), 1.0
        self.factor = unit_factor(float(np.abs(points.data).max(initial=0)))
        self._derived = Derived()

    def search_own(self, k: int, n_threads: int) -> Found:
        return self.search(Rows(self.points), k, n_threads)

    def search(self, rows: Rows, k: int, n_threads: int) -> Found:
        kernel = self._derived.get("kernel", self._kernel)

        def search(_span: slice, block: Block) -> Found | None:
            queries = block if rows.is_sparse else sp.csr_array(block, dtype=np.float64)
            return kernel.search(_core.kernels(np.float32).Table(queries), k, n_threads)

        return search_blocks(
            search, rows, k, at_most=None if rows.is_sparse else 2**22 // rows.n_columns + 1
        )

    def _kernel(self) -> interface.SparseIndex:
        kernels, by_column = _core.kernels(np.float32), self.points.T.tocsr().astype(np.float64)
        by_column.data *= self.factor
        return kernels.SparseIndex(
            kernels.Table(self.points), sparse_kernel(by_column, np.float32), self.factor
        )
