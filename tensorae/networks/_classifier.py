"""A classifier on the features of a pre-trained encoder."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from .._estimator import (
    AUTO,
    SHARE,
    Model,
    Seed,
    all_or_nothing,
    draw_seed,
    new_part,
    require_fitted,
)
from .._groups import distinct_rows
from .._input import (
    Array,
    JoinedRows,
    Rows,
    Samples,
    Shape,
    per_row,
    read_samples,
    read_training_samples,
    read_weights,
    refuse_non_finite,
)
from .._runtime import available_memory, require_memory, thread_count
from ._autoencoder import TRAINING_CONSTRAINTS, TensorAutoencoder
from ._examples import Examples
from ._fine_tuning import FineTuning, Masking
from ._kernel_head import RIDGES, KernelHead, best_trial
from ._layers import Stack, weight_type
from ._patch_choice import Candidate, Judge, default_encoders
from ._patch_features import PatchFeatures
from ._patches import PatchAutoencoder

Encoder: TypeAlias = TensorAutoencoder | PatchAutoencoder

# With n_epochs="auto": that many steps, or more for a large set, which gets 20 or 8 epochs.
_AUTO_STEPS, _STEPS_ON_WIDE_ROWS = 4000, 1600
_STEPS_FOR_AN_EPOCH, _MOST_EPOCHS = 200, 300
_WIDE_INPUT, _WIDE_PRETRAINING_ROWS = 1000, 40_000
_DEFAULT_WIDTHS = 128, 512
_WIDTH_ON_PATCHES = 256
_SMOOTHING = 0.05
_TRIAL_ROWS, _TRIAL_ELEMENTS = 1500, 2**25
_FEWEST_ROWS_TO_CHOOSE = 30
_MOST_KERNEL_ROWS = 12_000  # the kernel's matrix then takes 0.6 GB
_MOST_KEPT_FEATURES = 2**29  # of a stream; more are computed again in each epoch


class TensorClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, Model):
    """Pre-trains an auto-encoder without the labels, then learns the classes from its codes.

    A `TensorAutoencoder` gets a softmax layer, and every layer is fine-tuned (section 3.4) with the
    encoder's solver, batch size and precision. A `PatchAutoencoder` stays as it is. Up to 12,000
    samples, its features go to a ridge regression with a Gaussian kernel, which keeps the features
    of the training samples; beyond that, to one hidden layer and a softmax layer.

    Parameters
    ----------
    encoder : TensorAutoencoder or PatchAutoencoder, optional
        It is copied, never changed. A fitted one is not pre-trained again; wrap it in
        scikit-learn's ``FrozenEstimator`` to keep it fitted through ``clone``. Where it leaves
        ``hidden_shapes``, ``random_state`` or ``n_threads`` unset, the classifier sets them.
        By default, where neighbouring elements are alike, two patch encoders are tried on
        validation rows, alone and together, against the plain elements. Other data, and a sparse
        table, gets a `TensorAutoencoder`.
    mirror : "auto" or bool
        For a patch encoder: add each sample's features to those of its mirror image, left to
        right. "auto" does so if validation rows gain by it.
    head : {"auto", "kernel", "network"}
        For a patch encoder. "auto" also takes the network if an argument below asks for one.
    n_epochs : "auto" or int
        Passes of fine-tuning.
    learning_rate : "auto" or float
    noise, dropout : "auto" or float
        The shares of each sample, and of the hidden units, that are masked in fine-tuning. "auto"
        chooses between a strong and a weak setting on validation rows.
    label_smoothing : float
        The share of each label that is spread over all classes in fine-tuning.
    weight_decay : float
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    classes_ : array
    encoder_ : TensorAutoencoder or PatchAutoencoder
        As it was before any fine-tuning.
    encoders_ : list
        That encoder, and the second one if the default found two patch encoders best together.
    mirror_ : bool
    regularization_ : dict
        What was used: the kernel's ``ridge``, or the network's ``noise`` and ``dropout``.
    sample_shape_ : tuple
    loss_curve_ : list of floats
        The training loss of each epoch of fine-tuning.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **TRAINING_CONSTRAINTS,
        "encoder": [TensorAutoencoder, PatchAutoencoder, FrozenEstimator, None],
        "mirror": [AUTO, "boolean"],
        "head": [StrOptions({"auto", "kernel", "network"})],
        "noise": [AUTO, SHARE],
        "dropout": [AUTO, SHARE],
        "label_smoothing": [SHARE],
    }
    sample_shape_: Shape
    encoders_: list[Encoder]
    loss_curve_: list[float]
    _features: PatchFeatures | None
    _head: Stack | KernelHead

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        mirror: bool | str = "auto",
        head: str = "auto",
        n_epochs: int | str = "auto",
        learning_rate: float | str = "auto",
        noise: float | str = "auto",
        dropout: float | str = "auto",
        label_smoothing: float = _SMOOTHING,
        weight_decay: float = 0.0,
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.encoder = encoder
        self.mirror = mirror
        self.head = head
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.noise = noise
        self.dropout = dropout
        self.label_smoothing = label_smoothing
        self.weight_decay = weight_decay
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(
        self,
        X: Samples,
        y: ArrayLike,
        X_unlabeled: Samples | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> TensorClassifier:
        """Pre-train on X and X_unlabeled together, then learn from X and y.

        A fitted encoder is pre-trained further only if there is X_unlabeled. Each unlabelled sample
        weighs as much as the mean labelled one.
        """
        with all_or_nothing(self):
            rows = read_training_samples(self, X).for_many_passes(self.n_threads)
            labels = self._read_labels(y, rows.n_rows)
            labelled = Examples(rows, read_weights(sample_weight, rows.n_rows), labels)
            everything, given = self._joined(labelled, X_unlabeled), self._given_encoder()
            seed = draw_seed(self._seed_source())
            tries_patches = isinstance(given, PatchAutoencoder) if given else not rows.is_sparse
            if tries_patches and (chosen := self._choose_patches(labelled, everything, seed)):
                self._fit_on_patches(labelled, chosen, seed)
            elif self._needs_patches:
                raise ValueError("mirror=True and head='kernel' need encoder=PatchAutoencoder().")
            else:
                self._fit_dense(labelled, everything, seed)
        return self

    @property
    def _needs_patches(self) -> bool:
        return self.head == "kernel" or (self.mirror != "auto" and bool(self.mirror))

    def _read_labels(self, y: ArrayLike, n_rows: int) -> Array:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(labels) != n_rows:
            raise ValueError(f"X has {n_rows} samples, but y has {len(labels)} labels.")
        if len(self.classes_) < 2:
            raise ValueError("y has only 1 class; a classifier needs at least two.")
        return labels

    def _joined(self, labelled: Examples, X_unlabeled: Samples) -> Examples:
        rows, weights = labelled.rows, labelled.weights
        if X_unlabeled is not None and np.shape(X_unlabeled)[:1] != (0,):
            unlabelled = read_samples(self, X_unlabeled, "X_unlabeled")
            refuse_non_finite(unlabelled, "X_unlabeled")
            rows = JoinedRows([rows, unlabelled])
            if weights is not None:
                weights = np.append(weights, np.full(unlabelled.n_rows, weights.mean()))
        return Examples(rows, weights)

    def _given_encoder(self) -> Encoder | None:
        given = (
            self.encoder.estimator if isinstance(self.encoder, FrozenEstimator) else self.encoder
        )
        if given is not None and not isinstance(given, TensorAutoencoder | PatchAutoencoder):
            raise ValueError(
                f"encoder must be a TensorAutoencoder or a PatchAutoencoder; got {given!r}."
            )
        return given

    def _seed_source(self) -> Seed:
        if self.random_state is None:
            return copy.deepcopy(getattr(self._given_encoder(), "random_state", None))
        return self.random_state

    def _pretrained(
        self, template: Any, labelled: Examples, everything: Examples, seed: int
    ) -> Any:
        """A fitted copy of an encoder."""
        if hasattr(template, "sample_shape_"):
            encoder = copy.deepcopy(template)
            self._check_fitted_encoder(encoder)
            encoder.verbose = encoder.verbose or self.verbose
            encoder.n_threads = self.n_threads if encoder.n_threads is None else encoder.n_threads
            encoder._validate_params()
            if everything.rows is not labelled.rows:
                encoder._train_further(everything)
            return encoder
        encoder = new_part(template, seed, self.n_threads, self.verbose)
        encoder._validate_params()
        if getattr(encoder, "hidden_shapes", ()) is None and encoder.weights == "dense":
            # Classes need room that reconstruction does not.
            encoder.hidden_shapes = [int(np.clip(4 * everything.rows.n_columns, *_DEFAULT_WIDTHS))]
        encoder._fit(everything)
        for name in "n_features_in_", "feature_names_in_":
            if hasattr(self, name):
                setattr(encoder, name, getattr(self, name))
        return encoder

    def _check_fitted_encoder(self, encoder: Encoder) -> None:
        if encoder.sample_shape_ != self.sample_shape_:
            raise ValueError(
                f"X has samples of shape {self.sample_shape_}, but the encoder was fitted on "
                f"samples of shape {encoder.sample_shape_}."
            )
        names = [getattr(model, "feature_names_in_", None) for model in (self, encoder)]
        if names[0] is not None and names[1] is not None and list(names[0]) != list(names[1]):
            raise ValueError("X must have the columns that the encoder was fitted on, in order.")

    def _fit_dense(self, labelled: Examples, everything: Examples, seed: int) -> None:
        given = self._given_encoder()
        template, n_steps = given or TensorAutoencoder(), _AUTO_STEPS
        if given is None and (n_columns := labelled.rows.n_columns) > _WIDE_INPUT:
            # At full width and length this would take minutes, and classify no better.
            width = int(np.clip(_WIDE_INPUT * _DEFAULT_WIDTHS[1] // n_columns, *_DEFAULT_WIDTHS))
            n_epochs = int(np.clip(_WIDE_PRETRAINING_ROWS // everything.rows.n_rows, 1, 50))
            template, n_steps = TensorAutoencoder([width], n_epochs=n_epochs), _STEPS_ON_WIDE_ROWS
        encoder = self._pretrained(template, labelled, everything, seed)
        if hasattr(given, "sample_shape_") and everything.rows is labelled.rows:
            encoder._check_continuation(labelled)
        self.encoders_, self._features = [encoder], None
        examples = labelled.merged(encoder._solver().batch_size)
        n_columns = examples.rows.n_columns
        dropout = min(0.5, 1.25 * math.sqrt(n_columns / len(examples.counted())))
        # Masking needs other elements that tell the same story. Few columns do not, and those of a
        # table do so less than neighbouring pixels.
        noise = dropout * min(1, n_columns / 128) / (2 if len(self.sample_shape_) == 1 else 1)
        self._fine_tune(encoder, examples, Masking(noise, dropout), n_steps, seed)

    def _choose_patches(
        self, labelled: Examples, everything: Examples, seed: int
    ) -> Candidate | None:
        """The best kind of patch features, unless the default finds that none suits the data."""
        rows, given = labelled.rows, self._given_encoder()
        most = max(_FEWEST_ROWS_TO_CHOOSE, _TRIAL_ELEMENTS // rows.n_columns)
        numbers = labelled.drawn(min(_TRIAL_ROWS, most), seed)
        if given is None and len(numbers) < _FEWEST_ROWS_TO_CHOOSE:
            return None
        refuse_non_finite(rows)
        drawn = rows.subset(numbers)
        firsts = distinct_rows(drawn, 1)[0]  # a copy would give away the row that is left out
        some = labelled.of(drawn.selected(firsts), numbers[firsts])
        if not (templates := [given] if given else default_encoders(some.rows, rows.n_rows)):
            return None
        self._takes_kernel(labelled)  # for its errors, before the work
        encoders = [self._pretrained(model, labelled, everything, seed) for model in templates]
        judge = Judge(some, len(self.classes_), self._thread_count(encoders[0]))
        best = judge.best(encoders, self.mirror, rows.n_rows)
        is_settled = given or self._needs_patches
        return best if is_settled or best.trial.loss < judge.loss_without_patches() else None

    def _fit_on_patches(self, labelled: Examples, chosen: Candidate, seed: int) -> None:
        self.encoders_, self._features = chosen.features.encoders, chosen.features
        n_threads, n_classes = self._thread_count(self.encoder_), len(self.classes_)
        as_bytes = partial(chosen.features.as_bytes, n_threads=n_threads)
        if self._takes_kernel(labelled):
            examples, untried = chosen.examples, [r for r in RIDGES if r != chosen.trial.ridge]
            trial = min(chosen.trial, best_trial(examples, n_classes, n_threads, untried))
            if (n_counted := len(labelled.counted())) > examples.rows.n_rows:
                numbers = labelled.drawn(n_counted, seed)
                rows = labelled.rows.selected(numbers).mapped(as_bytes).in_memory()
                examples = labelled.of(rows, numbers)
            self._head = KernelHead.fit(examples, n_classes, trial, n_threads)
            self.regularization_, self.loss_curve_ = {"ridge": trial.ridge}, []
            return
        rows = labelled.rows.mapped(as_bytes)
        if rows.n_rows * rows.n_columns <= _MOST_KEPT_FEATURES and not rows.is_on_cluster:
            rows = rows.in_memory()
        untrained = TensorAutoencoder(
            [_WIDTH_ON_PATCHES], tied_weights=True, scaling="shared", random_state=seed
        ).set_params(n_threads=n_threads, verbose=self.verbose)
        untrained._start(chosen.examples)
        examples = replace(labelled, rows=rows)
        self._fine_tune(untrained, examples, Masking(0.2, 0.3), _STEPS_ON_WIDE_ROWS, seed)

    def _takes_kernel(self, examples: Examples) -> bool:
        settings = {self.n_epochs, self.learning_rate, self.noise, self.dropout}
        asks_for_network = (
            settings != {"auto"} or self.weight_decay or self.label_smoothing != _SMOOTHING
        )
        n = len(examples.counted())
        if self.head != "kernel":
            fits = n <= _MOST_KERNEL_ROWS and 8 * n * n < available_memory()
            return self.head == "auto" and fits and not asks_for_network
        if asks_for_network:
            raise ValueError("head='kernel' takes none of the arguments of fine-tuning.")
        require_memory(4 * n * n, f"A kernel over {n} samples", "Use head='network'.")
        return True

    def _fine_tune(
        self,
        start: TensorAutoencoder,
        examples: Examples,
        strong: Masking,
        n_steps: int,
        seed: int,
    ) -> None:
        solver, n_epochs = start._solver(), self.n_epochs
        if n_epochs == "auto" and solver.name == "adam":
            n_batches = math.ceil(len(examples.counted()) / solver.batch_size)
            n_epochs = int(
                np.clip(n_steps // n_batches, max(1, n_steps // _STEPS_FOR_AN_EPOCH), _MOST_EPOCHS)
            )
        solver = replace(
            solver,
            n_epochs=n_epochs,
            learning_rate=self.learning_rate,
            n_threads=self._thread_count(start),
            threshold=0.0,
        )
        options = [
            Masking(
                share * strong.noise if isinstance(self.noise, str) else self.noise,
                share * strong.dropout if isinstance(self.dropout, str) else self.dropout,
            )
            for share in (1, 0.25)
        ]
        whole = start._stack
        hidden = Stack(whole.layers[: len(start.hidden_shapes_)], whole.scaling, start.precision)
        tuning = FineTuning(
            solver, len(self.classes_), self.label_smoothing, self.weight_decay, seed
        )
        self._head, used, self.loss_curve_ = tuning.run(
            hidden, examples, list(dict.fromkeys(options))
        )
        self.regularization_ = {"noise": float(used.noise), "dropout": float(used.dropout)}

    def _thread_count(self, encoder: Encoder) -> int:
        return thread_count(encoder.n_threads if self.n_threads is None else self.n_threads)

    # ---- Using the model ----

    def _forward(self, X: Samples, to_logits: bool) -> Array:
        require_fitted(self)
        rows, head = read_samples(self, X), self._head
        n_threads = self._thread_count(self.encoder_)
        width = len(self.classes_) if to_logits else self._n_features_out
        if self._features is None and isinstance(head, Stack):
            out = np.empty((rows.n_rows, width), head.layers[-1].dtype)
            return head.apply(rows, slice(None if to_logits else -1), out, n_threads)
        assert self._features is not None
        out = np.empty(
            (rows.n_rows, width), np.float32 if to_logits else self._features.factor.dtype
        )
        for span, levels in self._features.parts(rows, n_threads):
            if not to_logits:
                out[span] = self._features.standardised(levels)
            elif isinstance(head, KernelHead):
                out[span] = head.logits(levels, n_threads)
            else:
                head.apply(Rows(levels), slice(None), out[span], n_threads)
        return out

    @per_row
    def predict(self, X: Samples) -> Array:
        """The most probable class of each sample."""
        best = self._forward(X, to_logits=True).argmax(axis=1)
        return self.classes_[best]

    @per_row
    def predict_proba(self, X: Samples) -> Array:
        """Probabilities of shape (n_samples, n_classes), in the order of ``classes_``."""
        return softmax(self._forward(X, to_logits=True).astype(np.float64), axis=1)

    @per_row
    def transform(self, X: Samples) -> Array:
        """One flat row per sample: the fine-tuned codes, or the standardised patch features."""
        return self._forward(X, to_logits=False)

    @property
    def encoder_(self) -> Encoder:
        return self.encoders_[0]

    @property
    def mirror_(self) -> bool:
        return self._features is not None and self._features.is_mirrored

    @property
    def _n_features_out(self) -> int:
        if self._features is None and isinstance(self._head, Stack):
            return self._head.layers[-1].n_inputs
        return sum(encoder._n_features_out for encoder in self.encoders_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        dtype = weight_type(getattr(self.encoder, "precision", None))
        tags.transformer_tags.preserves_dtype = [dtype.name]
        return tags
