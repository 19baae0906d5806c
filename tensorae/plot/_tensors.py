"""Filters and samples of any order, as small pictures."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._input import Array, Samples, as_rows
from ..networks import PatchAutoencoder, TensorAutoencoder
from ._canvas import axes, find

_MOST_SLICES = 4  # of the modes before a picture's own two, side by side


def filters(model: object, n: int = 64, *, ax: Axes | None = None) -> Axes:
    """The first n filters of a patch model, or weight tensors of an auto-encoder's first layer.

    Each has its own scale, with grey at zero. A filter over time shows some of its frames.
    """
    _check_count(n)
    found: Any = find(model, PatchAutoencoder, TensorAutoencoder)
    weights = found.filters_ if isinstance(found, PatchAutoencoder) else found.weights_[0]
    if isinstance(weights, list):  # factored: the units with the lowest indices come first
        ranks = [min(len(factor), n) for factor in weights]
        units = np.indices(ranks).reshape(len(ranks), -1).T
        lowest = units[np.argsort(units.sum(axis=1), kind="stable")[:n]]
        weights = [
            reduce(np.multiply.outer, map(np.ndarray.__getitem__, weights, u)) for u in lowest
        ]
    tensors = np.array([0.5 + W / (2 * np.abs(W).max() or 1) for W in weights[:n]])
    height, width = (1, 4) if tensors.ndim == 2 else _picture(tensors[0]).shape[:2]
    return _grid(tensors, math.ceil(math.sqrt(len(tensors) * height / width)), ax)


def reconstructions(model: object, X: Samples, n: int = 8, *, ax: Axes | None = None) -> Axes:
    """The first n samples of X, each above what a `TensorAutoencoder` makes of it."""
    _check_count(n)
    found, rows = find(model, TensorAutoencoder), as_rows(X)
    some = rows.subset(np.arange(min(n, rows.n_rows)))
    rebuilt = found.inverse_transform(found.transform(some))
    samples = some.dense_copy(slice(None)).reshape(rebuilt.shape).astype(np.float64)
    tensors = (np.concatenate([samples, rebuilt]) - samples.min()) / (np.ptp(samples) or 1)
    return _grid(tensors.clip(0, 1), len(samples), ax)


def _check_count(n: int) -> None:
    if n < 1:
        raise ValueError(f"n must be at least 1; got {n}.")


def _picture(tensor: Array) -> Array:
    """Height x width x 3. A last mode of 3 or 4 is colour; further modes lie side by side."""
    if tensor.ndim > 2 and tensor.shape[-1] in (3, 4):
        tensor = tensor[..., :3]
    else:
        if tensor.ndim > 2 and tensor.shape[-1] <= 2:
            tensor = np.moveaxis(tensor, -1, 0)
        tensor = np.repeat(tensor[..., None], 3, axis=-1)
    slices = tensor.reshape(-1, *tensor.shape[-3:])
    n = min(len(slices), _MOST_SLICES)
    return np.hstack(list(slices[np.arange(n) * len(slices) // n]))


def _grid(tensors: Array, n_across: int, ax: Axes | None) -> Axes:
    """Values from 0 to 1, row after row: curves for vectors, else pictures."""
    n_down = math.ceil(len(tensors) / n_across)
    if tensors.ndim == 2:
        ax = axes(ax, (8, min(8, 0.8 * n_down + 0.5)))
        for number, values in enumerate(tensors):
            row, column = divmod(number, n_across)
            ax.plot(1.1 * column + np.linspace(0, 1, len(values)), values - 1.1 * row, "C0", lw=0.8)
    else:
        pictures = list(map(_picture, tensors))
        height, width = pictures[0].shape[:2]
        gap = 1 + height // 24
        sheet = np.ones((n_down, height + gap, n_across, width + gap, 3))
        for number, picture in enumerate(pictures):
            sheet[number // n_across, :height, number % n_across, :width] = picture
        whole = sheet.reshape(n_down * (height + gap), -1, 3)[:-gap, :-gap]
        ax = axes(ax, (8, min(8, max(1, 8 * whole.shape[0] / whole.shape[1]))))
        ax.imshow(whole, interpolation="nearest")
    ax.set_axis_off()
    return ax
