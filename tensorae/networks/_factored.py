"""Layers whose weight tensor is a product of one matrix for each mode, and where they start."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, logit

from .. import _core
from .._dense import falling_eigenpairs
from .._input import Array, Shape, spans
from .._runtime import serial_blas
from ._examples import Examples
from ._layers import DenseLayer, Parameters
from ._scaling import Scaling

if TYPE_CHECKING:
    from .._core import interface

_START_ELEMENTS = 2**24  # in the samples that the start is made from
_FEWEST_START_ROWS = 4
_LONGEST_GRAM = 1024
_RELU_MARGIN = 4.0  # standard deviations from a code's mean down to zero


@dataclass
class FactoredLayer(DenseLayer):
    """The weights stack one (long, short) matrix for each mode; a decoder expands by them."""

    factor_shapes: tuple[tuple[int, int], ...] = ()
    expands: bool = False

    @property
    def factors(self) -> list[Array]:
        """Views of the matrices, each of shape (long, short)."""
        ends = np.cumsum([long for long, _ in self.factor_shapes])
        return [
            self.weights.values[end - long : end, :short]
            for end, (long, short) in zip(ends, self.factor_shapes, strict=True)
        ]

    @property
    def n_inputs(self) -> int:
        return math.prod(lengths[self.expands] for lengths in self.factor_shapes)

    @property
    def work(self) -> int:
        # Moving the sample through memory costs as much as the products do.
        return max(self.n_inputs, self.n_outputs) * (self.weights.n_columns + 64)

    def product_format(self, precision: str) -> str:
        # Each element meets too few weights to repay its conversion to 16 bits.
        return super().product_format("float32" if precision == "auto" else precision)

    def kernel(self, precision: str, *factoring: Any) -> interface.Layer:
        return super().kernel(precision, self.factor_shapes, self.expands)


def default_ranks(shape: Shape) -> Shape:
    """A quarter of each mode, and all of one as short as a colour mode."""
    return tuple(min(length, max(4, math.ceil(length / 4))) for length in shape)


def training_reals(shapes: list[Shape], batch_size: int, n_threads: int) -> int:
    """About how many reals a step holds: tensors and gradients for each row, and the biases."""
    total = 3 * math.prod(shapes[0]) * min(n_threads, batch_size)
    for longs, shorts in pairwise(shapes):
        stages = [math.prod(shorts[:k] + longs[k:]) for k in range(len(longs) + 1)]
        in_row = 4 * sum(stages) + 2 * sum(longs) * (max(shorts) + 16)
        total += batch_size * in_row + 24 * (stages[0] + stages[-1])
    return total


def unrolled_factored_layers(
    shapes: list[Shape],
    examples: Examples,
    scaling: Scaling,
    activation: str,
    output_activation: str,
    *,
    tied: bool,
    dtype: _core.FloatType,
    n_planes: int,
    seed: int,
) -> list[DenseLayer]:
    """Encoders from the input up, then decoders down, that start as a Tucker projection.

    The factors are the mode-wise singular vectors of some of the rows. Biases and scales put every
    unit where its activation is nearly linear, so that the start loses no more than the projection.
    """
    rng, (offset, factor) = np.random.default_rng(seed), scaling.offset_and_factor
    rows, mean = examples.rows, scaling.mean
    most = max(_FEWEST_START_ROWS, _START_ELEMENTS // rows.n_columns)
    block = rows.copy_of(examples.drawn(most, seed))
    samples = np.empty(block.shape, dtype)
    for span in spans(len(block), max(1, 2**16 // rows.n_columns)):
        samples[span] = (block[span] - offset) * factor - mean

    encoders: list[DenseLayer] = []
    decoders: list[DenseLayer] = []
    for level, (longs, shorts) in enumerate(pairwise(shapes)):
        with serial_blas():
            bases, codes = _mode_bases(samples.reshape(-1, *longs), shorts, rng)
        closing = activation if level else output_activation
        rest, closing_slope = _inverse(closing, mean)
        variances = np.mean(codes * codes, axis=0, dtype=np.float64)
        slope = 0.25 if activation == "sigmoid" else 1.0
        # Bounded units must have room for the widest code.
        size = variances.mean() if activation in ("relu", "linear") else 4 * variances.max()
        up = (slope * closing_slope) ** -0.5 if tied else 1 / (math.sqrt(size) or 1)
        down = 1 / (up * slope * closing_slope)
        margin = _RELU_MARGIN * up * np.sqrt(variances + np.median(variances))
        centre = margin if activation == "relu" else np.zeros_like(margin)
        code_mean = expit(centre) if activation == "sigmoid" else centre

        pairs = tuple(zip(longs, shorts, strict=True))
        encoder = _layer(pairs, bases, up, None, dtype, n_planes, activation, False)
        encoder.reads_codes = level > 0
        shared = encoder.weights if tied else None
        decoder = _layer(pairs, bases, down, shared, dtype, n_planes, closing, True)
        with serial_blas():
            encoder.bias.values[0] = centre - up * _through(mean, bases)
            decoder.bias.values[0] = rest - down * _through(code_mean, [U.T for U in bases])
        encoders.append(encoder)
        decoders.insert(0, decoder)
        samples, mean = codes * codes.dtype.type(up * slope), code_mean
    return encoders + decoders


def _mode_bases(
    samples: Array, ranks: Shape, rng: np.random.Generator
) -> tuple[list[Array], Array]:
    """The sequentially truncated higher-order SVD: each mode's basis, and the flat cores."""
    bases, cores = [], samples
    for rank in ranks:  # each mode comes to the front in turn, and leaves at the back
        length = cores.shape[1]
        fibres = np.moveaxis(cores, 1, -1).reshape(-1, length)
        basis = _leading_axes(fibres, min(rank, length), rng)
        spare = 1e-3 * rng.standard_normal((length, rank - basis.shape[1]))  # so that they learn
        bases.append(np.hstack([basis, spare]))
        cores = (fibres @ bases[-1].astype(cores.dtype)).reshape(len(cores), *cores.shape[2:], rank)
    return bases, cores.reshape(len(cores), -1)


def _leading_axes(fibres: Array, rank: int, rng: np.random.Generator) -> Array:
    """The rows' right singular vectors, as columns; for a long mode, those of some of the rows."""
    if fibres.shape[1] <= _LONGEST_GRAM:
        return falling_eigenpairs((fibres.T @ fibres).astype(np.float64))[1][:, :rank]
    some = fibres[rng.permutation(len(fibres))[:_LONGEST_GRAM]]
    axes = some.T @ _leading_axes(some.T, rank, rng)
    return np.linalg.qr(np.hstack([axes, rng.normal(size=(len(axes), rank - axes.shape[1]))]))[0]


def _through(flat: Array, matrices: list[Array]) -> Array:
    """A flat tensor times one matrix along each mode."""
    for matrix in matrices:
        flat = flat.reshape(len(matrix), -1).T @ matrix
    return flat.ravel()


def _inverse(activation: str, outputs: Array) -> tuple[Array, float]:
    """The input that gives these outputs, and the activation's typical slope there."""
    if activation != "sigmoid":  # tanh is only asked about 0
        return outputs, 1.0
    outputs = outputs.clip(1e-4, 1 - 1e-4)
    return logit(outputs), max(float(np.mean(outputs * (1 - outputs))), 0.05)


def _layer(
    shapes: tuple[tuple[int, int], ...],
    bases: list[Array],
    gain: float,
    shared: Parameters | None,
    dtype: _core.FloatType,
    n_planes: int,
    activation: str,
    expands: bool,
) -> FactoredLayer:
    longs, shorts = zip(*shapes, strict=True)
    weights = shared or Parameters(sum(longs), max(shorts), dtype, n_planes)
    bias = Parameters(1, math.prod(longs if expands else shorts), dtype)
    layer = FactoredLayer(weights, bias, activation, shared is not None, False, shapes, expands)
    # All factors share one rate, so give their entries one size.
    entry = (gain / math.sqrt(math.prod(longs))) ** (1 / len(longs))
    for factor, basis in zip(layer.factors, bases, strict=True):
        factor[...] = basis * entry * math.sqrt(len(basis))
    return layer
