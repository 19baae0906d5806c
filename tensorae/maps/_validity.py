"""How good each cut of a tree is, and which one to take."""

from __future__ import annotations

from functools import partial

import numpy as np

from .. import _core
from .._input import Array, Indices, Rows
from .._runtime import thread_count
from ..features._neighbours import Points
from ._linkage import Cuts, squared_distances

_CLEAR_GAP = 0.25
_MODULARITY_SHARPNESS = 4.0  # its Gaussians are half as wide as the linkage's


def davies_bouldin(
    rows: Rows, copies: Array, leaves: Indices, cuts: Cuts, centroids: Array, n_threads: int
) -> list[float]:
    """The index over the samples after each split, given the leaf of each sample."""
    counts = cuts.sums(np.bincount(leaves, copies))
    centres, finest = Points(centroids), cuts.partition(cuts.n_splits + 1)[leaves]
    totals = rows.total(partial(_scatter, centres, cuts.parents, n_threads), finest, copies)
    gaps = np.sqrt(squared_distances(centroids, centres.factor, n_threads))
    return _core.kernels(np.float64).davies_bouldin_curve(totals / counts, gaps, cuts.parents)


def _scatter(
    centres: Points, parents: Indices, n_threads: int, rows: Rows, finest: Indices, copies: Array
) -> Array:
    """For each cluster, the summed distances from its centre to its samples."""
    kernels, n_threads = _core.kernels(np.float64), thread_count(n_threads)
    totals = np.zeros(centres.n_points)
    for span, block in rows.blocks(2**16):
        own = finest[span], copies[span], totals, n_threads
        kernels.add_scatter(kernels.Table(block), centres.factor, centres.points, parents, *own)
    return totals


def judge_splits(squares: Array, shares: Array, cuts: Cuts) -> tuple[list[float], list[float]]:
    """For each split, what undoing it would cost, and Newman's modularity after it.

    Both come from the leaves' Gaussian overlaps, whichever linkage made the tree.
    """
    order = np.argsort(cuts.places)
    longer = np.resize(order, len(order) + 16)  # the kernel reads whole vectors
    costs, gains = _core.kernels(np.float64).judge_splits(
        squares[order].take(longer, axis=1), shares[longer], cuts.edges, _MODULARITY_SHARPNESS
    )
    return costs, np.cumsum(gains).tolist()


def gap_or_modularity(costs: list[float], modularity: dict[int, float], fewest: int) -> int:
    """The cut whose splits all cost clearly more than any later one; else go by modularity."""
    made, left = np.minimum.accumulate(costs)[:-1], np.maximum.accumulate(costs[::-1])[-2::-1]
    gaps = (made - left)[: len(modularity)]
    gaps[: fewest - 2] = 0
    if gaps.max(initial=0) >= _CLEAR_GAP:
        return int(gaps.argmax()) + 2
    # The curve is flat at its top, so take the fewest clusters that come near it.
    top = max(modularity.values())
    return min(k for k, value in modularity.items() if value >= top - 0.01 * abs(top))
