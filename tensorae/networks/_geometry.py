"""Where the patches of a sample lie, and which cell of the result each one counts towards."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from numbers import Integral

import numpy as np
import scipy.sparse as sp

from .._input import Array, Indices, Rows, Shape
from ..algebra._indexing import ShapeLike, as_shape
from ._channels import channel_modes

# By the number of modes that a patch slides along (the last entry serves all higher ones): the
# longest side of a default patch, the most places along a mode, and the cells along a mode.
_LONGEST_SIDE = 32, 12, 6, 3
_MOST_PLACES = 1024, 32, 20, 10
_CELLS = 8, 3, 3, 2
LARGEST_DEFAULT_PATCH = 2048  # elements; whitening costs the cube of their number


@dataclass(frozen=True)
class Geometry:
    """Each shape has one entry for each mode of a sample. A patch covers a channel mode whole."""

    sample_shape: Shape
    patch_shape: Shape
    stride: Shape
    cells: Shape
    is_channel: tuple[bool, ...]

    @classmethod
    def settle(
        cls,
        rows: Rows,
        patch_shape: ShapeLike | None,
        stride: ShapeLike | None,
        pool_shape: ShapeLike | None,
        is_channel: tuple[bool, ...] | None = None,
    ) -> Geometry:
        """From the arguments, with defaults for those that are None."""
        shape = rows.sample_shape
        channels = list(is_channel) if is_channel else _channels_of(rows, patch_shape)
        kind = min(channels.count(False), len(_CELLS)) - 1

        def per_mode(value: ShapeLike | None, name: str, whole: Shape, default: list[int]) -> Shape:
            if isinstance(value, Integral):
                value = [int(value)] * channels.count(False)
            if value is not None and len(own := as_shape(value, name)) == len(shape):
                return own
            if value is not None and len(own) != channels.count(False):
                raise ValueError(
                    f"{name}={value!r} does not suit samples of shape {shape}. Give one number "
                    f"for each mode, or for each of the {channels.count(False)} that a patch "
                    "slides along."
                )
            sliding = iter(() if value is None else own)
            return tuple(
                whole[mode] if is_channel else next(sliding, default[mode])
                for mode, is_channel in enumerate(channels)
            )

        ones = (1,) * len(shape)
        sides = [min(n, min(max(3 + (n > 9), round(n / 5.5)), _LONGEST_SIDE[kind])) for n in shape]
        patch = per_mode(patch_shape, "patch_shape", shape, sides)
        while patch_shape is None and math.prod(patch) > LARGEST_DEFAULT_PATCH and max(sides) > 1:
            sides = [min(side, max(sides) - 1) for side in sides]
            patch = per_mode(None, "patch_shape", shape, sides)
        room = [length - side + 1 for length, side in zip(shape, patch, strict=True)]
        if min(room) < 1:
            raise ValueError(f"patch_shape={patch} is too large for samples of shape {shape}.")
        steps = [
            min(-(-n // _MOST_PLACES[kind]), side) for n, side in zip(room, patch, strict=True)
        ]
        stride = per_mode(stride, "stride", ones, steps)
        places = tuple(-(-n // step) for n, step in zip(room, stride, strict=True))
        cells = per_mode(pool_shape, "pool_shape", ones, [min(n, _CELLS[kind]) for n in places])
        if any(n_cells > n for n_cells, n in zip(cells, places, strict=True)):
            raise ValueError(
                f"pool_shape={pool_shape!r} is too large: a patch of shape {patch} has {places} "
                f"places in a sample of shape {shape}."
            )
        return cls(shape, patch, stride, cells, tuple(channels))

    @property
    def pool_shape(self) -> Shape:
        return self._without_channels(self.cells)

    @property
    def n_places(self) -> Shape:
        return self._without_channels(tuple(map(len, self._places())))

    def _without_channels(self, shape: Shape) -> Shape:
        return tuple(n for n, skip in zip(shape, self.is_channel, strict=True) if not skip)

    def with_channels(self, pool_shape: Shape) -> Shape:
        sliding = iter(pool_shape)
        return tuple(1 if is_channel else next(sliding) for is_channel in self.is_channel)

    def _offsets(self, indices: list[Indices]) -> Indices:
        """In a flat sample, of every combination of those indices along the leading modes."""
        steps = (math.prod(self.sample_shape[mode + 1 :]) for mode in range(len(indices)))
        return reduce(np.add.outer, map(np.multiply, indices, steps), np.zeros(1, np.intp)).ravel()

    def runs(self) -> tuple[Indices, int]:
        """A patch as runs of neighbouring elements: their offsets from its corner, and length."""
        last = len(self.patch_shape) - 1
        while last and self.patch_shape[last] == self.sample_shape[last]:
            last -= 1
        leading = [np.arange(side) for side in self.patch_shape[:last]]
        return self._offsets(leading), math.prod(self.patch_shape[last:])

    def _places(self) -> list[Indices]:
        modes = zip(self.sample_shape, self.patch_shape, self.stride, strict=True)
        return [np.arange(0, length - side + 1, step) for length, side, step in modes]

    def corners(self) -> Indices:
        return self._offsets(self._places())

    def pooling(self) -> tuple[Indices, Indices, sp.csr_array]:
        """The corners segment by segment, where each segment starts, and cells x segments.

        Along a mode, c cells make c + 1 even segments, and each cell is the mean over two that are
        neighbours. So cells overlap by half, unless there are only as many places as cells.
        """
        segments, cells = np.zeros(1, np.intp), sp.csr_array(np.ones((1, 1)))
        for places, n_cells in zip(self._places(), self.cells, strict=True):
            n = min(n_cells + 1, len(places))
            own: Array = (2 * np.arange(len(places)) + 1) * n // (2 * len(places))
            windows = sp.eye_array(n_cells, n) + sp.eye_array(n_cells, n, k=n - n_cells)
            means = sp.diags_array(1 / (windows @ np.bincount(own))) @ windows
            segments, cells = np.add.outer(segments * n, own).ravel(), sp.kron(cells, means, "csr")
        order, starts = np.argsort(segments, kind="stable"), np.cumsum(np.bincount(segments))
        return self.corners()[order], np.append(0, starts), sp.csr_array(cells)


def _channels_of(rows: Rows, patch_shape: ShapeLike | None) -> list[bool]:
    """The modes that a patch covers whole, or leaves out; if it does not tell, the data does."""
    shape = rows.sample_shape
    given = as_shape(patch_shape, "patch_shape") if np.iterable(patch_shape) else ()
    if len(given) == len(shape) and given != shape:
        return [side == length for side, length in zip(given, shape, strict=True)]
    channels = channel_modes(rows)
    if len(given) in (0, len(shape), channels.count(False)):
        return channels
    return [mode >= len(given) for mode in range(len(shape))]
