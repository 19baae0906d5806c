"""The tensor distance of the paper's eqs. 1-4."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from numbers import Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.linalg import cholesky_banded

from .. import _core
from .._estimator import Derived
from .._input import Array, Rows, refuse_non_finite, result_type, spans
from .._runtime import WORK_PER_CALL, require_memory, thread_count
from ._indexing import ShapeLike, as_shape
from ._multi_dot import as_batch

if TYPE_CHECKING:
    from .._core.interface import Metric

Sigma: TypeAlias = float | Sequence[float]

_CACHED_ELEMENTS = 2**17  # of float64, in a block that should stay in cache between passes
_FACTOR_ROWS = 128  # of a mode's Cholesky factor, multiplied at a time


class TensorMetric:
    """The metric matrix G of the tensor distance ``sqrt((x - y)' G (x - y))``.

    Two elements at index distance d are coupled by ``exp(-d² / 2σ²) / 2πσ²`` (eq. 2). G is a
    Kronecker product of one banded matrix per mode, and is applied mode by mode. A band ends where
    its entries fall below the precision in use, so G stays positive semidefinite to that precision.

    Each method takes one tensor of this shape or a batch of them, samples first.

    Parameters
    ----------
    shape : int or tuple of ints
    sigma : float or tuple of floats, default 1.0
        One value, or one per mode. 0 leaves a mode uncoupled, and the constant uses the geometric
        mean of the other values. With all of them 0 the distance is Euclidean.
    n_threads : int, optional
        For ``apply`` and ``distance``; the other methods use NumPy's BLAS threads.
    """

    def __init__(self, shape: ShapeLike, sigma: Sigma = 1.0, *, n_threads: int | None = None):
        self.shape, self.sigma, self.n_threads = as_shape(shape), sigma, n_threads
        sigmas = tuple(sigma) if np.iterable(sigma) else (sigma,) * len(self.shape)
        if len(sigmas) != len(self.shape) or not all(
            isinstance(s, Real) and (s == 0 or 1e-6 <= float(s) <= 1e9) for s in sigmas
        ):
            raise ValueError(
                f"sigma must be one number, or one for each mode of shape {self.shape}, each 0 or "
                f"between 1e-6 and 1e9; got {sigma!r}."
            )
        self.sigmas = tuple(float(s) for s in sigmas)
        coupled = [s for s in self.sigmas if s]
        squared_mean = math.prod(s ** (2 / len(coupled)) for s in coupled)
        self.constant = 1 / (2 * math.pi * squared_mean) if coupled else 1.0
        self._derived = Derived()

    def __repr__(self) -> str:
        return f"TensorMetric({self.shape}, sigma={self.sigma!r})"

    @property
    def size(self) -> int:
        """The number of elements in one tensor."""
        return math.prod(self.shape)

    def apply(self, X: ArrayLike) -> Array:
        """G x for each sample, in the shape of X; float32 for float32 input, else float64."""
        X, is_single = as_batch(X, self.shape)
        out = np.empty(X.shape, result_type(X.dtype))
        if len(X):
            self._apply(self._kernel(out.dtype), Rows(X), out.reshape(len(X), -1))
        return out[0] if is_single else out

    def distance(self, X: ArrayLike, Y: ArrayLike) -> Array | float:
        """The distances of paired samples, in float64. One tensor pairs with each of a batch."""
        X, x_is_single = as_batch(X, self.shape)
        Y, y_is_single = as_batch(Y, self.shape, "Y")
        if len(X) != len(Y) and not (x_is_single or y_is_single):
            raise ValueError(
                f"distance pairs samples up, but X has {len(X)} and Y has {len(Y)}. "
                "Use pairwise for all pairs."
            )
        _require_finite(X, "X")
        _require_finite(Y, "Y")
        X, Y = np.broadcast_arrays(X, Y)
        kernel, squares = self._kernel(np.float64), np.empty(len(X))
        for span in self._spans(len(X)):
            gaps = np.subtract(X[span], Y[span], dtype=np.float64).reshape(-1, self.size)
            coupled = np.empty(gaps.shape)
            self._apply(kernel, Rows(gaps), coupled)
            squares[span] = np.einsum("ij,ij->i", gaps, coupled)
        distances = _roots(squares)
        return float(distances[0]) if x_is_single and y_is_single else distances

    def embed(self, X: ArrayLike) -> Array:
        """Samples mapped to flat rows whose Euclidean distances are their tensor distances.

        float32 for float32 input, else float64.
        """
        X, is_single = as_batch(X, self.shape)
        _require_finite(X, "X")
        out = self._embed(X, 0.0, result_type(X.dtype))
        return out[0] if is_single else out

    def pairwise(self, X: ArrayLike, Y: ArrayLike | None = None) -> Array:
        """The float64 matrix of distances from each sample of X to each of Y (by default, X)."""
        X = as_batch(X, self.shape)[0]
        other = X if Y is None else as_batch(Y, self.shape, "Y")[0]
        require_memory(
            8 * (len(X) * len(other) + (len(X) + len(other)) * self.size),
            f"A matrix of {len(X)} x {len(other)} distances",
            "Ask for fewer rows at a time.",
        )
        _require_finite(X, "X")
        if Y is not None:
            _require_finite(other, "Y")
        centre = X.mean(axis=0, dtype=np.float64) if len(X) else 0.0
        A = self._embed(X, centre, np.float64)
        return _euclidean_distances(A, A if Y is None else self._embed(other, centre, np.float64))

    def to_sparse(self) -> sp.csr_array:
        """G itself, for vectors in C order. Its size grows with the product of the bands."""
        bands = [
            sp.diags_array(
                [*taps[:0:-1], *taps], offsets=range(1 - len(taps), len(taps)), shape=(n, n)
            )
            for n, taps in zip(self.shape, self._taps(np.float64), strict=True)
        ]
        require_memory(
            48 * math.prod(band.nnz for band in bands),
            f"G for shape {self.shape}",
            "Use apply, which never builds G.",
        )
        return sp.csr_array(self.constant * reduce(lambda a, b: sp.kron(a, b, "coo"), bands))

    def _taps(self, dtype: _core.FloatType) -> list[Array]:
        """For each mode, the coupling at 0, 1, 2, ... steps, down to the rounding of that type."""
        reach = math.sqrt(-2 * math.log(np.finfo(np.dtype(dtype)).eps / 2))
        return [
            np.exp(-0.5 * (np.arange(min(n, int(reach * s) + 1)) / (s or 1)) ** 2)
            for n, s in zip(self.shape, self.sigmas, strict=True)
        ]

    def _kernel(self, dtype: _core.FloatType) -> Metric:
        kernels = _core.kernels(dtype)
        return self._derived.get(
            kernels, lambda: kernels.Metric(self.shape, self._taps(dtype), self.constant)
        )

    def _apply(self, kernel: Metric, rows: Rows, out: Array) -> None:
        kernels, n_threads = _core.kernels(out.dtype), thread_count(self.n_threads)
        for span, block in rows.blocks(max(n_threads, 2**25 // self.size)):
            if not kernel.apply(kernels.Table(block), out[span], n_threads):
                refuse_non_finite(rows)
                raise ValueError(f"G x overflows {out.dtype}. Rescale the input.")

    def _spans(self, n_samples: int) -> Iterator[slice]:
        return spans(n_samples, max(thread_count(self.n_threads), _CACHED_ELEMENTS // self.size))

    def _cholesky_factors(self, dtype: _core.FloatType) -> list[list[Array]]:
        return [
            _cholesky_slices(taps, n, dtype) if len(taps) > 1 else []
            for n, taps in zip(self.shape, self._taps(np.float64), strict=True)
        ]

    def _embed(self, X: Array, centre: Array | float, dtype: _core.FloatType) -> Array:
        """U (x - centre), where G = U'U and U is a Kronecker product of banded triangles."""
        factors = self._derived.get(np.dtype(dtype), lambda: self._cholesky_factors(dtype))
        out = np.empty((len(X), self.size), dtype)
        for span in self._spans(len(X)):
            part = np.subtract(X[span], centre, dtype=dtype, order="C")
            for length, slices in zip(self.shape, factors, strict=True):
                part = _mode_product(slices, part.reshape(len(part), length, -1))
            np.multiply(part.reshape(-1, self.size), math.sqrt(self.constant), out=out[span])
        return out


def _require_finite(X: Array, name: str) -> None:
    if len(X):
        refuse_non_finite(Rows(X), name)


def _roots(squares: Array) -> Array:
    if not np.isfinite(squares).all():
        raise ValueError("The squared distances overflow float64. Rescale the input.")
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _cholesky_slices(taps: Array, length: int, dtype: _core.FloatType) -> list[Array]:
    """The upper Cholesky factor of one mode's band, as dense slices along its diagonal."""
    band = np.repeat(taps[:, None], length, axis=1)
    # A wide Gaussian is singular to working precision: lift it by the factorisation's own rounding.
    band[0] += 4 * len(taps) * np.finfo(np.float64).eps * taps.sum()
    lower = cholesky_banded(band, lower=True)
    slices = []
    for start in range(0, length, _FACTOR_ROWS):
        rows = np.arange(min(_FACTOR_ROWS, length - start))
        dense = np.zeros((len(rows), len(rows) + len(taps) - 1), dtype)
        dense[rows, rows + np.arange(len(taps))[:, None]] = lower[:, start + rows]
        slices.append(np.ascontiguousarray(dense[:, : length - start]))
    return slices


def _mode_product(slices: list[Array], X: Array) -> Array:
    """Multiply the middle axis of X by the matrix that the slices make up, and move it to the end.

    So every product is one of long matrices, however short the modes that follow.
    """
    turned = X.transpose(0, 2, 1)
    if not slices:
        return turned
    out = np.empty(turned.shape, X.dtype)
    for i, matrix in enumerate(slices):
        start = i * _FACTOR_ROWS
        source, target = (
            turned[..., start : start + matrix.shape[1]],
            out[..., start : start + len(matrix)],
        )
        if X.shape[2] == 1:  # one matrix product instead of many with a vector
            source, target = source[:, 0], target[:, 0]
        np.matmul(source, matrix.T, out=target)
    return out


def _euclidean_distances(A: Array, B: Array) -> Array:
    """By |a|² + |b|² - 2 a.b, and from the differences where that would lose half its digits."""
    a_squares, b_squares = np.einsum("ij,ij->i", A, A), np.einsum("ij,ij->i", B, B)
    out, step = np.empty((len(A), len(B))), max(256, WORK_PER_CALL // max(1, B.size))
    for band in spans(len(A), step):
        start = band.start
        if A is B:  # half the work, and exactly symmetric
            np.matmul(A[band], A[:start].T, out=out[band, :start])
            out[:start, band], out[band, band] = out[band, :start].T, A[band] @ A[band].T
        else:
            np.matmul(A[band], B.T, out=out[band])
    step = max(1, _CACHED_ELEMENTS // max(1, len(B)))
    pairs = max(1, _CACHED_ELEMENTS // A.shape[1])
    for band in spans(len(A), step):
        squares, lengths = out[band], a_squares[band, None] + b_squares
        squares *= -2
        squares += lengths
        i, j = np.divmod(np.flatnonzero(squares < 1e-7 * lengths), max(1, len(B)))
        for k in range(0, len(i), pairs):
            rows, columns = i[k : k + pairs], j[k : k + pairs]
            gaps = A[band.start + rows] - B[columns]
            squares[rows, columns] = np.einsum("ij,ij->i", gaps, gaps)
        _roots(squares)
    return out
