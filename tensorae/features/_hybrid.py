"""The second paper's features: SVD, diffusion map and denoising auto-encoder, side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import HasMethods, StrOptions
from sklearn.utils.validation import _check_feature_names_in

from .._columns import column_statistics
from .._estimator import (
    COUNT,
    SEED_AND_THREADS,
    Composite,
    Seed,
    all_or_nothing,
    draw_seed,
    new_part,
    require_fitted,
)
from .._groups import distinct_rows
from .._input import (
    Array,
    Indices,
    Rows,
    Samples,
    Shape,
    drawn_rows,
    per_row,
    read_samples,
    read_training_samples,
    refuse_non_finite,
    result_type,
    spans,
    with_values,
)
from .._runtime import require_memory, serial_blas, thread_count
from ..networks import TensorAutoencoder
from ._diffusion import DiffusionMap
from ._lanczos_svd import LanczosSVD
from ._outliers import Ball
from ._weighting import TfIdf, are_empty, refuse_negative, sparse_table, usual_weighting

BLOCKS = "svd", "diffusion", "autoencoder"

_PART = [HasMethods(["fit", "transform"]), StrOptions({"drop"}), None]
_AUTOENCODER_ROWS = 30_000  # seen in each stage of training; more made no better clusters
_NOTHING_LEFT = 1e-5  # of a unit row: what the components keep of it is rounding
_ROWS_PER_STEP = 2**15


class HybridFeatures(TransformerMixin, Composite):
    """Three views of each sample, balanced and joined (steps 1 to 4 of Algorithm 1).

    The normalised table goes through the SVD. The diffusion map and the auto-encoder read its
    scores, and the three results are concatenated. A row that is repeated c times counts
    ``1 + log2(c)`` times for the SVD and once for the rest. In a table of counts, an empty row
    takes no part in the fit, and its features are the mean.

    Parameters
    ----------
    svd, diffusion, autoencoder : transformer, "drop" or None
        Each is cloned, and gets this estimator's seed and threads where it has none. The defaults
        are 50 components; 38 coordinates at ``t=8``; and a 128-32 stack under 30% masking.
    normalization : {"auto", "tfidf", "std", None}
        "tfidf" is ``(1 + ln count) idf`` in unit rows; "std" divides each column by its standard
        deviation. "auto" takes "tfidf" for tables of counts, "std" for tables whose columns differ
        tenfold in range, and nothing for the rest.
    chain : bool
        If false, or without an SVD, the other two blocks read the normalised table itself.
    unit_rows : bool
        Scale each row of the diffusion block to unit length, and under "tfidf" those of the SVD's.
        With block weights, also pull each block's far rows in, so that none outweighs the rest.
    block_weights : three floats or None
        Each block is centred, scaled to unit total variance, and multiplied by its weight. None
        joins the blocks as they come.
    max_samples : int or None
        The diffusion map and the auto-encoder learn from a random sample of at most this many
        distinct rows, so that the time grows in line with the table.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    svd_, diffusion_, autoencoder_ : the fitted parts, or None
        The default diffusion map is left out if there is only one distinct row.
    normalization_ : "tfidf", "std" or None
    blocks_ : dict
        Each block's slice of the output's columns.
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        **dict.fromkeys(BLOCKS, _PART),
        "normalization": [StrOptions({"auto", "tfidf", "std"}), None],
        "chain": ["boolean"],
        "unit_rows": ["boolean"],
        "block_weights": [tuple, list, np.ndarray, None],
        "max_samples": [COUNT, None],
        "verbose": ["verbose"],
    }
    sample_shape_: Shape
    svd_: Any
    diffusion_: Any
    autoencoder_: Any

    def __init__(
        self,
        svd: BaseEstimator | str | None = None,
        diffusion: BaseEstimator | str | None = None,
        autoencoder: BaseEstimator | str | None = None,
        *,
        normalization: str | None = "auto",
        chain: bool = True,
        unit_rows: bool = True,
        block_weights: Sequence[float] | None = (1.0, 2.0, 1.0),
        max_samples: int | None = 16_000,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.svd = svd
        self.diffusion = diffusion
        self.autoencoder = autoencoder
        self.normalization = normalization
        self.chain = chain
        self.unit_rows = unit_rows
        self.block_weights = block_weights
        self.max_samples = max_samples
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(self, X: Samples, y: object = None) -> HybridFeatures:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        self._fit(X)
        return self

    def fit_transform(self, X: Samples, y: object = None) -> Array:
        """Fit, and return X's features."""
        rows, firsts, groups, learned, features = self._fit(X)
        if rows.is_streamed:
            return self.transform(X)
        if len(learned) == rows.n_rows:
            return features()
        distinct = np.empty((len(firsts), len(self._means)), np.float32)
        distinct[learned] = features()
        rest = np.setdiff1d(np.arange(len(firsts)), learned, assume_unique=True)
        for span in spans(len(rest), rows.block_rows(_ROWS_PER_STEP)):
            distinct[rest[span]] = self._features(rows.selected(firsts[rest[span]]))
        return distinct if len(firsts) == rows.n_rows else distinct[groups]

    def _fit(self, X: Samples) -> tuple[Rows, Indices, Indices, Indices, Callable[[], Array]]:
        """The rows, `distinct_rows` of them, those of these that all parts saw, their features."""
        with all_or_nothing(self), serial_blas():
            weights, n_threads = self._checked_weights(), thread_count(self.n_threads)
            rows, seed = read_training_samples(self, X), draw_seed(self.random_state)
            self._unit_rows, self._is_chained = self.unit_rows, self.chain and self.svd != "drop"
            firsts, groups = distinct_rows(rows, n_threads)
            counted = np.repeat(firsts, 1 + np.log2(np.bincount(groups)).astype(np.intp))
            self.svd_ = self.diffusion_ = self.autoencoder_ = None
            self._fit_svd(self._fit_normalization(rows, counted), seed)

            learned = np.flatnonzero(~self._is_empty(rows)[firsts])
            if self.max_samples and len(learned) > self.max_samples:
                rng = np.random.default_rng(seed)
                learned = learned[drawn_rows(len(learned), None, self.max_samples, rng)]
            table = rows.selected(firsts[learned]).mapped(self._normalized)
            table = table if self._is_chained else table.in_memory()
            scores, is_blank = table.gather(self._scores)
            source = scores if self._is_chained else table.data
            blocks = [scores, self._fit_diffusion(source, seed), self._fit_network(source, seed)]
            self._fit_balance(blocks, weights)
            return rows, firsts, groups, learned, partial(self._joined, blocks, is_blank)

    def _checked_weights(self) -> Array | None:
        if all(getattr(self, name) == "drop" for name in BLOCKS):
            raise ValueError("svd, diffusion and autoencoder are all 'drop'. Keep at least one.")
        if self.block_weights is None:
            return None
        weights = np.asarray(self.block_weights, dtype=np.float64)
        if weights.shape != (3,) or not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(
                f"block_weights must be three numbers, none negative; got {self.block_weights!r}."
            )
        return weights

    def _fit_normalization(self, rows: Rows, counted: Indices) -> Rows:
        """Learn it from those rows, and return them normalised."""
        subset = rows.selected(counted)
        try:
            statistics = column_statistics(subset, None, thread_count(self.n_threads))
        except ValueError:
            refuse_non_finite(rows)  # to name the sample as the user numbers it
            raise
        kind = self.normalization
        self.normalization_ = usual_weighting(subset, statistics) if kind == "auto" else kind
        self._tfidf: Any = None
        self._factors: Any = None
        if self.normalization_ == "tfidf":
            if not statistics.density.any():
                raise ValueError("X has only empty rows, so there is nothing to learn from.")
            if statistics.lowest.min() < 0:
                rows.total(_refuse_negative)
            subset = subset.mapped(sparse_table)
            subset = subset.selected(np.flatnonzero(~are_empty(subset)))
            self._tfidf = TfIdf.learn(subset)
        elif self.normalization_ == "std":
            self._factors = np.where(statistics.varies, statistics.variance, np.inf) ** -0.5
        return subset if self.normalization_ is None else subset.mapped(self._normalized)

    def _part(self, given: Any, default: BaseEstimator, seed: int) -> Any:
        if given == "drop":
            return None
        return new_part(default if given is None else given, seed, self.n_threads, self.verbose)

    def _fit_svd(self, table: Rows, seed: int) -> None:
        default = LanczosSVD(center=self.normalization_ != "tfidf", tol=1e-5)
        self.svd_ = self._part(self.svd, default, seed)
        if self.svd_ is not None:
            self.svd_.fit(table if isinstance(self.svd_, LanczosSVD) else table.in_memory().data)

    def _fit_diffusion(self, source: Samples, seed: int) -> Array | None:
        n_distinct = len(distinct_rows(Rows(source), thread_count(self.n_threads))[0])
        default = DiffusionMap(min(38, n_distinct - 1), t=8, tol=0.1)
        is_possible = n_distinct > 1 or self.diffusion is not None
        self.diffusion_ = self._part(self.diffusion if is_possible else "drop", default, seed)
        if self.diffusion_ is None:
            return None
        if self.diffusion is None:  # pieces need no warning here: they are clusters
            return self._diffusion_block(self.diffusion_._fit(source).embedding_)
        return self._diffusion_block(self.diffusion_.fit_transform(source))

    def _fit_network(self, source: Samples, seed: int) -> Array | None:
        n_epochs = int(np.clip(round(_AUTOENCODER_ROWS / source.shape[0]), 1, 50))
        default = TensorAutoencoder([128, 32], noise=0.3, scaling="shared", n_epochs=n_epochs)
        self.autoencoder_ = self._part(self.autoencoder, default, seed)
        if self.autoencoder_ is None:
            return None
        return np.asarray(self.autoencoder_.fit_transform(source))

    def _fit_balance(self, blocks: list[Array | None], weights: Array | None) -> None:
        self.blocks_: dict[str, slice] = {}
        self._balls: list[Ball | None] = []
        # How far a row of counts lies from the centre says little but how rare its topic is.
        reach = 1.0 if self.normalization_ == "tfidf" else 2.0
        means, factors, start, n_threads = [], [], 0, thread_count(self.n_threads)
        for number, (name, block) in enumerate(zip(BLOCKS, blocks, strict=True)):
            if block is None:
                continue
            width = block.shape[1]
            self.blocks_[name], start = slice(start, start + width), start + width
            ball, mean, factor = None, np.zeros(width), 1.0
            if weights is not None:
                ball, unit = Ball.about(block, reach) if self._unit_rows else None, 1.0
                if ball:
                    unit, out = ball.radius, np.empty(block.shape, np.float32)
                    block = ball.limit(block, mean, 1 / unit, out, n_threads)
                statistics = column_statistics(Rows(block), None, n_threads)
                mean, spread = unit * statistics.mean, unit * np.sqrt(statistics.variance.sum())
                factor = weights[number] / spread if spread else 0.0
            self._balls.append(ball)
            means.append(mean)
            factors.append(factor)
        if not means:
            raise ValueError("X has one distinct row (n_samples=1), too few for a diffusion map.")
        self._means, self._block_factors = np.concatenate(means), np.array(factors)

    # ---- Using the model ----

    @per_row
    def transform(self, X: Samples) -> Array:
        """The joined blocks, in float32."""
        require_fitted(self)
        rows = read_samples(self, X)
        if rows.is_sparse or self.normalization_ or self.svd is not None:  # else the SVD checks
            refuse_non_finite(rows)
        out = np.empty((rows.n_rows, len(self._means)), np.float32)
        for span, block in rows.blocks(_ROWS_PER_STEP):
            out[span] = self._features(rows.shaped(span, block))
        return out

    def _features(self, rows: Rows) -> Array:
        table = rows if self.normalization_ is None else rows.mapped(self._normalized)
        scores, is_blank = self._scores(table)
        source, blocks = scores if self._is_chained else table.data, [scores, None, None]
        if self.diffusion_ is not None:
            blocks[1] = self._diffusion_block(self.diffusion_.transform(source))
        if self.autoencoder_ is not None:
            blocks[2] = np.asarray(self.autoencoder_.transform(source))
        return self._joined(blocks, is_blank)

    def _is_empty(self, rows: Rows) -> Array:
        if self.normalization_ != "tfidf":
            return np.zeros(rows.n_rows, bool)
        return are_empty(rows)

    def _normalized(self, rows: Rows) -> Samples:
        if self.normalization_ == "tfidf":
            return self._tfidf.apply(rows, self.n_threads)
        if self.normalization_ is None:
            return rows.data
        X = rows.data
        if rows.is_sparse:
            return with_values(X, X.data * self._factors[X.indices])
        dtype = np.dtype(result_type(rows.dtype))
        require_memory(X.size * dtype.itemsize, "A standardised copy of X", "Memory-map X.")
        out = np.empty(X.shape, dtype)
        return np.multiply(
            X, self._factors.reshape(self.sample_shape_), out=out, casting="same_kind"
        )

    def _scores(self, table: Rows) -> tuple[Array | None, Array]:
        """The SVD's block, and which rows of counts it, or the table, knows nothing of."""
        is_blank = self._is_empty(table)
        if self.svd_ is None:
            return None, is_blank
        scores = np.asarray(
            self.svd_.transform(table if isinstance(self.svd_, LanczosSVD) else table.data)
        )
        if self.normalization_ == "tfidf" and self._unit_rows:
            lengths = _lengths(scores)
            is_blank |= lengths[:, 0] < _NOTHING_LEFT
            scores = scores / np.where(is_blank[:, None], np.inf, lengths)
        return scores, is_blank

    def _diffusion_block(self, coordinates: Samples) -> Array:
        block = np.asarray(coordinates)
        return block / np.maximum(_lengths(block), 1e-30) if self._unit_rows else block

    def _joined(self, blocks: list[Array | None], is_blank: Array) -> Array:
        out = np.empty((len(is_blank), len(self._means)), np.float32)
        present, n_threads = (b for b in blocks if b is not None), thread_count(self.n_threads)
        parts = zip(present, self.blocks_.values(), self._balls, self._block_factors, strict=True)
        for block, columns, ball, factor in parts:
            if ball:
                ball.limit(block, self._means[columns], factor, out[:, columns], n_threads)
                continue
            for rows in spans(len(out), 2048):
                out[rows, columns] = (block[rows] - self._means[columns]) * factor
        out[is_blank] = 0
        return out

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """``svd0``, ..., ``diffusion0``, ..., ``autoencoder0``, ..."""
        require_fitted(self)
        _check_feature_names_in(self, input_features, generate_names=False)
        names = [
            f"{name}{i}"
            for name, span in self.blocks_.items()
            for i in range(span.stop - span.start)
        ]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _refuse_negative(rows: Rows) -> int:
    for _, part in rows.parts():
        refuse_negative(sparse_table(part), "tf-idf", part.first_row)
    return 0


def _lengths(block: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", block, block))[:, None]
