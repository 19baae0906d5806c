"""The leading eigenpairs of a random walk, in its symmetric form S.

Chebyshev-filtered subspace iteration: a block of vectors goes through a polynomial in S that damps
all but the top of the spectrum, and is then rotated to its Ritz vectors. Unlike Lanczos it finds
every copy of a repeated eigenvalue, and its time goes into sparse products on whole vectors.
"""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dpotrf, dtrtri

from .. import _core
from .._dense import largest_eigenpairs
from .._input import Array, Indices, Rows
from .._matrices import lower_gram, mirrored, padded_copy, padded_zeros, sparse_kernel
from .._runtime import require_memory

_MOST_PRODUCTS = 200_000
_FEWEST_SPARE = 10
# By type: the most that one filter may favour the top of the block, and the residual it can reach.
_GROWTH = {np.float32: 1e4, np.float64: 1e6}
_ROUNDING = {np.float32: 1e-6, np.float64: 1e-13}


def leading_eigenpairs(
    S: sp.csr_array,
    pieces: Indices,
    known: Array,
    k: int,
    tol: float,
    rng: np.random.Generator,
    n_threads: int,
) -> tuple[Array, Array]:
    """The k largest eigenvalues, falling, and their vectors, apart from the known ones.

    Each piece of the graph has a known unit eigenvector of eigenvalue 1: ``known`` on its rows.
    """
    n, n_known = len(pieces), int(pieces.max()) + 1
    width = -(-(n_known + k + max(_FEWEST_SPARE, k // 4)) // 16) * 16
    vectors = known[:, None] * (pieces[:, None] == np.arange(n_known))
    if n > max(220, 4 * width):
        return _Subspace(S, vectors, width, rng, n_threads).converge(k, tol)
    require_memory(32 * n * n, f"{k} eigenvectors of {n} rows", "Ask for fewer components.")
    # Move the known eigenvalues from 1 to -2, below all others.
    moved = vectors @ (-3 * vectors.T)
    moved += S.toarray()
    return largest_eigenpairs(moved, k)


class _Subspace:
    """A block whose first columns are the known vectors, and the rest Ritz vectors."""

    def __init__(
        self, S: sp.csr_array, known: Array, width: int, rng: np.random.Generator, n_threads: int
    ) -> None:
        self.S, self.known, self.n_threads = S, known, n_threads
        self.width, self.n_known = width, known.shape[1]
        self.X = padded_zeros(len(known), width, dtype=np.float32)
        key = int(rng.integers(2**63))
        _core.kernels(np.float32).fill_uniform(self.X[:, None], width, 0.5, key, False, n_threads)
        self._set_type(np.float32)

    def _set_type(self, dtype: type[np.floating]) -> None:
        self.dtype, self.kernel = dtype, sparse_kernel(self.S, dtype)
        self.spare = np.empty(0)
        require_memory(
            self.X.size * 2 * np.dtype(dtype).itemsize,
            f"A block of {self.width} vectors of {len(self.X)} rows",
            "Ask for fewer components.",
        )
        if self.X.dtype != dtype:
            self.X = padded_copy(self.X[:, : self.width], dtype)
        self.spare = padded_zeros(len(self.X), self.width, dtype=dtype)

    def converge(self, k: int, tol: float) -> tuple[Array, Array]:
        """Stops when each residual is within tol of the gap to the end of the block."""
        cut, degree, n_products = 0.3, 6, 0
        self._start_filter(cut)
        while n_products < _MOST_PRODUCTS:
            self._filter(cut, degree)
            n_products += degree + 1
            values = self._rotate()
            cut = float(np.clip(values[-1], -0.5, 1 - 1e-12))
            allowed = np.maximum(tol * (values[:k] - cut), _ROUNDING[np.float64])
            self._start_filter(cut)
            residuals = self._residuals(values, cut)[:k]
            is_open = residuals > allowed
            if not is_open.any():
                return values[:k], self.X[:, self.n_known : self.n_known + k]
            if self.dtype == np.float32 and residuals[is_open].max() < 2 * _ROUNDING[np.float32]:
                self._set_type(np.float64)
                self._start_filter(cut)

            # T_degree(x) grows as exp(degree * arccosh(x)), with [-1, cut] mapped to [-1, 1].
            heights = np.append(values[:k], 1.0)
            rates = np.arccosh(np.maximum((2 * heights + 1 - cut) / (1 + cut), 1 + 1e-12))
            goals = np.maximum(allowed, _ROUNDING[self.dtype] / 2)
            needed = (np.log(3 * residuals / goals + 1e-30) / rates[:-1])[is_open].max()
            degree = max(
                2, math.ceil(min(needed, math.log(_GROWTH[self.dtype]) / rates[-1], 4 * degree))
            )
        raise np.linalg.LinAlgError(
            f"The walk's eigenvectors did not converge in {_MOST_PRODUCTS} products. "
            "Raise n_neighbors, the bandwidth or tol."
        )

    def _step(self, scale: float, shift: float, carry: float) -> None:
        """spare = scale S X + shift X + carry spare"""
        _core.kernels(self.dtype).multiply_into(
            self.kernel, self.X, self.spare, self.width, self.n_threads, scale, shift, carry
        )

    def _start_filter(self, cut: float) -> None:
        """T_1 = x"""
        self._step(*_onto_unit_interval(cut), 0)

    def _filter(self, cut: float, degree: int) -> None:
        """T_j+1 = 2 x T_j - T_j-1"""
        scale, shift = _onto_unit_interval(cut)
        for _ in range(1, degree):
            self.X, self.spare = self.spare, self.X
            self._step(2 * scale, 2 * shift, -1)
        self.X, self.spare = self.spare, self.X
        self.X[:, : self.n_known] = self.known

    def _gram(self, left: Array, right: Array | None) -> Array:
        other = None if right is None else Rows(right[:, : self.width])
        return mirrored(lower_gram(Rows(left[:, : self.width]), other, self.dtype, self.n_threads))

    def _rotate(self) -> Array:
        """Rayleigh-Ritz in the complement of the known vectors; returns its values, falling."""
        c = self.n_known
        self._step(1, 0, 0)
        overlaps, energies = self._gram(self.X, None), self._gram(self.X, self.spare)
        # Columns of `basis` combine the block's columns into an orthonormal set.
        basis = np.vstack([-overlaps[:c, c:], np.eye(self.width - c)])
        basis /= np.sqrt(overlaps.diagonal()[c:])
        basis = basis @ _inverse_root(basis.T @ overlaps @ basis, float(np.finfo(self.dtype).eps))
        # Shifted up, so that a direction lost to rounding sinks to the end of the block.
        values, rotation = np.linalg.eigh(basis.T @ (energies + overlaps) @ basis)
        combination = np.hstack([np.eye(self.width, c), basis @ rotation[:, ::-1]])
        _core.kernels(self.dtype).multiply_into(
            self.X, padded_copy(combination, self.dtype), self.spare, self.width, self.n_threads
        )
        self.X, self.spare = self.spare, self.X
        return np.minimum(values[::-1] - 1, 1)

    def _residuals(self, values: Array, cut: float) -> Array:
        """From the filter's first step, in which an eigenvector would only change its length."""
        scale, shift = _onto_unit_interval(cut)
        gains = padded_copy(np.append(np.ones(self.n_known), scale * values + shift), self.dtype)
        gaps = _core.kernels(self.dtype).column_gaps(self.spare, self.X, gains, self.n_threads)
        return gaps[self.n_known :] / scale


def _inverse_root(overlaps: Array, rounding: float) -> Array:
    """C with C' overlaps C = I, except along directions that are lost to rounding."""
    root, failure = dpotrf(overlaps)
    if not failure:
        inverse = dtrtri(root)[0]
        if np.linalg.norm(inverse) ** 2 * 8 * rounding * len(root) < 1:  # so none is lost
            return inverse
    sizes, directions = np.linalg.eigh(overlaps)
    return directions / np.sqrt(np.maximum(sizes, 8 * rounding * sizes[-1]))


def _onto_unit_interval(cut: float) -> tuple[float, float]:
    """The scale and the shift that take [-1, cut] to [-1, 1]."""
    return 2 / (1 + cut), (1 - cut) / (1 + cut)
