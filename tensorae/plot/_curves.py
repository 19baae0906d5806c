"""Spectra, embeddings and losses."""

from __future__ import annotations

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from .._estimator import require_fitted
from .._input import Array
from ..features import DiffusionMap, LanczosSVD
from ._canvas import AS_TYPED, axes, find, palette

_LONGEST_LEGEND = 20


def diffusion_scatter(
    model: object,
    labels: ArrayLike | None = None,
    *,
    components: tuple[int, int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Two diffusion coordinates of the samples, coloured by label; floats get a colour bar.

    model is a fitted DiffusionMap, or an array of coordinates such as a block of `HybridFeatures`.
    By default the coordinates are the first two that do more than tell the graph's pieces apart.
    """
    if isinstance(model, np.ndarray):
        points, first = model, 0
    else:
        diffusion = find(model, DiffusionMap)
        points = diffusion.embedding_
        first = max(0, min(diffusion.n_connected_components_ - 1, points.shape[1] - 2))
    components = (first, first + 1) if components is None else components
    if (
        points.ndim != 2
        or len(components) != 2
        or not set(components) <= set(range(points.shape[1]))
    ):
        raise ValueError(
            f"components={components} does not fit coordinates of shape {points.shape}."
        )
    values = np.zeros(len(points), int) if labels is None else np.asarray(labels)
    if values.shape != (len(points),):
        raise ValueError(f"There are {len(points)} points, but labels has shape {values.shape}.")

    ax, (x, y) = axes(ax), points[:, components].T
    scatter = partial(
        ax.scatter, x, y, np.clip(2e4 / len(x), 2, 30), lw=0, rasterized=len(x) > 5000
    )
    if values.dtype.kind == "f":
        ax.figure.colorbar(scatter(c=values), ax=ax)
    else:
        kinds, groups = np.unique(values, return_inverse=True)
        scatter(c=palette(len(kinds))[groups])
        if 1 < len(kinds) <= _LONGEST_LEGEND:
            _legend(ax, kinds)
    ax.set(xlabel=f"coordinate {components[0]}", ylabel=f"coordinate {components[1]}")
    return ax


def _legend(ax: Axes, kinds: Array) -> None:
    marks = [ax.plot([], [], "o", color=colour)[0] for colour in palette(len(kinds))]
    # The texts are set afterwards, since a legend leaves out a label that starts with "_".
    legend = ax.legend(marks, ["?"] * len(marks), loc="upper left", bbox_to_anchor=(1, 1))
    for text, kind in zip(legend.get_texts(), kinds, strict=True):
        text.set(text=str(kind), **AS_TYPED)


def singular_values(model: object, *, ax: Axes | None = None) -> Axes:
    """The singular values, with the share of the variance explained up to each."""
    svd, ax = find(model, LanczosSVD), axes(ax)
    numbers, right = np.arange(1, len(svd.singular_values_) + 1), ax.twinx()
    ax.plot(numbers, svd.singular_values_, ".-", color="C0")
    right.plot(numbers, np.cumsum(svd.explained_variance_ratio_), color="C1")
    ax.set(xlabel="component", ylim=(0, None))
    ax.set_ylabel("singular value", color="C0")
    right.set_ylim(0, 1.02)
    right.set_ylabel("share of the variance", color="C1")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def loss_curve(model: BaseEstimator, *, ax: Axes | None = None) -> Axes:
    """The loss of each epoch, stage after stage, with any validation losses as dots."""
    require_fitted(model)
    if not hasattr(model, "loss_curve_"):
        raise ValueError(f"{type(model).__name__} has no loss curve. Pass the part that trains.")
    ax, done = axes(ax), 0
    for stage in getattr(model, "history_", []):
        epochs = done + 1 + np.arange(len(stage.losses))
        (line,) = ax.plot(epochs, stage.losses, label=stage.name)
        checks = stage.validation_losses
        ax.plot(done + np.array(list(checks)), list(checks.values()), ".", color=line.get_color())
        done += len(stage.losses)
    if done:
        ax.legend()
    else:
        ax.plot(1 + np.arange(len(model.loss_curve_)), model.loss_curve_)
    spans_decades = 0 < 10 * min(model.loss_curve_, default=0) < max(model.loss_curve_, default=0)
    ax.set(xlabel="epoch", ylabel="loss", yscale="log" if spans_decades else "linear")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
