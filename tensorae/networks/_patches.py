"""One auto-encoder shared over every patch of a sample, then pooling."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval

from .. import _core
from .._columns import column_statistics
from .._dense import falling_eigenpairs
from .._estimator import (
    COUNT,
    POSITIVE,
    Derived,
    Model,
    Seed,
    all_or_nothing,
    draw_seed,
    read_only,
    require_fitted,
)
from .._input import (
    Array,
    Rows,
    Samples,
    Shape,
    per_row,
    read_samples,
    read_training_samples,
    refuse_non_finite,
)
from .._matrices import lower_gram, mirrored, padded_copy, sparse_kernel
from .._runtime import WORK_PER_CALL, require_memory, serial_blas, thread_count
from ..algebra._indexing import ShapeLike
from ..algebra._metric import Sigma
from ._atoms import start_from_atoms
from ._autoencoder import TensorAutoencoder
from ._channels import channel_scaling
from ._examples import Examples
from ._geometry import Geometry
from ._layers import DenseLayer, Parameters, unusable_input, weight_type
from ._projection import Projection

if TYPE_CHECKING:
    from .._core import interface

# Arguments that go to the auto-encoder of the patches as they are.
_PASSED_ON = (
    "sigma",
    "activation",
    "noise",
    "sparsity",
    "weight_decay",
    "solver",
    "batch_size",
    "precision",
    "n_threads",
    "verbose",
)
_SHAPE = [tuple, list, np.ndarray, Integral, None]
_MOST_PATCHES = 50_000
_MOST_ELEMENTS = 2**24  # in the patches of one draw, and in the samples they are drawn from
_FEWEST_SAMPLES = 8
_AUTO_STEPS = 400
_UNSEEN = 0.02  # a variance; that of an element is about 1


class PatchAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Filters learned from random patches, applied at every place and pooled.

    Each patch is centred, divided by its contrast and whitened. A sparse auto-encoder with tied
    weights learns half of the filters from such patches, and the other half are their negatives.
    With ReLU codes it starts from k-means on the patches' directions. A feature is the square root
    of one filter's mean code over one cell of the sample.

    A patch covers a channel mode whole: one no longer than 4, or a last mode whose slices have no
    order. Shapes may be given for all modes, for the others alone, or as one number.

    Parameters
    ----------
    patch_shape : int or tuple, optional
        By default about a fifth of each mode: 6 x 6 for 32 x 32, and from 4 x 4 to 12 x 12.
    n_filters : int
    pool_shape : int or tuple, optional
        The cells along each mode, which overlap by half. By default 8, 3 x 3 or 3 x 3 x 3.
    stride : int or tuple, optional
        By default 1, or enough to leave a picture about 32 x 32 places.
    n_patches : int, optional
        How many to draw in each call of `fit` or `partial_fit`; by default up to 50,000.
    contrast_floor : float or None
        Added to a patch's variance before it is divided by the root of that. Each channel has been
        scaled to variance 1. None neither centres nor divides.
    whitening_floor : float or None
        Added to the eigenvalues in ZCA whitening. None does not whiten.
    sparsity : float
        Weight of the codes' L1 norm.
    cutoff : float or None
        Each filter is scaled so that its response has variance 1 over the drawn patches, and its
        bias lies this far below the mean. None keeps the auto-encoder's own scales and biases.
    n_epochs : "auto" or int
        Passes over the drawn patches. 0 leaves the filters random.
    sigma, activation, noise, weight_decay, solver, batch_size, learning_rate, precision
        As for `TensorAutoencoder`. Codes that can be negative are pooled without the root.
    random_state : int, RandomState or Generator, optional
    n_threads : int, optional
    verbose : bool

    Attributes
    ----------
    filters_ : read-only array of shape (n_filters, *patch_shape_)
        With the whitening folded in: a code is ``activation(filter . patch + bias)``.
    biases_ : read-only array of shape (n_filters,)
    patch_shape_, stride_ : tuples, with one entry for each mode
    pool_shape_ : tuple, without the channel modes
    offset_, scale_ : arrays that broadcast to a sample
        Patches are taken from ``(X - offset_) / scale_``.
    autoencoder_ : TensorAutoencoder
        Of the whitened patches.
    loss_curve_ : list of floats
    sample_shape_ : tuple
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **{
            name: TensorAutoencoder._parameter_constraints[name]
            for name in (*_PASSED_ON, "learning_rate", "n_epochs", "random_state")
        },
        **dict.fromkeys(("patch_shape", "pool_shape", "stride"), _SHAPE),
        "n_filters": [COUNT],
        "n_patches": [COUNT, None],
        "contrast_floor": [POSITIVE, None],
        "whitening_floor": [POSITIVE, None],
        "cutoff": [Interval(Real, -100, 100, closed="both"), None],
    }
    sample_shape_: Shape
    autoencoder_: TensorAutoencoder

    def __init__(
        self,
        patch_shape: ShapeLike | None = None,
        n_filters: int = 512,
        pool_shape: ShapeLike | None = None,
        *,
        stride: ShapeLike | None = None,
        n_patches: int | None = None,
        contrast_floor: float | None = 0.1,
        whitening_floor: float | None = 0.2,
        sparsity: float = 0.5,
        cutoff: float | None = 0.5,
        sigma: Sigma | str = 0.0,
        activation: str = "relu",
        noise: float = 0.0,
        weight_decay: float = 0.0,
        solver: str = "adam",
        n_epochs: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        precision: str = "auto",
        random_state: Seed = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.patch_shape = patch_shape
        self.n_filters = n_filters
        self.pool_shape = pool_shape
        self.stride = stride
        self.n_patches = n_patches
        self.contrast_floor = contrast_floor
        self.whitening_floor = whitening_floor
        self.sparsity = sparsity
        self.cutoff = cutoff
        self.sigma = sigma
        self.activation = activation
        self.noise = noise
        self.weight_decay = weight_decay
        self.solver = solver
        self.n_epochs = n_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.precision = precision
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    # ---- Training ----

    def fit(self, X: Samples, y: object = None) -> PatchAutoencoder:
        """Learn from X, of shape (n_samples, I1, ..., IN). y is ignored."""
        with all_or_nothing(self):
            self._fit(Examples(read_training_samples(self, X)))
        return self

    def partial_fit(self, X: Samples, y: object = None) -> PatchAutoencoder:
        """One pass over patches drawn from X. A first call learns the scaling and the whitening."""
        with all_or_nothing(self):
            if hasattr(self, "sample_shape_"):
                self._train_further(Examples(read_samples(self, X)))
            else:
                self._fit(Examples(read_training_samples(self, X)), is_one_pass=True)
        return self

    def _fit(self, examples: Examples, is_one_pass: bool = False) -> None:
        with serial_blas():
            patches = self._start(examples)
            inner = self.autoencoder_.fit(patches)  # with no epochs yet, this draws the weights
            inner.n_epochs, inner.history_ = self._n_epochs(len(patches)), []
            if inner.n_epochs and self.activation == "relu":
                start_from_atoms(inner._stack.layers[0], patches, self._seed, self._n_threads)
            if is_one_pass:
                inner.partial_fit(patches)
            else:
                inner._train_stage(Examples(Rows(patches)), 0)
            self._fold()

    def _train_further(self, examples: Examples) -> None:
        rows, known = self._some_of(examples), self._geometry
        patch_shape = known.patch_shape if self.patch_shape is None else self.patch_shape
        asked = Geometry.settle(rows, patch_shape, self.stride, self.pool_shape, known.is_channel)
        if (asked, self.n_filters, self.contrast_floor) != (
            known,
            len(self._biases),
            self._contrast_floor,
        ):
            raise ValueError(
                "n_filters, the shapes, stride and contrast_floor cannot change once a model is "
                "fitted. Call fit to start again."
            )
        with serial_blas():
            patches = self._whitened(self._draw(rows))
            self.autoencoder_.set_params(**self._training_arguments()).partial_fit(patches)
            self._fold()

    def _n_epochs(self, n_patches: int) -> int | str:
        if self.n_epochs == "auto" and self.solver == "adam":
            return int(np.clip(round(_AUTO_STEPS * 128 / n_patches), 1, 30))
        return self.n_epochs

    def _training_arguments(self) -> dict[str, Any]:
        rate = self.learning_rate
        if rate == "auto" and self.solver == "adam" and self.activation == "relu":
            rate = 0.01 / math.sqrt(math.prod(self.patch_shape_))  # it starts near its goal
        return {name: getattr(self, name) for name in _PASSED_ON} | {"learning_rate": rate}

    def _start(self, examples: Examples) -> Array:
        """Settle everything but the filters, and return the first patches to learn them from."""
        self._seed, self._n_draws, n_threads = draw_seed(self.random_state), 0, self._n_threads
        self._dtype = weight_type(self.precision)
        self._contrast_floor = self.contrast_floor
        rows = self._some_of(examples)
        self.sample_shape_ = rows.sample_shape
        self._geometry = Geometry.settle(rows, self.patch_shape, self.stride, self.pool_shape)
        self.offset_, self.scale_ = channel_scaling(rows, self._geometry.is_channel, n_threads)

        patches = self._draw(rows)
        self._patch_mean = column_statistics(Rows(patches), None, n_threads).mean
        scaling = np.stack([self._patch_mean, np.ones_like(self._patch_mean)])
        gram = mirrored(lower_gram(Rows(patches), None, self._dtype, n_threads, scaling))
        self._covariance, self._whitening = gram / len(patches), None
        if self.whitening_floor is not None:
            values, vectors = falling_eigenpairs(self._covariance)
            gains = (np.maximum(values, 0) + self.whitening_floor) ** -0.5
            self._whitening = (vectors * gains) @ vectors.T

        self.autoencoder_ = TensorAutoencoder(
            [(self.n_filters + 1) // 2],
            tied_weights=True,
            scaling=None,
            n_epochs=0,
            random_state=self._seed,
            **self._training_arguments(),
        )
        return self._whitened(patches)

    def _some_of(self, examples: Examples) -> Rows:
        """Enough of the samples that have weight to draw from, in memory."""
        rows = examples.rows
        refuse_non_finite(rows)
        most = max(_FEWEST_SAMPLES, _MOST_ELEMENTS // rows.n_columns)
        numbers = examples.drawn(most, self._seed + self._n_draws)
        if len(numbers) == rows.n_rows and rows.in_place is not None and not rows.is_streamed:
            return rows
        return rows.subset(numbers)

    def _draw(self, rows: Rows) -> Array:
        """Random patches, with their contrast normalised."""
        corners, size = self._geometry.corners(), math.prod(self.patch_shape_)
        n = self.n_patches or min(
            _MOST_PATCHES, rows.n_rows * len(corners), max(_MOST_ELEMENTS // size, 4 * size)
        )
        require_memory(
            size * (2 * n * self._dtype.itemsize + 40 * size + 24 * self.n_filters),
            f"Learning from {n} patches of shape {self.patch_shape_}",
            "Use a smaller patch_shape, n_patches or n_filters.",
        )
        rng = np.random.default_rng([self._seed, self._n_draws, 1])
        n_places, self._n_draws = rows.n_rows * len(corners), self._n_draws + 1
        samples, places = np.divmod(np.sort(rng.choice(n_places, n, n > n_places)), len(corners))
        patches, table = np.empty((n, size), self._dtype), self._kernels.Table(rows.in_place)
        if not self._patches().draw(table, samples, corners[places], patches, self._n_threads):
            raise unusable_input(rows)
        return patches

    def _whitened(self, patches: Array) -> Array:
        if self._whitening is None:
            patches -= self._patch_mean.astype(self._dtype)
        else:
            ones = np.ones_like(self._patch_mean)
            whiten = Projection(self._whitening, (self._patch_mean, ones), self._dtype)
            patches = whiten.apply(Rows(patches), self._n_threads)
        return patches.reshape(-1, *self.patch_shape_)

    def _fold(self) -> None:
        """Move the whitening into the filters."""
        layer = self.autoencoder_._stack.layers[0]
        filters = layer.matrix.T.astype(np.float64)
        filters = filters if self._whitening is None else filters @ self._whitening
        bias = layer.bias.values[0]
        if self.cutoff is not None:
            # Where no patch varies, a filter still holds its random start. Take that out.
            ridged = self._covariance + _UNSEEN * np.eye(len(self._covariance))
            filters = filters - _UNSEEN * np.linalg.solve(ridged, filters.T).T
            variances = np.einsum("ij,ij->i", filters @ self._covariance, filters)
            # A filter that no drawn patch excites must not be blown up.
            floors = 1e-4 * np.einsum("ij,ij->i", filters, filters) + 1e-60
            filters, bias = filters / np.sqrt(variances + floors)[:, None], -self.cutoff
        shift = filters @ self._patch_mean
        self._filters = filters.astype(self._dtype)
        self._biases = np.append(bias - shift, bias + shift)[: self.n_filters].astype(self._dtype)
        self._derived = Derived()

    # ---- Using the model ----

    @property
    def _kernels(self) -> interface.Kernels:
        return _core.kernels(self._dtype)

    @property
    def _n_threads(self) -> int:
        return thread_count(self.n_threads)

    def _patches(self) -> interface.Patches:
        parts = (
            np.broadcast_to(a, self.sample_shape_).ravel() for a in (self.offset_, 1 / self.scale_)
        )
        floor = -1 if self._contrast_floor is None else max(self._contrast_floor, 1e-30)
        return self._kernels.Patches(*self._geometry.runs(), np.stack(list(parts)), floor)

    def _bank(self) -> tuple[interface.FilterBank, int]:
        """The kernel, and its multiply-adds for one sample."""
        (half, size), dtype, stack = self._filters.shape, self._dtype, self.autoencoder_._stack
        activation = stack.layers[0].activation
        layer = DenseLayer(Parameters(size, half, dtype), Parameters(1, half, dtype), activation)
        biases = np.resize(self._biases, (2, half))
        layer.matrix[...], layer.bias.values[...] = self._filters.T, biases[0]
        corners, starts, cells = self._geometry.pooling()
        bank = self._kernels.FilterBank(
            self._patches(),
            layer.kernel(stack.precision),
            padded_copy(biases[1], dtype),
            len(self._biases),
            corners,
            starts,
            sparse_kernel(cells, dtype),
            activation in ("relu", "sigmoid"),
            self._n_threads,
        )
        return bank, len(corners) * (size + 24) * (half + 24) + 24 * math.prod(self.sample_shape_)

    @per_row
    def transform(self, X: Samples) -> Array:
        """The features, one flat row per sample; float32 unless precision is float64."""
        require_fitted(self)
        return self._features(read_samples(self, X), self._n_threads)

    @per_row
    def encode(self, X: Samples) -> Array:
        """The features, of shape (n_samples, *pool_shape_, n_filters)."""
        require_fitted(self)
        features = self._features(read_samples(self, X), self._n_threads)
        return features.reshape(len(features), *self.pool_shape_, len(self._biases))

    def _features(self, rows: Rows, n_threads: int) -> Array:
        return self._write_features(rows, self._room_for(rows, self._n_features_out), n_threads)

    def _room_for(self, rows: Rows, n_features: int) -> Array:
        require_memory(
            rows.n_rows * n_features * self._dtype.itemsize,
            f"{n_features} features for each of {rows.n_rows} samples",
            "Pass X in parts, or use fewer filters or cells.",
        )
        return np.empty((rows.n_rows, n_features), self._dtype)

    def _write_features(self, rows: Rows, out: Array, n_threads: int) -> Array:
        bank, work = self._derived.get("bank", self._bank)
        for span, block in rows.blocks(max(1, WORK_PER_CALL * n_threads // work)):
            if not bank.apply(self._kernels.Table(block), out[span], n_threads):
                raise unusable_input(rows)
        return out

    @property
    def patch_shape_(self) -> Shape:
        return self._geometry.patch_shape

    @property
    def stride_(self) -> Shape:
        return self._geometry.stride

    @property
    def pool_shape_(self) -> Shape:
        return self._geometry.pool_shape

    @property
    def filters_(self) -> Array:
        both = np.concatenate([self._filters, -self._filters])[: len(self._biases)]
        return read_only(both.reshape(-1, *self.patch_shape_))

    @property
    def biases_(self) -> Array:
        return read_only(self._biases.view())

    @property
    def loss_curve_(self) -> list[float]:
        return self.autoencoder_.loss_curve_

    @property
    def _n_features_out(self) -> int:
        return math.prod(self.pool_shape_) * len(self._biases)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = [weight_type(self.precision).name]
        return tags
