"""Cholesky's method in float32, band by band.

LAPACK's own threads would not give the same bits at every count, nor let Ctrl-C through.
"""

from __future__ import annotations

from concurrent.futures import Executor
from functools import partial

import numpy as np
from scipy.linalg.lapack import spotrf, strtri

from .._input import Array, spans

_BAND_ROWS = 192, 512


class Cholesky:
    """L L' = K, from K's lower triangle, which is overwritten. BLAS should be on one thread."""

    def __init__(self, K: Array, pool: Executor) -> None:
        self.L, self.pool = K, pool
        self.bands = list(spans(len(K), int(np.clip(len(K) // 16, *_BAND_ROWS))))
        self.inverses: list[Array] = []  # of the diagonal blocks of L
        for place, band in enumerate(self.bands):
            upper = spotrf(self._reduced(band, band).T, lower=False, overwrite_a=True)[0]
            self.inverses.append(strtri(upper, lower=False, overwrite_c=True)[0].T)
            list(pool.map(partial(self._factorise, band), self.bands[place + 1 :]))

    def _reduced(self, band: slice, rows: slice) -> Array:
        return self.L[rows, band] - self.L[rows, : band.start] @ self.L[band, : band.start].T

    def _factorise(self, band: slice, rows: slice) -> None:
        self.L[rows, band] = self._reduced(band, rows) @ self.inverses[-1].T

    def _forward(self, x: Array, first: int = 0) -> Array:
        """Turn x into L^-1 x. Its rows start at that band; those before count as zeros."""
        start = self.bands[first].start
        for band, inverse in zip(self.bands[first:], self.inverses[first:], strict=True):
            own = slice(band.start - start, band.stop - start)
            x[own] = inverse @ (x[own] - self.L[band, start : band.start] @ x[: own.start])
        return x

    def solve(self, targets: Array) -> Array:
        x = self._forward(targets.copy())
        for band, inverse in zip(self.bands[::-1], self.inverses[::-1], strict=True):
            x[band] = inverse.T @ (x[band] - self.L[band.stop :, band].T @ x[band.stop :])
        return x

    def inverse_diagonal(self) -> Array:
        """Of K: the squared lengths of the columns of L^-1."""

        def of_band(place: int) -> Array:
            band = self.bands[place]
            units = np.eye(len(self.L) - band.start, band.stop - band.start, dtype=np.float32)
            columns = self._forward(units, place)
            return np.einsum("ij,ij->j", columns, columns)

        return np.concatenate(list(self.pool.map(of_band, range(len(self.bands)))))
