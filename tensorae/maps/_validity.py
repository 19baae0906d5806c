"""How good each cut of a tree is, and which one to take."""

from __future__ import annotations

from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from .._columns import unit_factor
from .._input import Array, Indices, Rows
from .._runtime import thread_count
from ..features._neighbours import Points
from ..networks._projection import Projection
from ._linkage import merge_costs

_CLEAR_GAP = 0.25
_MODULARITY_SHARPNESS = 4.0  # its Gaussians are half as wide as the linkage's


def davies_bouldin(
    rows: Rows,
    copies: Array,
    leaves: Indices,
    partitions: list[Indices],
    centroids: Array,
    n_threads: int,
) -> list[float]:
    """The index over the samples, for partitions of the leaves that the samples belong to.

    The partitions are nested, so few clusters serve them all, and one product gives every sample's
    distance to each. Clusters whose centroids coincide give infinity, not the index's best value.
    """
    clusters, places = np.unique(partitions, return_inverse=True)
    places, origin = places.reshape(len(partitions), -1), centroids[-1]
    factor = unit_factor(float(np.abs(centroids - origin).max()))
    centres = (centroids[clusters] - origin) * factor
    is_member = np.zeros((places.shape[1], len(clusters)), bool)
    is_member[np.arange(places.shape[1]), places] = True
    distances = partial(_summed_distances, centres, origin, factor, is_member, n_threads)
    totals, counts = rows.total(distances, copies, leaves), np.bincount(leaves, copies) @ is_member

    scatter, gaps = totals / counts, cdist(centres, centres)
    ratios = np.full_like(gaps, np.inf)
    np.divide(scatter[:, None] + scatter, gaps, out=ratios, where=gaps > 0)
    np.fill_diagonal(ratios, 0)
    chosen = (np.unique(partition) for partition in places)
    return [float(ratios[np.ix_(some, some)].max(axis=1).mean()) for some in chosen]


def _summed_distances(
    centres: Array,
    origin: Array,
    factor: float,
    is_member: Array,
    n_threads: int,
    rows: Rows,
    copies: Array,
    leaves: Indices,
) -> Array:
    """For each cluster, from its centre to its samples."""
    projection = Projection(
        -2 * centres.T,
        origin,
        np.full(len(origin), factor),
        np.float64,
        for_sparse=rows.is_sparse,
        bias=np.einsum("ij,ij->i", centres, centres),
    )
    ancestors, centre = sp.csr_array(is_member), Points(origin[None])
    totals, n_threads = np.zeros(len(centres)), thread_count(n_threads)
    for span, block in rows.blocks(2**20 // len(centres)):
        part, pairs = Rows(block), ancestors[leaves[span]]
        samples = np.repeat(np.arange(part.n_rows), np.diff(pairs.indptr))
        squares = projection.apply(part, n_threads)[samples, pairs.indices]
        squares += ((centre.search(part, 1, n_threads)[0][:, 0] * factor) ** 2)[samples]
        distances = np.sqrt(np.maximum(squares, 0)) * copies[span][samples]
        totals += np.bincount(pairs.indices, distances, len(centres))
    return totals


def judge_splits(
    squares: Array, shares: Array, partitions: list[Indices]
) -> tuple[list[float], list[float]]:
    """For each partition, what undoing its last split would cost, and Newman's modularity.

    Both come from the leaves' Gaussian overlaps, whichever linkage made the tree.
    """
    overlaps = np.exp(-np.minimum(_MODULARITY_SHARPNESS * squares, 200))
    links = overlaps / (overlaps @ shares)[:, None] * np.outer(shares, shares)
    links = (links + links.T) / 2
    excess = links - np.outer(links.sum(axis=1), links.sum(axis=1))
    costs, gains, before = [], [], np.full(len(shares), -1)
    for partition in partitions:  # each splits one cluster of the one before
        moved, before = np.flatnonzero(partition != before), partition
        is_first = partition[moved] == partition[moved[0]]
        some, others = moved[is_first], moved[~is_first]
        across, a, b = np.ix_(some, others), shares[some], shares[others]
        nearest = squares[across].min()
        overlap = a @ np.exp(np.maximum(nearest - squares[across], -200)) @ b / a.sum() / b.sum()
        costs.append(float(merge_costs(np.log(overlap) - nearest, a.sum(), b.sum())))
        gains.append(-2 * excess[across].sum())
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
