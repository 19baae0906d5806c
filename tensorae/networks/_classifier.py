"""A softmax layer on a pre-trained encoder, fine-tuned as a whole."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    clone,
)
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from .._estimator import AUTO, SHARE, Seed, all_or_nothing, draw_seed, require_fitted
from .._input import (
    Array,
    JoinedRows,
    Samples,
    Shape,
    read_samples,
    read_training_samples,
    read_weights,
    refuse_non_finite,
)
from .._runtime import thread_count
from ..algebra import TensorMetric
from ._autoencoder import TRAINING_CONSTRAINTS, TensorAutoencoder
from ._examples import Examples
from ._layers import DenseLayer, Parameters, Stack
from ._trainer import Objective, Regularisers

# With n_epochs="auto": this many steps, within bounds on the epochs.
_AUTO_STEPS = 4000
_AUTO_EPOCHS = 20, 300
_DEFAULT_WIDTHS = 128, 512


class TensorClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """Pre-trains an auto-encoder, adds a softmax layer, and fine-tunes every layer (section 3.4).

    Fine-tuning uses the encoder's solver, batch size and precision.

    Parameters
    ----------
    encoder : TensorAutoencoder, optional
        It is copied, never changed. A fitted one is not pre-trained again; wrap it in
        scikit-learn's ``FrozenEstimator`` to keep it fitted through ``clone``. Where it leaves
        ``hidden_shapes``, ``random_state`` or ``n_threads`` unset, the classifier sets them.
    n_epochs : "auto" or int
        Passes of fine-tuning.
    learning_rate : "auto" or float
    noise, dropout : "auto" or float
        The shares of each sample, and of the hidden units, that are masked in fine-tuning. "auto"
        goes up to 0.5 as the samples get larger and fewer.
    label_smoothing : float
        The share of each label that is spread over all classes.
    weight_decay : float
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    classes_ : array
    encoder_ : TensorAutoencoder
        As it was before fine-tuning.
    sample_shape_ : tuple
    loss_curve_ : list of floats
        The training loss of each epoch of fine-tuning.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **TRAINING_CONSTRAINTS,
        "encoder": [TensorAutoencoder, FrozenEstimator, None],
        "noise": [AUTO, SHARE],
        "dropout": [AUTO, SHARE],
        "label_smoothing": [SHARE],
    }
    sample_shape_: Shape

    def __init__(
        self,
        encoder: TensorAutoencoder | None = None,
        *,
        n_epochs: int | str = "auto",
        learning_rate: float | str = "auto",
        noise: float | str = "auto",
        dropout: float | str = "auto",
        label_smoothing: float = 0.05,
        weight_decay: float = 0.0,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.encoder = encoder
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.noise = noise
        self.dropout = dropout
        self.label_smoothing = label_smoothing
        self.weight_decay = weight_decay
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    def fit(
        self,
        X: Samples,
        y: ArrayLike,
        X_unlabeled: Samples | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> TensorClassifier:
        """Pre-train on X and X_unlabeled together, then fine-tune on X and y.

        A fitted encoder is pre-trained further only if there is X_unlabeled. Each unlabelled sample
        weighs as much as the mean labelled one.
        """
        with all_or_nothing(self):
            rows = read_training_samples(self, X)
            labels = self._read_labels(y, rows.n_rows)
            labelled = Examples(rows, read_weights(sample_weight, rows.n_rows), labels)
            seed = draw_seed(self._seed_source())
            self.encoder_ = self._pretrain(labelled, X_unlabeled, seed)
            self._fine_tune(labelled.merged(self.encoder_.batch_size), seed)
        return self

    def _read_labels(self, y: ArrayLike, n_rows: int) -> Array:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(labels) != n_rows:
            raise ValueError(f"X has {n_rows} samples, but y has {len(labels)} labels.")
        if len(self.classes_) < 2:
            raise ValueError("y has only 1 class; a classifier needs at least two.")
        return labels

    def _given_encoder(self) -> TensorAutoencoder:
        encoder = (
            self.encoder.estimator if isinstance(self.encoder, FrozenEstimator) else self.encoder
        )
        if encoder is not None and not isinstance(encoder, TensorAutoencoder):
            raise ValueError(f"encoder must be a TensorAutoencoder; got {encoder!r}.")
        return TensorAutoencoder() if encoder is None else encoder

    def _seed_source(self) -> Seed:
        if self.random_state is None:
            return copy.deepcopy(self._given_encoder().random_state)
        return self.random_state

    def _pretrain(self, labelled: Examples, X_unlabeled: Samples, seed: int) -> TensorAutoencoder:
        rows, weights = labelled.rows, labelled.weights
        if X_unlabeled is not None and np.shape(X_unlabeled)[:1] != (0,):
            unlabelled = read_samples(self, X_unlabeled, "X_unlabeled")
            refuse_non_finite(unlabelled, "X_unlabeled")
            rows = JoinedRows([rows, unlabelled])
            if weights is not None:
                weights = np.append(weights, np.full(unlabelled.n_rows, weights.mean()))

        given = self._given_encoder()
        is_fitted = hasattr(given, "sample_shape_")
        encoder = copy.deepcopy(given) if is_fitted else clone(given)
        encoder.verbose = encoder.verbose or self.verbose
        if encoder.n_threads is None:
            encoder.n_threads = self.n_threads
        encoder._validate_params()
        if is_fitted:
            self._check_fitted_encoder(encoder)
            encoder._check_continuation(Examples(rows, weights))
            if rows is not labelled.rows:
                encoder._train_stage(Examples(rows, weights))
            return encoder

        if encoder.random_state is None:
            encoder.random_state = seed
        if encoder.hidden_shapes is None:  # classes need room that reconstruction does not
            encoder.hidden_shapes = [int(np.clip(4 * rows.n_columns, *_DEFAULT_WIDTHS))]
        encoder._fit(Examples(rows, weights))
        for name in "n_features_in_", "feature_names_in_":
            if hasattr(self, name):
                setattr(encoder, name, getattr(self, name))
        return encoder

    def _check_fitted_encoder(self, encoder: TensorAutoencoder) -> None:
        if encoder.sample_shape_ != self.sample_shape_:
            raise ValueError(
                f"X has samples of shape {self.sample_shape_}, but the encoder was fitted on "
                f"samples of shape {encoder.sample_shape_}."
            )
        names = [getattr(model, "feature_names_in_", None) for model in (self, encoder)]
        if names[0] is not None and names[1] is not None and list(names[0]) != list(names[1]):
            raise ValueError("X must have the columns that the encoder was fitted on, in order.")

    def _fine_tune(self, examples: Examples, seed: int) -> None:
        encoder, n_classes = self.encoder_, len(self.classes_)
        layers = copy.deepcopy(encoder._stack.layers[: len(encoder.hidden_shapes_)])
        for layer in layers:  # drop any solver state that partial_fit left
            layer.weights.set_planes(1)
            layer.bias.set_planes(1)
        n_codes, dtype = layers[-1].n_outputs, layers[-1].dtype
        layers.append(
            DenseLayer(
                Parameters(n_codes, n_classes, dtype), Parameters(1, n_classes, dtype), "linear"
            )
        )
        self._stack = Stack(layers, encoder._stack.scaling, encoder.precision)

        noise, dropout = self._masked_shares(examples)
        objective = Objective(
            layers,
            [Regularisers(masking=noise)] + [Regularisers(masking=dropout)] * (len(layers) - 1),
            "softmax",
            TensorMetric(n_classes, 0),
            smoothing=self.label_smoothing,
            weight_decay=self.weight_decay,
        )
        n_epochs = self.n_epochs
        if n_epochs == "auto" and encoder.solver == "adam":
            n_batches = math.ceil(len(examples.counted()) / encoder.batch_size)
            n_epochs = int(np.clip(_AUTO_STEPS // n_batches, *_AUTO_EPOCHS))
        solver = replace(
            encoder._solver(),
            n_epochs=n_epochs,
            learning_rate=self.learning_rate,
            n_threads=self._thread_count(),
            threshold=0.0,
        )
        self.loss_curve_ = solver.solve("classifier", self._stack, objective, examples, seed).losses

    def _masked_shares(self, examples: Examples) -> tuple[float, float]:
        n_columns = examples.rows.n_columns
        dropout = min(0.5, 1.25 * math.sqrt(n_columns / len(examples.counted())))
        # Masking needs other elements that tell the same story. Few columns do not, and those of a
        # table do so less than neighbouring pixels.
        noise = dropout * min(1, n_columns / 128) / (2 if len(self.sample_shape_) == 1 else 1)
        return (
            noise if isinstance(self.noise, str) else self.noise,
            dropout if isinstance(self.dropout, str) else self.dropout,
        )

    def _thread_count(self) -> int:
        return thread_count(self.encoder_.n_threads if self.n_threads is None else self.n_threads)

    def _forward(self, X: Samples, span: slice) -> Array:
        require_fitted(self)
        rows, top = read_samples(self, X), self._stack.layers[span][-1]
        out = np.empty((rows.n_rows, top.n_outputs), top.dtype)
        return self._stack.apply(rows, span, out, self._thread_count())

    def predict(self, X: Samples) -> Array:
        """The most probable class of each sample."""
        best = self._forward(X, slice(None)).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Samples) -> Array:
        """Probabilities of shape (n_samples, n_classes), in the order of ``classes_``."""
        return softmax(self._forward(X, slice(None)).astype(np.float64), axis=1)

    def transform(self, X: Samples) -> Array:
        """The fine-tuned codes that the softmax layer sees, one flat row per sample."""
        return self._forward(X, slice(-1))

    @property
    def _n_features_out(self) -> int:
        return self._stack.layers[-1].n_inputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        is_double = getattr(self.encoder, "precision", None) == "float64"
        tags.transformer_tags.preserves_dtype = ["float64" if is_double else "float32"]
        return tags
