"""The door for samples and their weights, of whatever kind."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from ._arrays import is_frame, real_array, rows_in_memory
from ._dask import DaskRows, is_dask
from ._files import is_mapped, is_stored, mapped_rows, stored_rows
from ._rows import Array, Rows, Samples


def as_rows(X: Samples, name: str = "X") -> Rows:
    """Check that X is a non-empty set of real samples. Kernels check its values as they read."""
    if isinstance(X, Rows):
        return X
    if isinstance(X, np.ndarray):
        if is_mapped(X):
            return mapped_rows(X, name)
    elif is_dask(X):
        return DaskRows.of(X, name)
    elif is_stored(X):
        return stored_rows(X, name)
    return rows_in_memory(X, name)


def read_training_samples(estimator: BaseEstimator, X: Samples) -> Rows:
    """as_rows, and record on the estimator what later input must match."""
    rows = as_rows(X)
    vars(estimator).pop("feature_names_in_", None)
    names = np.asarray(X.columns, object).tolist() if is_frame(X) else []
    if names and all(type(name) is str for name in names) and len(set(names)) == len(names):
        estimator.feature_names_in_ = np.array(names, object)
    elif not (isinstance(X, (np.ndarray, Rows)) or sp.issparse(X)):
        # It knows the other cases, but takes long.
        validate_data(estimator, X, skip_check_array=True)
    estimator.n_features_in_, estimator.sample_shape_ = rows.sample_shape[0], rows.sample_shape
    return rows


def check_column_names(estimator: BaseEstimator, X: Samples) -> None:
    known, given = getattr(estimator, "feature_names_in_", None), getattr(X, "columns", None)
    if (known is None and given is None) or isinstance(X, Rows):
        return
    if known is None or given is None or known.tolist() != np.asarray(given).tolist():
        validate_data(estimator, X, skip_check_array=True, reset=False)


def read_samples(estimator: BaseEstimator, X: Samples, name: str = "X") -> Rows:
    """as_rows, for samples that must match those the estimator was fitted on."""
    check_column_names(estimator, X)  # first, since a wrong column explains any other fault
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


def column_names(X: Samples, names: Sequence[str] | None, n_columns: int) -> list[str] | None:
    """The names given, else a DataFrame's, else None."""
    names = getattr(X, "columns", None) if names is None else names
    if names is not None and (isinstance(names, str) or len(names) != n_columns):
        raise ValueError(f"X has {n_columns} columns, so it needs a list of as many names.")
    return None if names is None else [str(name) for name in names]


def read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Array | None:
    """One non-negative float64 weight per row, or None."""
    if sample_weight is None:
        return None
    weights = real_array(sample_weight, "sample_weight").astype(np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected ({n_rows},).")
    if not (weights.min() >= 0 and weights.max() <= 1e100):  # their sums with X must not overflow
        raise ValueError("sample_weight must be finite and not negative, and at most 1e100.")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one non-zero weight.")
    return weights
