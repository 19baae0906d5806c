"""Lanczos and Golub-Kahan processes, with full reorthogonalisation and thick restarts.

Both build a basis of the same Krylov space of A'A. Golub-Kahan also keeps the vectors A q, so it
never squares A, and resolves singular values down to the rounding of the largest.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.linalg import eigh_tridiagonal

from .. import _core
from .._dense import QUICK_UP_TO, falling_eigenpairs, full_svd
from .._input import Array
from .._matrices import padded_copy, padded_zeros
from .._runtime import require_memory
from ._operators import Matrix

Product: TypeAlias = Callable[[Array, Array], None]

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Triplets:
    """Singular values, falling, with their vectors as padded rows."""

    values: Array
    right: Array
    left: Array | None = None


class Basis:
    """Orthonormal rows, after some locked ones that they are kept orthogonal to."""

    def __init__(
        self,
        length: int,
        capacity: int,
        locked: Array | None,
        rng: np.random.Generator,
        n_threads: int,
    ) -> None:
        self.length, self.rng, self.n_threads = length, rng, n_threads
        self.n_locked = 0 if locked is None else len(locked)
        require_memory(
            12 * length * (self.n_locked + capacity),
            f"A basis of {capacity} vectors of length {length}",
            "Ask for fewer components.",
        )
        everything = padded_zeros(self.n_locked + capacity + 1, length)
        if locked is not None:
            everything[: self.n_locked] = locked
        self.all_rows, self.rows = everything[:-1], everything[self.n_locked : -1]
        self.kernel = _core.kernels(np.float64).Basis(everything, length, n_threads)

    def admit(self, j: int, noise: float, n_near: int = 0) -> tuple[float, float, bool]:
        """Make row j orthonormal to those before it, with the results of the kernel's `admit`.

        If only noise is left, the process has broken down: the length is 0, and a random vector
        takes the row's place.
        """
        row = self.n_locked + j
        along, length, is_clean = self.kernel.admit(row, n_near, noise)
        if row >= self.length:
            self.rows[j] = 0
            return along, 0.0, False
        if not length:
            self.rows[j, : self.length] = self.rng.standard_normal(self.length)
            self.admit(j, 1e-8)
        return along, length, is_clean

    def combinations(self, weights: Array) -> Array:
        """weights @ rows"""
        out = padded_zeros(len(weights), self.length)
        _core.kernels(np.float64).multiply_into(
            padded_copy(weights), self.rows[: weights.shape[1]], out, self.length, self.n_threads
        )
        return out


class Process(ABC):
    """A basis q_0 .. q_size, and the small matrix that A becomes in it."""

    def __init__(self, right: Basis) -> None:
        self.right, self.capacity = right, len(right.rows) - 1
        self.small = np.zeros((self.capacity + 1, self.capacity + 1))
        self.size = self.n_kept = 0
        self.scale = 0.0  # the largest entry so far
        right.admit(0, 0.0)

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def estimate(self, tol: float) -> Array:
        """Solve the small problem; return whether each Ritz value, falling, has converged."""

    @abstractmethod
    def triplets(self, k: int) -> Triplets:
        """The leading k of the last estimate."""

    @abstractmethod
    def restart(self, n_kept: int) -> None:
        """Shrink to the leading Ritz vectors of the last estimate, followed by the newest q."""

    def _admit(self, basis: Basis, j: int, n_near: int) -> tuple[float, float, bool]:
        along, length, is_clean = basis.admit(j, max(EPSILON * self.scale, 1e-300), n_near)
        self.scale = max(self.scale, abs(along), length)
        return along, length, is_clean

    def _shrink(self, right: Array, diagonal: Array, last_row: Array) -> None:
        n, coupling = len(right), self.small[self.size - 1, self.size]
        self.right.rows[n] = self.right.rows[self.size]
        self.right.rows[:n] = right
        self.small[...] = 0
        self.small[range(n), range(n)] = diagonal[:n]
        self.small[:n, n] = coupling * last_row[:n]
        self.size = self.n_kept = n


class Lanczos(Process):
    """A'A Q = Q T, with the upper triangle of T in ``small``."""

    def __init__(self, normal: Product, right: Basis) -> None:
        super().__init__(right)
        self.normal = normal

    def step(self) -> None:
        j = self.size
        self.normal(self.right.rows[j], self.right.rows[j + 1])
        self.small[j, j], self.small[j, j + 1], _ = self._admit(self.right, j + 1, n_near=2)
        self.size += 1

    def estimate(self, tol: float) -> Array:
        T = self.small[: self.size, : self.size]
        if self.n_kept or self.size > QUICK_UP_TO:
            self.values, self.vectors = falling_eigenpairs(T.T)
        else:
            values, vectors = eigh_tridiagonal(T.diagonal(), T.diagonal(1), check_finite=False)
            self.values, self.vectors = values[::-1], vectors[:, ::-1]
        residuals = np.abs(self.small[self.size - 1, self.size] * self.vectors[-1])
        return residuals <= np.maximum(tol * self.values, EPSILON * self.scale)

    def triplets(self, k: int) -> Triplets:
        values = np.sqrt(np.maximum(self.values[:k], 0))
        return Triplets(values, self.right.combinations(self.vectors[:, :k].T))

    def restart(self, n_kept: int) -> None:
        self._shrink(self.triplets(n_kept).right, self.values, self.vectors[-1])


class GolubKahan(Process):
    """A Q = P B, with B in ``small``: upper bidiagonal, but for one column after a restart."""

    def __init__(self, matrix: Matrix, right: Basis, left: Basis) -> None:
        super().__init__(right)
        self.matrix, self.left = matrix, left

    def step(self) -> None:
        j = self.size
        q, p, new = self.right.rows[j], self.left.rows[j], self.right.rows[j + 1]
        # Take off what the small matrix's column already knows to be in A q.
        if j > self.n_kept:
            np.multiply(self.left.rows[j - 1], -self.small[j - 1, j], out=p)
        else:
            p[:] = -self.small[:j, j] @ self.left.rows[:j]
        has_both = self.matrix.there_and_back(q, p, new)
        _, self.small[j, j], is_clean = self._admit(self.left, j, n_near=0)
        # Admitting p took off some earlier vectors; A' sends those into the right basis's span.
        if has_both and is_clean:
            new /= self.small[j, j]
        else:
            self.matrix.transposed_times(p, new)
        self.small[j, j + 1] = self._admit(self.right, j + 1, n_near=1)[1]
        self.size += 1

    def estimate(self, tol: float) -> Array:
        B = self.small[: self.size, : self.size]
        self.U, self.values, self.Vt = full_svd(B)
        residuals = np.abs(self.small[self.size - 1, self.size] * self.U[-1])
        return residuals <= np.maximum(tol * self.values, EPSILON * self.scale)

    def triplets(self, k: int) -> Triplets:
        return Triplets(
            self.values[:k],
            self.right.combinations(self.Vt[:k]),
            self.left.combinations(self.U[:, :k].T),
        )

    def restart(self, n_kept: int) -> None:
        kept = self.triplets(n_kept)
        self.left.rows[:n_kept] = kept.left
        self._shrink(kept.right, self.values, self.U[-1])


def converge(process: Process, k: int, tol: float, max_restarts: int) -> tuple[Triplets, int]:
    """The process's leading k triplets, and the steps they took."""
    target, n_steps, n_restarts = 2 * k + 10, 0, 0
    while True:
        for _ in range(min(target, process.capacity) - process.size):
            process.step()
            n_steps += 1
        n_open = k - int(process.estimate(tol)[:k].sum())
        if not n_open:
            return process.triplets(k), n_steps
        if process.size == process.capacity:
            if n_restarts == max_restarts:
                raise np.linalg.LinAlgError(
                    f"{n_open} of {k} singular values did not converge in {max_restarts} restarts. "
                    "Raise max_restarts or tol."
                )
            process.restart(k + (process.capacity - k) // 3)
            n_restarts += 1
        target = process.capacity if n_restarts else process.size + 6 + int(1.4 * n_open) + k // 8


def is_nothing_above(level: float, normal: Product, basis: Basis, max_steps: int) -> bool:
    """Whether A'A, apart from the locked vectors, surely has no eigenvalue at or above a level.

    From a random start, Lanczos yields polynomials p_j that are orthonormal under the start's
    spectral weights. While all p_j(level) are positive, the weight at or above the level is at most
    1 / p_j(level)^2. An eigenvector has so little weight with probability below 1e-5.
    """
    basis.admit(0, 0.0)
    previous, q, new = basis.rows
    previous[:], q[:] = 0, previous.copy()
    value, previous_value, coupling, row = 1.0, 0.0, 0.0, basis.n_locked + 2
    for _ in range(max_steps):
        normal(q, new)
        diagonal, length, _ = basis.kernel.admit(row, 2, 1e-300)
        grown, coupling = (level - diagonal) * value - coupling * previous_value, length
        if grown <= 0 or grown >= 1e5 * math.sqrt(basis.length) * coupling:
            return grown > 0
        value, previous_value = grown / coupling, value
        previous[:] = q
        q[:] = new
    return False
