"""An affine map of rows, run as one linear layer."""

from __future__ import annotations

import numpy as np

from .. import _core
from .._columns import handy_offset
from .._input import Array, Rows
from ._layers import Chain, DenseLayer, Parameters


class Projection:
    """``((x - offset) * factor) @ matrix + bias``; the factor brings x to a size of about 1.

    Dense rows are centred element by element, which keeps their digits far from the origin. For
    sparse rows the offset moves into the bias, so that they stay sparse; so does its rounding.
    """

    def __init__(
        self,
        matrix: Array,
        scaling: tuple[Array, Array] | None,
        dtype: _core.FloatType,
        *,
        for_sparse: bool = False,
        bias: Array | float = 0.0,
    ) -> None:
        """scaling: the offset and the factor, if any; sparse rows need one."""
        stacked = None if scaling is None else np.stack(scaling)
        if stacked is not None and (for_sparse or dtype == np.float32):
            offset = 0 if for_sparse else handy_offset(*stacked)
            bias = bias - np.einsum("i,ij->j", (stacked[0] - offset) * stacked[1], matrix)
            stacked[0] = offset
        n_inputs, self.n_outputs = matrix.shape
        weights = Parameters(n_inputs, self.n_outputs, dtype)
        layer = DenseLayer(weights, Parameters(1, self.n_outputs, dtype), "linear")
        layer.matrix[...], layer.bias.values[...] = matrix, bias
        self.dtype = dtype
        self.chain = Chain([layer], [layer.kernel("float32")], stacked, for_sparse)

    def apply(self, rows: Rows, n_threads: int) -> Array:
        return self.chain.apply(
            rows, np.empty((rows.n_rows, self.n_outputs), self.dtype), n_threads
        )
