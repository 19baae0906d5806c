"""Agglomerative clustering of weighted points, and cuts through the tree that it makes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._input import Array, Indices

LINKAGES = "density", "ward", "average", "single"

# Of the density linkage; see merge_costs. They did best, together, on labelled tables of counts,
# images and measurements, and on shapes in two and three dimensions.
_CONTACT = 0.1
_SIZE_POWER = 0.08


def merge_costs(log_overlaps: Array, share: Array | float, other_shares: Array) -> Array:
    """The density linkage's cost of joining two clusters, from their mean Gaussian overlap.

    It is near zero for two that touch, and rises with the logarithm of the gap between two that do
    not. Small clusters cost a little less, so stray rows join before large groups do.
    """
    size = share * other_shares / (share + other_shares)
    apart = np.logaddexp(0, np.log(_CONTACT) - log_overlaps)
    return np.log1p(apart) * size**_SIZE_POWER


def agglomerate(squares: Array, weights: Array, linkage: str) -> Array:
    """SciPy's linkage matrix, from squared distances; a point of weight w counts as w points.

    For "density" the distances are in units of the Gaussian's width. Column 3 counts points.
    """
    n, weights = len(weights), weights.astype(np.float64)
    if linkage == "density":
        weights /= weights.sum()
        between = -squares
        costs = merge_costs(between, weights[:, None], weights)
    elif linkage == "ward":
        costs = between = 2 * squares * np.outer(weights, weights) / np.add.outer(weights, weights)
    else:
        costs = between = np.sqrt(squares)
    np.fill_diagonal(costs, np.inf)

    tree, names, sizes = np.empty((n - 1, 4)), list(range(n)), [1] * n
    nearest, gone = costs.argmin(axis=1), np.zeros(n)
    # Never above a row's true minimum; a row is searched again only when it seems to be the best.
    bounds, step = costs.min(axis=1), 0
    while step < n - 1:
        i = int(bounds.argmin())
        j = int(nearest[i])
        if gone[j] or costs[i, j] != bounds[i]:
            nearest[i] = (costs[i] + gone).argmin()
            bounds[i] = costs[i, nearest[i]]
            continue
        sizes[i] += sizes[j]
        tree[step] = *sorted((names[i], names[j])), bounds[i], sizes[i]
        between[i] = between[:, i] = row = _joined(linkage, between, weights, i, j)
        weights[i] += weights[j]
        names[i], step, gone[j], bounds[j] = n + step, step + 1, np.inf, np.inf
        if linkage == "density":
            costs[i] = costs[:, i] = row = merge_costs(row, weights[i], weights)
        costs[i, i] = row[i] = np.inf
        row += gone
        nearest[i] = row.argmin()
        bounds[i] = row[nearest[i]]
        is_nearer = row < bounds
        nearest[is_nearer], bounds[is_nearer] = i, row[is_nearer]
    # A density merge can cost less than the one before it; a dendrogram's heights must not fall.
    tree[:, 2] = np.maximum.accumulate(np.sqrt(tree[:, 2]) if linkage == "ward" else tree[:, 2])
    return tree


def _joined(linkage: str, between: Array, weights: Array, i: int, j: int) -> Array:
    """Lance and Williams' update: the row of the union of clusters i and j."""
    a, b = weights[i], weights[j]
    if linkage == "single":
        return np.minimum(between[i], between[j])
    if linkage == "average":
        return (a * between[i] + b * between[j]) / (a + b)
    if linkage == "density":
        return np.logaddexp(between[i] + np.log(a / (a + b)), between[j] + np.log(b / (a + b)))
    joined = (a + weights) * between[i] + (b + weights) * between[j] - weights * between[i, j]
    return joined / (a + b + weights)


def cuts(tree: Array, most: int) -> Iterator[Indices]:
    """For 1, 2, ... clusters: each point's cluster, as its number in the tree."""
    n = len(tree) + 1
    children, sizes = tree[:, :2].astype(np.intp), np.append(np.ones(n), tree[:, 3]).astype(np.intp)
    starts = np.zeros(2 * n - 1, np.intp)  # in the order of the leaves, each cluster is one run
    for step in range(n - 2, -1, -1):
        left, right = children[step]
        starts[left], starts[right] = starts[n + step], starts[n + step] + sizes[left]
    by_place = np.full(n, 2 * n - 2)
    yield by_place[starts[:n]]
    for pair in children[::-1][: most - 1]:
        for child in pair:
            by_place[starts[child] : starts[child] + sizes[child]] = child
        yield by_place[starts[:n]]


def subtree_sums(tree: Array, values: Array) -> Array:
    """The points' values, followed by their sum over each merged cluster."""
    sums = np.concatenate([values, np.empty((len(tree), *values.shape[1:]))])
    for number, (left, right) in enumerate(tree[:, :2].astype(np.intp), len(values)):
        sums[number] = sums[left] + sums[right]
    return sums
