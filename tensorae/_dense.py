"""LAPACK's decompositions of dense matrices that are usually small, but not always."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg.lapack import dsyevx

from ._input import Array
from ._runtime import worker_threads

QUICK_UP_TO = 700  # rows of a matrix whose decomposition takes a fraction of a second


def _interruptible(decompose: Callable[[Array], Any], matrix: Array) -> Any:
    """A long call runs on another thread, so that Ctrl-C ends the wait. NumPy's frees the GIL."""
    if len(matrix) <= QUICK_UP_TO:
        return decompose(matrix)
    pool = worker_threads(1)
    try:
        return pool.submit(decompose, matrix).result()
    finally:
        pool.shutdown(wait=False)


def falling_eigenpairs(lower: Array) -> tuple[Array, Array]:
    """Of a symmetric matrix, from its lower triangle. The vectors are columns."""
    values, vectors = _interruptible(np.linalg.eigh, lower)
    return values[::-1], vectors[:, ::-1]


def largest_eigenpairs(lower: Array, k: int) -> tuple[Array, Array]:
    """The first k of `falling_eigenpairs`."""
    n = len(lower)
    if 7 * k < n <= QUICK_UP_TO:
        # Little work space means narrow blocks, which suit a small matrix.
        values, vectors, n_found, _, failure = dsyevx(
            lower, range="I", il=n - k + 1, lower=1, lwork=12 * n
        )
        if n_found == k and not failure:
            return values[:k][::-1], vectors[:, ::-1]
    values, vectors = falling_eigenpairs(lower)
    return values[:k], vectors[:, :k]


def full_svd(matrix: Array) -> tuple[Array, Array, Array]:
    return _interruptible(np.linalg.svd, matrix)
