"""The tensor distance of the paper's eqs. 1-4."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.linalg import cholesky_banded

from .. import _core
from .._columns import safe_origin
from .._estimator import Derived
from .._input import Array, Rows, Shape, as_rows, refuse_non_finite, result_type
from .._matrices import padded_zeros
from .._runtime import require_memory, thread_count
from ._indexing import ShapeLike, as_shape
from ._multi_dot import as_batch

if TYPE_CHECKING:
    from .._core.interface import Metric, MetricRoot

Sigma: TypeAlias = float | Sequence[float]

_ELEMENTS_PER_CALL = 2**25


def sigmas_of(sigma: Sigma, shape: Shape) -> tuple[float, ...]:
    """One for each mode."""
    sigmas: tuple[Any, ...] = tuple(sigma) if np.iterable(sigma) else (sigma,) * len(shape)
    if len(sigmas) != len(shape) or not all(
        isinstance(s, (float, Real)) and (s == 0 or 1e-6 <= float(s) <= 1e9) for s in sigmas
    ):
        raise ValueError(
            f"sigma must be one number, or one for each mode of shape {shape}, each 0 or "
            f"between 1e-6 and 1e9; got {sigma!r}."
        )
    return tuple(map(float, sigmas))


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
    """

    def __init__(self, shape: ShapeLike, sigma: Sigma = 1.0, *, n_threads: int | None = None):
        self.shape, self.sigma, self.n_threads = as_shape(shape), sigma, n_threads
        self.sigmas = sigmas_of(sigma, self.shape)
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
        distances = np.empty(len(Y) if x_is_single else len(X))
        samples, origins = (Y, X) if x_is_single else (X, Y)
        self._embed(samples, origins, distances, {"X": X, "Y": Y})
        return float(distances[0]) if x_is_single and y_is_single else distances

    def embed(self, X: ArrayLike) -> Array:
        """Samples mapped to flat rows whose Euclidean distances are their tensor distances.

        float32 for float32 input, else float64.
        """
        X, is_single = as_batch(X, self.shape)
        out = self._embed(X, None, np.empty((len(X), self.size), result_type(X.dtype)), {"X": X})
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
        out = np.empty((len(X), len(other)))
        if not out.size:
            return out
        centre = safe_origin(X)[None]
        A = self._embed(X, centre, padded_zeros(len(X), self.size), {"X": X})
        B = None
        if Y is not None:
            B = self._embed(other, centre, padded_zeros(len(other), self.size), {"Y": other})
        kernels, n_threads = _core.kernels(np.float64), thread_count(self.n_threads)
        if not kernels.all_distances(A, B, self.size, out, True, n_threads):
            raise ValueError("The squared distances overflow float64. Rescale the input.")
        return out

    def to_sparse(self) -> sp.csr_array:
        """G itself, for vectors in C order. Its size grows with the product of the bands."""
        windows = list(map(_windows, self._taps(np.float64), self.shape))
        n_entries = math.prod(values.size for values, _ in windows)
        require_memory(
            24 * n_entries, f"G for shape {self.shape}", "Use apply, which never builds G."
        )
        index_type = np.int32 if n_entries < 2**31 else np.int64
        values, columns = np.full((1, 1), self.constant), np.zeros((1, 1), index_type)
        for own_values, own_columns in reversed(windows):  # a Kronecker product, row by row
            shape = len(own_values) * len(values), -1
            steps = own_columns.astype(index_type) * len(values)
            values = (own_values[:, None, :, None] * values[:, None]).reshape(shape)
            columns = (steps[:, None, :, None] + columns[:, None]).reshape(shape)
        starts = np.arange(self.size + 1, dtype=index_type) * values.shape[1]
        G = sp.csr_array((values.ravel(), columns.ravel(), starts), (self.size, self.size))
        G.eliminate_zeros()
        return G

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
        for span, block in rows.blocks(max(n_threads, _ELEMENTS_PER_CALL // self.size)):
            if not kernel.apply(kernels.Table(block), out[span], n_threads):
                refuse_non_finite(rows)
                raise ValueError(f"G x overflows {out.dtype}. Rescale the input.")

    def _root(self, dtype: _core.FloatType) -> MetricRoot:
        bands = list(map(_cholesky_band, self._taps(np.float64), self.shape))
        return _core.kernels(dtype).MetricRoot(self.shape, bands, math.sqrt(self.constant))

    def _embed(
        self,
        X: Array,
        origins: Array | None,
        out: Array,
        named: dict[str, Array | Rows],
        n_threads: int | None = None,
    ) -> Array:
        """Write U (x - origin), where G = U'U, or its length if out is 1-D.

        named: the user's arrays, in which to look for the cause of an error.
        """
        if not len(X):
            return out
        kernels, n_threads = _core.kernels(out.dtype), thread_count(n_threads or self.n_threads)
        root = self._derived.get((kernels, "root"), lambda: self._root(out.dtype))
        rows, table = Rows(X), None
        for span, block in rows.blocks(max(n_threads, _ELEMENTS_PER_CALL // self.size)):
            if origins is not None:
                table = kernels.Table(Rows(origins if len(origins) == 1 else origins[span]).whole())
            if not root.apply(kernels.Table(block), table, out[span], n_threads):
                for name, samples in named.items():
                    refuse_non_finite(as_rows(samples), name)
                raise ValueError(f"The distances overflow {out.dtype}. Rescale the input.")
        return out


def _windows(taps: Array, length: int) -> tuple[Array, Array]:
    """For each row of one mode's matrix, equally many entries that hold its band; their columns."""
    rows, width = np.arange(length)[:, None], min(length, 2 * len(taps) - 1)
    columns = np.clip(rows - len(taps) + 1, 0, length - width) + np.arange(width)
    return np.append(taps, 0).take(np.abs(columns - rows), mode="clip"), columns


def _cholesky_band(taps: Array, length: int) -> Array:
    """``band[t, i]`` is entry (i, i + t) of the upper Cholesky factor of one mode's matrix."""
    band = np.repeat(taps[:, None], length, axis=1)
    # A wide Gaussian is singular to working precision: lift it by the factorisation's own rounding.
    band[0] += 4 * len(taps) * np.finfo(np.float64).eps * taps.sum()
    is_inside = np.add.outer(np.arange(len(taps)), np.arange(length)) < length
    return cholesky_banded(band, lower=True) * is_inside
