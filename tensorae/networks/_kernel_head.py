"""Ridge regression on the classes with a Gaussian kernel: the head for up to some thousand rows.

Its leave-one-out errors come in closed form, so every row can serve as a validation row.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from .. import _core
from .._input import Array, Rows, spans
from .._runtime import for_each, serial_blas
from ._cholesky import Cholesky
from ._examples import Examples
from ._projection import Projection

# Beside a kernel of 1 on the diagonal. Less would drown in the rounding of float32.
RIDGES = 0.005, 0.025, 0.1
_BAND = 512  # columns that are computed at a time


class GaussianKernel:
    """``exp(-|x - c|² / (4 s))`` to each centre c, where s is their mean squared length."""

    def __init__(self, centres: Array) -> None:
        self.centres, self.mean = centres, centres.mean(axis=0, dtype=np.float64)
        squares = _squared_lengths(centres, self.mean)
        spread = squares.mean(dtype=np.float64)
        self.unit = (2 * spread) ** -0.5 if spread > 0 else 1.0
        self.halves = (squares * (self.unit**2 / 2)).astype(np.float32)[:, None]

    def columns(self, X: Array, n_threads: int, first: int = 0) -> Array:
        """One for each row of X, from that centre on.

        The rows of X are the weights of a layer, so that the centres can stay bytes.
        """
        scaled = (X - self.mean.astype(np.float32)) * np.float32(self.unit)
        bias = -np.square(scaled).sum(axis=1) / 2
        scaled *= np.float32(self.unit)
        projection = Projection(
            scaled.T,
            None,
            np.float32,
            bias=bias - np.einsum("ij,j->i", scaled, self.mean),
            precision="int16" if _core.has_fast_int16() else "float32",
        )
        exponents = projection.apply(Rows(self.centres[first:]), n_threads)
        exponents -= self.halves[first:]
        return np.exp(exponents, out=exponents)

    def lower_triangle(self, n_threads: int) -> Array:
        K = np.zeros((len(self.centres),) * 2, np.float32)

        def fill(band: slice, n_threads: int) -> None:
            K[band.start :, band] = self.columns(self.centres[band], n_threads, band.start)

        for_each(fill, list(spans(len(K), min(_BAND, max(_BAND // 2, len(K) // 8)))), n_threads)
        return K


def _squared_lengths(X: Array, mean: Array) -> Array:
    parts = (X[band] - mean.astype(np.float32) for band in spans(len(X), 16))
    return np.concatenate([np.square(part, out=part).sum(axis=1) for part in parts])


@dataclass(frozen=True)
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

    @classmethod
    def fit(cls, examples: Examples, n_classes: int, trial: Trial, n_threads: int) -> KernelHead:
        kernel = GaussianKernel(examples.rows.data)
        targets, shares, weights = _targets(examples, n_classes)
        K = kernel.lower_triangle(n_threads)
        K[np.diag_indices(len(K))] = 1 + trial.ridge / weights
        with serial_blas(), ThreadPoolExecutor(n_threads) as pool:
            solution = Cholesky(K, pool).solve(targets).astype(np.float64)
        return cls(kernel, trial.sharpness * solution, trial.sharpness * shares)

    def logits(self, X: Array, n_threads: int) -> Array:
        with serial_blas():
            return self.kernel.columns(X, n_threads).T @ self.coefficients + self.biases


def _targets(examples: Examples, n_classes: int) -> tuple[Array, Array, Array]:
    """Each row's class as an indicator less the classes' shares; the shares; the rows' weights."""
    weights = np.ones(examples.rows.n_rows) if examples.weights is None else examples.weights
    weights = np.maximum(weights / weights.mean(), 1e-12)
    indicators = np.arange(n_classes) == np.reshape(examples.labels, (-1, 1))  # type: ignore[arg-type]
    shares = np.average(indicators, axis=0, weights=weights)
    return (indicators - shares).astype(np.float32), shares, weights


def best_trial(
    examples: Examples, n_classes: int, n_threads: int, ridges: tuple[float, ...] = RIDGES
) -> Trial:
    """The ridge with the lowest log loss on rows that are left out one at a time.

    Their squared error would favour a ridge too high to classify well.
    """
    K = GaussianKernel(examples.rows.data).lower_triangle(n_threads)
    targets, shares, weights = _targets(examples, n_classes)
    places = np.arange(len(K)), examples.labels

    def tried(ridge: float) -> Trial:
        system = K.copy()
        system[np.diag_indices(len(K))] = 1 + ridge / weights
        factor = Cholesky(system, pool)
        errors = factor.solve(targets) / factor.inverse_diagonal()[:, None]
        scores = targets - errors + shares

        def log_loss(sharpness: float) -> float:
            return -float(np.mean(weights * log_softmax(sharpness * scores, axis=1)[places]))

        best = minimize_scalar(log_loss, bounds=(0.1, 20), options={"xatol": 0.01})
        return Trial(float(best.fun), ridge, float(best.x))

    with serial_blas(), ThreadPoolExecutor(n_threads) as pool:
        return min(map(tried, ridges), key=lambda trial: trial.loss)
