"""The rows a network trains on, with their weights and labels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from .. import _core
from .._input import Array, Indices, Rows, drawn_rows, mixed_groups, read_ahead, refuse_non_finite

_MOST_MERGED_ELEMENTS = 2**16
_FEWEST_VALIDATION_ROWS = 10
_MOST_VALIDATION_ROWS = 5000
_MOST_COPIED_ELEMENTS = 2**24  # in the validation rows of a stream


@dataclass(frozen=True)
class Examples:
    rows: Rows
    weights: Array | None = None
    labels: Indices | None = None

    def counted(self) -> Chosen:
        """The rows that have weight: their numbers, unless they are streamed or too many."""
        rows = self.rows
        if not rows.has_random_access or rows.n_rows > math.prod(rows.shuffling()):
            return Stream(self)
        return self.counted_among(np.arange(rows.n_rows))

    def counted_among(self, numbers: Indices) -> Indices:
        return numbers if self.weights is None else numbers[self.weights[numbers] > 0]

    def weight_of(self, numbers: Indices) -> float:
        return float(len(numbers) if self.weights is None else self.weights[numbers].sum())

    def of(self, rows: Rows, numbers: Indices) -> Examples:
        """A copy of some of the rows, with their weights and labels."""
        weights, labels = (None if a is None else a[numbers] for a in (self.weights, self.labels))
        return Examples(rows, weights, labels)

    def drawn(self, at_most: int, seed: int) -> Indices:
        return drawn_rows(self.rows.n_rows, self.weights, at_most, np.random.default_rng(seed))

    def split(self, fraction: float, seed: int) -> tuple[Chosen, Chosen]:
        """Training and validation rows. The latter are none if too few to judge by."""
        counted = self.counted()
        n_held = min(int(fraction * len(counted)), _MOST_VALIDATION_ROWS)
        if n_held < _FEWEST_VALIDATION_ROWS:
            return counted, np.arange(0)
        if isinstance(counted, Stream):
            return counted.split(n_held, np.random.default_rng(seed))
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
        counted = np.arange(len(counted)) if self.weights is None else np.flatnonzero(self.weights)
        table = self.rows.dense_copy(counted)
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


@dataclass(frozen=True)
class Stream:
    """The examples that have weight, but for a few. No number is kept for each of them."""

    examples: Examples
    left_out: Indices = field(default_factory=lambda: np.arange(0))

    def __len__(self) -> int:
        rows, weights = self.examples.rows, self.examples.weights
        return (rows.n_rows if weights is None else int(np.count_nonzero(weights))) - len(
            self.left_out
        )

    @cached_property
    def weight(self) -> float:
        rows, weights = self.examples.rows, self.examples.weights
        whole = rows.n_rows if weights is None else float(weights.sum())
        return whole - self.examples.weight_of(self.left_out)

    def split(self, n_held: int, rng: np.random.Generator) -> tuple[Stream, Stream]:
        rows, weights = self.examples.rows, self.examples.weights
        most = n_held if rows.is_sparse else _MOST_COPIED_ELEMENTS // rows.n_columns
        held = drawn_rows(
            rows.n_rows, weights, min(n_held, max(most, _FEWEST_VALIDATION_ROWS)), rng
        )
        return Stream(self.examples, held), Stream(self.examples.of(rows.subset(held), held))

    def windows(self, key: tuple[int, int] | None) -> Iterator[tuple[Examples, Indices]]:
        """Examples that are quick to reach, and which of them to take, until all have been.

        With a seed and a step, each window has runs of rows from all over the set, and is shuffled.
        """
        return read_ahead(self._windows(key))

    def _windows(self, key: tuple[int, int] | None) -> Iterator[tuple[Examples, Indices]]:
        examples, rows = self.examples, self.examples.rows
        run_rows, n_runs = rows.shuffling()
        runs = np.arange(-(-rows.n_rows // run_rows))
        windows = np.array_split(runs, -(-len(runs) // n_runs))
        if key and len(windows) > 1:
            windows = mixed_groups(len(runs), len(windows), np.random.default_rng(key))
        for turn, some in enumerate(windows):
            numbers = (some[:, None] * run_rows + np.arange(run_rows)).ravel()
            numbers = examples.counted_among(numbers[numbers < rows.n_rows])
            numbers = numbers[~np.isin(numbers, self.left_out, kind="sort")]
            if len(numbers):
                window, places = rows.window(numbers)
                order = _core.kernels(np.float32).shuffled(places, *key, turn) if key else places
                yield examples if window is rows else examples.of(window, numbers), order


Chosen: TypeAlias = Indices | Stream
