"""A map, then a hierarchy of its nodes (steps 5 and 6 of the second paper's Algorithm 1)."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from .._columns import column_statistics, quantile, unit_factor
from .._estimator import (
    AUTO,
    COUNT,
    SEED_AND_THREADS,
    Composite,
    Seed,
    all_or_nothing,
    draw_seed,
    new_part,
    require_fitted,
)
from .._groups import distinct_rows, group_sums
from .._input import (
    Array,
    Indices,
    Rows,
    Samples,
    Shape,
    drawn_rows,
    is_dask,
    per_row,
    portable,
    read_samples,
    read_training_samples,
)
from .._runtime import require_memory, serial_blas, thread_count
from ..features._neighbours import Points
from ._linkage import Cuts, agglomerate, squared_distances
from ._som import SelfOrganizingMap
from ._validity import davies_bouldin, gap_or_modularity, judge_splits

# The square of the density linkage's Gaussian width, in mean squared quantization errors.
_WIDTH = 10.0
_LONGEST_SIDE = 22
_OUTLIER_SHARE = 0.02
_MOST_TRAINING_ROWS = 16_000  # over 30 a node: more would hardly move the map


class TwoLevelClustering(ClusterMixin, Composite):
    """Clusters the nodes of a self-organising map; each sample joins its node's cluster.

    Nodes that win no sample stay out of the hierarchy, and take the label of the nearest that does.

    Parameters
    ----------
    n_clusters : "auto" or int
    som : SelfOrganizingMap, optional
        It is cloned. The default is square, with about ``5 sqrt(n)`` nodes for n distinct rows (at
        most 22 x 22, unless ``n_clusters`` needs more), and ends at a small radius. It learns
        from at most 16,000 of the rows, and then labels all.
    linkage : {"density", "ward", "average", "single"}
        "density" sees each node as a Gaussian about the mean of its samples, and joins the clusters
        that overlap most. It follows rings and chains, yet parts groups that touch. The others work
        on the prototypes' distances.
    weighted : bool
        A node counts as often as it wins; otherwise once. For "density" and the default map, the
        copies of one row count for at most a twentieth of the distinct rows.
    selection : {"gap", "davies_bouldin"}
        The rule for ``n_clusters="auto"``. "gap" takes the cut whose clusters lie clearly further
        apart than any parts of them; if there is none, it goes by modularity. "davies_bouldin" is
        the paper's rule, the index's minimum, which tends to a large k.
    max_clusters : int
        The end of that range, and of the curves.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    labels_ : array of ints
        Cluster 0 is the largest.
    n_clusters_ : int
    node_labels_ : array of shape (n_nodes,)
    som_ : SelfOrganizingMap
    davies_bouldin_, modularity_ : dicts
        From each k to the index over the training samples, and to the modularity of that cut.
    linkage_matrix_ : array
        The hierarchy in SciPy's form. Its leaves are the nodes ``leaf_nodes_``.
    leaf_nodes_ : array of ints
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        "n_clusters": [AUTO, COUNT],
        "som": [SelfOrganizingMap, None],
        "linkage": [StrOptions({"density", "ward", "average", "single"})],
        "weighted": ["boolean"],
        "selection": [StrOptions({"gap", "davies_bouldin"})],
        "max_clusters": [Interval(COUNT.type, 2, None, closed="left")],
        "verbose": ["verbose"],
    }
    _not_portable = ("labels_",)
    sample_shape_: Shape

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        som: SelfOrganizingMap | None = None,
        linkage: str = "density",
        weighted: bool = True,
        selection: str = "gap",
        max_clusters: int = 60,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.som = som
        self.linkage = linkage
        self.weighted = weighted
        self.selection = selection
        self.max_clusters = max_clusters
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    def fit(self, X: Samples, y: object = None) -> TwoLevelClustering:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        with all_or_nothing(self), serial_blas():
            rows, n_threads = read_training_samples(self, X), thread_count(self.n_threads)
            rows = rows.for_many_passes(self.n_threads)
            firsts, groups = distinct_rows(rows, n_threads)
            if self._least_clusters > len(firsts):
                raise ValueError(
                    f"n_clusters={self.n_clusters} is too large: X (n_samples={rows.n_rows}) has "
                    f"{len(firsts)} distinct rows."
                )
            copies = np.bincount(groups).astype(np.float64)
            damped = np.minimum(copies, max(1, len(firsts) / 20))
            distinct = rows.selected(firsts)
            if self.som is None or rows.is_sparse:  # the map may miss a NaN; we could not impute it
                column_statistics(rows, None, n_threads)  # for its checks
            if self.som is None:
                self.som_ = self._default_map(distinct, damped)
            else:
                self.som_ = self._new_map(self.som).fit(rows)
            som = portable(self.som_) if rows.is_streamed else self.som_
            errors, winners = (found[:, 0] for found in distinct.gather(som._search))
            self.som_._set_labels(winners[groups], None)
            if self.som_.missing == "ignore" and not rows.is_sparse:
                distinct = distinct.mapped(som.impute)
            self._grow_tree(distinct, winners, errors, copies, damped)
            self._cut(self.n_clusters)
        return self

    @property
    def _least_clusters(self) -> int:
        return 1 if isinstance(self.n_clusters, str) else self.n_clusters

    def _new_map(self, som: SelfOrganizingMap) -> SelfOrganizingMap:
        return new_part(som, draw_seed(self.random_state), self.n_threads, self.verbose)

    def _default_map(self, distinct: Rows, weights: Array) -> SelfOrganizingMap:
        n, k = len(weights), self._least_clusters
        if n > (most := max(_MOST_TRAINING_ROWS, 40 * k)):
            some = drawn_rows(n, None, most, np.random.default_rng(0))
            distinct, weights = distinct.selected(some), weights[some]
        side = min(int(math.sqrt(5 * math.sqrt(n))) + 2, _LONGEST_SIDE)
        side = min(max(side, math.ceil(math.sqrt(4 * k))), math.ceil(math.sqrt(n)) + 1)
        som = SelfOrganizingMap((side, side), n_epochs=10, final_radius=0.4)
        som = self._new_map(som).fit(distinct, sample_weight=weights)
        if np.count_nonzero(som.hits_) < k:  # so few rows that they share nodes: make them nodes
            som = SelfOrganizingMap((1, min(n, 4 * k)), n_epochs=0, init="sample")
            som = self._new_map(som).fit(distinct)
        return som

    def _grow_tree(
        self, rows: Rows, winners: Indices, errors: Array, copies: Array, damped: Array
    ) -> None:
        som, n_threads = self.som_, thread_count(self.n_threads)
        self.leaf_nodes_ = np.flatnonzero(np.bincount(winners))
        n = len(self.leaf_nodes_)
        require_memory(56 * n * n, f"A hierarchy of {n} nodes", "Use a smaller map.")
        prototypes = som._searchable()
        if som._metric is not None:
            rows = rows.mapped(partial(_queries, portable(som)))
        points = prototypes.points[self.leaf_nodes_]
        self._leaf_of_node = Points(points).nearest(Rows(prototypes.points), n_threads)
        self._leaf_of_node[self.leaf_nodes_] = np.arange(n)
        leaves = self._leaf_of_node[winners]

        sums, hits = group_sums(rows, leaves, n, copies, n_threads)
        means, limit = sums / hits, 3 * quantile(errors, 1 - _OUTLIER_SHARE)
        if errors.max() > limit > 0:  # an outlier must not drag its node's other rows away
            pulls = copies * np.maximum(limit / np.maximum(errors, limit), 1e-50) ** 2
            means = np.divide(*group_sums(rows, leaves, n, pulls, n_threads))
        # Rounding must not make a constant column, such as a time stamp, seem to vary.
        box = column_statistics(rows, None, n_threads)
        squares = _in_widths(
            means.clip(box.lowest, box.highest), np.minimum(errors, limit), n_threads
        )
        masses = np.bincount(leaves, damped) if self.weighted else np.ones(n)
        if self.linkage == "density":
            tree = agglomerate(squares, masses, "density", n_threads)
        else:
            unit = unit_factor(float(np.ptp(points, axis=0).max()))
            weights = hits[:, 0] if self.weighted else masses
            tree = agglomerate(
                squared_distances(points, unit, n_threads), weights, self.linkage, n_threads
            )
            tree[:, 2] /= unit
        self.linkage_matrix_ = tree

        cuts = Cuts(tree, max(self.max_clusters, self._least_clusters))
        self.davies_bouldin_: dict[int, float] = {}
        self.modularity_: dict[int, float] = {}
        self._split_costs: list[float] = []
        if cuts.n_splits:
            centroids = (cuts.sums(sums) / cuts.sums(hits)).clip(box.lowest, box.highest)
            indices = davies_bouldin(rows, copies, leaves, cuts, centroids, n_threads)
            self._split_costs, values = judge_splits(squares, masses / masses.sum(), cuts)
            self.davies_bouldin_ = dict(enumerate(indices, 2))
            self.modularity_ = dict(enumerate(values, 2))

    def _choose(self) -> int:
        curve = self.modularity_ if self.selection == "gap" else self.davies_bouldin_
        curve = {k: value for k, value in curve.items() if k <= self.max_clusters}
        if not curve:
            return 1
        if self.selection == "gap":
            return gap_or_modularity(self._split_costs, curve, self._first_real_cut(max(curve)))
        return min(curve, key=curve.__getitem__)

    def _first_real_cut(self, most: int) -> int:
        """The fewest clusters that do more than set outliers apart, whose gap hides any other."""
        hits = self.som_.hits_[self.leaf_nodes_]
        outliers, cuts = _OUTLIER_SHARE * hits.sum(), Cuts(self.linkage_matrix_, most)
        for k in range(2, cuts.n_splits + 2):
            if hits.sum() - np.bincount(cuts.partition(k), hits).max() > outliers:
                return k
        return 2

    def _cut(self, n_clusters: int | str) -> None:
        k = self._choose() if isinstance(n_clusters, str) else int(n_clusters)
        if k > len(self.leaf_nodes_):
            raise ValueError(
                f"n_clusters={k} is too large: {len(self.leaf_nodes_)} nodes of the map win "
                "samples. Ask for fewer clusters, or fit a larger map."
            )
        of_leaf = Cuts(self.linkage_matrix_, k).partition(k)
        sizes = np.bincount(of_leaf, self.som_.hits_[self.leaf_nodes_])
        ranks = np.argsort(np.argsort(-sizes, kind="stable"))
        self.n_clusters_, self.node_labels_ = k, ranks[of_leaf][self._leaf_of_node]
        self.labels_ = self.node_labels_.take(self.som_.labels_, mode="clip")

    def cut(self, n_clusters: int | str) -> TwoLevelClustering:
        """A copy of this model, cut at another number of clusters. It shares the fitted map."""
        require_fitted(self)
        other = copy.copy(self)
        other.n_clusters = n_clusters
        other._validate_params()
        other._cut(n_clusters)
        return other

    def fit_predict(self, X: Samples, y: object = None) -> Indices:
        """Fit, and return each sample's cluster."""
        self.fit(X)
        return self.predict(X) if is_dask(X) else self.labels_.copy()

    @per_row
    def predict(self, X: Samples) -> Indices:
        """The cluster of each sample's nearest node."""
        require_fitted(self)
        return self.node_labels_[self.som_.predict(read_samples(self, X))]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = getattr(self.som, "missing", None) == "ignore"
        return tags


def _queries(som: SelfOrganizingMap, rows: Rows) -> Array:
    return som._queries(rows).data


def _in_widths(means: Array, errors: Array, n_threads: int) -> Array:
    """The squared distances between the nodes' means, in units of their Gaussians' width."""
    unit = unit_factor(float(np.ptp(means, axis=0).max()))
    squares = squared_distances(means, unit, n_threads)
    # Where most nodes hold one row the errors vanish; the spacing of the nodes then sets the width.
    np.fill_diagonal(squares, squares.max())
    spacing = float(quantile(squares.min(axis=1), 0.5))
    np.fill_diagonal(squares, 0)
    return squares / (_WIDTH * max(float(np.mean((errors * unit) ** 2)), spacing / 6, 1e-200))
