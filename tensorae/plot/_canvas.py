"""What all figures share: axes, colours, and text that stays text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.pipeline import Pipeline

from .._estimator import require_fitted
from .._input import Array
from ..maps import ClusterTable

Model = TypeVar("Model")
Names: TypeAlias = ClusterTable | Mapping[Any, str] | Sequence[str] | None

AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.8)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def panels(n: int, n_across: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure with n panels, each of that size."""
    n_across = min(n, n_across)
    n_down = math.ceil(n / n_across)
    figure = plt.figure(figsize=(size[0] * n_across, size[1] * n_down), layout="constrained")
    return figure, [figure.add_subplot(n_down, n_across, i + 1) for i in range(n)]


def find(model: object, *kinds: type[Model]) -> Model:
    """The fitted model of that kind: this one, or a part of it, or of a pipeline's last steps."""
    waiting = [model]
    while waiting:
        part = waiting.pop()
        if isinstance(part, kinds):
            require_fitted(part)
            return part
        if isinstance(part, Pipeline):
            waiting += [step for _, step in part.steps]
        elif hasattr(part, "get_params"):
            waiting += [value for name, value in vars(part).items() if name.endswith("_")]
            waiting += getattr(part, "encoders_", [])[::-1]
    names = " or ".join(kind.__name__ for kind in kinds)
    raise ValueError(f"This figure needs a fitted {names}; got {type(model).__name__}.")


def palette(n: int) -> Array:
    """n colours, of which neighbours in the list differ most."""
    if n <= 20:
        return plt.get_cmap("tab20")(np.r_[0:20:2, 1:20:2][:n])
    turns = np.arange(n)
    colours = plt.get_cmap("hsv")(turns * 0.381966 % 1)  # by the golden angle
    whiteness = np.array([0.2, 0.6, 0.4])[turns % 3, None]
    return colours * (1 - whiteness) + whiteness


def cluster_names(names: Names, n_clusters: int) -> list[str]:
    if names is None:
        return [str(label) for label in range(n_clusters)]
    if isinstance(names, ClusterTable):
        names = names.names()
    if not isinstance(names, Mapping):
        names = dict(enumerate(names))
    if set(names) != set(range(n_clusters)):
        raise ValueError(f"names must name each of the clusters 0 to {n_clusters - 1}.")
    return [str(names[label]) for label in range(n_clusters)]
