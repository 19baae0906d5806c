"""Diffusion maps on a neighbour graph."""

from __future__ import annotations

import math
import warnings
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from .. import _core
from .._checkpoints import kept
from .._columns import column_statistics, quantile
from .._estimator import (
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SEED_AND_THREADS,
    Model,
    Seed,
    all_or_nothing,
    at_most,
    draw_seed,
    require_fitted,
)
from .._groups import distinct_rows, fingerprint, group_sums
from .._input import (
    Array,
    Indices,
    Rows,
    Samples,
    Shape,
    drawn_rows,
    is_dask,
    per_row,
    read_samples,
    read_training_samples,
    with_values,
)
from .._matrices import sparse_kernel
from .._runtime import require_memory, serial_blas, thread_count
from ._neighbours import CelledPoints, SparsePoints
from ._spectrum import leading_eigenpairs
from ._svd import lanczos_svd

_EXACT_UP_TO = 100_000  # distinct rows
# For n_landmarks="auto".
_LANDMARK_BYTES = 400 * 10**6
_FEWEST_LANDMARKS = 500
_MOST_LANDMARKS_OF_BLOCKS = 20_000  # they come to the client, and go to every worker


class DiffusionMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Coordinates in which Euclidean distance is the distance of a random walk on the data.

    Two rows are linked if either is among the other's nearest, with weight
    ``exp(-d² / (s_i s_j))``; no row is linked to itself. Equal rows become one node that weighs as
    much as all of them. Tensors are flattened.

    Parameters
    ----------
    n_components : int, optional
        By default 10, or fewer if there are too few distinct rows.
    n_neighbors : int, optional
        By default 15, or fewer likewise. They are exact up to 100,000 distinct rows, and for sparse
        input; beyond, about 99% of them are found.
    alpha : float from 0 to 1
        Density correction: each link is divided by its two ends' densities to this power. With a
        fixed bandwidth, 1 recovers the shape of the data whatever its density.
    t : float
        Steps of the walk: each coordinate is multiplied by its eigenvalue to this power.
    bandwidth : {"local", "fixed"} or float
        The s above: each row's distance to its ``n_neighbors // 2``-th neighbour; the median of
        those for all rows; or a distance in the input's units.
    n_landmarks : "auto" or int
        Fit on at most this many rows, drawn at random; `transform` places the others. "auto" is
        every row of an array in memory. From a file it takes as many as need about 400 MB, and from
        a Dask array no more than 20,000.
    tol : float
        Each eigenvector's residual, as a share of the spectral gap that the solver sees beyond it.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional

    Attributes
    ----------
    landmarks_ : array of ints, or None
        The rows that were fitted on, if not all. The attributes below describe those rows.
    embedding_ : float64 array of shape (n_samples, n_components)
        At ``t=0`` its columns are orthonormal under the walk's stationary distribution.
    eigenvalues_ : array
        Of one step of the walk, falling, without that of the constant vector.
    affinity_matrix_ : sparse array
        The links before ``alpha``, between distinct rows in order of first appearance.
    node_of_sample_ : array of ints
        Each training row's number in ``affinity_matrix_``.
    n_connected_components_ : int
        With c pieces, the first c - 1 coordinates have eigenvalue 1 and are constant on each piece.
        They follow the principal axes of the pieces' centres.
    neighbor_recall_ : float
        The share of true neighbours found, on a sample of rows; 1 where the search is exact.
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        "n_components": [COUNT, None],
        "n_neighbors": [COUNT, None],
        "alpha": [Interval(Real, 0, 1, closed="both")],
        "t": [NOT_NEGATIVE],
        "bandwidth": [StrOptions({"local", "fixed"}), POSITIVE],
        "n_landmarks": [AUTO, Interval(Integral, 2, None, closed="left")],
        "tol": [POSITIVE],
    }
    _not_portable = "landmarks_", "node_of_sample_", "_links", "_place_of_node"
    sample_shape_: Shape

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_neighbors: int | None = None,
        alpha: float = 0.5,
        t: float = 1,
        bandwidth: float | str = "local",
        n_landmarks: int | str = "auto",
        tol: float = 1e-4,
        random_state: Seed = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.alpha = alpha
        self.t = t
        self.bandwidth = bandwidth
        self.n_landmarks = n_landmarks
        self.tol = tol
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Samples, y: object = None) -> DiffusionMap:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        self._fit(X)
        if self.n_connected_components_ > 1:
            k = len(self.eigenvalues_)
            warnings.warn(
                f"The neighbour graph is in {self.n_connected_components_} pieces, so the first "
                f"{min(k, self.n_connected_components_ - 1)} of {k} coordinates only tell the "
                "pieces apart. Raise n_neighbors to join them.",
                stacklevel=2,
            )
        return self

    def _fit(self, X: Samples) -> DiffusionMap:
        with all_or_nothing(self), serial_blas():
            rows, n_threads = read_training_samples(self, X), thread_count(self.n_threads)
            column_statistics(rows, None, n_threads)  # for its checks
            rng = np.random.default_rng(draw_seed(self.random_state))
            rows = self._landmark_rows(rows, rng).for_many_passes(n_threads)
            firsts, self.node_of_sample_ = distinct_rows(rows, n_threads)
            n = len(firsts)
            if n < 2:
                raise ValueError(
                    f"A diffusion map needs two distinct rows; X (n_samples={rows.n_rows}) has one."
                )
            reason = f"X has {n} distinct rows"
            k = at_most("n_components", self.n_components, 10, n - 1, reason)
            self._n_neighbors = at_most("n_neighbors", self.n_neighbors, 15, n - 1, reason)
            require_memory(
                n * _bytes_per_node(rows, self._n_neighbors, k),
                f"A diffusion map of {n} rows",
                "Set n_landmarks, or use fewer columns (see LanczosSVD), neighbours or components.",
            )
            self._index = self._new_index(rows, firsts, rng, n_threads)
            self.neighbor_recall_ = self._index.recall

            # From here on, nodes are in the index's order, which keeps neighbours close in memory.
            self._place_of_node = np.empty(n, np.intp)
            self._place_of_node[self._index.order] = np.arange(n)
            places = self._place_of_node[self.node_of_sample_]
            self._links = self._link_neighbours(n_threads)
            vectors = self._walk(rows, places, k, rng, n_threads)
            self._t = self.t
            self.embedding_ = self._embedding(vectors, places, n_threads)
            self._sample_of_place = firsts[self._index.order]
        return self

    def fit_transform(self, X: Samples, y: object = None) -> Array:
        """Fit, and return every row's embedding."""
        self.fit(X)
        is_embedded = self.landmarks_ is None and not is_dask(X)
        return self.embedding_.copy() if is_embedded else self.transform(X)

    def _landmark_rows(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """The rows to fit on, in memory."""
        if not isinstance(self.n_landmarks, str):
            most = self.n_landmarks
        elif rows.is_streamed:
            node_bytes = _bytes_per_node(rows, self.n_neighbors or 15, self.n_components or 10)
            most = max(_FEWEST_LANDMARKS, _LANDMARK_BYTES // node_bytes)
            most = min(most, _MOST_LANDMARKS_OF_BLOCKS) if rows.is_in_blocks else most
        else:
            most = rows.n_rows
        self.landmarks_: Indices | None = None
        if most >= rows.n_rows and not rows.is_streamed:
            return rows
        n_kept = min(most, rows.n_rows)
        require_memory(
            0 if rows.is_sparse else 20 * n_kept * rows.n_columns,
            f"A diffusion map of {n_kept} landmarks",
            "Lower n_landmarks, or use fewer columns (see LanczosSVD).",
        )
        if n_kept == rows.n_rows:
            return rows.subset(np.arange(n_kept))
        self.landmarks_ = drawn_rows(rows.n_rows, None, n_kept, rng)
        return rows.subset(self.landmarks_)

    def _new_index(
        self, rows: Rows, firsts: Indices, rng: np.random.Generator, n_threads: int
    ) -> CelledPoints | SparsePoints:
        if rows.is_sparse:
            return SparsePoints(rows.copy_of(firsts))
        points = rows.in_place
        if points is None or len(firsts) < rows.n_rows:
            points = rows.copy_of(firsts)
        n, k = len(firsts), self._n_neighbors + 1
        index = CelledPoints(points, max(256, 8 * k, math.isqrt(n) // 2), k, rng, n_threads)
        if n > _EXACT_UP_TO:
            index.shorten_reach(k, rng, n_threads)
        return index

    def _link_neighbours(self, n_threads: int) -> sp.csr_array:
        k = self._n_neighbors
        index = self._index
        distances, ids = kept(
            lambda: [fingerprint(Rows(index.points), n_threads), index.factor, index.recall, k],
            lambda: index.search_own(k + 1, n_threads),
        )
        n = len(ids)
        # A row finds itself first, unless another is so near that its distance rounds to zero.
        for row in np.flatnonzero(ids[:, 0] != np.arange(n)):
            order = np.argsort(ids[row] != row, kind="stable")
            order = order if ids[row, order[0]] == row else np.roll(order, 1)
            distances[row], ids[row] = distances[row, order], ids[row, order]
        distances, ids = distances[:, 1:].copy(), ids[:, 1:].copy()

        self._widths = self._local_widths(distances)
        self._is_local = self.bandwidth == "local"
        if not self._is_local:
            self._widths[:] = (
                np.median(self._widths) if self.bandwidth == "fixed" else self.bandwidth
            )
        kernels = _core.kernels(np.float64)
        values, indices, starts = kernels.link_neighbours(distances, ids, self._widths, n_threads)
        starts = starts.astype(np.int32 if len(values) < 2**31 else np.int64)
        return sp.csr_array((values, indices, starts), shape=(n, n))

    def _local_widths(self, distances: Array) -> Array:
        return np.maximum(distances[:, max(0, self._n_neighbors // 2 - 1)], 1e-300)

    def _walk(
        self, rows: Rows, places: Indices, k: int, rng: np.random.Generator, n_threads: int
    ) -> Array:
        """Set the eigenvalues, and return the walk's right eigenvectors."""
        links, copies = self._links, np.bincount(places).astype(np.float64)
        kernels, graph = _core.kernels(np.float64), sparse_kernel(links, np.float64)
        self._pull, outflow, values = kernels.balance_links(graph, copies, self.alpha, n_threads)
        stationary = self._pull * outflow / (self._pull @ outflow)
        S = with_values(links, values)

        n_pieces, pieces = kernels.find_pieces(graph, self._n_neighbors)
        self.n_connected_components_ = n_pieces
        masses, n_flat = np.bincount(pieces, stationary), min(k, n_pieces - 1)
        self.eigenvalues_, vectors = np.ones(k), np.empty((len(pieces), k))
        if n_flat:
            sums, counts = group_sums(rows, pieces[places], n_pieces, None, n_threads)
            vectors[:, :n_flat] = _piece_coordinates(sums / counts, masses, n_flat, rng)[pieces]
        if k > n_flat:
            known = np.sqrt(stationary / masses[pieces])
            self.eigenvalues_[n_flat:], found = kept(
                lambda: [S.data, S.indices, S.indptr, k, self.tol, rng.bit_generator.state],
                lambda: leading_eigenpairs(S, pieces, known, k - n_flat, self.tol, rng, n_threads),
            )
            np.divide(found, np.sqrt(stationary)[:, None], out=vectors[:, n_flat:])
            # That division blows up the solver's error on outliers; their neighbours know better.
            faint = np.flatnonzero(stationary < 1e-4 * quantile(stationary, 0.5))
            if len(faint):
                sure = np.flatnonzero(np.abs(self.eigenvalues_) > 0.1)
                means = (links[faint] * self._pull) @ vectors / outflow[faint, None]
                vectors[np.ix_(faint, sure)] = means[:, sure] / self.eigenvalues_[sure]
        return vectors

    def _embedding(self, vectors: Array, places: Indices, n_threads: int) -> Array:
        """With each vector turned so that its largest entry is positive."""
        kernels, out = _core.kernels(np.float64), np.empty((len(places), vectors.shape[1]))
        box = column_statistics(Rows(vectors), None, n_threads)
        factors = np.where(box.highest < -box.lowest, -1, 1) * self._powers()
        scaling = np.stack([0 * factors, factors])
        kernels.copy_rows(kernels.Table(vectors), scaling, out, n_threads, chosen=places)
        return out

    def _powers(self) -> Array:
        """eigenvalue^t; a negative one keeps its sign under a t that is not whole."""
        sizes = np.abs(self.eigenvalues_) ** self._t
        return sizes if self._t % 2 == 0 else np.copysign(sizes, self.eigenvalues_)

    @per_row
    def transform(self, X: Samples) -> Array:
        """Embed rows by one step of the walk from each to its neighbours (Nyström's extension).

        As a row nears a training row, its result moves smoothly to that row's embedding.
        """
        require_fitted(self)
        rows, n_threads = read_samples(self, X), thread_count(self.n_threads)
        distances, ids = self._index.search(rows, self._n_neighbors + 1, n_threads)
        widths = (
            self._local_widths(distances) if self._is_local else np.full(len(ids), self._widths[0])
        )
        if not len(ids):
            return np.empty((0, len(self.eigenvalues_)))
        nodes = self._widths, self._pull, self._sample_of_place
        spectrum = np.ascontiguousarray(self.embedding_), np.ascontiguousarray(self.eigenvalues_)
        return _core.kernels(np.float64).step_from(
            distances, ids, widths, *nodes, *spectrum, n_threads
        )

    @property
    def affinity_matrix_(self) -> sp.csr_array:
        links = self._links[self._place_of_node][:, self._place_of_node]
        links.sort_indices()
        return links

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags


def _bytes_per_node(rows: Rows, n_neighbors: int, n_components: int) -> int:
    return 60 * n_neighbors + 16 * n_components + (0 if rows.is_sparse else 20 * rows.n_columns)


def _piece_coordinates(centres: Array, masses: Array, k: int, rng: np.random.Generator) -> Array:
    """k functions of the piece, orthonormal under its mass and orthogonal to the constant.

    Any such functions are eigenvectors. The leading principal axes of the pieces' centres keep even
    two coordinates informative.
    """
    roots = np.sqrt(masses)[:, None]
    spread = roots * (centres - masses @ centres)
    axes = lanczos_svd(spread, min(k, *spread.shape), n_threads=1)[0]
    rest = rng.standard_normal((len(masses), k - axes.shape[1]))
    return qr(np.hstack([roots, axes, rest]), mode="economic")[0][:, 1:] / roots
