"""A two-level clustering's tree, and the curves for choosing where to cut it."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.cluster import hierarchy

from ..maps import TwoLevelClustering
from ._canvas import AS_TYPED, Names, axes, cluster_names, find, palette


def dendrogram(model: object, names: Names = None, *, ax: Axes | None = None) -> Axes:
    """How the clusters merge, with each one's name and size. For a finer tree, `cut` first."""
    clustering = find(model, TwoLevelClustering)
    tree, k = clustering.linkage_matrix_, clustering.n_clusters_
    if k < 2:
        raise ValueError("A dendrogram needs at least two clusters. Cut the model at more.")
    texts, sizes = cluster_names(names, k), np.bincount(clustering.labels_)
    ax = axes(ax, (7, 1.5 + 0.22 * k))
    drawn = hierarchy.dendrogram(
        tree, k, "lastp", ax=ax, orientation="left", link_color_func=lambda _: "0.3"
    )
    labels, n_leaves = [], len(clustering.leaf_nodes_)
    for branch in drawn["leaves"]:
        while branch >= n_leaves:
            branch = int(tree[branch - n_leaves, 0])
        labels.append(clustering.node_labels_[clustering.leaf_nodes_[branch]])
    places = 5 + 10 * np.arange(k)
    ax.set_yticks(places, [f"{texts[i]} ({sizes[i]:,})" for i in labels], size=9, **AS_TYPED)
    ax.scatter(np.zeros(k), places, c=palette(k)[labels], zorder=3, clip_on=False)
    ax.tick_params(axis="y", pad=8)
    ax.set_xlabel("cost of the merge")
    ax.spines[["top", "left", "right"]].set_visible(False)
    return ax


def k_curve(model: object, *, ax: Axes | None = None) -> Axes:
    """The Davies-Bouldin index (lower is better) and the modularity (higher), with the chosen k."""
    clustering, ax = find(model, TwoLevelClustering), axes(ax)
    for side, curve, name, colour in (
        (ax, clustering.davies_bouldin_, "Davies-Bouldin index", "C0"),
        (ax.twinx(), clustering.modularity_, "modularity", "C1"),
    ):
        side.plot(list(curve), list(curve.values()), ".-", color=colour)
        side.set_ylabel(name, color=colour)
    ax.axvline(clustering.n_clusters_, color="0.4", linestyle=":")
    ax.set(xlabel="clusters", title=f"Cut at k = {clustering.n_clusters_}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
