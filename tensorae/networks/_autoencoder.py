"""The stacked tensor auto-encoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions

from .. import _core
from .._columns import column_statistics
from .._estimator import (
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    SEED_AND_THREADS,
    SHARE,
    WHOLE,
    Model,
    Seed,
    all_or_nothing,
    draw_seed,
    read_only,
    require_fitted,
)
from .._input import (
    Array,
    Samples,
    Shape,
    as_rows,
    per_row,
    read_samples,
    read_training_samples,
    read_weights,
)
from .._runtime import require_memory, thread_count
from ..algebra import TensorMetric
from ..algebra._indexing import ShapeLike, as_shape
from ..algebra._metric import Sigma, sigmas_of
from ._channels import LONGEST_CHANNEL_MODE
from ._examples import Examples
from ._factored import FactoredLayer, default_ranks, training_reals, unrolled_factored_layers
from ._initial import unrolled_layers
from ._layers import Stack, unusable_input, weight_type
from ._scaling import learn_scaling
from ._solvers import N_PLANES, History, Solver
from ._trainer import Objective, Regularisers

TRAINING_CONSTRAINTS = {
    **SEED_AND_THREADS,
    "n_epochs": [AUTO, WHOLE],
    "learning_rate": [AUTO, POSITIVE],
    "weight_decay": [NOT_NEGATIVE],
    "verbose": ["verbose"],
}

_WIDEST_DEFAULT = 512
_ELEMENTS_IN_A_BATCH = 2**24


class TensorAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A stacked auto-encoder for tensors of any order, trained on the tensor distance.

    Each layer is trained on the codes of the one before; then the unrolled stack is fine-tuned.
    Plain, stacked and denoising auto-encoders differ only in ``hidden_shapes``, ``sigma`` and
    ``noise``.

    Parameters
    ----------
    hidden_shapes : list of ints or tuples, optional
        One shape per hidden layer. By default one layer of half the sample's size, at most 512.
    sigma : "auto", float or tuple of floats
        Width of the tensor distance (see `TensorMetric`); 0 is Euclidean. "auto" is 1 along each
        mode longer than 4, and 0 for tables. One number holds for every layer's input, as in the
        paper; "auto" and a tuple hold for the samples only.
    euclidean_weight : float
        The squared loss uses ``G + euclidean_weight * I`` where G couples elements. G alone hardly
        sees fine detail.
    activation : {"relu", "sigmoid", "tanh", "linear"}
        Of the codes.
    output_activation : {"auto", "linear", "sigmoid"}
        "auto" is linear for the squared loss and sigmoid for cross-entropy.
    loss : {"squared", "cross_entropy"}
        Cross-entropy also serves the inner layers if their codes are sigmoid.
    noise : float
        The share of each input that is masked, or the standard deviation of Gaussian noise in
        scaled units. Masking scales up the elements that remain, to keep their mean.
    noise_kind : {"masking", "gaussian"}
    dropout : float
        The share of the innermost codes that is masked in training.
    sparsity : float
        Weight of the sparse penalty: the codes' L1 norm, unless there is a target.
    sparsity_target : float, optional
        For sigmoid codes: penalise each unit's mean over a batch by its Kullback-Leibler
        divergence from this value.
    contraction : float
        Weight of the squared Frobenius norm of each encoder layer's Jacobian (eq. 27).
    weight_decay : float
        λ of eq. 12. The loss beside it is summed over a sample's elements.
    tied_weights : bool
        Each decoder uses its encoder's weights, transposed.
    weights : {"dense", "factored"}
        "factored" makes each weight tensor a product of one small matrix for each mode, started
        from the data's mode-wise SVD. Each hidden shape then needs one length for each mode; the
        default is a quarter of each. A table has one mode, so for it the two are the same.
    scaling : {"auto", "feature", "shared", None}
        Learned in ``fit`` and undone on the way out. "feature" divides each element by its own
        range, "shared" divides all by one. "auto" is "feature" for tables, unless ``sigma``
        couples their columns, and "shared" for tensors.
    solver : {"adam", "gd"}
        "gd" is the paper's batch gradient descent: one step per pass over all samples.
    n_epochs : "auto" or int
        Passes per layer, and for fine-tuning. Only "auto" holds out validation rows and stops by
        them. 0 leaves the weights as they were drawn.
    batch_size : "auto" or int
        The most rows in a batch; an epoch's batches are equal in size. "auto" is 128, and for
        factored weights fewer if the samples are large.
    learning_rate : "auto" or float
        Adam's peak rate; "auto" sets it per layer from the input's width. For "gd" a number is
        constant, and "auto" adapts it to the loss.
    threshold : float
        "gd" stops once the loss is no higher than this.
    fine_tune : bool
        Whether a stack of several layers is trained as a whole at the end.
    validation_fraction, tol, patience : float, float, int
        With ``n_epochs="auto"``: the share of rows held out (at most 5,000 rows). Training cools
        down once their mean loss over the last third of the checks (at least ``patience`` checks)
        is not below that of the third before by the share ``tol``.
    precision : {"auto", "float32", "float64", "int16", "bfloat16"}
        Of the products; weights are float32 unless this is "float64". "auto" uses 16-bit fixed
        point where it is faster, and float32 once the error is small enough to show it.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
        By default, all that the process may use. The result does not depend on it.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    sample_shape_ : tuple
    hidden_shapes_ : list of tuples
    metric_ : TensorMetric
    weights_, biases_ : lists of read-only arrays
        Encoders from the input up, then decoders down, in scaled units. A weight tensor has shape
        ``(n_outputs, *input_shape)``, as `multi_dot` takes it; a factored one is a list of one
        ``(output length, input length)`` matrix for each mode.
    offset_, scale_ : arrays in the sample's shape
        The network sees ``(X - offset_) / scale_``.
    loss_curve_ : list of floats
        The training loss of each epoch, in scaled units, stage after stage.
    history_ : list
        For each stage its ``name``, ``losses`` and ``validation_losses`` (by epoch).
    precision_ : str
        The narrowest number format in the fitted model's products on this machine.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **TRAINING_CONSTRAINTS,
        "hidden_shapes": [list, tuple, np.ndarray, Integral, None],
        "sigma": [AUTO, NOT_NEGATIVE, tuple, list, np.ndarray],
        "euclidean_weight": [NOT_NEGATIVE],
        "activation": [StrOptions({"relu", "sigmoid", "tanh", "linear"})],
        "output_activation": [StrOptions({"auto", "linear", "sigmoid"})],
        "loss": [StrOptions({"squared", "cross_entropy"})],
        "noise": [NOT_NEGATIVE],
        "noise_kind": [StrOptions({"masking", "gaussian"})],
        "dropout": [SHARE],
        "sparsity": [NOT_NEGATIVE],
        "sparsity_target": [Interval(Real, 0, 1, closed="neither"), None],
        "contraction": [NOT_NEGATIVE],
        "tied_weights": ["boolean"],
        "weights": [StrOptions({"dense", "factored"})],
        "scaling": [StrOptions({"auto", "feature", "shared"}), None],
        "solver": [StrOptions(set(N_PLANES))],
        "batch_size": [AUTO, COUNT],
        "threshold": [NOT_NEGATIVE],
        "fine_tune": ["boolean"],
        "validation_fraction": [SHARE],
        "tol": [SHARE],
        "patience": [COUNT],
        "precision": [StrOptions({"auto", "float32", "float64", "int16", "bfloat16"})],
    }
    sample_shape_: Shape
    _stack: Stack
    _n_online_steps: int

    def __init__(
        self,
        hidden_shapes: Sequence[ShapeLike] | int | None = None,
        *,
        sigma: Sigma | str = "auto",
        euclidean_weight: float = 1.0,
        activation: str = "relu",
        output_activation: str = "auto",
        loss: str = "squared",
        noise: float = 0.0,
        noise_kind: str = "masking",
        dropout: float = 0.0,
        sparsity: float = 0.0,
        sparsity_target: float | None = None,
        contraction: float = 0.0,
        weight_decay: float = 0.0,
        tied_weights: bool = False,
        weights: str = "dense",
        scaling: str | None = "auto",
        solver: str = "adam",
        n_epochs: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        threshold: float = 0.0,
        fine_tune: bool = True,
        validation_fraction: float = 0.1,
        tol: float = 0.005,
        patience: int = 8,
        precision: str = "auto",
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_shapes = hidden_shapes
        self.sigma = sigma
        self.euclidean_weight = euclidean_weight
        self.activation = activation
        self.output_activation = output_activation
        self.loss = loss
        self.noise = noise
        self.noise_kind = noise_kind
        self.dropout = dropout
        self.sparsity = sparsity
        self.sparsity_target = sparsity_target
        self.contraction = contraction
        self.weight_decay = weight_decay
        self.tied_weights = tied_weights
        self.weights = weights
        self.scaling = scaling
        self.solver = solver
        self.n_epochs = n_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.threshold = threshold
        self.fine_tune = fine_tune
        self.validation_fraction = validation_fraction
        self.tol = tol
        self.patience = patience
        self.precision = precision
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> TensorAutoencoder:
        """Learn from X, of shape (n_samples, I1, ..., IN) or a sparse table. y is ignored."""
        with all_or_nothing(self):
            rows = read_training_samples(self, X).for_many_passes(self.n_threads)
            self._fit(Examples(rows, read_weights(sample_weight, rows.n_rows)))
        return self

    def partial_fit(
        self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None
    ) -> TensorAutoencoder:
        """One pass over X through the whole unrolled stack.

        A first call learns the scaling from its X, so that should be a fair sample. Adam's rate
        falls slowly to a tenth of its peak, and after `fit` it starts there.
        """
        with all_or_nothing(self):
            is_new = not hasattr(self, "sample_shape_")
            rows = read_training_samples(self, X) if is_new else read_samples(self, X)
            examples = Examples(rows, read_weights(sample_weight, rows.n_rows))
            if is_new:
                self._start(examples)
            else:
                self._check_continuation(examples)
            solver = self._solver()
            trainer = solver.trainer(
                self._stack, self._objective(), examples, self._seed, self._n_online_steps
            )
            is_settled = any(stage.losses for stage in self.history_ if stage.name != "partial_fit")
            loss = solver.one_epoch(trainer, is_settled)
            self._n_online_steps = trainer.n_steps
            if not self.history_ or self.history_[-1].name != "partial_fit":
                self.history_.append(History("partial_fit"))
            self.history_[-1].losses.append(loss)
        return self

    def _fit(self, examples: Examples) -> None:
        examples = examples.merged(self._batch_size(examples.rows.sample_shape))
        self._start(examples)
        depth = len(self.hidden_shapes_)
        for level in range(depth):
            self._train_stage(examples, level)
        if depth > 1 and self.fine_tune:
            self._train_stage(examples)

    def _train_further(self, examples: Examples) -> None:
        self._check_continuation(examples)
        self._train_stage(examples)

    def _train_stage(self, examples: Examples, level: int | None = None) -> None:
        name = "fine-tuning" if level is None else f"layer {level + 1}"
        seed = self._seed + 2 * (len(self.history_) + 1)
        objective, self._n_online_steps = self._objective(level), 0
        self.history_.append(self._solver().solve(name, self._stack, objective, examples, seed))

    def _start(self, examples: Examples) -> None:
        """Settle the architecture, learn the scaling and draw the weights."""
        rows, n_threads = examples.rows, thread_count(self.n_threads)
        self.sample_shape_ = rows.sample_shape
        self.hidden_shapes_ = self._resolve_hidden_shapes()
        self.metric_ = TensorMetric(rows.sample_shape, self._resolve_sigma(rows.sample_shape))
        output_activation = self.output_activation
        if output_activation == "auto":
            output_activation = "sigmoid" if self.loss == "cross_entropy" else "linear"
        self._check_combinations(output_activation)
        shapes = [rows.sample_shape, *self.hidden_shapes_]
        dtype = weight_type(self.precision)
        self._require_memory(shapes, min(self._batch_size(shapes[0]), rows.n_rows), dtype.itemsize)

        statistics = column_statistics(rows, examples.weights, n_threads)
        kind = self.scaling
        if kind == "auto":
            is_table = len(rows.sample_shape) == 1 and not any(self.metric_.sigmas)
            kind = "feature" if is_table else "shared"
        is_bounded = output_activation == "sigmoid"
        if (
            kind is None
            and is_bounded
            and (statistics.lowest.min() < 0 or statistics.highest.max() > 1)
        ):
            raise ValueError("A sigmoid output needs X within [0, 1]. Use scaling='auto'.")
        scaling = learn_scaling(statistics, kind, to_unit_range=is_bounded)
        if statistics.largest(*scaling.offset_and_factor) >= _core.kernels(dtype).INPUT_LIMIT:
            raise unusable_input(rows)

        self._seed, self._n_online_steps = draw_seed(self.random_state), 0
        if self._is_factored(shapes[0]):
            unroll = partial(unrolled_factored_layers, shapes, examples)
        else:
            unroll = partial(unrolled_layers, list(map(math.prod, shapes)), n_threads=n_threads)
        layers = unroll(
            scaling,
            self.activation,
            output_activation,
            tied=self.tied_weights,
            dtype=dtype,
            n_planes=N_PLANES[self.solver],
            seed=self._seed,
        )
        self._stack = Stack(layers, scaling, self.precision)
        self._input_dtype = np.result_type(rows.dtype, dtype)
        self.history_: list[History] = []

    def _is_factored(self, shape: Shape) -> bool:
        return self.weights == "factored" and len(shape) > 1

    def _batch_size(self, shape: Shape) -> int:
        if not isinstance(self.batch_size, str):
            return self.batch_size
        if not self._is_factored(shape):
            return 128
        return min(128, max(2, _ELEMENTS_IN_A_BATCH // math.prod(shape)))

    def _resolve_hidden_shapes(self) -> list[Shape]:
        given, sample = self.hidden_shapes, self.sample_shape_
        is_factored = self._is_factored(sample)
        if given is None:
            half = min(_WIDEST_DEFAULT, -(-math.prod(sample) // 2))
            return [default_ranks(sample) if is_factored else (half,)]
        listed = list(given) if np.iterable(given) else [given]
        shapes = [as_shape(shape, "Each of hidden_shapes") for shape in listed]
        if not shapes:
            raise ValueError("hidden_shapes needs at least one layer.")
        if is_factored and any(len(shape) != len(sample) for shape in shapes):
            raise ValueError(
                f"With weights='factored', each of hidden_shapes needs one length for each mode of "
                f"the samples {sample}, such as [{default_ranks(sample)}]; got {given!r}."
            )
        return shapes

    def _resolve_sigma(self, shape: Shape) -> Sigma:
        if not isinstance(self.sigma, str):
            return self.sigma
        if len(shape) == 1 or self.loss == "cross_entropy":
            return 0.0
        return tuple(float(length > LONGEST_CHANNEL_MODE) for length in shape)

    def _check_combinations(self, output_activation: str) -> None:
        if self.noise_kind == "masking" and self.noise >= 1:
            raise ValueError(f"Masking noise is a share and must be below 1; got {self.noise}.")
        if self.contraction and self._is_factored(self.sample_shape_):
            raise ValueError("contraction needs weights='dense'. Use noise or sparsity instead.")
        if self.sparsity_target is not None and self.activation != "sigmoid":
            raise ValueError("sparsity_target needs activation='sigmoid'; leave it None for L1.")
        if self.loss == "cross_entropy" and output_activation != "sigmoid":
            raise ValueError("loss='cross_entropy' needs a sigmoid output_activation.")
        if self.loss == "cross_entropy" and any(self.metric_.sigmas):
            raise ValueError("loss='cross_entropy' has no tensor distance. Leave sigma at 'auto'.")

    def _check_continuation(self, examples: Examples) -> None:
        """Refuse now what would otherwise fail with some of the batches already learned."""
        top, shape = self._stack.layers[-1], self.sample_shape_
        self._check_combinations(top.activation)
        if (
            self._resolve_hidden_shapes() != self.hidden_shapes_
            or self.activation != self._stack.layers[0].activation
            or self.tied_weights != top.transposed
            or sigmas_of(self._resolve_sigma(shape), shape) != self.metric_.sigmas
            or weight_type(self.precision) != top.dtype
            or self._is_factored(self.sample_shape_) != isinstance(top, FactoredLayer)
        ):
            raise ValueError(
                "hidden_shapes, activation, sigma, weights, tied_weights and a precision of "
                "float64 cannot change once a model is fitted. Call fit to start again."
            )
        self._stack.check_input(examples.rows, examples.weights, thread_count(self.n_threads))

    def _require_memory(self, shapes: list[Shape], batch_size: int, itemsize: int) -> None:
        what, cure = "Training", "Use smaller hidden_shapes or a smaller batch_size."
        if self._is_factored(shapes[0]):
            n_reals = training_reals(shapes, batch_size, thread_count(self.n_threads))
        else:
            widths = list(map(math.prod, shapes))
            n_weights = sum(a * b for a, b in pairwise(widths)) * (1 if self.tied_weights else 2)
            n_reals = 4 * n_weights + 5 * batch_size * sum(widths)
            what = f"Training {n_weights:,} weights"
            cure = (
                "Use weights='factored' for tensors, smaller hidden_shapes, or tied_weights=True."
            )
        require_memory(itemsize * n_reals, f"{what}, from shape {shapes[0]} to {shapes[1:]},", cure)

    def _solver(self) -> Solver:
        return Solver(
            name=self.solver,
            n_epochs=self.n_epochs,
            batch_size=self._batch_size(self.sample_shape_),
            learning_rate=self.learning_rate,
            n_threads=thread_count(self.n_threads),
            verbose=self.verbose,
            threshold=self.threshold,
            validation_fraction=self.validation_fraction,
            tol=self.tol,
            patience=self.patience,
        )

    def _objective(self, level: int | None = None) -> Objective:
        """That of one level's auto-encoder, or of the whole unrolled stack."""
        layers, frozen = self._stack.layers, self._stack.layers[: level or 0]
        metric, loss = self.metric_, self.loss
        if level is not None:
            layers = [layers[level], layers[-1 - level]]
        if level:
            sigma = self.sigma if isinstance(self.sigma, Real) else 0.0
            metric = TensorMetric(self.hidden_shapes_[level - 1], sigma)
            loss = loss if self.activation == "sigmoid" else "squared"
            if self.activation == "relu":  # so that no output can die; ReLU then only helps
                layers[1] = replace(layers[1], activation="linear")

        penalties = Regularisers(
            sparsity=self.sparsity,
            sparsity_target=self.sparsity_target or 0.0,
            contraction=self.contraction,
        )
        regularisers = [penalties] * (len(layers) // 2) + [Regularisers()] * (len(layers) // 2)
        regularisers[0] = penalties._replace(**{self.noise_kind: self.noise})
        regularisers[len(layers) // 2] = Regularisers(masking=self.dropout)
        return Objective(
            layers,
            regularisers,
            loss,
            metric,
            frozen=frozen,
            euclidean_weight=self.euclidean_weight if any(metric.sigmas) else 0.0,
            weight_decay=self.weight_decay,
        )

    # ---- Using the model ----

    @per_row
    def transform(self, X: Samples) -> Array:
        """The top layer's codes, one flat row per sample; float32 unless precision is float64."""
        return self._codes(X)

    @per_row
    def encode(self, X: Samples) -> Array:
        """The top layer's codes, of shape (n_samples, *hidden_shapes_[-1])."""
        return self._codes(X).reshape(-1, *self.hidden_shapes_[-1])

    def _codes(self, X: Samples) -> Array:
        require_fitted(self)
        rows, depth = read_samples(self, X), len(self.hidden_shapes_)
        top = self._stack.layers[depth - 1]
        out = np.empty((rows.n_rows, top.n_outputs), top.dtype)
        return self._stack.apply(rows, slice(depth), out, thread_count(self.n_threads))

    @per_row
    def inverse_transform(self, X: Samples) -> Array:
        """Samples in the input's shape and units, from codes that are flat or in their shape."""
        require_fitted(self)
        rows, shape = as_rows(X), self.hidden_shapes_[-1]
        if rows.sample_shape not in (shape, (math.prod(shape),)):
            raise ValueError(
                f"The codes have shape {rows.sample_shape} per sample, but this model's have shape "
                f"{shape}. Pass what transform or encode gave."
            )
        out = np.empty((rows.n_rows, self._stack.layers[-1].n_outputs), self._input_dtype)
        decoders = slice(len(self.hidden_shapes_), None)
        self._stack.apply(rows, decoders, out, thread_count(self.n_threads), unscale=True)
        return out.reshape(-1, *self.sample_shape_)

    @per_row
    def reconstruction_error(self, X: Samples) -> Array:
        """Each sample's mean squared error, in the input's units."""
        return self._errors(X, in_input_units=True)

    @per_row
    def score_samples(self, X: Samples) -> Array:
        """Minus each sample's mean squared error in scaled units: the lower, the odder.

        Scaled, so that a column counts the same whatever unit it is in.
        """
        return -self._errors(X, in_input_units=False)

    def score(self, X: Samples, y: object = None) -> float:
        """Minus the mean reconstruction error, for model selection. y is ignored."""
        return -float(self.reconstruction_error(X).mean())

    def _errors(self, X: Samples, in_input_units: bool) -> Array:
        require_fitted(self)
        rows, n_threads = read_samples(self, X), thread_count(self.n_threads)
        out = np.empty(rows.n_rows)
        return self._stack.apply(rows, slice(None), out, n_threads, unscale=in_input_units)

    # ---- Fitted attributes ----

    @property
    def loss_curve_(self) -> list[float]:
        return [loss for stage in self.history_ for loss in stage.losses]

    @property
    def weights_(self) -> list[Array | list[Array]]:
        return [
            [read_only(factor if layer.expands else factor.T) for factor in layer.factors]
            if isinstance(layer, FactoredLayer)
            else read_only(layer.matrix.T.reshape(-1, *shape))
            for layer, shape in zip(self._stack.layers, self._unrolled_shapes()[:-1], strict=True)
        ]

    @property
    def biases_(self) -> list[Array]:
        return [
            read_only(layer.bias.values.reshape(shape))
            for layer, shape in zip(self._stack.layers, self._unrolled_shapes()[1:], strict=True)
        ]

    @property
    def offset_(self) -> Array:
        return read_only(self._stack.scaling.offset_and_factor[0].reshape(self.sample_shape_))

    @property
    def scale_(self) -> Array:
        return 1 / self._stack.scaling.offset_and_factor[1].reshape(self.sample_shape_)

    @property
    def precision_(self) -> str:
        formats = {layer.product_format(self._stack.precision) for layer in self._stack.layers}
        return min(formats - {"full"}, default=self._stack.layers[0].dtype.name)

    @property
    def _n_features_out(self) -> int:
        return math.prod(self.hidden_shapes_[-1])

    def _unrolled_shapes(self) -> list[Shape]:
        shapes = [self.sample_shape_, *self.hidden_shapes_]
        return shapes + shapes[-2::-1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = [weight_type(self.precision).name]
        return tags
