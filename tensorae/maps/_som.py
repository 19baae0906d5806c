"""The batch self-organising map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions

from .. import _core
from .._archive import Tree
from .._checkpoints import Journal
from .._columns import ColumnStatistics, column_statistics
from .._estimator import (
    POSITIVE,
    SEED_AND_THREADS,
    WHOLE,
    Derived,
    Model,
    Seed,
    all_or_nothing,
    draw_seed,
    progress,
    read_only,
    require_fitted,
)
from .._groups import count_distinct, fingerprint
from .._input import (
    Array,
    Indices,
    Rows,
    Samples,
    Shape,
    is_dask,
    per_row,
    read_samples,
    read_training_samples,
    read_weights,
    real_array,
    refuse_non_finite,
)
from .._matrices import padded_copy
from .._runtime import require_memory, serial_blas, thread_count
from ..algebra import TensorMetric
from ..algebra._indexing import as_shape
from ._lattice import Lattice
from ._passes import BlockPasses, Passes
from ._start import default_shape, principal_plane, sampled_rows, spread_on_plane
from ._winners import Prototypes

# While the radius shrinks, partial_fit remembers this many rows a node, the new batch included.
_ROWS_PER_NODE = 5


class SelfOrganizingMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Kohonen's batch map: a lattice of prototypes in which neighbours are alike.

    Each epoch finds every sample's nearest prototype, exactly, and moves each prototype to the mean
    of the samples, weighted by a Gaussian of the lattice distance to their winners.

    Parameters
    ----------
    shape : (rows, columns), optional
        By default about ``5 sqrt(n)`` nodes for n distinct rows, with sides in the ratio of the
        data's two main axes.
    lattice : {"hexagonal", "rectangular"}
    toroidal : bool
        Join opposite edges. A hexagonal torus needs an even number of rows.
    n_epochs : int
    initial_radius, final_radius : float, optional
        The Gaussian's standard deviation in lattice steps; it shrinks geometrically. With s the
        root of the node count, it runs by default from s / 6 (s / 4 on a torus, or without the PCA
        start) to s / 31, but no lower than 0.63. A smaller final radius lowers the quantization
        error and raises the topographic one.
    init : {"pca", "sample"} or array of shape (n_nodes, I1, ..., IN)
    missing : {"error", "ignore"}
        "ignore" leaves NaN elements out of distances and means. A sample of nothing but NaN goes to
        the node nearest the data's mean.
    metric : TensorMetric, optional
        The distance, for dense samples without NaN; by default Euclidean. Prototypes stay in the
        input's units.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    prototypes_ : read-only float64 array of shape (n_nodes, I1, ..., IN)
        Node ``row * shape_[1] + column``, in the input's units.
    positions_ : array of shape (n_nodes, 2)
        Each node's (x, y); neighbours are 1 apart.
    shape_ : (rows, columns)
    labels_ : array of ints
        The winner of each sample of the last call to fit or partial_fit.
    hits_ : array of shape (n_nodes,)
        The number (or weight) of those samples that each node won.
    loss_curve_ : list of floats
        The quantization error at the start of each epoch.
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        "shape": [tuple, list, np.ndarray, None],
        "lattice": [StrOptions({"hexagonal", "rectangular"})],
        "toroidal": ["boolean"],
        "n_epochs": [WHOLE],
        "initial_radius": [POSITIVE, None],
        "final_radius": [POSITIVE, None],
        "init": [StrOptions({"pca", "sample"}), "array-like"],
        "missing": [StrOptions({"error", "ignore"})],
        "metric": [TensorMetric, None],
        "verbose": ["verbose"],
    }
    _not_portable = "labels_", "hits_", "loss_curve_", "init", "_memory"
    sample_shape_: Shape
    _lattice: Lattice
    _memory: tuple[Array, Array]  # each node's sum of samples, and their weight
    _n_epochs_done: int
    _lowest: Array
    _highest: Array
    labels_: Indices
    loss_curve_: list[float]

    def __init__(
        self,
        shape: tuple[int, int] | None = None,
        *,
        lattice: str = "hexagonal",
        toroidal: bool = False,
        n_epochs: int = 20,
        initial_radius: float | None = None,
        final_radius: float | None = None,
        init: str | ArrayLike = "pca",
        missing: str = "error",
        metric: TensorMetric | None = None,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.shape = shape
        self.lattice = lattice
        self.toroidal = toroidal
        self.n_epochs = n_epochs
        self.initial_radius = initial_radius
        self.final_radius = final_radius
        self.init = init
        self.missing = missing
        self.metric = metric
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> SelfOrganizingMap:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        return self._train(X, sample_weight, is_partial=False)

    def partial_fit(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> SelfOrganizingMap:
        """The next epoch of the schedule, on X.

        The first ``n_epochs`` calls shrink the radius; a batch of under five rows a node is topped
        up with the sums of those before it. Later calls, and calls after `fit`, keep the final
        radius and add to all that the nodes have seen since.
        """
        return self._train(X, sample_weight, is_partial=True)

    def fit_predict(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Indices:
        """Fit, and return each sample's node."""
        self.fit(X, sample_weight=sample_weight)
        return self.predict(X) if is_dask(X) else self.labels_.copy()

    def fit_transform(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit, and return each sample's place on the map."""
        self.fit(X, sample_weight=sample_weight)
        return self.transform(X) if is_dask(X) else self.positions_[self.labels_]

    def _train(
        self, X: Samples, sample_weight: ArrayLike | None, is_partial: bool
    ) -> SelfOrganizingMap:
        with all_or_nothing(self), serial_blas():
            is_new = not (is_partial and hasattr(self, "sample_shape_"))
            rows = read_training_samples(self, X) if is_new else read_samples(self, X)
            rows = rows if is_partial else rows.for_many_passes(self.n_threads)
            weights, allow_nan = read_weights(sample_weight, rows.n_rows), self.missing == "ignore"
            statistics = column_statistics(
                rows, weights, thread_count(self.n_threads), allow_nan=allow_nan
            )
            if is_new:
                self._start(rows, weights, statistics)
            self._lowest = np.minimum(self._lowest, statistics.lowest)
            self._highest = np.maximum(self._highest, statistics.highest)

            n_epochs = 1 if is_partial else self.n_epochs
            epochs = self._epochs(rows, weights, statistics.has_nan, n_epochs, is_partial)
            losses = list(progress(epochs, "map", n_epochs, self.verbose and not is_partial))
            self.loss_curve_ = self.loss_curve_ + losses
            self._set_labels(self.labels_, weights)
        return self

    def _set_labels(self, labels: Indices, weights: Array | None) -> None:
        self.labels_, self.hits_ = labels, np.bincount(labels, weights, self._lattice.n_nodes)

    def _start(self, rows: Rows, weights: Array | None, statistics: ColumnStatistics) -> None:
        n_threads, mean = thread_count(self.n_threads), statistics.mean
        if np.isnan(mean).any():
            raise ValueError(f"Element {np.isnan(mean).argmax()} is NaN in every sample. Drop it.")
        if self.metric is not None and self.metric.shape != rows.sample_shape:
            raise ValueError(
                f"The metric is for shape {self.metric.shape}, but X has samples of shape "
                f"{rows.sample_shape}."
            )
        if self.metric is not None and self.missing == "ignore":
            raise ValueError("A metric couples elements, so it cannot ignore missing ones.")
        self._metric, self._mean = self.metric, mean
        self._lowest, self._highest = statistics.lowest, statistics.highest

        rng = np.random.default_rng(draw_seed(self.random_state))
        init = self.init if isinstance(self.init, str) else "given"
        if self.shape is None and init == "given":
            raise ValueError("An array for init needs the map's shape too.")
        if self.shape is None or init == "pca":
            plane = principal_plane(rows, weights, mean, rng, n_threads)
        is_hexagonal = self.lattice == "hexagonal"
        if self.shape is None:
            n_distinct = count_distinct(rows, weights, n_threads)
            self.shape_: Shape = default_shape(n_distinct, plane, is_hexagonal and self.toroidal)
        else:
            self.shape_ = as_shape(self.shape)
        if len(self.shape_) != 2:
            raise ValueError(f"shape must be (rows, columns); got {self.shape!r}.")
        self._lattice = Lattice(self.shape_[0], self.shape_[1], is_hexagonal, self.toroidal)
        n_nodes = self._lattice.n_nodes
        require_memory(
            64 * n_nodes * (rows.n_columns + 16),
            f"A map of {n_nodes} nodes of {rows.n_columns} elements",
            "Use a smaller shape, or fewer columns (see LanczosSVD).",
        )
        self.positions_ = self._lattice.positions()

        if init == "pca":
            self._set_prototypes(spread_on_plane(self._lattice, plane, statistics))
        elif init == "sample":
            self._set_prototypes(sampled_rows(rows, weights, mean, n_nodes, rng))
        else:
            self._set_prototypes(self._given_prototypes())
        self._memory = np.zeros((n_nodes, 1)), np.zeros((n_nodes, 1))
        self._n_epochs_done, self._n_rows_remembered, self.loss_curve_ = 0, 0, []

    def _given_prototypes(self) -> Array:
        given, n_nodes, shape = (
            real_array(self.init, "init"),
            self._lattice.n_nodes,
            self.sample_shape_,
        )
        if given.shape not in ((n_nodes, *shape), (*self.shape_, *shape)):
            raise ValueError(f"init must have shape {(n_nodes, *shape)}; got {given.shape}.")
        given = given.astype(np.float64, order="C").reshape(n_nodes, -1)
        refuse_non_finite(Rows(given), "init")
        return given

    def _set_prototypes(self, flat: Array) -> None:
        self._prototypes, self._derived = np.ascontiguousarray(flat), Derived()

    def _radius(self) -> float:
        side = math.sqrt(self._lattice.n_nodes)
        final = self.final_radius or min(max(0.63, side / 31), self.initial_radius or np.inf)
        # A map laid on the principal plane starts in order, unless its edges must meet.
        is_ordered = isinstance(self.init, str) and self.init == "pca" and not self.toroidal
        initial = self.initial_radius or max(final, side / (6 if is_ordered else 4))
        done = min(1, self._n_epochs_done / (self.n_epochs - 1)) if self.n_epochs > 1 else 1
        return float(initial * (final / initial) ** done)

    def _epochs(
        self, rows: Rows, weights: Array | None, has_nan: bool, n_epochs: int, is_partial: bool
    ) -> Iterator[float]:
        """Run the epochs, yielding each one's quantization error, and then label the rows."""
        passes = (BlockPasses if rows.is_in_blocks else Passes)(self, rows, has_nan, n_epochs + 1)
        epoch = partial(self._epoch, passes, self._lattice.squared_gaps(), weights, is_partial)
        if is_partial:
            yield epoch()
        else:
            journal = Journal(lambda: self._inputs(rows, weights), self._state, self._restore)
            yield from (journal.step(epoch) for _ in range(n_epochs))
            journal.write()
        self.labels_ = passes.labels()

    def _epoch(
        self,
        passes: Passes | BlockPasses,
        gaps: tuple[Array, Array],
        weights: Array | None,
        is_partial: bool,
    ) -> float:
        rows, (padded_sums, masses, distance) = passes.rows, passes.tally(weights)
        sums = padded_sums[:, : rows.n_columns]
        if is_partial:
            share = self._share_remembered(rows.n_rows)
            sums += share * self._memory[0]
            masses = masses + share * self._memory[1]
        else:
            self._n_rows_remembered = rows.n_rows
        self._memory = sums, masses

        kernels, moved = _core.kernels(np.float64), np.empty(self._prototypes.shape)
        kernels.move_prototypes(
            *gaps,
            max(self._radius(), 1e-9),
            padded_sums,
            masses.repeat(kernels.padded(1), 1) if masses.shape[1] == 1 else padded_copy(masses),
            self._lowest,
            self._highest,
            self._prototypes,
            moved,
            thread_count(self.n_threads),
        )
        self._set_prototypes(moved)
        self._n_epochs_done += 1
        return float(distance / (rows.n_rows if weights is None else weights.sum()))

    def _inputs(self, rows: Rows, weights: Array | None) -> Tree:
        """All that the epochs of a fit depend on."""
        schedule = self._lattice, self._metric, self.n_epochs, self._radius(), self.final_radius
        data = fingerprint(rows, thread_count(self.n_threads))
        return [repr(schedule), self._prototypes, data, weights]

    def _state(self) -> Tree:
        return [self._prototypes, *self._memory, self._n_epochs_done, self._n_rows_remembered]

    def _restore(self, state: Tree) -> None:
        prototypes, sums, masses, self._n_epochs_done, self._n_rows_remembered = state
        self._memory = sums, masses
        self._set_prototypes(prototypes)

    def _share_remembered(self, n_rows: int) -> float:
        """Of the earlier sums, beside those of that many new rows, which are counted in."""
        n_kept = self._n_rows_remembered
        if self._n_epochs_done < self.n_epochs:  # old winners are those of a map that has moved on
            n_kept = min(n_kept, max(0, _ROWS_PER_NODE * self._lattice.n_nodes - n_rows))
        share = n_kept / max(1, self._n_rows_remembered)
        self._n_rows_remembered = n_kept + n_rows
        return share

    # ---- Finding winners ----

    def _queries(self, rows: Rows) -> Rows:
        """The rows in the space where distance is Euclidean."""
        if self._metric is None:
            return rows
        if rows.is_sparse:
            raise ValueError("A metric needs dense samples: it would fill in a sparse one.")
        require_memory(
            8 * rows.n_rows * rows.n_columns, "X, mapped by the metric,", "Pass it in parts."
        )
        out, n_threads = np.empty((rows.n_rows, rows.n_columns)), thread_count(self.n_threads)
        return Rows(self._metric._embed(rows.data, self._mean[None], out, {"X": rows}, n_threads))

    def _searchable(self) -> Prototypes:
        return self._derived.get(
            "prototypes", lambda: Prototypes(self._queries(Rows(self._prototypes)).data)
        )

    def _nearest(
        self, queries: Rows, k: int, allow_nan: bool, measures: bool = True
    ) -> tuple[Array, Indices]:
        prototypes = self._searchable()
        distances, ids = prototypes.search(
            queries, k, thread_count(self.n_threads), allow_nan, measures
        )
        # For a row of nothing but NaN all nodes tie, so that they are measured in any case.
        if allow_nan and len(ties := np.flatnonzero((ids[:, 0] == 0) & (distances[:, -1] == 0))):
            is_blank = np.isnan(queries.dense_copy(ties)).all(axis=1)
            ids[ties[is_blank]] = prototypes.exhaustive.search(Rows(self._mean[None]), k, 1)[1]
        return distances, ids

    def _search(self, X: Samples, k: int = 1, measures: bool = True) -> tuple[Array, Indices]:
        require_fitted(self)
        queries = self._queries(read_samples(self, X))
        k = min(k, len(self._prototypes))
        return self._nearest(queries, k, self.missing == "ignore", measures)

    # ---- Using the map ----

    @per_row
    def predict(self, X: Samples) -> Indices:
        """Each sample's nearest node."""
        return self._search(X, measures=False)[1][:, 0]

    @per_row
    def transform(self, X: Samples) -> Array:
        """The (x, y) of each sample's nearest node."""
        winners = self.predict(X)
        return self.positions_[winners]

    @per_row
    def score_samples(self, X: Samples) -> Array:
        """Minus each sample's distance to its nearest prototype: the lower, the odder."""
        return -self._search(X)[0][:, 0]

    def quantization_error(self, X: Samples, sample_weight: ArrayLike | None = None) -> float:
        """The mean distance from a sample to its nearest prototype, in the input's units."""
        return -_mean(self.score_samples(X), sample_weight)

    def topographic_error(self, X: Samples, sample_weight: ArrayLike | None = None) -> float:
        """The share of samples whose two nearest nodes are not neighbours (of 6, or of 8)."""
        return _mean(self._are_apart(X), sample_weight)

    @per_row
    def _are_apart(self, X: Samples) -> Array:
        ids = self._search(X, 2, measures=False)[1]
        return ~self._lattice.are_adjacent(ids[:, 0], ids[:, -1])

    def score(self, X: Samples, y: object = None) -> float:
        """Minus the quantization error, for model selection. y is ignored."""
        return -self.quantization_error(X)

    def hits(self, X: Samples) -> Indices:
        """How many of the samples each node wins, in the map's shape."""
        winners = np.asarray(self.predict(X))
        return np.bincount(winners, minlength=self._lattice.n_nodes).reshape(self.shape_)

    def umatrix(self) -> Array:
        """Each prototype's mean distance to those it shares a side with, in the map's shape."""
        require_fitted(self)
        points, n_nodes = self._searchable().points, self._lattice.n_nodes
        some, others = self._lattice.touching_pairs()
        sides = points.take(some, axis=0)
        sides -= points.take(others, axis=0)
        gaps, ends = np.tile(np.sqrt(np.vecdot(sides, sides)), 2), np.concatenate([some, others])
        counts = np.maximum(np.bincount(ends, minlength=n_nodes), 1)
        return (np.bincount(ends, gaps, n_nodes) / counts).reshape(self.shape_)

    @per_row
    def impute(self, X: Samples) -> Array:
        """A float64 copy of dense X, each NaN filled from its sample's nearest prototype."""
        require_fitted(self)
        rows = read_samples(self, X)
        if rows.is_sparse or self._metric is not None:
            raise ValueError("impute needs dense samples, and a map without a metric.")
        winners = self._nearest(rows, 1, allow_nan=True, measures=False)[1][:, 0]
        kernels, filled = _core.kernels(np.float64), np.empty((rows.n_rows, rows.n_columns))
        for span, block in rows.blocks(rows.rows_per_call):
            own = winners[span], filled[span], thread_count(self.n_threads)
            kernels.fill_gaps(kernels.Table(block), self._prototypes, *own)
        return filled.reshape(rows.data.shape)

    @property
    def prototypes_(self) -> Array:
        return read_only(self._prototypes.reshape(-1, *self.sample_shape_))

    @property
    def _n_features_out(self) -> int:
        return self.positions_.shape[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.missing == "ignore"
        return tags


def _mean(values: ArrayLike, sample_weight: ArrayLike | None) -> float:
    values = np.asarray(values)
    return float(np.average(values, weights=read_weights(sample_weight, len(values))))
