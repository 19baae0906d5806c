"""LAPACK's decompositions of the solvers' small dense matrices, which are not always small."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .._input import Array

QUICK_UP_TO = 700  # rows of a matrix whose decomposition takes a fraction of a second


def _interruptible(decompose: Callable[[Array], Any], matrix: Array) -> Any:
    """A long call runs on another thread, so that Ctrl-C ends the wait. NumPy's frees the GIL."""
    if len(matrix) <= QUICK_UP_TO:
        return decompose(matrix)
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(decompose, matrix).result()
    finally:
        pool.shutdown(wait=False)


def falling_eigenpairs(lower: Array) -> tuple[Array, Array]:
    """Of a symmetric matrix, from its lower triangle. The vectors are columns."""
    values, vectors = _interruptible(np.linalg.eigh, lower)
    return values[::-1], vectors[:, ::-1]


def full_svd(matrix: Array) -> tuple[Array, Array, Array]:
    return _interruptible(np.linalg.svd, matrix)
