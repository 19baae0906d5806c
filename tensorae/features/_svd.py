"""The leading singular triplets of a matrix: which method runs, and what makes its answer right."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._columns import column_statistics, unit_factor
from .._dense import largest_eigenpairs
from .._estimator import Seed, draw_seed
from .._input import Array, Samples, as_rows, result_type
from .._matrices import padded_copy, padded_zeros
from .._runtime import serial_blas, thread_count
from ._krylov import (
    EPSILON,
    Basis,
    GolubKahan,
    Lanczos,
    Process,
    Product,
    Triplets,
    converge,
    is_nothing_above,
)
from ._operators import (
    DenseMatrix,
    Matrix,
    OperatorMatrix,
    StoredMatrix,
    gram_product,
)
from ._streamed import StreamedMatrix, scaled_matrix

DEFAULT_TOL = 1e-9
DEFAULT_RESTARTS = 500


@dataclass(frozen=True)
class Solver:
    """Finds k triplets of a matrix that has no more columns than rows."""

    matrix: Matrix
    k: int
    tol: float
    max_restarts: int
    rng: np.random.Generator
    dtype: type[np.floating]  # of the result
    needs_left: bool = True

    def solve(self) -> Triplets:
        """Through A'A where its rounding cannot reach the result, else by Golub-Kahan.

        Rounding perturbs A'A by at most about (terms in a sum) x epsilon x |A|_F^2, and by Weyl's
        inequality no eigenvalue moves further. Set against the smallest one found, that must stay
        below 1e-8. Sums run over 256 rows, and then over those blocks.
        """
        matrix, k = self.matrix, self.k
        if not isinstance(matrix, StoredMatrix):
            return self._with_copies(matrix.normal, is_squared=False)
        digits = min(9, -math.log10(self.tol or 1e-9))
        uses_gram = matrix.prefers_gram(2 * k + 10 + round((k + 50) * digits / 9), self.dtype)
        if uses_gram and self.dtype == np.float32 and matrix.has_float32_gram:
            # The input's own rounding disturbs A'A as much, so ask for four digits against it.
            gram = matrix.gram(np.float32)
            found = replace(self, tol=max(self.tol, 1e-7))._from_gram(gram)
            if self._is_within(2e-4 * found.values[-1] ** 2, gram, matrix):
                return found
            del gram
        if uses_gram:
            found = self._from_gram(matrix.gram(np.float64))
        else:
            found = self._with_copies(matrix.normal, is_squared=True)
        rounding = (256 + matrix.n_rows / 256) * EPSILON / 2 * matrix.squared_norm
        if 0 < rounding < 1e-8 * found.values[-1] ** 2:
            return found
        # Golub-Kahan keeps vectors as long as a column, so give it a triangle of the same spectrum.
        if uses_gram and isinstance(matrix, StreamedMatrix) and not self.needs_left:
            small = matrix.triangle()
            found = replace(self, matrix=small)._with_copies(small.normal, is_squared=False)
            return replace(found, left=None)
        return self._with_copies(matrix.normal, is_squared=False)

    def left_vectors(self, found: Triplets) -> Array:
        """As columns."""
        if found.left is not None:
            return np.ascontiguousarray(found.left[:, : self.matrix.n_rows].T, self.dtype)
        assert isinstance(self.matrix, StoredMatrix)
        return self.matrix.project(self.right_vectors(found) / found.values, self.dtype)

    def right_vectors(self, found: Triplets) -> Array:
        """As columns, in float64."""
        return found.right[:, : self.matrix.n_columns].T

    def _from_gram(self, gram: Array) -> Triplets:
        n, k = len(gram), self.k
        if n > 4 * k + 100:
            return self._with_copies(gram_product(gram, self.matrix.n_threads), is_squared=True)
        values, vectors = largest_eigenpairs(gram, k)
        return Triplets(np.sqrt(np.maximum(values, 0)), padded_copy(vectors.T))

    def _is_within(self, allowed: float, gram: Array, matrix: StoredMatrix) -> bool:
        """Whether float32 products gave A'A to that norm: by a bound, or else by measuring."""
        bound = np.finfo(np.float32).eps * matrix.squared_norm
        is_worth_measuring = len(gram) >= 64 and allowed <= bound < 64 * allowed
        if not (is_worth_measuring and isinstance(matrix, DenseMatrix)):
            return bool(bound < allowed)
        # Two steps of the power method come within a third of the error's norm, as a rule.
        rounded = gram_product(gram, matrix.n_threads)
        x, near = padded_zeros(2, len(gram))
        x[: len(gram)] = self.rng.standard_normal(len(gram))
        for _ in range(2):
            x /= np.linalg.norm(x) or 1
            rounded(x, near)
            x = matrix.normal_once(x) - near
        return bool(5 * np.linalg.norm(x) < allowed)

    def _with_copies(self, normal: Product, is_squared: bool) -> Triplets:
        """A Krylov space holds one vector of a repeated value, so search for any others."""
        k, n = self.k, self.matrix.n_columns
        process = self._process(normal, is_squared, k, None)
        found, n_steps = converge(process, k, self.tol, self.max_restarts)
        del process
        if is_squared:  # differences below this are not resolved
            noise = 16 * EPSILON * found.values[0] ** 2 / max(found.values[-1], 1e-150)
        else:
            noise = 16 * EPSILON * found.values[0]
        while k < n:
            # A missed value repeats a found one, and matters only if it would push another out.
            floor = found.values[-1] * (1 + 1e-10) + noise
            larger = found.values[found.values > floor]
            if not len(larger):
                break
            probe = self._basis(n, 3, found.right)
            if is_nothing_above(float(larger[-1]) * float(larger[-1]), normal, probe, n_steps):
                break
            n_more = min(len(larger), n - k)
            process = self._process(normal, is_squared, n_more, found)
            more = converge(process, n_more, self.tol, self.max_restarts)[0]
            if more.values[0] <= floor:
                break
            found = _leading(found, more, k)
        return found

    def _basis(self, length: int, capacity: int, locked: Array | None) -> Basis:
        return Basis(length, capacity, locked, self.rng, self.matrix.n_threads)

    def _process(
        self, normal: Product, is_squared: bool, k: int, locked: Triplets | None
    ) -> Process:
        n = self.matrix.n_columns
        # Golub-Kahan stores the long vectors too, so it restarts sooner.
        capacity = min(4 * k + 60 if is_squared else 2 * k + 40, n - (self.k if locked else 0))
        right = self._basis(n, capacity + 1, locked.right if locked else None)
        if is_squared:
            return Lanczos(normal, right)
        left = self._basis(self.matrix.n_rows, capacity, locked.left if locked else None)
        return GolubKahan(self.matrix, right, left)


def _leading(some: Triplets, more: Triplets, k: int) -> Triplets:
    values = np.concatenate([some.values, more.values])
    order = np.argsort(-values, kind="stable")[:k]
    left = (
        None if some.left is None or more.left is None else np.vstack([some.left, more.left])[order]
    )
    return Triplets(values[order], np.vstack([some.right, more.right])[order], left)


def signs_of(columns: Array) -> Array:
    """The signs that make each column's largest entry positive; of near ties, the first."""
    sizes = np.abs(columns)
    largest = (sizes >= sizes.max(axis=0) * (1 - 1e-6)).argmax(axis=0)
    return np.where(columns[largest, np.arange(columns.shape[1])] < 0, -1.0, 1.0)


def _read_matrix(
    A: Samples, as_tall: bool, n_threads: int | None
) -> tuple[Matrix, float, bool, type[np.floating]]:
    """The matrix times a factor, that factor, whether it was transposed, and the result's type."""
    n_threads = thread_count(n_threads)
    if isinstance(A, LinearOperator):
        if A.dtype.kind == "c":
            raise ValueError("Complex data not supported: the operator must be real.")
        transpose = as_tall and A.shape[0] < A.shape[1]
        return OperatorMatrix(A.T if transpose else A, n_threads), 1.0, transpose, np.float64
    rows = as_rows(np.asarray(A) if isinstance(A, np.matrix) else A, "A")
    if len(rows.sample_shape) != 1:
        raise ValueError(f"A must be a matrix; got shape {(rows.n_rows, *rows.sample_shape)}.")
    transpose = as_tall and rows.n_rows < rows.n_columns
    statistics, zeros = column_statistics(rows, None, n_threads), np.zeros(rows.n_columns)
    unit = unit_factor(statistics.largest(zeros, zeros + 1))
    matrix = scaled_matrix(rows, statistics, zeros, zeros + unit, transpose, n_threads)
    return matrix, unit, transpose, result_type(np.dtype(getattr(A, "dtype", rows.dtype)))


def _check_k(k: int, limit: int, shape: tuple[int, int]) -> None:
    if not isinstance(k, Integral) or not 1 <= k <= limit:
        raise ValueError(f"For a matrix of shape {shape}, k must be from 1 to {limit}; got {k!r}.")


def lanczos_svd(
    A: Samples,
    k: int,
    *,
    random_state: Seed = 0,
    tol: float = DEFAULT_TOL,
    max_restarts: int = DEFAULT_RESTARTS,
    n_threads: int | None = None,
) -> tuple[Array, Array, Array]:
    """The k largest singular values of A, with their vectors.

    Parameters
    ----------
    A : real array, sparse matrix or LinearOperator, of shape (m, n)
    k : int
        From 1 to min(m, n); it may exceed the rank.
    random_state : int, RandomState or Generator
        For the start vectors. It matters only for the vectors of repeated values.
    tol : float
        Each triplet's residual is at most this share of its value; 0 asks for the full precision of
        the result's type. The values are more accurate still.
    max_restarts : int
    n_threads : int, optional

    Returns
    -------
    U, s, Vt : arrays of shapes (m, k), (k,) and (k, n)
        Largest first; float32 for float32 input, else float64. Each row of Vt has its largest entry
        positive.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the iteration does not converge.
    """
    if not (isinstance(tol, Real) and 0 <= tol < 1):
        raise ValueError(f"tol must be at least 0 and below 1; got {tol!r}.")
    if not isinstance(max_restarts, Integral) or max_restarts < 0:
        raise ValueError(f"max_restarts must be a whole number; got {max_restarts!r}.")
    with serial_blas():
        matrix, unit, transposed, dtype = _read_matrix(A, True, n_threads)
        shape = matrix.n_rows, matrix.n_columns
        _check_k(k, matrix.n_columns, shape[::-1] if transposed else shape)
        rng = np.random.default_rng(draw_seed(random_state))
        solver = Solver(matrix, k, tol, max_restarts, rng, dtype)
        found = solver.solve()
        if transposed:
            U, V = solver.right_vectors(found), solver.left_vectors(found)
            signs = signs_of(V)
            U, V = (U * signs).astype(dtype, order="C"), V * signs
        else:  # settle the signs first: U is large
            signs = signs_of(solver.right_vectors(found))[:, None]
            left = None if found.left is None else found.left * signs
            found = Triplets(found.values, found.right * signs, left)
            U, V = solver.left_vectors(found), solver.right_vectors(found)
    return U, (found.values / unit).astype(dtype), np.ascontiguousarray(V.T, dtype)


def bidiagonalize(
    A: Samples, k: int, *, random_state: Seed = 0, n_threads: int | None = None
) -> tuple[Array, Array, Array]:
    """k steps of Golub-Kahan bidiagonalisation, with full reorthogonalisation.

    Where the process breaks down, B gets a zero and a random orthogonal vector carries on.

    Parameters
    ----------
    A : real array, sparse matrix or LinearOperator, of shape (m, n)
    k : int
        From 1 to min(m - 1, n).
    random_state : int, RandomState or Generator
        For the first column of P.
    n_threads : int, optional

    Returns
    -------
    P, B, Q : float64 arrays of shapes (m, k + 1), (k + 1, k) and (n, k)
        ``A @ Q == P @ B``. P and Q have orthonormal columns, and B is lower bidiagonal.
    """
    with serial_blas():
        matrix, unit, _, _ = _read_matrix(A, False, n_threads)
        m, n = matrix.n_rows, matrix.n_columns
        _check_k(k, min(m - 1, n), (m, n))
        rng = np.random.default_rng(draw_seed(random_state))
        # The lower form is the upper form from the start A' p, with that first p locked.
        first = rng.standard_normal((1, m))
        first = padded_copy(first / np.linalg.norm(first))
        P = Basis(m, k, first, rng, matrix.n_threads)
        Q = Basis(n, k + 1, None, rng, matrix.n_threads)
        matrix.transposed_times(first[0], Q.rows[0])
        corner = Q.admit(0, 1e-300)[1]
        process = GolubKahan(matrix, Q, P)
        process.scale = corner
        for _ in range(k):
            process.step()
    B = np.vstack([corner * np.eye(1, k), process.small[:k, :k]])
    return P.all_rows[:, :m].T, B / unit, Q.rows[:k, :n].T
