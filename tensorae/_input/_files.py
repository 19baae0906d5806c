"""Samples in files, read a part at a time: memory-mapped, or in Zarr, HDF5 and their like."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from ._arrays import is_frame, real_array, require_real_samples, rows_in_memory
from ._rows import Block, Indices, Rows, Samples, by_owner, kernel_dtype, read_ahead, spans

# The most in a part. An array that fits in one is treated as any array in memory.
PART_BYTES = 2**24
PART_ROWS = 2**17
# A stored array is shuffled in windows of this size, or of a few chunks if those are larger.
WINDOW_BYTES = 2**26
_FEWEST_RUNS = 4
_MOST_RUNS = 256


def part_rows(X: Samples) -> int:
    row_bytes = math.prod(X.shape[1:]) * X.dtype.itemsize
    return max(1, min(PART_ROWS, PART_BYTES // max(1, row_bytes)))


class MappedRows(Rows):
    """A memory-mapped array. Kernels read it in place, and the system pages it in and out."""

    is_streamed = True

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        for span in spans(self.n_rows, part_rows(self.data)):
            yield span, _numbered(self.data[span], span)


class StoredRows(Rows):
    """An array that gives rows only when sliced, at the cost of every chunk that is touched."""

    is_streamed, has_random_access = True, False
    is_sparse, in_place = False, None

    def __init__(self, array: Samples) -> None:
        self.data, self.dtype = array, array.dtype
        self.n_rows, self.sample_shape = int(array.shape[0]), tuple(map(int, array.shape[1:]))
        self.n_columns = math.prod(self.sample_shape)
        self._row_bytes = self.n_columns * kernel_dtype(self.dtype).itemsize
        chunks = getattr(array, "chunks", None)  # None for HDF5's contiguous layout
        self._chunk_rows = int(np.max(chunks[0])) if isinstance(chunks, tuple) else 1

    def _whole_chunks(self, n_rows: int) -> int:
        """About that many rows, in whole chunks unless one is larger than a window."""
        unit = min(self._chunk_rows, max(1, WINDOW_BYTES // self._row_bytes), 8 * PART_ROWS)
        return max(1, n_rows // unit) * unit

    def _read(self, span: slice) -> Rows:
        return _numbered(real_array(self.data[span], "X"), span)

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        step = self._whole_chunks(part_rows(self.data))
        return read_ahead((span, self._read(span)) for span in spans(self.n_rows, step))

    def copy_of(self, chosen: Indices | slice) -> Block:
        """One slice for each run that has a chosen row: lists of rows are slow in HDF5."""
        starts = np.append(np.arange(0, self.n_rows, self.shuffling()[0]), self.n_rows)
        groups, places = by_owner(starts, chosen)
        out = np.empty((len(places), self.n_columns), kernel_dtype(self.dtype))
        targets, done = np.argsort(places), 0
        for run, own in groups:
            rows = self._read(slice(int(starts[run] + own[0]), int(starts[run] + own[-1] + 1)))
            out[targets[done : done + len(own)]] = rows.copy_of(own - own[0])
            done += len(own)
        return out

    def shuffling(self) -> tuple[int, int]:
        window_rows = min(WINDOW_BYTES // self._row_bytes, 4 * PART_ROWS)
        run_rows = self._whole_chunks(window_rows // _MOST_RUNS)
        return run_rows, max(_FEWEST_RUNS, window_rows // run_rows)


def _numbered(array: Samples, span: slice) -> Rows:
    rows = Rows(array)
    rows.first_row = span.start
    return rows


def is_mapped(X: Samples) -> bool:
    """Whether an array has more than one part, and lies in a mapped file."""
    if X.ndim < 2 or (X.nbytes <= PART_BYTES and len(X) <= PART_ROWS) or np.ma.isMaskedArray(X):
        return False
    while isinstance(X, np.ndarray | memoryview):
        X = X.base if isinstance(X, np.ndarray) else X.obj
    return isinstance(X, mmap.mmap)


def mapped_rows(X: Samples, name: str) -> Rows:
    require_real_samples(X, name)
    return MappedRows(np.asarray(X))


def is_stored(X: Samples) -> bool:
    return (
        not is_frame(X)
        and isinstance(getattr(X, "dtype", None), np.dtype)
        and len(getattr(X, "shape", None) or ()) > 1
        and hasattr(X, "__getitem__")
        and not (isinstance(X, np.ndarray) or sp.issparse(X))
    )


def stored_rows(X: Samples, name: str) -> Rows:
    require_real_samples(X, name)
    return StoredRows(X) if X.shape[0] > part_rows(X) else rows_in_memory(X[: X.shape[0]], name)
