"""Which modes of a sample hold channels, and each channel's scale."""

from __future__ import annotations

import numpy as np

from .._columns import column_statistics
from .._input import Array, Rows

LONGEST_CHANNEL_MODE = 4
_SAMPLED_ELEMENTS = 2**18
_SMOOTH = 0.67  # see _roughness
_NARROW = 12


def has_order(rows: Rows) -> bool:
    """Whether, along some mode, neighbouring slices are clearly more alike than any two."""
    return min(_roughness(rows)) < _SMOOTH


def _roughness(rows: Rows) -> list[float]:
    """For each mode, the mean squared gap between neighbouring slices over that between any two."""
    n_rows = min(rows.n_rows, max(4, _SAMPLED_ELEMENTS // rows.n_columns))
    samples = rows.dense_copy(np.arange(n_rows) * rows.n_rows // n_rows)
    samples = samples.reshape(-1, *rows.sample_shape)
    # The middle of a large sample tells as much as the whole.
    middle = [slice(max(0, n // 2 - 48), n // 2 + 48) for n in rows.sample_shape]
    samples = samples[(slice(None), *middle)]
    samples = samples - samples.mean(axis=0, dtype=np.float64) * (n_rows > 1)
    samples /= np.abs(samples).max() or 1
    ratios = [1.0] * len(rows.sample_shape)
    for axis, length in enumerate(samples.shape[1:], 1):
        if length > LONGEST_CHANNEL_MODE and (spread := samples.var(axis, ddof=1).mean()):
            ratios[axis - 1] = float(np.mean(np.diff(samples, axis=axis) ** 2) / (2 * spread))
    return ratios


def channel_modes(rows: Rows) -> list[bool]:
    """Short modes; and a last mode without an order of its own, such as another model's filters."""
    shape = rows.sample_shape
    channels = [length <= LONGEST_CHANNEL_MODE for length in shape]
    # A square or narrow picture is one still, however coarse.
    is_picture = len(shape) == 2 and (shape[0] == shape[1] or shape[1] <= _NARROW)
    if len(shape) > 1 and not channels[-1] and not is_picture:
        *others, last = _roughness(rows)
        channels[-1] = min(others) < _SMOOTH <= last
    return [False] * len(shape) if all(channels) else channels


def channel_scaling(
    rows: Rows, is_channel: tuple[bool, ...], n_threads: int
) -> tuple[Array, Array]:
    """Each channel's mean and standard deviation, in shapes that broadcast to a sample."""
    statistics, shape = column_statistics(rows, None, n_threads), rows.sample_shape
    sliding = tuple(np.flatnonzero(np.logical_not(is_channel)).tolist())
    means, variances = statistics.mean.reshape(shape), statistics.variance.reshape(shape)
    offset = means.mean(sliding, keepdims=True)
    spread = np.sqrt((variances + (means - offset) ** 2).mean(sliding, keepdims=True))

    # A few wild values would make every other patch look flat. Then go by the rest.
    step = -(-rows.n_rows * rows.n_columns // _SAMPLED_ELEMENTS)
    some = rows.dense_copy(slice(None, None, step)).reshape(-1, *shape)
    leading = np.flatnonzero(is_channel) + 1
    some = np.moveaxis(some, leading.tolist(), range(len(leading))).reshape(offset.size, -1)
    some = some[:, :: -(-some.size // (4 * _SAMPLED_ELEMENTS))].astype(np.float64)
    tame = some.clip(*np.quantile(some, [0.001, 0.999], axis=1, keepdims=True))
    tame_offset, tame_spread = (a.reshape(offset.shape) for a in (tame.mean(1), tame.std(1)))
    is_wild = (spread > 5 * tame_spread) & (tame_spread > 1e-6 * spread)
    offset, spread = np.where(is_wild, [tame_offset, tame_spread], [offset, spread])
    varies = spread > 1e-14 * np.abs(offset)
    return offset, np.where(varies, spread, max(np.abs(offset).max(), spread.max()) or 1)
