"""Tags for an item, from the tags it has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy.sparse as sp
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions

from .. import _core
from .._estimator import (
    COUNT,
    SEED_AND_THREADS,
    Composite,
    Derived,
    Seed,
    all_or_nothing,
    at_most,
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
    column_names,
    drawn_rows,
    per_row,
    read_samples,
    read_training_samples,
    refuse_non_finite,
    with_values,
)
from .._matrices import sparse_kernel
from .._runtime import require_memory, thread_count
from ..features import HybridFeatures
from ..features._weighting import are_empty, count_holders, refuse_negative, sparse_table
from ..maps import TwoLevelClustering
from ..networks import TensorAutoencoder
from ._evaluation import hide_tags, ranking_quality

if TYPE_CHECKING:
    from .._core import interface

# The constants did best on validation rows of a table of few, curated tags and one of many, free
# ones. A neighbour's similarity is the sum of idf^_IDF_POWER over the shared tags, divided by its
# own such sum to the power _LENGTH_POWER: less than a cosine's 0.5, as a good neighbour has more.
_IDF_POWER = 1.4
_LENGTH_POWER = 0.3
_SHARPNESS = 3.5
_VOTE_LENGTH_POWER = 0.4
# score = (votes + _FLOOR) (prior + _FLOOR)^_PRIOR_POWER / (share + _FLOOR)^_POPULARITY_POWER.
# Both sources favour popular tags, so their product would count popularity twice.
_FLOOR = 0.003
_PRIOR_POWER = 0.6
_POPULARITY_POWER = 0.3
_NEVER_SEEN = -1000.0  # a log score that comes last, and whose exponential is 0
_TRAINING_ELEMENTS = 3.3e8  # rows x tags x epochs
_SCORES_PER_STEP = 2**21
_MOST_STREAMED_ROWS = 250_000  # distinct ones that the model keeps of a file or a Dask array


class TagRecommender(Composite):
    """Suggests tags that an item lacks. Only whether an item has a tag matters, not how often.

    Parameters
    ----------
    method : {"blend", "neighbors", "autoencoder", "clusters"}
        "neighbors" takes the votes of the most similar training rows, and "autoencoder" a denoising
        auto-encoder's reconstruction; "blend" multiplies the two. "clusters" is the paper's way:
        the share of the row's cluster that has each tag.
    n_neighbors : int, optional
        By default 120, or fewer if there are too few distinct rows.
    autoencoder : TensorAutoencoder, optional
        By default one tied layer of 192 units, under 50% masking and the cross-entropy loss.
    features, clustering : HybridFeatures and TwoLevelClustering, optional
        For "clusters"; by default the paper's 50 of them.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    popularity_ : array of shape (n_tags,)
        The share of the training rows with any tag that have each. It ranks for a row with none.
    tag_names_ : list of str, or None
    autoencoder_, features_, clustering_ : the fitted parts that the method uses, else None
    profiles_ : array of shape (n_clusters, n_tags), for "clusters"; else None
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEED_AND_THREADS,
        "method": [StrOptions({"blend", "neighbors", "autoencoder", "clusters"})],
        "n_neighbors": [COUNT, None],
        "autoencoder": [TensorAutoencoder, None],
        "features": [HybridFeatures, None],
        "clustering": [TwoLevelClustering, None],
        "verbose": ["verbose"],
    }
    sample_shape_: Shape
    autoencoder_: TensorAutoencoder | None
    features_: HybridFeatures | None
    clustering_: TwoLevelClustering | None
    profiles_: Any

    def __init__(
        self,
        method: str = "blend",
        *,
        n_neighbors: int | None = None,
        autoencoder: TensorAutoencoder | None = None,
        features: HybridFeatures | None = None,
        clustering: TwoLevelClustering | None = None,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.n_neighbors = n_neighbors
        self.autoencoder = autoencoder
        self.features = features
        self.clustering = clustering
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(
        self, X: Samples, y: object = None, tag_names: Sequence[str] | None = None
    ) -> TagRecommender:
        """Learn from an items x tags table. The names default to a DataFrame's columns."""
        with all_or_nothing(self):
            table, seed = (
                read_training_samples(self, X).mapped(_tags_of),
                draw_seed(self.random_state),
            )
            self.tag_names_ = column_names(X, tag_names, table.n_columns)
            if not len(tagged := np.flatnonzero(~are_empty(table))):
                raise ValueError("No row of X has a tag, so there is nothing to learn from.")
            table = table.selected(tagged)
            self.popularity_ = count_holders(table) / table.n_rows
            firsts, groups = distinct_rows(table, thread_count(self.n_threads))
            copies = np.bincount(groups)
            if table.is_streamed and len(firsts) > _MOST_STREAMED_ROWS:
                rng = np.random.default_rng(seed)
                kept = drawn_rows(len(firsts), None, _MOST_STREAMED_ROWS, rng)
                firsts, copies = firsts[kept], copies[kept]
            self._rows, self._weights = table.copy_of(firsts), np.sqrt(copies)
            reason = f"X has {len(firsts)} distinct rows with tags"
            self._n_neighbors = at_most("n_neighbors", self.n_neighbors, 120, len(firsts), reason)
            self._method = self.method
            self.autoencoder_ = self.features_ = self.clustering_ = self.profiles_ = None
            if self.method in ("blend", "autoencoder"):
                self._fit_autoencoder(seed)
            elif self.method == "clusters":
                self._fit_profiles(table, seed)
            self._derived = Derived()
        return self

    def _fit_autoencoder(self, seed: int) -> None:
        n_rows, n_tags = self._rows.shape
        # A small table needs a few hundred steps; a large one is spared all but a few passes.
        n_epochs = np.clip(_TRAINING_ELEMENTS / (n_rows * n_tags), 3, 30)
        default = TensorAutoencoder(
            [min(192, 8 * n_tags)],
            loss="cross_entropy",
            noise=0.5,
            dropout=0.2,
            tied_weights=True,
            scaling=None,
            n_epochs=round(max(n_epochs, min(150 / math.ceil(n_rows / 256), 100))),
            batch_size=256,
            learning_rate=0.014 * min(1, (600 / n_tags) ** (1 / 3)),
        )
        part = new_part(self.autoencoder or default, seed, self.n_threads, self.verbose)
        self.autoencoder_ = part.fit(self._rows, sample_weight=self._weights)

    def _fit_profiles(self, table: Rows, seed: int) -> None:
        settings = seed, self.n_threads, self.verbose
        self.features_ = new_part(self.features or HybridFeatures(normalization="tfidf"), *settings)
        features = np.asarray(self.features_.fit_transform(table))
        n_distinct = len(distinct_rows(Rows(features), thread_count(self.n_threads))[0])
        default = TwoLevelClustering(min(50, math.ceil(n_distinct / 10)))
        self.clustering_ = new_part(self.clustering or default, *settings).fit(features)
        labels, k = self.clustering_.labels_, self.clustering_.n_clusters_
        sums, sizes = group_sums(table, labels, k, None, thread_count(self.n_threads))
        self.profiles_ = (sums / sizes).astype(np.float32)

    def _ranker(self) -> interface.Ranker:
        rows, weights = self._rows, self._weights
        rarity = np.log1p(rows.shape[0] / (1 + rows.sum(axis=0))) ** _IDF_POWER
        by_tag = (rows * rarity * (rows @ rarity)[:, None] ** -_LENGTH_POWER).T.tocsr()
        votes = rows * (weights / np.diff(rows.indptr) ** _VOTE_LENGTH_POWER)[:, None]
        shares = weights @ rows / weights.sum()
        is_blend = self._method == "blend"
        # Alone, a source has many ties at zero; a trace of popularity orders them.
        bias = -_POPULARITY_POWER * np.log(shares + _FLOOR) if is_blend else 1e-3 * np.sqrt(shares)
        return _core.kernels(np.float32).Ranker(
            sparse_kernel(by_tag, np.float32),
            sparse_kernel(votes.tocsr(), np.float32),
            np.where(shares > 0, bias, _NEVER_SEEN).astype(np.float32),
            self._n_neighbors if self._method in ("blend", "neighbors") else 0,
            _SHARPNESS,
            _FLOOR if is_blend else 1e-12,
            _PRIOR_POWER if is_blend else 1.0,
        )

    # ---- Using the model ----

    @per_row
    def recommend(self, X: Samples, n: int = 10) -> tuple[Indices, Array]:
        """The n best tags that each row lacks.

        Returns
        -------
        ids, scores : arrays of shape (n_rows, n)
            Best first. Scores are not negative, and compare within a row. A place that no tag is
            left for holds id -1 and score 0.
        """
        require_fitted(self)
        return self._recommend(_tags_of(read_samples(self, X)), n)

    def _recommend(self, table: sp.csr_array, n: int) -> tuple[Indices, Array]:
        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be a positive whole number; got {n!r}.")
        (n_rows, n_tags), n_threads = table.shape, thread_count(self.n_threads)
        require_memory(12.0 * n_rows * n, f"{n} tags for each of {n_rows} rows", "Ask for fewer.")
        ranker = self._derived.get("ranker", self._ranker)
        ids, scores = np.empty((n_rows, n), np.intp), np.empty((n_rows, n), np.float32)
        step = max(2 * n_threads, _SCORES_PER_STEP // (n_tags + self._rows.shape[0] // 20))
        for span, block in Rows(table).blocks(step):
            queries = _core.kernels(np.float32).Table(block)
            ranker.rank(queries, self._priors(block), scores[span], ids[span], n_threads)
        np.exp(scores, out=scores)
        if (is_empty := table.indptr[1:] == table.indptr[:-1]).any():
            best = np.argsort(-self.popularity_, kind="stable")[:n]
            ids[is_empty, : len(best)], scores[is_empty, : len(best)] = best, self.popularity_[best]
        return ids, scores

    def _priors(self, block: sp.csr_array) -> Array | None:
        if self.features_ is not None and self.clustering_ is not None:
            features = np.asarray(self.features_.transform(block))
            return self.profiles_[self.clustering_.predict(features)]
        if (model := self.autoencoder_) is None:
            return None
        if model.noise_kind == "masking":  # a row that lacks tags is what it knows as a masked one
            block = with_values(block, block.data / np.float32(1 - model.noise))
        out, n_threads = np.empty(block.shape, np.float32), thread_count(self.n_threads)
        return model._stack.apply(
            Rows(block), slice(None), out, n_threads, unscale=model.scaling is not None
        )

    def recommend_names(self, X: Samples | Iterable[Iterable[str]], n: int = 10) -> list[list[str]]:
        """`recommend`, as one list of names for each row. X may also be such lists of names."""
        require_fitted(self)
        if (names := self.tag_names_) is None:
            raise ValueError(
                "The tags have no names. Fit on a DataFrame, or pass tag_names to fit."
            )
        if hasattr(X, "shape") and len(X.shape) == 2:
            ids = np.asarray(self.recommend(X, n)[0])
        else:
            ids = self._recommend(self._table_of(X, names), n)[0]
        return [[names[j] for j in row if j >= 0] for row in ids.tolist()]

    def _table_of(self, items: Iterable[Iterable[str]], names: list[str]) -> sp.csr_array:
        numbers = self._derived.get("numbers", lambda: {name: j for j, name in enumerate(names)})
        columns: list[int] = []
        starts = [0]
        for item in items:
            if isinstance(item, str):
                raise ValueError(f"Each row must be a list of tags, such as [[{item!r}]].")
            tags = set(item)
            if unknown := tags - numbers.keys():
                raise ValueError(f"Unknown tags: {sorted(map(str, unknown))}. Leave them out.")
            columns += sorted(numbers[tag] for tag in tags)
            starts.append(len(columns))
        if len(starts) == 1:
            raise ValueError("X is empty: it has no rows.")
        parts = np.ones(len(columns), np.float32), np.array(columns, np.intp), np.array(starts)
        return sp.csr_array(parts, (len(starts) - 1, len(names)))

    def evaluate(
        self, X: Samples, k: int = 10, *, hidden_share: float = 0.5, random_state: Seed = 0
    ) -> dict[str, float]:
        """``{"recall": ..., "ndcg": ...}`` at k, on rows that the model was not fitted on.

        Each row with two or more tags hides that share of them, rounded down, and gets k
        recommendations from the rest. Recall is hits / min(k, hidden tags).
        """
        require_fitted(self)
        if not (isinstance(hidden_share, Real) and 0 < hidden_share < 1):
            raise ValueError(f"hidden_share must lie between 0 and 1; got {hidden_share!r}.")
        rng = np.random.default_rng(draw_seed(random_state))
        table = read_samples(self, X).mapped(_tags_of).in_memory().data
        shown, hidden = hide_tags(table, hidden_share, rng)
        return ranking_quality(self._recommend(shown, k)[0], hidden)

    def score(self, X: Samples, y: object = None) -> float:
        """Recall at 10 (see `evaluate`), for model selection. y is ignored."""
        return self.evaluate(X)["recall"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags


def _tags_of(rows: Rows) -> sp.csr_array:
    """Ones where the rows are positive."""
    if len(rows.sample_shape) != 1:
        raise ValueError(f"X must be an items x tags table; got samples of {rows.sample_shape}.")
    table = sparse_table(rows)
    if not np.isfinite(table.data).all():
        refuse_non_finite(rows)
    refuse_negative(table, "TagRecommender", rows.first_row)
    return with_values(table, np.ones(table.nnz, np.float32))
