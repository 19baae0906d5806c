"""Dask arrays: each pass over the rows is one task for each block. Dask is imported on first use.

Nothing is scattered. Every input of a task is in its graph, so Dask can redo a lost worker's work.
"""

from __future__ import annotations

import math
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from .._runtime import available_memory, one_thread
from ._arrays import require_real_samples, rows_in_memory
from ._files import PART_BYTES, PART_ROWS, WINDOW_BYTES
from ._rows import (
    Array,
    Block,
    Indices,
    Rows,
    Samples,
    Shape,
    T,
    add,
    by_owner,
    mixed_groups,
    stacked,
)

Lazy: TypeAlias = Any  # a Dask array, or a delayed value

_FAN_IN = 8  # results that one task merges
_BLOCKS_DEALT_TOGETHER = 16
_LARGEST_DEALT = 2**27  # bytes in a block that is made of smaller ones
_RESULT_NAME = "tensorae"  # begins the name of each of our lazy results


def is_dask(X: Samples) -> bool:
    arrays = sys.modules.get("dask.array")
    return arrays is not None and (isinstance(X, arrays.Array) or hasattr(type(X), "to_dask_array"))


def shared(value: Any) -> Lazy:
    """A value that tasks have in common: it travels once to each worker."""
    import dask

    return dask.delayed(value, name=f"shared-{uuid.uuid4().hex}", traverse=False)


def task(function: Callable[..., Any], *arguments: Any) -> Lazy:
    import dask

    return dask.delayed(function, name=function.__name__.strip("_"), pure=False)(*arguments)


def computed(values: Sequence[Lazy]) -> tuple[Any, ...]:
    import dask

    # A graph is as large as the model in it, and has to be.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        return dask.compute(*values, optimize_graph=False)


def merged(values: Sequence[Lazy], merge: Callable[[Any, Any], Any] = add) -> Any:
    """Merge up a tree on the workers, in a fixed order, so that the bits ignore the cluster."""
    while len(values) > _FAN_IN:
        groups = (values[start : start + _FAN_IN] for start in range(0, len(values), _FAN_IN))
        values = [task(_merge, merge, *group) for group in groups]
    return _merge(merge, *computed(values))


def _merge(merge: Callable[[T, T], T], *values: T) -> T:
    with one_thread():
        return reduce(merge, values)


def _client() -> Any:
    """If Dask's default is a cluster; else None."""
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def _cluster_memory() -> int | None:
    if (client := _client()) is None:
        return None
    workers = client.sync(client.scheduler.identity)["workers"]
    return sum(worker["memory_limit"] or available_memory() for worker in workers.values())


def _kept(blocks: list[Lazy]) -> list[Lazy]:
    """Persisted, and shared out evenly: a task runs where its block lies.

    Blocks that were cut from one array would otherwise all stay with the worker that holds it.
    """
    import dask

    blocks = list(dask.persist(*blocks))
    if (client := _client()) is None:
        return blocks
    from distributed import wait

    wait(blocks)
    threads, holders = client.nthreads(), client.who_has(blocks)
    room = {worker: len(blocks) * n / sum(threads.values()) for worker, n in threads.items()}
    for number, block in enumerate(blocks):
        if known := [worker for worker in holders.get(block.key, ()) if worker in room]:
            if room[worker := max(known, key=room.__getitem__)] <= 0:
                worker, moved = max(room, key=room.__getitem__), task(_moved, block)
                blocks[number] = client.persist(moved, workers=[worker], allow_other_workers=True)
            room[worker] -= 1
    return blocks


def _moved(block: Block) -> Block:
    return block


def _in_scipy(block: Block) -> Block:
    """Dask's sparse blocks are often those of the package `sparse`."""
    return block.to_scipy_sparse() if hasattr(block, "to_scipy_sparse") else block


def _joined(nested: Any) -> Block:
    """One block from those that lie side by side, as nested lists."""
    pieces = [nested]
    while isinstance(pieces[0], list):
        pieces = [piece for row in pieces for piece in row]
    pieces = list(map(_in_scipy, pieces))
    if len(pieces) == 1:
        return pieces[0]
    if any(map(sp.issparse, pieces)):
        return sp.hstack([rows_in_memory(p, "X").data if p.shape[0] else p for p in pieces], "csr")
    return np.ma.masked_all(1) if any(map(np.ma.is_masked, pieces)) else np.block(nested)


def _for_each_block(function: Callable[..., Any], X: Lazy, *others: Any) -> Lazy:
    """A lazy 1-D array whose blocks are the function's results for each band of X's rows."""
    import dask.array as da

    return da.blockwise(
        function,
        (0,),
        X,
        tuple(range(X.ndim)),
        *others,
        name=f"{function.__name__.strip('_')}-{uuid.uuid4().hex}",
        align_arrays=False,
        adjust_chunks={0: X.chunks[0]},
        meta=np.empty(0, object),
    )


def _checked_array(X: Samples, name: str) -> Lazy:
    X = X.to_dask_array() if hasattr(X, "to_dask_array") else X
    require_real_samples(X, name)
    if np.isnan(X.shape[1:]).any():
        raise ValueError(f"The shape of {name}'s samples is unknown. Call compute_chunk_sizes().")
    if len(X.chunks[0]) < X.npartitions and not np.isnan(X.shape[0]) and _is_dense(X):
        X = X.rechunk(("auto", *[-1] * (X.ndim - 1)))  # whole rows, in blocks of a usual size
    return X


def _is_dense(X: Lazy) -> bool:
    return isinstance(X._meta, np.ndarray)


@dataclass(frozen=True)
class Layout:
    """What a task must know to make Rows of a block."""

    sample_shape: Shape
    dtype: np.dtype
    is_sparse: bool = False
    first_row: int | None = 0

    def rows(self, block: Block) -> Rows:
        if block.shape[1:] != self.sample_shape:
            raise ValueError(
                f"A block has samples of shape {block.shape[1:]}, but the Dask array declares "
                f"{self.sample_shape}."
            )
        if not block.shape[0]:
            return Rows(np.empty(block.shape, self.dtype))
        rows = rows_in_memory(_in_scipy(block), "X")
        if self.is_sparse and not rows.is_sparse:
            rows = rows_in_memory(sp.csr_array(rows.data.astype(np.float64)), "X")
        rows.first_row = self.first_row
        return rows


def _run(function: Callable[..., T], layout: Layout, block: Block, *others: Any) -> T:
    # A worker runs as many tasks at once as it has threads.
    with one_thread():
        return function(layout.rows(block), *others)


def _describe(rows: Rows) -> tuple[int, int, bool, np.dtype]:
    n_bytes = rows.data.nnz * 12 if rows.is_sparse else rows.data.nbytes
    return rows.n_rows, n_bytes, rows.is_sparse, rows.dtype


def _copy(rows: Rows, chosen: Indices | slice) -> Block:
    return rows.copy_of(chosen)


def _subset(rows: Rows, chosen: Indices | slice) -> Block:
    return rows.subset(chosen).data


def _stack(*blocks: Block) -> Block:
    return stacked(blocks)


class DaskRows(Rows):
    """The blocks of a Dask array, each of whole rows, and none empty."""

    is_streamed, is_in_blocks, has_random_access, in_place = True, True, False, None

    def __init__(
        self, blocks: list[Lazy], sizes: Sequence[int], n_bytes: int, layout: Layout
    ) -> None:
        self.lazy_blocks, self.n_bytes, self.layout = blocks, n_bytes, layout
        self.starts = np.cumsum([0, *sizes])
        self.sample_shape, self.n_columns = layout.sample_shape, math.prod(layout.sample_shape)
        self.n_rows, self.dtype = int(self.starts[-1]), layout.dtype
        self.is_sparse = layout.is_sparse
        memory = _cluster_memory()
        self.is_on_cluster, self.room = memory is not None, (memory or 0) // 4
        self._pieces: dict[int, tuple[Array, list[Lazy]]] = {}

    @classmethod
    def of(cls, X: Samples, name: str) -> DaskRows:
        """Look at every block once. A cluster keeps them for later passes if it has the room."""
        X, memory = _checked_array(X, name), _cluster_memory()
        # Without a cluster, only results for each row are kept: they are small, and slow to remake.
        is_result = X.name.startswith(_RESULT_NAME)
        room = (memory or available_memory() * is_result) // 4
        bands = X if len(X.chunks[0]) == X.npartitions else _for_each_block(_joined, X)
        blocks, is_kept = bands.to_delayed().ravel().tolist(), X.nbytes <= room
        blocks = _kept(blocks) if is_kept else blocks
        layout = Layout(X.shape[1:], X.dtype)
        found = computed([task(_run, _describe, layout, block) for block in blocks])
        blocks = [block for block, facts in zip(blocks, found, strict=True) if facts[0]]
        if not blocks:
            raise ValueError(f"{name} is empty: none of its blocks has a row.")
        sizes, n_bytes, are_sparse, dtypes = zip(*filter(itemgetter(0), found), strict=True)
        # By now, a cluster that grows on demand has workers.
        if not is_kept and sum(n_bytes) <= max(room, (_cluster_memory() or 0) // 4):
            blocks = _kept(blocks)
        layout = Layout(X.shape[1:], np.result_type(*set(dtypes)), any(are_sparse))
        return cls(blocks, sizes, sum(n_bytes), layout)

    def call(self, function: Lazy, number: int, *arguments: Any) -> Lazy:
        """``function(rows, *arguments)`` for one block's rows, as a task."""
        layout = replace(self.layout, first_row=int(self.starts[number]))
        return task(_run, function, layout, self.lazy_blocks[number], *arguments)

    def pieces(self, per_row: Array | None) -> list[Lazy]:
        """An array's slice for each block. They are sent to the workers once."""
        import dask

        if per_row is None:
            return [None] * len(self.lazy_blocks)
        if id(per_row) not in self._pieces:
            pieces = map(shared, np.split(per_row, self.starts[1:-1]))
            if len(self._pieces) > 2:  # more than weights and labels: these come and go
                self._pieces.popitem()
            self._pieces[id(per_row)] = per_row, list(dask.persist(*pieces))
        return self._pieces[id(per_row)][1]

    def _calls(self, function: Callable[..., Any], *per_row: Array | None) -> list[Lazy]:
        once, columns = shared(function), [self.pieces(array) for array in per_row]
        return [
            self.call(once, number, *(column[number] for column in columns))
            for number in range(len(self.lazy_blocks))
        ]

    def total(
        self, function: Callable[..., T], *per_row: Array | None, merge: Callable[[T, T], T] = add
    ) -> T:
        return merged(self._calls(function, *per_row), merge)

    def gather(self, function: Callable[..., Any], *per_row: Array | None) -> Any:
        results = computed(self._calls(function, *per_row))
        if isinstance(results[0], tuple):
            return tuple(map(np.concatenate, zip(*results, strict=True)))
        return np.concatenate(results)

    def mapped(self, function: Callable[[Rows], Block]) -> Rows:
        blank = Rows(function(self.blank()))
        layout = Layout(blank.sample_shape, blank.dtype, blank.is_sparse)
        growth = 2 if blank.is_sparse else 8 * blank.n_columns * self.n_rows / max(1, self.n_bytes)
        return self._made(self._calls(function), np.diff(self.starts), growth, layout)

    def _selection(self, rising: Indices) -> Rows:
        groups = by_owner(self.starts, rising)[0]
        blocks = [self.call(_subset, *group) for group in groups]
        sizes = [len(own) for _, own in groups]
        return self._made(blocks, sizes, len(rising) / self.n_rows, self.layout)

    def _made(self, blocks: list[Lazy], sizes: Any, growth: float, layout: Layout) -> DaskRows:
        """Rows from new blocks, which the cluster keeps if it has the room."""
        if (n_bytes := math.ceil(growth * self.n_bytes)) <= self.room:
            blocks = _kept(blocks)
        return DaskRows(blocks, sizes, n_bytes, layout)

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        raise NotImplementedError("A Dask array's rows stay where they are: use total or gather.")

    def copy_of(self, chosen: Indices | slice) -> Block:
        groups, places = by_owner(self.starts, chosen)
        return stacked(computed([self.call(_copy, *group) for group in groups]))[places]

    def shuffling(self) -> tuple[int, int]:
        row_bytes = max(1, self.n_bytes // self.n_rows)
        run_rows = min(int(np.diff(self.starts).max()), WINDOW_BYTES // row_bytes, 8 * PART_ROWS)
        return max(1, run_rows), max(4, 4 * PART_BYTES // max(1, run_rows * row_bytes))

    def dealt(self, size: int, rng: np.random.Generator) -> tuple[DaskRows, Callable[..., Any]]:
        """The same rows in blocks of about that size, each with a share of many old blocks.

        Also returns the function that puts an array with a value for each row in the new order.
        """
        sizes = np.diff(self.starts)
        size = max(sizes.max(), min(size, _LARGEST_DEALT * self.n_rows // max(1, self.n_bytes)))
        n_groups = min(-(-len(sizes) // _BLOCKS_DEALT_TOGETHER), -(-self.n_rows // size))
        hands = []  # for each new block, the old blocks and the slice that it takes of each
        for group in mixed_groups(len(sizes), n_groups, rng):
            n = max(1, round(sizes[group].sum() / size))
            hands += [(group.tolist(), slice(first, None, n)) for first in range(n)]
        blocks = [
            task(_stack, *(self.call(_subset, i, share) for i in group)) for group, share in hands
        ]
        counts = [sum(len(range(sizes[i])[share]) for i in group) for group, share in hands]
        rows = self._made(blocks, counts, 1, self.layout)

        def reordered(per_row: Array | None) -> Array | None:
            if per_row is None:
                return None
            old = np.split(per_row, self.starts[1:-1])
            return np.concatenate([old[i][share] for group, share in hands for i in group])

        return rows, reordered


def _map_block(nested: Any, starts: Array, function: Callable[[Rows], T], layout: Layout) -> T:
    first_row = None if np.isnan(starts[0]) else int(starts[0])
    return _run(function, replace(layout, first_row=first_row), _joined(nested))


def _pick(number: int, results: Any) -> Array:
    return results[number] if isinstance(results, tuple) else results


def lazily(function: Callable[[Rows], Any], X: Samples) -> Any:
    """What `Rows.gather` would give, as Dask arrays. No block is computed here."""
    import dask.array as da

    X = _checked_array(X, "X")
    layout = Layout(X.shape[1:], X.dtype)
    blanks = function(Rows(np.empty((0, *X.shape[1:]), X.dtype)))  # checks X, and gives the shapes
    starts = da.from_array(np.cumsum([0.0, *X.chunks[0][:-1]]), chunks=1)
    results = _for_each_block(_map_block, X, starts, (0,), shared(function), None, layout, None)
    arrays = tuple(
        da.blockwise(
            partial(_pick, number),
            tuple(range(blank.ndim)),
            results,
            (0,),
            name=f"{_RESULT_NAME}-{uuid.uuid4().hex}",
            new_axes=dict(enumerate(blank.shape[1:], 1)),
            meta=blank,
        )
        for number, blank in enumerate(blanks if isinstance(blanks, tuple) else [blanks])
    )
    return arrays if isinstance(blanks, tuple) else arrays[0]
