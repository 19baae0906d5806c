"""What a user passes, turned into blocks of flat rows plus a sample shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.intp]
Shape: TypeAlias = tuple[int, ...]
Samples: TypeAlias = Any  # an array, anything NumPy makes one of, a DataFrame or a sparse table
Block: TypeAlias = Any  # a 2-D array of a type that the kernels read, or a tidy CSR array

KERNEL_DTYPES = frozenset(map(np.dtype, ("u1", "i2", "i4", "i8", "f4", "f8")))
BLOCK_ELEMENTS = 2**22  # in a block that has to be copied


class Rows:
    """Samples as flat rows. Kernels read them in place where they can, else a copied block."""

    def __init__(self, data: Array | sp.csr_array) -> None:
        self.data: Block = data
        self.sample_shape: Shape = data.shape[1:]
        self.n_rows: int = data.shape[0]
        self.n_columns = math.prod(self.sample_shape)
        self.dtype: np.dtype = data.dtype
        self.is_sparse = not isinstance(data, np.ndarray)
        self.in_place: Block | None = data if self.is_sparse else _flat_view(data)

    def block_rows(self, at_most: int) -> int:
        """How many rows to ask for at a time."""
        if self.in_place is None:
            at_most = min(at_most, BLOCK_ELEMENTS // self.n_columns)
        return max(1, at_most)

    def blocks(self, at_most: int) -> Iterator[tuple[slice, Block]]:
        """All rows in order, at most that many at a time."""
        step = self.block_rows(at_most)
        if step >= self.n_rows and self.in_place is not None:
            yield slice(0, self.n_rows), self.in_place
            return
        for start in range(0, self.n_rows, step):
            span = slice(start, min(start + step, self.n_rows))
            yield span, self.copy_of(span) if self.in_place is None else self.in_place[span]

    def take(self, chosen: Indices) -> tuple[Block, Indices]:
        """A block that holds the chosen rows, and their places in it."""
        if self.in_place is not None:
            return self.in_place, chosen
        return self.copy_of(chosen), np.arange(len(chosen))

    def copy_of(self, chosen: Indices | slice) -> Block:
        part = self.data[chosen]
        if self.is_sparse:
            return part
        part = np.require(part, _kernel_dtype(self.dtype), ["C_CONTIGUOUS", "ALIGNED"])
        return part.reshape(len(part), self.n_columns)


class JoinedRows(Rows):
    """Several sets of samples of one shape, read as one without joining them in memory."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(part.n_rows for part in parts)])
        self.sample_shape, self.n_columns = parts[0].sample_shape, parts[0].n_columns
        self.n_rows = int(self.starts[-1])
        self.dtype = np.result_type(*(_kernel_dtype(part.dtype) for part in parts))
        self.is_sparse = any(part.is_sparse for part in parts)
        self.in_place = None

    def block_rows(self, at_most: int) -> int:
        if all(part.is_sparse for part in self.parts):
            return max(1, at_most)
        return super().block_rows(at_most)

    def copy_of(self, chosen: Indices | slice) -> Block:
        if isinstance(chosen, slice):
            chosen = np.arange(*chosen.indices(self.n_rows))
        owners = np.searchsorted(self.starts, chosen, side="right") - 1
        pieces = [
            part.copy_of(chosen[owners == i] - self.starts[i]) for i, part in enumerate(self.parts)
        ]
        places = np.argsort(np.argsort(owners, kind="stable"))
        if self.is_sparse:
            return sp.vstack([sp.csr_array(p, dtype=self.dtype) for p in pieces], "csr")[places]
        return np.concatenate(pieces)[places]


def result_type(dtype: np.dtype) -> type[np.floating]:
    """float32 for input of float32 or less, else float64."""
    return np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64


def _kernel_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype in KERNEL_DTYPES else np.result_type(dtype, np.float32).newbyteorder("=")


def _flat_view(array: Array) -> Array | None:
    if array.dtype == np.bool_:
        array = array.view(np.uint8)
    if array.dtype not in KERNEL_DTYPES or not array.flags.aligned:
        return None
    if array.ndim == 2:
        return array
    return array.reshape(len(array), -1) if array[0].flags.c_contiguous else None


def _tidy_csr(X: Any) -> sp.csr_array:
    """A CSR array of floats with sorted, unique and valid indices. X stays as it is."""
    if X.ndim != 2:
        raise ValueError(f"A sparse input must be a 2-D table; got shape {X.shape}.")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"Complex data not supported: the sparse input has dtype {X.dtype}.")
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    # SciPy trusts indices in its conversions, so check them first, on an object of our own.
    try:
        if X.format in ("csr", "csc", "bsr"):
            parts = (np.ascontiguousarray(part) for part in (X.data, X.indices, X.indptr))
            X = getattr(sp, f"{X.format}_array")(tuple(parts), shape=X.shape, dtype=dtype)
            X.check_format(full_check=True)
        elif X.format == "coo":
            X = sp.coo_array((X.data.astype(dtype), (X.row, X.col)), shape=X.shape)
    except ValueError as error:
        raise ValueError(f"The sparse matrix is corrupt ({error}). Build it again.") from None
    if not isinstance(X, sp.csr_array):
        X = sp.csr_array(X, dtype=dtype)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def real_array(X: ArrayLike, name: str) -> Array:
    """X as a NumPy array of real numbers, of any shape and in its own type."""
    if sp.issparse(X):
        raise ValueError(f"{name} must be a dense array here, not a sparse one.")
    if np.ma.is_masked(X):
        raise ValueError(f"{name} has masked values. Fill them or drop their samples first.")
    array = np.asarray(X)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; got dtype {array.dtype}.")
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array


def _is_plain(X: Samples) -> bool:
    return type(X) is np.ndarray and X.ndim >= 2 and X.size > 0 and X.dtype in KERNEL_DTYPES


def as_rows(X: Samples, name: str = "X") -> Rows:
    """Check that X is a non-empty set of real samples. Kernels check its values as they read."""
    if _is_plain(X):
        return Rows(X)
    if sp.issparse(X):
        X = _tidy_csr(X)
    elif not np.ma.is_masked(X):
        X = check_array(X, allow_nd=True, ensure_all_finite=False, input_name=name)
        if X.dtype == object:
            X = X.astype(np.float64)
    if 0 in X.shape:
        raise ValueError(f"{name} is empty: its shape is {X.shape}.")
    return Rows(X if sp.issparse(X) else real_array(X, name))


def read_training_samples(estimator: BaseEstimator, X: Samples) -> Rows:
    """as_rows, and record on the estimator what later input must match."""
    rows = as_rows(X)
    validate_data(estimator, X, skip_check_array=True)
    estimator.n_features_in_, estimator.sample_shape_ = rows.sample_shape[0], rows.sample_shape
    return rows


def read_samples(estimator: BaseEstimator, X: Samples, name: str = "X") -> Rows:
    """as_rows, for samples that must match those the estimator was fitted on."""
    has_names = hasattr(estimator, "feature_names_in_") or hasattr(X, "columns")
    if has_names:  # first, since a wrong column explains any other fault
        validate_data(estimator, X, skip_check_array=True, reset=False)
    rows = as_rows(X, name)
    if rows.sample_shape != estimator.sample_shape_:
        kind = type(estimator).__name__
        if len(rows.sample_shape) == len(estimator.sample_shape_) == 1:
            raise ValueError(
                f"{name} has {rows.n_columns} features, but {kind} is expecting "
                f"{estimator.n_features_in_} features as input."
            )
        raise ValueError(
            f"{name} has samples of shape {rows.sample_shape}, but {kind} was fitted on samples of "
            f"shape {estimator.sample_shape_}. Pass an array of shape (n_samples, "
            f"{', '.join(map(str, estimator.sample_shape_))})."
        )
    return rows


def read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """One non-negative float64 weight per row, or None."""
    if sample_weight is None:
        return None
    weights = real_array(sample_weight, "sample_weight").astype(np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected ({n_rows},).")
    if not np.isfinite(weights.sum()) or (weights < 0).any():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one non-zero weight.")
    return weights


def refuse_non_finite(rows: Rows, name: str = "X", *, allow_nan: bool = False) -> None:
    """Raise the error that names the first NaN or infinity, if there is one."""
    for span, block in rows.blocks(
        BLOCK_ELEMENTS // rows.n_columns if not rows.is_sparse else 2**16
    ):
        values = block.data if sp.issparse(block) else block
        bad = np.flatnonzero(np.isinf(values) if allow_nan else ~np.isfinite(values))
        if len(bad):
            if sp.issparse(block):
                row = np.searchsorted(block.indptr, bad[0], side="right") - 1
            else:
                row = bad[0] // rows.n_columns
            what = "NaN" if np.isnan(values.flat[bad[0]]) else "infinity"
            raise ValueError(
                f"{name} contains {what}, first in sample {span.start + row}. "
                "Impute such values or drop their samples."
            )
