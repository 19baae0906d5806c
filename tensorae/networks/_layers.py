"""Layers, their parameters, and running samples forward through them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core
from .._columns import column_statistics
from .._estimator import Derived
from .._input import Array, Rows, refuse_non_finite
from .._matrices import aligned_zeros
from .._runtime import WORK_PER_CALL
from ._scaling import Scaling

if TYPE_CHECKING:
    from .._core import interface


def weight_type(precision: str | None) -> np.dtype:
    return np.dtype(np.float64 if precision == "float64" else np.float32)


class Parameters:
    """A matrix in the kernels' layout, ``array[row, plane, padded column]``.

    Plane 0 holds the values; a solver keeps its state in further planes while it runs.
    """

    def __init__(
        self, n_rows: int, n_columns: int, dtype: _core.FloatType, n_planes: int = 1
    ) -> None:
        self.n_columns = n_columns
        stride = _core.kernels(dtype).padded(n_columns)
        self.array = aligned_zeros((n_rows, n_planes, stride), dtype)

    def plane(self, number: int) -> Array:
        return self.array[:, number, : self.n_columns]

    @property
    def values(self) -> Array:
        return self.plane(0)

    def set_planes(self, n_planes: int) -> None:
        """Make the array writable, with that many planes; new ones start at zero."""
        old = self.array
        is_fit = old.flags.carray and _core.kernels(old.dtype).address_of(old) % 64 == 0
        if old.shape[1] != n_planes or not is_fit:
            self.array = aligned_zeros((len(old), n_planes, old.shape[2]), old.dtype)
            n_kept = n_planes if old.shape[1] == n_planes else 1
            self.array[:, :n_kept] = old[:, :n_kept]


@dataclass
class DenseLayer:
    """``output = activation(input @ matrix + bias)`` on flattened samples."""

    weights: Parameters
    bias: Parameters
    activation: str
    transposed: bool = False  # the weights are an encoder's, and the matrix is their transpose
    reads_codes: bool = False  # an encoder above the first

    @property
    def matrix(self) -> Array:
        return self.weights.values.T if self.transposed else self.weights.values

    @property
    def n_inputs(self) -> int:
        return self.weights.n_columns if self.transposed else len(self.weights.array)

    @property
    def n_outputs(self) -> int:
        return self.bias.n_columns

    @property
    def dtype(self) -> np.dtype:
        return self.bias.array.dtype

    @property
    def work(self) -> int:
        """For one row, in multiply-adds."""
        return self.n_inputs * self.n_outputs

    def product_format(self, precision: str) -> str:
        """The number format of this layer's products."""
        if precision == "auto":
            # In a narrow layer, converting the operands costs more than their product saves.
            is_wide = min(self.n_inputs, self.n_outputs) >= 32
            return "int16" if is_wide and _core.has_fast_int16() else "full"
        return precision if precision in ("int16", "bfloat16") else "full"

    def kernel(self, precision: str, *factoring: Any) -> interface.Layer:
        if precision == "bfloat16":  # only now, since MKL takes a while to load
            _core.kernels(self.dtype).use_bfloat16_gemm(_core.bfloat16_gemm())
        return _core.kernels(self.dtype).Layer(
            self.weights.array,
            self.bias.array,
            self.n_inputs,
            self.n_outputs,
            self.activation,
            self.transposed,
            self.product_format(precision),
            *factoring,
        )


def parameters_of(layers: list[DenseLayer]) -> list[Parameters]:
    """Each weight matrix once, then the biases."""
    weights = [layer.weights for layer in layers if not layer.transposed]
    return weights + [layer.bias for layer in layers]


def unusable_input(rows: Rows, name: str = "X") -> ValueError:
    """The error for rows in which a kernel met a value it could not use."""
    refuse_non_finite(rows, name)
    return ValueError(
        f"{name} has values over {_core.kernels(np.float32).INPUT_LIMIT:.0e} times the scale that "
        "the model works in. Check its units, and look for codes that stand for missing values."
    )


class Chain:
    """Layers made ready to run, after a scaling of their input. Several threads may apply it."""

    def __init__(
        self,
        layers: list[DenseLayer],
        kernel_layers: list[interface.Layer],
        scaling: Array | None,
        keeps_zeros: bool,
    ) -> None:
        self.kernels, self.arguments = (
            _core.kernels(layers[0].dtype),
            (kernel_layers, scaling, keeps_zeros),
        )
        self.keeps_zeros, self.n_first_outputs = keeps_zeros, layers[0].n_outputs
        self.row_work = sum(layer.work + 100 for layer in layers)
        self.row_size = row_size = layers[0].n_inputs + sum(layer.n_outputs for layer in layers)
        # Enough rows to repay reading the weights, and few enough to stay in cache where they can.
        in_cache = min(192, max(2**19 // row_size, min(48, 2**23 // row_size), 1))
        # Short rows come in greater numbers, to repay the threads' start too.
        self.rows_per_thread = max(in_cache, 2**15 // row_size)
        self.idle: dict[tuple[int, int, bool], interface.Network] = {}

    def apply(
        self, rows: Rows, out: Array, n_threads: int, output_scaling: Array | None = None
    ) -> Array:
        """Write each row's output; a 1-D out takes its mean squared difference from the input."""
        if not rows.n_rows:
            return out
        capacity = min(rows.n_rows, self.rows_per_thread * n_threads)
        key = capacity, n_threads, rows.is_sparse
        network = self.idle.pop(key, None)
        network = network or self.kernels.Network(*self.arguments, capacity, n_threads)
        work = self.row_work
        if rows.is_sparse and self.keeps_zeros:  # the first layer pays for the stored entries only
            work -= max(0, rows.n_columns - 8 * rows.data.nnz // rows.n_rows) * self.n_first_outputs
        n_batches = max(1, WORK_PER_CALL // (2 * work * self.rows_per_thread))
        for part, block in rows.blocks(capacity * n_batches):
            if not network.apply(self.kernels.Table(block), out[part], output_scaling):
                raise unusable_input(rows)
        # For a small job, fresh buffers would take as long as the products: keep the last set.
        if capacity * self.row_size <= 2**18:
            self.idle = {key: network}
        return out


class Stack:
    """A model's layers with the scaling of its input. Several threads may apply it at once."""

    def __init__(self, layers: list[DenseLayer], scaling: Scaling, precision: str) -> None:
        self.layers, self.scaling, self.precision = layers, scaling, precision
        self.forget_packed_weights()

    def forget_packed_weights(self) -> None:
        """Call this whenever the parameters or the precision change."""
        self._derived = Derived()

    def check_input(self, rows: Rows, weights: Array | None, n_threads: int) -> None:
        """Refuse now the rows that training would stop at."""
        kernels, scaling = _core.kernels(self.layers[0].dtype), self.scaling.offset_and_factor
        is_plain = rows.in_place is not None and not (rows.is_sparse or rows.is_streamed)
        if is_plain and kernels.are_usable_rows(kernels.Table(rows.in_place), scaling, n_threads):
            return
        if column_statistics(rows, weights, n_threads).largest(*scaling) >= kernels.INPUT_LIMIT:
            raise unusable_input(rows)

    def _kernel_layers(self) -> list[interface.Layer]:
        layers = [layer.kernel(self.precision) for layer in self.layers]
        if self.scaling.keeps_zeros and self.precision == "auto":
            # As for sparse rows, so that a row gives the same result in either storage.
            layers[0] = self.layers[0].kernel("float32")
        return layers

    def apply(
        self, rows: Rows, span: slice, out: Array, n_threads: int, *, unscale: bool = False
    ) -> Array:
        """Run rows through a span of the layers. With ``unscale``, out is in the input's units."""
        chain = self._derived.get((span.start, span.stop), lambda: self._chain(span))
        undoing = self._derived.get("undoing", self.scaling.undoing) if unscale else None
        return chain.apply(rows, out, n_threads, undoing)

    def _chain(self, span: slice) -> Chain:
        layers, kernels = self.layers[span], self._derived.get("layers", self._kernel_layers)[span]
        if span.start:
            unscaled = np.repeat([[0.0], [1.0]], layers[0].n_inputs, axis=1)
            return Chain(layers, kernels, unscaled, keeps_zeros=False)
        return Chain(layers, kernels, self.scaling.offset_and_factor, self.scaling.keeps_zeros)
