"""Checks of arrays in memory: their kind and shape on the way in, their values on a fault."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_array

from .. import _core
from ._rows import BLOCK_ELEMENTS, KERNEL_DTYPES, Array, Rows, Samples, with_values


def check_indices(X: Any) -> None:
    """Raise ValueError unless a compressed sparse table's indices stay inside it."""
    X.check_format(full_check=True)
    if not X.indptr[-1] > 0 and X.indptr.any():  # SciPy looks no further if there is no entry
        raise ValueError("indptr must not fall")


def _tidy_csr(X: Any) -> sp.csr_array:
    """A CSR array of floats with sorted, unique and valid indices. X stays as it is."""
    if X.ndim != 2:
        raise ValueError(f"A sparse input must be a 2-D table; got shape {X.shape}.")
    if X.dtype.kind not in "biuf":
        raise ValueError(f"Complex data not supported: the sparse input has dtype {X.dtype}.")
    dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
    X = (
        with_values(X, X.data.astype(dtype, copy=False))
        if _is_compact_csr(X)
        else _as_csr(X, dtype)
    )
    vars(X).pop("checked_longest_row", None)
    table = _core.kernels(np.float32).Table(X)  # checks the indices
    X.has_canonical_format = table.has_rising_indices
    if table.has_rising_indices:
        X.checked_longest_row = table.longest_row
    else:
        X = X.copy()
        X.has_sorted_indices = False
        X.sum_duplicates()
    return X


def _is_compact_csr(X: Any) -> bool:
    return (
        X.format == "csr"
        and X.indptr.shape == (X.shape[0] + 1,)
        and X.data.shape == X.indices.shape == (X.indptr[-1],)
        and X.indptr[0] == 0
        and X.indptr.dtype == X.indices.dtype in (np.int32, np.int64)
        and X.data.flags.carray & X.indices.flags.carray & X.indptr.flags.carray
    )


def _as_csr(X: Any, dtype: type) -> sp.csr_array:
    # SciPy trusts indices in its conversions, so check them first, on an object of our own.
    try:
        if X.format in ("csr", "csc", "bsr"):
            parts = (np.ascontiguousarray(part) for part in (X.data, X.indices, X.indptr))
            X = getattr(sp, f"{X.format}_array")(tuple(parts), shape=X.shape, dtype=dtype)
            if X.format != "csr":
                check_indices(X)
        elif X.format == "coo":
            X = sp.coo_array((X.data.astype(dtype), (X.row, X.col)), shape=X.shape)
        else:
            X = sp.csr_array(X, dtype=dtype)
    except ValueError as error:
        raise ValueError(f"The sparse matrix is corrupt ({error}). Build it again.") from None
    return X if isinstance(X, sp.csr_array) else sp.csr_array(X, dtype=dtype)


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


def is_frame(X: Samples) -> bool:
    """Asks the class, since a DataFrame is slow to say that it lacks an attribute."""
    return hasattr(type(X), "columns") and hasattr(type(X), "to_numpy")


def rows_in_memory(X: Samples, name: str) -> Rows:
    """Check that X is a non-empty set of real samples. Kernels check its values as they read."""
    if _is_plain(X):
        return Rows(X)
    if is_frame(X) and _is_plain(values := X.to_numpy()):  # a millisecond sooner
        return Rows(values)
    if sp.issparse(X):
        X = _tidy_csr(X)
    elif not np.ma.is_masked(X):
        X = check_array(X, allow_nd=True, ensure_all_finite=False, input_name=name)
        if X.dtype == object:
            X = X.astype(np.float64)
    if 0 in X.shape:
        raise ValueError(f"{name} is empty: its shape is {X.shape}.")
    return Rows(X if sp.issparse(X) else real_array(X, name))


def require_real_samples(X: Samples, name: str) -> None:
    """The checks that need only the shape and the type, for an array that is not in memory."""
    if len(X.shape) < 2 or 0 in X.shape:
        raise ValueError(
            f"{name} must have the shape (n_samples, I1, ..., IN) and not be empty; got {X.shape}."
        )
    if X.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; got dtype {X.dtype}.")


def refuse_non_finite(rows: Rows, name: str = "X", *, allow_nan: bool = False) -> None:
    """Raise the error that names the first NaN or infinity, if there is one."""
    if rows.dtype.kind != "f" or rows.is_known_finite:
        return
    if fault := rows.total(partial(_first_fault, allow_nan=allow_nan), merge=_earlier):
        raise ValueError(f"{name} contains {fault}. Impute such values or drop their samples.")
    rows.is_known_finite = not allow_nan


def _earlier(fault: str, later: str) -> str:
    return fault or later


def _first_fault(rows: Rows, allow_nan: bool) -> str:
    for span, block in rows.blocks(2**16 if rows.is_sparse else BLOCK_ELEMENTS // rows.n_columns):
        values = block.data if sp.issparse(block) else block
        bad = np.flatnonzero(np.isinf(values) if allow_nan else ~np.isfinite(values))
        if len(bad):
            if sp.issparse(block):
                row = np.searchsorted(block.indptr, bad[0], side="right") - 1
            else:
                row = bad[0] // rows.n_columns
            what = "NaN" if np.isnan(values.flat[bad[0]]) else "infinity"
            if rows.first_row is None:
                return f"{what}, first in sample {span.start + row} of one of its blocks"
            return f"{what}, first in sample {rows.first_row + span.start + row}"
    return ""
