"""Where each element of each modality goes in a fused tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._input import Array, Shape

N_LEVELS = 2  # values that follow a modality's own elements

# At sigma 1, elements 6 apart are coupled by exp(-18), which is below float32's rounding.
_GAP = 5
_MOST_CHANNELS = 4
_ZERO = -1


class Layout:
    """Equal blocks, side by side along the last mode that is not one of channels.

    A modality weighs by its count of elements in a loss, under any scaling of columns and among
    drawn patches. Scaling up a small one would even out only the first.
    """

    def __init__(self, shapes: Sequence[Shape]) -> None:
        host = max(shapes, key=math.prod)
        axis = len(host) - 1 - _has_channels(host)
        edge = (*host[:axis], 1, *host[axis + 1 :])
        pieces: list[Array] = []
        start = 0
        for shape in shapes:
            size = math.prod(shape)
            if pieces:
                pieces.append(np.full(edge, _ZERO).repeat(_GAP, axis))
            pieces.append(start + _enlarged(shape, host))
            # The levels are repeated about as often as the elements, so they weigh as much.
            n_repeats = math.prod(host) // size
            n_edges = math.ceil(N_LEVELS * n_repeats / math.prod(edge))
            levels = np.full(edge, _ZERO).repeat(n_edges, axis)
            levels.flat[: N_LEVELS * n_repeats] = (
                start + size + np.arange(N_LEVELS).repeat(n_repeats)
            )
            pieces.append(levels)
            start += size + N_LEVELS
        self.sources: Array = np.concatenate(pieces, axis)
        self.shape: Shape = self.sources.shape

    def arrange(self, values: Sequence[Array]) -> Array:
        """Fused samples, from each modality's rows of flat elements and levels."""
        zeros = np.zeros_like(values[0][:, :1])
        return np.hstack([*values, zeros]).take(self.sources, axis=1)


def _has_channels(shape: Shape) -> bool:
    return len(shape) > 2 and shape[-1] <= _MOST_CHANNELS


def _enlarged(shape: Shape, host: Shape) -> Array:
    """For each place in the host's shape, the flat index of the element that fills it.

    Modes are matched from the last, as in broadcasting, and stretched, which keeps neighbours
    together. Where one would not fit, the elements are laid out in their flat order.
    """
    size = math.prod(shape)
    if _has_channels(host) and not _has_channels(shape):
        shape = (*shape, 1)
    shape = (1,) * (len(host) - len(shape)) + shape
    if len(shape) > len(host) or any(np.greater(shape, host)):
        return _stretched(size, math.prod(host)).reshape(host)
    return np.arange(size).reshape(shape)[np.ix_(*map(_stretched, shape, host))]


def _stretched(length: int, to: int) -> Array:
    return np.arange(to) * length // to
