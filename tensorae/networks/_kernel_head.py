"""Ridge regression on the classes with a Gaussian kernel: the head for up to some thousand rows.

Its leave-one-out errors come in closed form, so every row can serve as a validation row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize_scalar

from .. import _core
from .._columns import column_statistics
from .._estimator import Derived
from .._input import Array, Rows, spans
from .._matrices import padded_empty, padded_zeros, scaled_copy
from .._runtime import require_memory, serial_blas, worker_threads
from ._cholesky import Cholesky
from ._examples import Examples
from ._projection import Projection

if TYPE_CHECKING:
    from .._core import interface

# Beside a kernel of 1 on the diagonal. Less would drown in the rounding of float32.
RIDGES = 0.005, 0.025, 0.1
_BAND = 768  # rows that are computed at a time


class GaussianKernel:
    """``exp(-|x - c|² / (4 s))`` to each centre c, where s is their mean squared length."""

    def __init__(self, centres: Array) -> None:
        self.centres, self._derived = centres, Derived()

    def _prepared(self, n_threads: int) -> tuple[interface.Gaussians, Array, float]:
        """The packed centres, the scaling of rows, and the Gaussians' sharpness."""
        statistics = column_statistics(Rows(self.centres), None, n_threads)
        holds_bytes, spread = self.centres.dtype == np.uint8, statistics.variance.sum()
        # About a whole number, bytes multiply exactly.
        origin = statistics.mean.round() if holds_bytes else statistics.mean
        scaling, kernels = np.stack([origin, np.ones_like(origin)]), _core.kernels(np.float32)
        table = kernels.Table(Rows(self.centres).whole())
        number_format, width = ("int16", 2) if _core.has_fast_int16() else ("full", 4)
        what = f"A kernel over {len(self.centres)} samples"
        require_memory(width * self.centres.size, what, "Use head='network'.")
        gaussians = kernels.Gaussians(table, scaling, holds_bytes, number_format, n_threads)
        return gaussians, scaling, 0.5 / spread if spread else 1.0

    def _write(self, X: Array, out: Array, n_centres: int, n_threads: int) -> None:
        gaussians, scaling, sharpness = self._derived.get(0, lambda: self._prepared(n_threads))
        rows = scaled_copy(Rows(X), scaling, np.float32, n_threads)
        holds_bytes = X.dtype == self.centres.dtype == np.uint8
        gaussians.apply(rows, holds_bytes, sharpness, out, n_centres, n_threads)

    def rows(self, X: Array, n_threads: int) -> Array:
        """One for each row of X."""
        out = padded_empty(len(X), len(self.centres), np.float32)
        self._write(X, out, len(self.centres), n_threads)
        return out[:, : len(self.centres)]

    def lower_triangle(self, n_threads: int) -> Array:
        n = len(self.centres)
        K = padded_zeros(n, n, dtype=np.float32)
        for band in spans(n, min(_BAND, max(_BAND // 4, n // 16))):
            self._write(self.centres[band], K[band], band.stop, n_threads)
        self._derived = Derived()  # the factorisation needs the room
        return K[:, :n]


@dataclass(frozen=True, order=True)
class Trial:
    """A ridge, and how well each row was predicted from the others with it."""

    loss: float
    ridge: float
    sharpness: float  # turns scores into logits


@dataclass
class KernelHead:
    kernel: GaussianKernel
    coefficients: Array  # centres x classes, for logits
    biases: Array
    _derived: Derived = field(default_factory=Derived)

    @classmethod
    def fit(cls, examples: Examples, n_classes: int, trial: Trial, n_threads: int) -> KernelHead:
        kernel = GaussianKernel(examples.rows.data)
        targets, shares, weights = _targets(examples, n_classes)
        K = kernel.lower_triangle(n_threads)
        K[np.diag_indices(len(K))] = 1 + trial.ridge / weights
        with serial_blas(), worker_threads(n_threads) as pool:
            solution = Cholesky(K, pool).solve(targets).astype(np.float64)
        return cls(kernel, trial.sharpness * solution, trial.sharpness * shares)

    def logits(self, X: Array, n_threads: int) -> Array:
        weighing = self._derived.get(
            0, lambda: Projection(self.coefficients, None, np.float64, bias=self.biases)
        )
        return weighing.apply(Rows(self.kernel.rows(X, n_threads)), n_threads)


def _targets(examples: Examples, n_classes: int) -> tuple[Array, Array, Array]:
    """Each row's class as an indicator less the classes' shares; the shares; the rows' weights."""
    weights = np.ones(examples.rows.n_rows) if examples.weights is None else examples.weights
    weights = np.maximum(weights / weights.mean(), 1e-12)
    indicators = np.arange(n_classes) == np.reshape(examples.labels, (-1, 1))  # type: ignore[arg-type]
    shares = np.average(indicators, axis=0, weights=weights)
    return (indicators - shares).astype(np.float32), shares, weights


def best_trial(
    examples: Examples, n_classes: int, n_threads: int, ridges: Sequence[float]
) -> Trial:
    """The ridge with the lowest log loss on rows that are left out one at a time.

    Their squared error would favour a ridge too high to classify well.
    """
    K = GaussianKernel(examples.rows.data).lower_triangle(n_threads)
    targets, shares, weights = _targets(examples, n_classes)
    places = np.arange(len(K)), examples.labels

    def tried(ridge: float) -> Trial:
        system = K.copy() if len(ridges) > 1 else K
        system[np.diag_indices(len(K))] = 1 + ridge / weights
        factor = Cholesky(system, pool)
        errors = factor.solve(targets) / factor.inverse_diagonal()[:, None]
        scores = targets - errors + shares
        below_best = np.ascontiguousarray(scores.T) - scores.max(axis=1)
        own = below_best.T[places]

        def log_loss(sharpness: float) -> float:
            losses = np.log(np.exp(sharpness * below_best).sum(axis=0)) - sharpness * own
            return float(weights @ losses) / len(losses)

        best = minimize_scalar(log_loss, bounds=(0.1, 20), options={"xatol": 0.01})
        return Trial(float(best.fun), ridge, float(best.x))

    with serial_blas(), worker_threads(n_threads) as pool:
        return min(map(tried, ridges))
