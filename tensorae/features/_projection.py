"""An affine map of rows, run as one linear layer."""

from __future__ import annotations

import numpy as np

from .. import _core
from .._input import Array, Rows
from ..networks._layers import DenseLayer, Parameters, run_layers


class Projection:
    """``((x - offset) * factor) @ matrix + bias``; the factor brings x to a size of about 1.

    Dense rows are centred element by element, which keeps their digits far from the origin. For
    sparse rows the offset moves into the bias, so that they stay sparse.
    """

    def __init__(
        self,
        matrix: Array,
        offset: Array,
        factor: Array,
        dtype: _core.FloatType,
        *,
        for_sparse: bool,
        bias: Array | float = 0.0,
    ) -> None:
        if for_sparse:
            bias, offset = bias - np.einsum("i,ij->j", offset * factor, matrix), 0 * offset
        n_inputs, n_outputs = matrix.shape
        self.layer = DenseLayer(
            Parameters(n_inputs, n_outputs, dtype), Parameters(1, n_outputs, dtype), "linear"
        )
        self.layer.matrix[...], self.layer.bias.values[...] = matrix, bias
        self.kernel = self.layer.kernel("float32")
        self.scaling, self.for_sparse = np.stack([offset, factor]), for_sparse

    def apply(self, rows: Rows, n_threads: int) -> Array:
        return run_layers(
            [self.layer],
            [self.kernel],
            rows,
            np.empty((rows.n_rows, self.layer.n_outputs), self.layer.dtype),
            n_threads,
            scaling=self.scaling,
            keeps_zeros=self.for_sparse,
        )
