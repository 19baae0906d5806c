"""Where a map starts: its size, and its first prototypes."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from .._columns import ColumnStatistics
from .._input import Array, Rows, drawn_rows
from ..features import lanczos_svd
from ._lattice import Lattice

_PLANE_ROWS = 4096
_PLANE_ELEMENTS = 2**19


def principal_plane(
    rows: Rows, weights: Array | None, mean: Array, rng: np.random.Generator, n_threads: int
) -> Array:
    """The two leading principal axes, as long as their standard deviations, from a sample."""
    most = _PLANE_ROWS if rows.is_sparse else max(64, _PLANE_ELEMENTS // rows.n_columns)
    chosen = drawn_rows(rows.n_rows, weights, min(most, _PLANE_ROWS), rng)
    shares = np.ones(len(chosen)) if weights is None else weights[chosen]
    roots, sample = np.sqrt(shares / shares.sum())[:, None], rows.copy_of(chosen)
    if rows.is_sparse:
        sample.data = np.where(np.isnan(sample.data), mean[sample.indices], sample.data)
        centring = aslinearoperator(roots) @ aslinearoperator(mean[None])
        spread = aslinearoperator(sp.diags_array(roots[:, 0]) @ sample) - centring
    else:
        spread = sample - mean
        spread *= roots
        spread[np.isnan(spread)] = 0
    _, deviations, axes = lanczos_svd(spread, min(2, *spread.shape), tol=1e-4, n_threads=n_threads)
    plane = np.zeros((2, rows.n_columns))
    plane[: len(axes)] = deviations[:, None] * axes
    return plane


def default_shape(n_distinct: int, plane: Array, needs_even_rows: bool) -> tuple[int, int]:
    """About 5 sqrt(n) nodes, but no more than n, with sides in the ratio of the two axes (to 3)."""
    n_nodes = min(5 * math.sqrt(n_distinct), n_distinct)
    long, short = np.linalg.norm(plane, axis=1)
    n_rows = max(1, round(math.sqrt(n_nodes * max(short / long if long else 1, 1 / 3))))
    n_rows += n_rows % 2 * needs_even_rows
    return n_rows, max(1, int(n_nodes / n_rows))


def spread_on_plane(lattice: Lattice, plane: Array, statistics: ColumnStatistics) -> Array:
    """The lattice laid over the plane, longer side along the first axis, in the data's box."""
    places = lattice.positions()
    places -= places.mean(axis=0)
    places /= np.maximum(places.std(axis=0), 1e-9)
    if lattice.n_rows > lattice.n_columns:
        places = places[:, ::-1]
    return np.clip(statistics.mean + places @ plane, statistics.lowest, statistics.highest)


def sampled_rows(
    rows: Rows, weights: Array | None, mean: Array, n_nodes: int, rng: np.random.Generator
) -> Array:
    shares = None if weights is None else weights / weights.sum()
    n_counted = rows.n_rows if shares is None else int(np.count_nonzero(shares))
    sample = rows.dense_copy(rng.choice(rows.n_rows, n_nodes, n_nodes > n_counted, shares))
    return np.where(np.isnan(sample), mean, sample)
