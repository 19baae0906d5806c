"""The weights that training starts from."""

from __future__ import annotations

import math
from itertools import pairwise

from scipy.special import logit

from .. import _core
from ._layers import DenseLayer, Parameters
from ._scaling import Scaling

# Scales that let a signal keep its size through each kind of unit.
_GAINS = {"linear": 1.0, "tanh": 1.0, "relu": math.sqrt(2), "sigmoid": 2.0}
_FEW_UNITS = 32


def unrolled_layers(
    widths: list[int],
    scaling: Scaling,
    activation: str,
    output_activation: str,
    *,
    tied: bool,
    dtype: _core.FloatType,
    n_planes: int,
    seed: int,
    n_threads: int,
) -> list[DenseLayer]:
    """Encoders from the input up, then decoders down.

    Each decoder starts as its encoder's transpose, which is already a rough inverse.
    """

    def drawn(n_rows: int, n_columns: int, spread: float, key: int, mirrored: bool) -> Parameters:
        weights = Parameters(n_rows, n_columns, dtype, n_planes)
        limit = math.sqrt(3) * spread
        _core.kernels(dtype).fill_uniform(weights.array, n_columns, limit, key, mirrored, n_threads)
        return weights

    encoders: list[DenseLayer] = []
    decoders: list[DenseLayer] = []
    for level, (n_inputs, n_codes) in enumerate(pairwise(widths)):
        spread, key = _GAINS[activation] / math.sqrt(n_inputs + n_codes), (seed << 16) + level
        # Unscaled input may be of any size; the codes should not be.
        size = 1 if level or tied else max(1, math.sqrt(scaling.mean_square))
        up = drawn(n_inputs, n_codes, spread / size, key, mirrored=False)
        down = up if tied else drawn(n_codes, n_inputs, spread * size, key, mirrored=True)
        encoders.append(
            DenseLayer(up, Parameters(1, n_codes, dtype), activation, reads_codes=level > 0)
        )
        closing = activation if level else output_activation
        decoders.insert(0, DenseLayer(down, Parameters(1, n_inputs, dtype), closing, tied))

    mean = scaling.mean
    decoders[-1].bias.values[0] = (
        logit(mean.clip(1e-4, 1 - 1e-4)) if output_activation == "sigmoid" else mean
    )
    first, last = encoders[0], decoders[-1]
    if activation == "relu" and len(encoders) == 1 and first.n_outputs < _FEW_UNITS:
        # A few units that each start at zero on half of the rows may all miss some of them.
        # Below another layer, the larger mean would cost more than this gains.
        lift = math.sqrt(2 * first.n_inputs / (first.n_inputs + first.n_outputs))
        first.bias.values[...] = lift
        last.bias.values[0] -= lift * last.matrix.sum(axis=0)
    return encoders + decoders
