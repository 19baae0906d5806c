"""The rows a network trains on, with their weights and labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._input import Array, Indices, Rows, refuse_non_finite

_MOST_MERGED_ELEMENTS = 2**16
_FEWEST_VALIDATION_ROWS = 10
_MOST_VALIDATION_ROWS = 5000


@dataclass(frozen=True)
class Examples:
    rows: Rows
    weights: Array | None = None
    labels: Indices | None = None

    def counted(self) -> Indices:
        """The rows that have weight."""
        return np.arange(self.rows.n_rows) if self.weights is None else np.flatnonzero(self.weights)

    def split(self, fraction: float, seed: int) -> tuple[Indices, Indices]:
        """Training and validation rows. The latter are none if too few to judge by."""
        counted = self.counted()
        n_held = min(int(fraction * len(counted)), _MOST_VALIDATION_ROWS)
        if n_held < _FEWEST_VALIDATION_ROWS:
            return counted, counted[:0]
        shuffled = np.random.default_rng(seed).permutation(counted)
        return shuffled[n_held:], np.sort(shuffled[:n_held])

    def merged(self, batch_size: int) -> Examples:
        """A small set that is one batch, as its distinct rows in sorted order; else unchanged.

        Then neither the rows' order, nor whether a row is repeated or weighted, changes one bit of
        the result. Across several batches the two agree only in expectation.
        """
        counted, shape = self.counted(), self.rows.sample_shape
        if len(counted) > batch_size or len(counted) * self.rows.n_columns > _MOST_MERGED_ELEMENTS:
            return self
        refuse_non_finite(self.rows)
        block = self.rows.copy_of(counted)
        table = block.toarray() if sp.issparse(block) else block
        labels = np.zeros(len(counted)) if self.labels is None else self.labels[counted]
        keys = np.column_stack([labels, table + 0.0]).astype(np.float64, order="C")
        _, first, groups = np.unique(
            keys.view(f"V{keys[0].nbytes}").ravel(), return_index=True, return_inverse=True
        )
        weights = np.bincount(groups, None if self.weights is None else self.weights[counted])
        return Examples(
            Rows(table[first].reshape(-1, *shape)),
            weights.astype(np.float64),
            None if self.labels is None else self.labels[counted[first]],
        )
