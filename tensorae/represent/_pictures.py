"""What images and video frames share: their size, their framing and their grey."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from sklearn.utils._param_validation import StrOptions

from .._estimator import AUTO, COUNT
from .._input import Array

Size: TypeAlias = tuple[int, int]  # height, width
SizeLike: TypeAlias = str | int | Sequence[int]

MAX_PIXELS = 2**28  # a phone's largest photographs have 200 million
WHITE = 255
PICTURE_CONSTRAINTS = {
    "size": [AUTO, COUNT, tuple, list],
    "grey": ["boolean"],
    "resize": [StrOptions({"stretch", "crop", "pad"})],
}

_GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")


def choose_size(asked: SizeLike, seen: Sequence[Size], longest_side: int) -> Size:
    """The size asked for; for "auto", the median of those seen, shrunk to the longest side."""
    if isinstance(asked, str):
        median = np.median(seen, axis=0)
        return _rounded(median * min(1, longest_side / median.max()))
    sides: list[Any] = list(asked) if isinstance(asked, Sequence) else [asked, asked]
    if len(sides) != 2 or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise ValueError(
            f"size must be 'auto', a number of pixels or (height, width); got {asked}."
        )
    return int(sides[0]), int(sides[1])


def scaled_size(source: Size, target: Size, resize: str) -> Size:
    """The whole picture's size once it is scaled to fill, cover or fit within the target."""
    if resize == "stretch":
        return target
    factors = np.divide(target, source)
    return _rounded(np.multiply(source, factors.max() if resize == "crop" else factors.min()))


def _rounded(size: Array) -> Size:
    return max(1, round(size[0])), max(1, round(size[1]))


def finish(pixels: Array, target: Size, grey: bool) -> Array:
    """Scaled RGB pixels, cut or padded with white around their centre, and made grey if asked."""
    if pixels.shape[:2] != target:
        spare = np.subtract(target, pixels.shape[:2])
        top, left = np.maximum(-spare, 0) // 2
        margins = [(n // 2, n - n // 2) for n in np.maximum(spare, 0)]
        pixels = pixels[top : top + target[0], left : left + target[1]]
        pixels = np.pad(pixels, [*margins, (0, 0)], constant_values=WHITE)
    if not grey:
        return pixels
    levels = pixels @ _GREY_WEIGHTS
    return np.rint(levels) if pixels.dtype == np.uint8 else levels
