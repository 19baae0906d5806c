"""The nearest prototypes. Three routes give the same, exact, winners at different costs."""

from __future__ import annotations

import numpy as np

from .. import _core
from .._columns import handy_offset, unit_factor
from .._estimator import Derived
from .._input import Array, Block, Rows
from .._matrices import scaled_copy
from ..features._neighbours import CelledPoints, Found, Points, exact_rows, search_blocks
from ..networks._projection import Projection

_CELL_SIZE = 64
_SKETCH_WIDTH = 96
_SKETCH_SAMPLE = 1024


class Prototypes:
    """Prototypes to search: all of them, or for a large map and many rows, cell by cell."""

    def __init__(self, points: Array) -> None:
        self.points = points
        self.exhaustive = Points(points)
        self._derived = Derived()

    def search(
        self, rows: Rows, k: int, n_threads: int, allow_nan: bool = False, measures: bool = True
    ) -> Found:
        n_nodes = len(self.points)
        if n_nodes < 2500 or rows.n_rows < 2 * n_nodes or rows.is_sparse or allow_nan:
            return self.exhaustive.search(
                rows, k, n_threads, allow_nan=allow_nan, measures=measures
            )
        rng = np.random.default_rng(0)
        celled = self._derived.get(
            k, lambda: CelledPoints(self.points, _CELL_SIZE, k, rng, n_threads)
        )
        distances, places = celled.search(rows, k, n_threads, measures=measures)
        return distances, celled.order[places]


class SketchedRows:
    """Long rows that will be searched many times, each with a short sketch.

    A sketch holds a row's coordinates along the data's main axes, and the length of what is left.
    Two sketches are never farther apart than their rows, so they can rule prototypes out. That pays
    because prototypes, being means, have little left off those axes.
    """

    @staticmethod
    def would_pay(rows: Rows, n_nodes: int, n_searches: int) -> bool:
        return (
            not rows.is_sparse
            and 3 * _SKETCH_WIDTH <= rows.n_columns <= 4096
            and rows.n_rows >= 8 * _SKETCH_SAMPLE
            and n_nodes * n_searches >= 8 * _SKETCH_WIDTH
        )

    def __init__(self, rows: Rows, n_threads: int) -> None:
        self.rows, self.n_threads = rows, n_threads
        self.probes = np.linspace(0, rows.n_rows - 1, _SKETCH_SAMPLE, dtype=np.intp)
        sample = rows.subset(self.probes)
        table = sample.whole()
        mean = table.mean(axis=0, dtype=np.float64)
        self.factor = unit_factor(np.maximum(table.max(0) - mean, mean - table.min(0)).max())
        self.centre, factors = handy_offset(mean, self.factor), np.full_like(mean, self.factor)
        centred = scaled_copy(sample, np.stack([self.centre, factors]), np.float32, n_threads)
        # Any orthonormal axes are right; subspace iteration from some of the rows makes good ones.
        axes = centred[:: _SKETCH_SAMPLE // _SKETCH_WIDTH][: _SKETCH_WIDTH - 1]
        for _ in range(2):
            axes = np.linalg.qr(centred @ axes.T)[0].T @ centred
        axes = np.linalg.qr(axes[:, : rows.n_columns].T.astype(np.float64))[0]
        self.projection = Projection(axes, (self.centre, factors), np.float32)
        self.sketches = self._sketch(rows)

    def _sketch(self, rows: Rows) -> Array:
        along = self.projection.apply(rows, self.n_threads)
        lengths = Points(self.centre[None]).search(rows, 1, self.n_threads)[0][:, 0] * self.factor
        allowance = 1 + _core.kernels(np.float32).SKETCH_ALLOWANCE
        rest = lengths**2 * allowance - np.einsum("ij,ij->i", along, along)
        return np.column_stack([along, np.sqrt(np.maximum(rest, 0), dtype=np.float32)])

    def search(self, prototypes: Prototypes) -> Found:
        """Each row's nearest prototype."""
        points, rows, n_threads = prototypes.points, self.rows, self.n_threads
        sketches, probes = self._sketch(Rows(points)), self.probes[::32]
        # Measuring a prototype costs about as much as screening sixteen of them in full.
        radii = prototypes.exhaustive.search(Rows(rows.copy_of(probes)), 1, n_threads)[0]
        gaps = ((self.sketches[probes, None] - sketches) ** 2).sum(axis=2)
        if (gaps <= (radii * self.factor) ** 2).mean() > 1 / 20:
            return prototypes.search(rows, 1, n_threads)

        kernels, width = _core.kernels(np.float32), _SKETCH_WIDTH
        index = kernels.DenseIndex(
            exact_rows(sketches, 1.0),
            width,
            np.array([0, len(points)]),
            np.zeros((1, width)),
            "sketched",
            "int16" if _core.has_fast_int16() else "full",
            n_threads,
            exact_rows(points, self.factor),
            rows.n_columns,
        )

        def search(span: slice, block: Block) -> Found | None:
            table, short = kernels.Table(block), kernels.Table(self.sketches[span])
            return index.search(
                table, 1, self.factor, 1 / self.factor, None, 1.0, True, n_threads, short
            )

        return search_blocks(search, rows, 1)
