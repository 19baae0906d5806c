"""Samples as flat rows, and the ways to go through them that hold wherever they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from .. import _core
from .._runtime import require_memory, thread_count, worker_threads

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.intp]
Shape: TypeAlias = tuple[int, ...]
Samples: TypeAlias = Any  # an array of any library, a DataFrame, a sparse table, or Rows
Block: TypeAlias = Any  # a 2-D array of a type that the kernels read, or a tidy CSR array
T = TypeVar("T")

KERNEL_DTYPES = frozenset(map(np.dtype, ("u1", "i2", "i4", "i8", "f4", "f8")))
BLOCK_ELEMENTS = 2**22  # in a block that has to be copied
ELEMENTS_PER_CALL = 2**26
_MOST_COPIED_BYTES = 2**28  # for speed alone


def add(some: Any, more: Any) -> Any:
    """The sum of two numbers or arrays, or of two tuples of them."""
    return tuple(map(add, some, more)) if isinstance(some, tuple) else some + more


class Rows:
    """Samples in memory. Kernels read them in place where they can, else a copied block.

    Subclasses stream theirs. Code that suits all of them puts each pass over the data in a function
    for `total` or `gather`, and in that function goes through `parts` or `blocks`.
    """

    is_streamed = False  # too many to copy, or to keep more than a result for each
    has_random_access = True
    # What a pass has found, for the other parts of the same call.
    is_known_finite = False
    known_statistics: Any = None
    is_in_blocks = is_on_cluster = False  # of a Dask array; and whether a cluster holds them
    first_row: int | None = 0  # its number among the user's samples, if known; for messages

    def __init__(self, data: Array | sp.csr_array) -> None:
        self.data: Block = data
        self.sample_shape: Shape = data.shape[1:]
        self.n_rows: int = data.shape[0]
        self.n_columns = math.prod(self.sample_shape)
        self.dtype: np.dtype = data.dtype
        self.is_sparse = not isinstance(data, np.ndarray)
        self.in_place: Block | None = data if self.is_sparse else _flat_view(data)

    def total(
        self, function: Callable[..., T], *per_row: Array | None, merge: Callable[[T, T], T] = add
    ) -> T:
        """``function(rows, *per_row)``. A Dask array merges the results of its blocks."""
        return function(self, *per_row)

    def gather(self, function: Callable[..., Any], *per_row: Array | None) -> Any:
        """``function(rows, *per_row)`` on each part: an array with a row for each, or several."""
        if not self.is_streamed:
            return function(self, *per_row)
        wholes: list[Array] = []
        for span, part in self.parts():
            results = function(part, *(None if a is None else a[span] for a in per_row))
            arrays = results if isinstance(results, tuple) else (results,)
            wholes = wholes or [np.empty((self.n_rows, *a.shape[1:]), a.dtype) for a in arrays]
            for whole, array in zip(wholes, arrays, strict=True):
                whole[span] = array
        return tuple(wholes) if isinstance(results, tuple) else wholes[0]

    def mapped(self, function: Callable[[Rows], Block]) -> Rows:
        """The rows that a function makes of these, one for one. Streamed ones stay streamed."""
        return DerivedRows(self, None, function) if self.is_streamed else Rows(function(self))

    def selected(self, rising: Indices) -> Rows:
        """Those rows, which may repeat. Streamed ones stay streamed."""
        if len(rising) == self.n_rows and np.diff(rising).all():
            return self
        return self._selection(rising) if self.is_streamed else self.subset(rising)

    def _selection(self, rising: Indices) -> Rows:
        return DerivedRows(self, rising, attrgetter("data"))

    def in_memory(self) -> Rows:
        if not self.is_streamed:
            return self
        n_bytes = 0 if self.is_sparse else self.n_rows * self.n_columns * self.dtype.itemsize
        require_memory(n_bytes, f"A copy of {self.n_rows} rows", "Pass fewer.")
        if self.is_sparse:
            return self.subset(np.arange(self.n_rows))
        return Rows(self.gather(attrgetter("data")))  # part by part: their source may be far larger

    def for_many_passes(self, n_threads: int | None) -> Rows:
        """With each row's elements side by side, unlike a DataFrame's, if the copy is small."""
        table = self.in_place
        if (
            self.is_sparse
            or self.is_streamed
            or (table is not None and table[:1].flags.c_contiguous)
        ):
            return self
        n_bytes = self.n_rows * self.n_columns * kernel_dtype(self.dtype).itemsize
        if n_bytes > _MOST_COPIED_BYTES:
            return self
        if table is None or self.dtype.kind != "f":
            return self.subset(slice(None))
        kernels, out = _core.kernels(self.dtype), np.empty(table.shape, self.dtype)
        kernels.copy_rows(kernels.Table(table), 1.0, out, thread_count(n_threads))
        return Rows(out.reshape(self.n_rows, *self.sample_shape))

    def blank(self) -> Rows:
        """No rows, of this kind. A function shows on them what it makes of any."""
        if self.is_sparse:
            return Rows(sp.csr_array((0, self.n_columns), dtype=self.dtype))
        return Rows(np.empty((0, *self.sample_shape), self.dtype))

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        """All rows in order, in sets that are in memory."""
        yield slice(0, self.n_rows), self

    def blocks(self, at_most: int) -> Iterator[tuple[slice, Block]]:
        """All rows in order, at most that many at a time."""
        if self.is_streamed:
            for whole, part in self.parts():
                for span, block in part.blocks(at_most):
                    yield slice(whole.start + span.start, whole.start + span.stop), block
        elif at_most >= self.n_rows > 0 and self.in_place is not None:
            yield slice(0, self.n_rows), self.in_place
        else:
            for span in spans(self.n_rows, self.block_rows(at_most)):
                yield span, self.copy_of(span) if self.in_place is None else self.in_place[span]

    def shaped(self, span: slice, block: Block) -> Rows:
        """One of the blocks as samples, which know their place among the user's."""
        part = Rows(block if self.is_sparse else block.reshape(len(block), *self.sample_shape))
        part.first_row = None if self.first_row is None else self.first_row + span.start
        return part

    @property
    def rows_per_call(self) -> int:
        """For a kernel that spends a few operations on each stored value."""
        return self.n_rows if self.is_sparse else ELEMENTS_PER_CALL // self.n_columns

    def block_rows(self, at_most: int) -> int:
        """How many rows to ask for at a time."""
        if self.in_place is None and not self.is_sparse:
            at_most = min(at_most, BLOCK_ELEMENTS // self.n_columns)
        return max(1, at_most)

    def take(self, chosen: Indices) -> tuple[Block, Indices]:
        """A block that holds the chosen rows, and their places in it."""
        if self.in_place is not None:
            return self.in_place, chosen
        return self.copy_of(chosen), np.arange(len(chosen))

    def whole(self) -> Block:
        """All rows as one block, copied only if kernels cannot read them in place."""
        return self.copy_of(slice(None)) if self.in_place is None else self.in_place

    def copy_of(self, chosen: Indices | slice) -> Block:
        part = self.data[chosen]
        if self.is_sparse:
            return part
        part = np.require(part, kernel_dtype(self.dtype), ["C_CONTIGUOUS", "ALIGNED"])
        return part.reshape(len(part), self.n_columns)

    def dense_copy(self, chosen: Indices | slice) -> Array:
        block = self.copy_of(chosen)
        return block.toarray() if self.is_sparse else block

    def subset(self, chosen: Indices | slice) -> Rows:
        """A copy of those rows, in memory."""
        block = self.copy_of(chosen)
        return Rows(block if self.is_sparse else block.reshape(len(block), *self.sample_shape))

    def shuffling(self) -> tuple[int, int]:
        """The rows in a run that is best read as one, and the runs to shuffle together at a time.

        They depend on the shape alone, so an array trains alike in memory and mapped from a file.
        """
        if self.is_sparse:
            return self.n_rows, 1
        return max(1, min(2**20 // self.n_columns, 2**12)), 256

    def window(self, numbers: Indices) -> tuple[Rows, Indices]:
        """Rows that give quick access to some runs, and the places of the runs' rows in them."""
        if self.has_random_access:
            return self, numbers
        return self.subset(numbers), np.arange(len(numbers))


class DerivedRows(Rows):
    """Some or all of a stream's rows, each through a function, made again on every pass."""

    is_streamed, has_random_access, in_place = True, False, None

    def __init__(
        self, source: Rows, numbers: Indices | None, function: Callable[[Rows], Block]
    ) -> None:
        self.source, self.numbers, self.function = source, numbers, function
        blank = Rows(function(source.blank()))
        self.sample_shape, self.n_columns = blank.sample_shape, blank.n_columns
        self.dtype, self.is_sparse = blank.dtype, blank.is_sparse
        self.n_rows = source.n_rows if numbers is None else len(numbers)

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        for span, part in self.source.parts():
            if self.numbers is not None:
                first, last = np.searchsorted(self.numbers, [span.start, span.stop]).tolist()
                part, span = (
                    part.selected(self.numbers[first:last] - span.start),
                    slice(first, last),
                )
            if part.n_rows:
                made = Rows(self.function(part))
                made.first_row = span.start
                yield span, made

    def copy_of(self, chosen: Indices | slice) -> Block:
        if isinstance(chosen, slice):
            chosen = np.arange(*chosen.indices(self.n_rows))
        numbers, source = chosen if self.numbers is None else self.numbers[chosen], self.source
        # The source's rows may be far larger than these: never hold many of them.
        step = len(numbers) if source.is_sparse else 4 * BLOCK_ELEMENTS // source.n_columns
        parts = (source.subset(numbers[span]) for span in spans(len(numbers), max(1, step)))
        made = [Rows(self.function(part)).copy_of(slice(None)) for part in parts]
        return stacked(made) if made else self.blank().copy_of(slice(None))

    def shuffling(self) -> tuple[int, int]:
        run_rows, n_runs = self.source.shuffling()
        growth = 1 if self.is_sparse else -(-self.n_columns // self.source.n_columns)
        return max(1, run_rows // growth), n_runs


class JoinedRows(Rows):
    """Several sets of samples of one shape, read as one without joining them in memory."""

    def __init__(self, sets: Sequence[Rows]) -> None:
        self.sets = sets
        self.starts = np.cumsum([0, *(rows.n_rows for rows in sets)])
        self.sample_shape, self.n_columns = sets[0].sample_shape, sets[0].n_columns
        self.n_rows = int(self.starts[-1])
        self.dtype = np.result_type(*(kernel_dtype(rows.dtype) for rows in sets))
        self.is_sparse = any(rows.is_sparse for rows in sets)
        self.is_streamed = any(rows.is_streamed for rows in sets)
        self.has_random_access = all(rows.has_random_access for rows in sets)
        self.in_place = None

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        for start, rows in zip(self.starts.tolist(), self.sets, strict=False):
            for span, part in rows.parts():
                yield slice(start + span.start, start + span.stop), self._alike(part)

    def total(
        self, function: Callable[..., T], *per_row: Array | None, merge: Callable[[T, T], T] = add
    ) -> T:
        if not any(rows.is_in_blocks for rows in self.sets):
            return function(self, *per_row)
        totals = (
            rows.total(function, *(a if a is None else a[start:stop] for a in per_row), merge=merge)
            for rows, (start, stop) in zip(self.sets, pairwise(self.starts), strict=True)
        )
        return reduce(merge, totals)

    def _alike(self, part: Rows) -> Rows:
        if part.is_sparse == self.is_sparse:
            return part
        return Rows(sp.csr_array(part.copy_of(slice(None)), dtype=self.dtype))

    def block_rows(self, at_most: int) -> int:
        if not all(rows.is_sparse for rows in self.sets):
            at_most = min(at_most, BLOCK_ELEMENTS // self.n_columns)
        return max(1, at_most)

    def copy_of(self, chosen: Indices | slice) -> Block:
        groups, places = by_owner(self.starts, chosen)
        pieces = [self.sets[owner].copy_of(own) for owner, own in groups]
        if self.is_sparse:
            pieces = [sp.csr_array(piece, dtype=self.dtype) for piece in pieces]
        return stacked(pieces)[places]

    def shuffling(self) -> tuple[int, int]:
        if not self.is_streamed:
            return super().shuffling()
        return max(self.sets, key=lambda rows: (rows.is_streamed, rows.n_rows)).shuffling()


def spans(n_rows: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def mixed_groups(n_items: int, n_groups: int, rng: np.random.Generator) -> list[Indices]:
    """Random groups, each with one item from every stretch of n_groups: fair to sorted data."""
    places = np.arange(-(-n_items // n_groups) * n_groups).reshape(-1, n_groups)
    return [group[group < n_items] for group in rng.permuted(places, axis=1).T]


def drawn_rows(
    n_rows: int, weights: Array | None, at_most: int, rng: np.random.Generator
) -> Indices:
    """The rising numbers of some random rows that have weight."""
    counted = n_rows if weights is None else np.flatnonzero(weights)
    n_counted = n_rows if weights is None else int(np.count_nonzero(weights))
    return np.sort(rng.choice(counted, min(at_most, n_counted), replace=False))


def by_owner(starts: Indices, chosen: Indices | slice) -> tuple[list[tuple[int, Indices]], Indices]:
    """Which rows to take from each consecutive set, and where each chosen row then stands."""
    if isinstance(chosen, slice):
        chosen = np.arange(*chosen.indices(starts[-1]))
    order = np.argsort(chosen, kind="stable")
    rising = chosen[order]
    edges = np.searchsorted(rising, starts)
    groups = [
        (owner, rising[edges[owner] : edges[owner + 1]] - starts[owner])
        for owner in np.flatnonzero(np.diff(edges)).tolist()
    ]
    return groups, np.argsort(order)


def with_values(table: sp.csr_array | sp.csr_matrix, values: Array) -> sp.csr_array:
    """A CSR array that shares the table's indices. SciPy's constructor would take 20 µs."""
    other = sp.csr_array.__new__(sp.csr_array)
    vars(other).update(vars(table), data=values)
    return other


def stacked(blocks: Sequence[Block]) -> Block:
    return sp.vstack(blocks, "csr") if sp.issparse(blocks[0]) else np.concatenate(blocks)


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each made on another thread while the one before is in use."""
    source = iter(items)
    with worker_threads(1) as pool:
        coming = pool.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, source, None)
            yield item


def result_type(dtype: np.dtype) -> type[np.floating]:
    """float32 for input of float32 or less, else float64."""
    return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64


def kernel_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype in KERNEL_DTYPES else np.result_type(dtype, np.float32).newbyteorder("=")


def _flat_view(array: Array) -> Array | None:
    if array.dtype not in KERNEL_DTYPES:
        return _flat_view(array.view(np.uint8)) if array.dtype == np.bool_ else None
    if not array.flags.aligned:
        return None
    if array.ndim == 2:
        return array
    is_flat = array[:1].flags.c_contiguous
    return array.reshape(len(array), math.prod(array.shape[1:])) if is_flat else None
