"""Truncated SVD and PCA as an estimator."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions

from .._checkpoints import kept
from .._columns import ColumnStatistics, column_statistics, unit_factor
from .._estimator import (
    AUTO,
    COUNT,
    SEED_AND_THREADS,
    SHARE,
    WHOLE,
    Derived,
    Model,
    Seed,
    all_or_nothing,
    at_most,
    draw_seed,
    read_only,
    require_fitted,
)
from .._groups import fingerprint
from .._input import (
    Array,
    Rows,
    Samples,
    Shape,
    as_rows,
    per_row,
    read_samples,
    read_training_samples,
    result_type,
)
from .._runtime import serial_blas, thread_count
from ..networks._projection import Projection
from ._krylov import Triplets
from ._streamed import scaled_matrix
from ._svd import DEFAULT_RESTARTS, DEFAULT_TOL, Solver, signs_of

_SCALE_POWERS = {"std": 1.0, "sqrt_std": 0.5, "inverse_sqrt_std": -0.5}


class LanczosSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """The leading singular vectors of ``(X - mean_) / scale_``: PCA, or truncated SVD.

    Centring and scaling happen inside the products, so sparse input stays sparse. Tensors are
    flattened. Results are float32 for float32 input, else float64.

    Parameters
    ----------
    n_components : int, optional
        By default 50, or the table's smaller side if that is less.
    center : "auto" or bool
        "auto" centres dense input, and not sparse.
    scale : {None, "std", "sqrt_std", "inverse_sqrt_std"}
        What each column is divided by: nothing, its standard deviation, or that to the power 1/2 or
        -1/2. The second paper prints the last and most likely means "sqrt_std". A constant column
        is not scaled.
    whiten : bool
        Divide each component by ``singular_values_ / sqrt(n_samples - 1)``, which gives centred
        data unit variance. A component whose singular value is zero, to rounding, gives zeros.
    tol, max_restarts : float, int
        As for `lanczos_svd`.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional

    Attributes
    ----------
    components_ : array of shape (n_components, n_elements)
        Orthonormal rows, each with its largest entry positive.
    singular_values_ : array
    explained_variance_, explained_variance_ratio_ : arrays
        The variance of the scaled training data along each component, and its share of the total.
    mean_, scale_ : float64 arrays of shape (n_elements,)
        Zeros without centring; ones without scaling.
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        "n_components": [COUNT, None],
        "center": [AUTO, "boolean"],
        "scale": [StrOptions(set(_SCALE_POWERS)), None],
        "whiten": ["boolean"],
        "tol": [SHARE],
        "max_restarts": [WHOLE],
    }
    sample_shape_: Shape

    def __init__(
        self,
        n_components: int | None = None,
        *,
        center: bool | str = "auto",
        scale: str | None = None,
        whiten: bool = False,
        tol: float = DEFAULT_TOL,
        max_restarts: int = DEFAULT_RESTARTS,
        random_state: Seed = None,
        n_threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.scale = scale
        self.whiten = whiten
        self.tol = tol
        self.max_restarts = max_restarts
        self.random_state = random_state
        self.n_threads = n_threads

    def fit(self, X: Samples, y: object = None) -> LanczosSVD:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        with all_or_nothing(self), serial_blas():
            rows, n_threads = read_training_samples(self, X), thread_count(self.n_threads)
            m, n = rows.n_rows, rows.n_columns
            reason = f"X has n_samples={m} and n_features={n}"
            k = at_most("n_components", self.n_components, 50, min(m, n), reason)
            statistics = column_statistics(rows, None, n_threads)
            centres = not rows.is_sparse if self.center == "auto" else self.center
            self.mean_ = statistics.mean if centres else np.zeros(n)
            self.scale_ = self._column_scales(statistics, m)
            self._unit = unit_factor(statistics.largest(self.mean_, 1 / self.scale_))

            matrix = scaled_matrix(rows, statistics, self.mean_, self._factor, m < n, n_threads)
            seed, dtype = draw_seed(self.random_state), result_type(rows.dtype)
            rng = np.random.default_rng(seed)
            solver = Solver(matrix, k, self.tol, self.max_restarts, rng, dtype, needs_left=m < n)
            problem = [self.mean_, self._factor, k, self.tol, seed, dtype.__name__]
            found = Triplets(
                **kept(
                    lambda: [problem, fingerprint(rows, n_threads)], lambda: vars(solver.solve())
                )
            )
            V = solver.left_vectors(found) if m < n else solver.right_vectors(found)
            V = V * signs_of(V)
            self.components_ = np.ascontiguousarray(V.T, dtype)
            self.singular_values_ = (found.values / self._unit).astype(dtype)
            self._explain_variance(rows, statistics, found.values, V)
            self._output_scale = np.ones(k)
            if self.whiten:
                is_zero = found.values <= max(m, n) * np.finfo(np.float64).eps * found.values[0]
                self._output_scale = found.values * ~is_zero / self._unit / np.sqrt(max(m - 1, 1))
            self._settle()
        return self

    def _settle(self) -> None:
        """`transform` keeps its own copy of these, which a change to them would not reach."""
        self._derived = Derived()
        for array in self.components_, self.mean_, self.scale_:
            read_only(array)

    @property
    def _factor(self) -> Array:
        return self._unit / self.scale_

    def _column_scales(self, statistics: ColumnStatistics, n_rows: int) -> Array:
        if self.scale is None:
            return np.ones_like(statistics.mean)
        deviations = np.sqrt(statistics.variance * n_rows / max(n_rows - 1, 1))
        return np.where(statistics.varies, deviations, 1) ** _SCALE_POWERS[self.scale]

    def _explain_variance(
        self, rows: Rows, statistics: ColumnStatistics, values: Array, V: Array
    ) -> None:
        m, factor = rows.n_rows, self._factor
        total = float(((np.sqrt(statistics.variance) * factor) ** 2).sum())
        variances = values**2 / m - (((statistics.mean - self.mean_) * factor) @ V) ** 2
        if values[0] ** 2 / m > 1e4 * total:  # not centred, and so far out that this cancels
            squares = partial(_squares_along, V, statistics.mean, factor, self.n_threads)
            variances = rows.total(squares) / m
        variances, dtype = np.maximum(variances, 0), self.components_.dtype
        self.explained_variance_ratio_ = (variances / (total or 1)).astype(dtype)
        self.explained_variance_ = variances * m / max(m - 1, 1) / self._unit / self._unit

    @per_row
    def transform(self, X: Samples) -> Array:
        """The coordinates of each sample along the components."""
        require_fitted(self)
        rows = read_samples(self, X)
        projection = self._derived.get(rows.is_sparse, lambda: self._projection(rows.is_sparse))
        return projection.apply(rows, thread_count(self.n_threads))

    def _projection(self, for_sparse: bool) -> Projection:
        scale = self._unit * np.where(self._output_scale > 0, self._output_scale, np.inf)
        matrix, dtype = self.components_.T / scale, self.components_.dtype
        return Projection(matrix, (self.mean_, self._factor), dtype, for_sparse=for_sparse)

    @per_row
    def inverse_transform(self, X: Samples) -> Array:
        """Dense samples in the input's shape and units, from their coordinates."""
        require_fitted(self)
        rows, k = as_rows(X), len(self.components_)
        if rows.sample_shape != (k,):
            raise ValueError(
                f"X must have {k} columns, one per component; got {rows.sample_shape}."
            )
        projection = self._derived.get("inverse", self._inverse_projection)
        return projection.apply(rows, thread_count(self.n_threads)).reshape(-1, *self.sample_shape_)

    def _inverse_projection(self) -> Projection:
        unit = unit_factor(float(self.singular_values_[0]))
        matrix, factor = self.components_ * self.scale_ / unit, self._output_scale * unit
        dtype = self.components_.dtype
        return Projection(matrix, (0 * factor, factor), dtype, bias=self.mean_)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _squares_along(
    axes: Array, mean: Array, factor: Array, n_threads: int | None, rows: Rows
) -> Array:
    centred = Projection(axes, (mean, factor), np.float64, for_sparse=rows.is_sparse)
    parts = (centred.apply(part, thread_count(n_threads)) for _, part in rows.parts())
    return np.sum([np.square(along).sum(axis=0) for along in parts], axis=0)
