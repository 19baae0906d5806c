"""The multi-dot product of the paper's Definition 1."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._input import BLOCK_ELEMENTS, Array, Rows, Shape, real_array
from .._matrices import padded_zeros, scaled_copy
from .._runtime import WORK_PER_CALL, thread_count
from ._indexing import ShapeLike, as_shape

_FEW_SAMPLES = 32


def as_batch(X: ArrayLike, shape: Shape, name: str = "X") -> tuple[Array, bool]:
    """X with a leading axis of samples, and whether it came as one tensor without that axis."""
    X = real_array(X, name)
    if X.shape == shape:
        return X[None], True
    if X.shape[1:] != shape:
        raise ValueError(
            f"{name} must be one tensor of shape {shape} or a batch of them, samples first; "
            f"got shape {X.shape}."
        )
    return X, False


def multi_dot(W: ArrayLike, X: ArrayLike, out_shape: ShapeLike | None = None) -> Array:
    """The inner product of each sub-tensor ``W[a]`` with a tensor, or with each of a batch.

    Parameters
    ----------
    W : array of shape (a, I1, ..., IN)
    X : array of shape (I1, ..., IN) or (n_samples, I1, ..., IN)
    out_shape : int or tuple of ints whose product is a, default (a,)
        The shape of each result; the last index runs fastest.

    Returns
    -------
    array of shape out_shape or (n_samples, *out_shape)
        float32 if that holds both inputs and one of them is floating point, else float64.
    """
    W = real_array(W, "W")
    if W.ndim < 2 or W.size == 0:
        raise ValueError(f"W must have shape (a, I1, ..., IN) and not be empty; got {W.shape}.")
    X, is_single = as_batch(X, W.shape[1:])
    shape = as_shape(len(W) if out_shape is None else out_shape, "out_shape")
    if math.prod(shape) != len(W):
        raise ValueError(f"out_shape {shape} must hold {len(W)} elements, one per sub-tensor of W.")

    dtype = np.result_type(W, X)
    dtype = np.result_type(dtype, np.float32 if dtype.kind == "f" else np.float64)
    matrix = W.reshape(len(W), -1).astype(dtype, copy=False)
    is_in_place = matrix.flags.c_contiguous and matrix.flags.aligned
    is_narrow = is_in_place and 1 < len(X) <= min(_FEW_SAMPLES, len(W) - 1)
    out = (_by_tile if is_narrow else _by_blas)(matrix, X)
    return out.reshape(shape if is_single else (len(X), *shape))


def _by_tile(matrix: Array, X: Array) -> Array:
    """It reads the matrix where it lies, which BLAS would first copy."""
    n_threads, out = thread_count(None), padded_zeros(len(matrix), len(X), dtype=matrix.dtype)
    samples = scaled_copy(Rows(X), 1.0, matrix.dtype, n_threads)
    _core.kernels(out.dtype).multiply_into(
        matrix, samples, out, len(X), n_threads, turns_right=True
    )
    return np.ascontiguousarray(out[:, : len(X)].T)


def _by_blas(matrix: Array, X: Array) -> Array:
    out = np.empty((len(X), len(matrix)), matrix.dtype)
    at_a_time = len(X) if X.dtype == out.dtype else BLOCK_ELEMENTS // matrix.shape[1]
    for span, block in Rows(X).blocks(max(256, min(at_a_time, WORK_PER_CALL // matrix.size))):
        np.matmul(block.astype(out.dtype, copy=False), matrix.T, out=out[span])
    return out
