"""A stack of layers in a file: plain matrices, without the kernels' padding."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from .._input import Array
from ..networks._factored import FactoredLayer
from ..networks._layers import DenseLayer, Parameters, Stack
from ..networks._scaling import Scaling
from ..networks._solvers import History
from ._fields import (
    FLAG,
    LOSS,
    Field,
    Sizes,
    floats,
    listed,
    mapping,
    number,
    one_of,
    optional,
    read_all,
    record,
    require,
    scalar,
    shape,
    whole,
)

ACTIVATION = one_of("linear", "relu", "sigmoid", "tanh")
HISTORY = record(
    History, name=scalar(str), losses=listed(LOSS), validation_losses=mapping(whole(), LOSS)
)


def _read_parameters(planes: Array, sizes: Sizes) -> Parameters:
    """Of shape (planes, rows, columns): the values, then what the solver keeps beside them."""
    own = {"weights' type": sizes.setdefault("weights' type", getattr(planes, "dtype", None))}
    floats("planes", "rows", "columns", dtype="weights' type").read(planes, own)
    require(len(planes) <= 3, "has more planes than any solver")
    require(len(planes) < 3 or planes[2].min() >= 0, "has a negative second moment")
    parameters = Parameters(*planes.shape[1:], planes.dtype, len(planes))  # type: ignore[call-arg]
    parameters.array[..., : planes.shape[2]] = planes.swapaxes(0, 1)
    return parameters


PARAMETERS = Field(_read_parameters, lambda item: item.array[..., : item.n_columns].swapaxes(0, 1))
_DENSE = {
    "kind": one_of("dense"),
    "weights": optional(PARAMETERS),  # None in a decoder that is tied to its encoder
    "bias": PARAMETERS,
    "activation": ACTIVATION,
    "reads_codes": FLAG,
}
_FACTORED = {
    **_DENSE,
    "kind": one_of("factored"),
    "factor_shapes": listed(shape()),
    "expands": FLAG,
}


def _write_layer(layer: DenseLayer) -> dict[str, Any]:
    stored = {
        "kind": "dense",
        "weights": None if layer.transposed else PARAMETERS.write(layer.weights),
        "bias": PARAMETERS.write(layer.bias),
        "activation": layer.activation,
        "reads_codes": layer.reads_codes,
    }
    if isinstance(layer, FactoredLayer):
        shapes = list(map(list, layer.factor_shapes))
        stored |= {"kind": "factored", "factor_shapes": shapes, "expands": layer.expands}
    return stored


def _dense_layer(**parts: Any) -> DenseLayer:
    layer = DenseLayer(**parts)
    require(layer.bias.values.shape == (1, layer.matrix.shape[1]), "has a bias of another size")
    return layer


def _factored_layer(factor_shapes: list[tuple[int, int]], **parts: Any) -> DenseLayer:
    layer = FactoredLayer(**parts, factor_shapes=tuple(factor_shapes))
    longs, shorts = zip(*factor_shapes, strict=True)
    require(layer.weights.values.shape == (sum(longs), max(shorts)), "has other factors")
    n_outputs = math.prod(longs if layer.expands else shorts)
    require(layer.bias.values.shape == (1, n_outputs), "has a bias of another size")
    return layer


def _read_layers(stored: list[dict[str, Any]], sizes: Sizes) -> list[DenseLayer]:
    layers: list[DenseLayer] = []
    for place, item in enumerate(stored):
        is_dense = item["kind"] == "dense"
        parts = read_all(_DENSE if is_dense else _FACTORED, item, sizes)
        del parts["kind"]
        if is_tied := parts["weights"] is None:
            mirror = len(stored) - 1 - place
            require(mirror < place, "has an encoder without weights")
            parts["weights"] = layers[mirror].weights
        build = _dense_layer if is_dense else _factored_layer
        layers.append(build(**parts, transposed=is_tied))
    require(layers and layers[0].n_inputs == sizes["inputs"], "do not fit the input")
    require(all(a.n_outputs == b.n_inputs for a, b in pairwise(layers)), "do not join")
    return layers


def _scaling(offset_and_factor: Array, keeps_zeros: bool, **others: Any) -> Scaling:
    offset, factor = offset_and_factor
    require(np.all(factor > 0) and not (keeps_zeros and offset.any()), "is not one that fit learns")
    return Scaling(offset_and_factor, keeps_zeros, **others)


def _stack(scaling: Scaling, layers: list[DenseLayer], precision: str) -> Stack:
    require((precision == "float64") == (layers[0].dtype == np.float64), "is in another precision")
    return Stack(layers, scaling, precision)


STACK = record(
    _stack,
    scaling=record(
        _scaling,
        offset_and_factor=floats(2, "inputs"),
        keeps_zeros=FLAG,
        mean=floats("inputs"),
        total_variance=number(),
        mean_square=number(),
        l1_norm=number(),
    ),
    layers=Field(_read_layers, lambda layers: list(map(_write_layer, layers))),
    precision=one_of("auto", "float32", "float64", "int16", "bfloat16"),
)
