"""Agglomerative clustering of weighted points, and cuts through the tree that it makes."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .. import _core
from .._columns import safe_origin
from .._input import Array, Indices, Rows
from .._matrices import padded_copy, scaled_copy


def squared_distances(points: Array, factor: float, n_threads: int) -> Array:
    """Between all points, each times the factor."""
    scaling = np.stack([safe_origin(points), np.full(points.shape[1], factor)])
    centred, out = (
        scaled_copy(Rows(points), scaling, np.float64, n_threads),
        np.empty((len(points),) * 2),
    )
    _core.kernels(np.float64).all_distances(centred, None, points.shape[1], out, False, n_threads)
    return out


def agglomerate(squares: Array, weights: Array, linkage: str, n_threads: int) -> Array:
    """SciPy's linkage matrix, from squared distances; a point of weight w counts as w points.

    For "density" the distances are in units of the Gaussian's width. Column 3 counts points.
    """
    if linkage == "density":
        between, weights = -squares, weights / weights.sum()
    elif linkage == "ward":
        between = 2 * squares * np.outer(weights, weights) / np.add.outer(weights, weights)
    else:
        between = np.sqrt(squares)
    kernels, tree = _core.kernels(np.float64), np.empty((len(weights) - 1, 4))
    kernels.agglomerate(padded_copy(between), padded_copy(weights), linkage, tree, n_threads)
    # A density merge can cost less than the one before it; a dendrogram's heights must not fall.
    tree[:, 2] = np.maximum.accumulate(np.sqrt(tree[:, 2]) if linkage == "ward" else tree[:, 2])
    return tree


class Cuts:
    """The top of a tree, down to a number of clusters. Split s makes clusters 2 s and 2 s + 1.

    The points are put in an order in which each cluster is one run.
    """

    def __init__(self, tree: Array, most: int) -> None:
        self.n_splits = min(most - 1, len(tree))
        self.places, parents, edges = _core.kernels(np.float64).order_leaves(tree)
        # For each split: the cluster that it divides, -1 for the root; and its two runs.
        self.parents, self.edges = parents[: self.n_splits], edges[: self.n_splits]

    def partition(self, n_clusters: int) -> Indices:
        """Each point's cluster."""
        by_place = np.zeros(len(self.places), np.intp)
        for split, (start, middle, stop) in enumerate(self.edges[: n_clusters - 1].tolist()):
            by_place[start:middle], by_place[middle:stop] = 2 * split, 2 * split + 1
        return by_place[self.places]

    def sums(self, values: Array) -> Array:
        """Of the points' values over each cluster."""
        return self._members @ values

    @cached_property
    def _members(self) -> Array:
        starts, stops = self.edges[:, :2].reshape(-1, 1), self.edges[:, 1:].reshape(-1, 1)
        return ((starts <= self.places) & (self.places < stops)).astype(np.float64)
