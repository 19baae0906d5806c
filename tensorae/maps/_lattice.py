"""The grid of a map's nodes. Node ``row * n_columns + column`` is 1 away from those it touches."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .._input import Array, Indices


@dataclass(frozen=True)
class Lattice:
    n_rows: int
    n_columns: int
    is_hexagonal: bool  # odd rows are shifted half a step to the right
    is_toroidal: bool

    def __post_init__(self) -> None:
        if self.is_hexagonal and self.is_toroidal and self.n_rows % 2:
            raise ValueError(
                f"A hexagonal torus needs an even number of rows to close; got {self.n_rows}."
            )

    @property
    def n_nodes(self) -> int:
        return self.n_rows * self.n_columns

    @property
    def _row_height(self) -> float:
        return math.sqrt(3) / 2 if self.is_hexagonal else 1.0

    def positions(self) -> Array:
        """(x, y) of each node."""
        rows, columns = np.divmod(np.arange(self.n_nodes), self.n_columns)
        return np.column_stack(
            [columns + rows % 2 * self.is_hexagonal / 2, rows * self._row_height]
        )

    def _wrapped(self, gaps: Array, period: float) -> Array:
        gaps = np.abs(gaps)
        return np.minimum(gaps, period - gaps) if self.is_toroidal else gaps

    def are_adjacent(self, some: Indices, others: Indices) -> Array:
        """Among the six neighbours, or on a rectangular lattice the eight."""
        positions = self.positions()
        dx, dy = (positions[some] - positions[others]).T
        dx, dy = (
            self._wrapped(dx, self.n_columns),
            self._wrapped(dy, self.n_rows * self._row_height),
        )
        return dx**2 + dy**2 < (1.1 if self.is_hexagonal else 2.1)

    def touching_pairs(self) -> tuple[Indices, Indices]:
        """Each pair of nodes that share a side, once."""
        nodes = np.arange(self.n_nodes)
        rows, columns = np.divmod(nodes, self.n_columns)
        steps = [(0, 1), (1, 0), *([(1, 2 * (rows % 2) - 1)] if self.is_hexagonal else [])]
        pairs = []
        for down, right in steps:
            row, column = rows + down, columns + right
            other = row % self.n_rows * self.n_columns + column % self.n_columns
            is_inside = (row < self.n_rows) & (column >= 0) & (column < self.n_columns)
            keys = np.minimum(nodes, other) * self.n_nodes + np.maximum(nodes, other)
            pairs.append(keys[(is_inside | self.is_toroidal) & (other != nodes)])
        keys = np.concatenate(pairs)  # around a narrow torus, two steps may lead to one node
        return np.divmod(np.unique(keys) if self.is_toroidal else keys, self.n_nodes)

    def squared_gaps(self) -> tuple[Array, Array]:
        """For each step from one row to another; and from one column, for each shift of rows."""
        rows, columns = (np.arange(1 - n, n) for n in (self.n_rows, self.n_columns))
        shifts = np.array([[-0.5], [0], [0.5]] if self.is_hexagonal else [[0.0]])
        down = self._wrapped(rows, self.n_rows) * self._row_height
        return down**2, self._wrapped(shifts - columns, self.n_columns) ** 2
