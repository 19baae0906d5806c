"""A self-organising map's lattice, coloured in several ways."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

from .._groups import group_sums
from .._input import Array, Rows, Samples, as_rows, column_names
from ..maps import SelfOrganizingMap, TwoLevelClustering
from ._canvas import AS_TYPED, Names, axes, cluster_names, find, palette, panels

_MOST_PLANES = 12


def _cells(som: SelfOrganizingMap, ax: Axes, title: str) -> PolyCollection:
    """One hexagon or square for each node, in the nodes' order, with row 0 at the top."""
    n_sides = 6 if som._lattice.is_hexagonal else 4
    angles = (np.arange(n_sides) + 0.5) * 2 * np.pi / n_sides
    corners = np.column_stack([np.cos(angles), np.sin(angles)]) / (2 * np.cos(np.pi / n_sides))
    cells = PolyCollection(list(som.positions_[:, None] + corners), edgecolors="face", lw=0.3)
    ax.add_collection(cells)
    right, bottom = som.positions_.max(axis=0) + 0.7
    ax.set(xlim=(-0.7, right), ylim=(bottom, -0.7), aspect="equal")
    ax.set_axis_off()
    ax.set_title(title, **AS_TYPED)
    return cells


def _shade(som: SelfOrganizingMap, values: Array, ax: Axes, title: str, colours: str) -> Axes:
    cells = _cells(som, ax, title)
    cells.set_array(np.ma.masked_invalid(values.ravel()))
    cells.set_cmap(colours)
    cells.set_cmap(cells.get_cmap().with_extremes(bad="0.93"))
    ax.figure.colorbar(cells, ax=ax, shrink=0.7)
    return ax


def umatrix(model: object, *, ax: Axes | None = None) -> Axes:
    """Each prototype's mean distance to its neighbours: dark ridges part the clusters.

    Here and below, the model is a map, or a fitted estimator or pipeline that holds one.
    """
    som = find(model, SelfOrganizingMap)
    return _shade(som, som.umatrix(), axes(ax), "U-matrix", "bone_r")


def hits(model: object, X: Samples | None = None, *, ax: Axes | None = None) -> Axes:
    """How many samples each node wins: of X, in the map's own space, or else of the last fit."""
    som = find(model, SelfOrganizingMap)
    counts = som.hits_ if X is None else som.hits(X)
    _shade(som, np.where(counts > 0, counts, np.nan), ax := axes(ax), "Hits", "viridis")
    if counts.max() > 20 * np.median(counts[counts > 0]):  # one crowded node would hide the rest
        ax.collections[-1].set_norm("log")
    return ax


def component_planes(
    model: object,
    columns: Sequence[int | str] | None = None,
    *,
    X: Samples | None = None,
    names: Sequence[str] | None = None,
) -> Figure:
    """One panel for each column, by number or name; by default the twelve that vary most.

    It shows the prototypes; or, given the table X that the map's training samples were made from,
    each node's mean of it.
    """
    som = find(model, SelfOrganizingMap)
    values = som.prototypes_.reshape(len(som.positions_), -1)
    if X is not None:
        values = _node_means(som, as_rows(X))
    elif names is None:
        names = getattr(som, "feature_names_in_", None)
    known = column_names(X, names, values.shape[1]) or [f"x{j}" for j in range(values.shape[1])]
    if columns is None:
        columns = np.argsort(-np.nanvar(values, axis=0), kind="stable")[:_MOST_PLANES].tolist()
    strange = [c for c in columns if c not in (known if isinstance(c, str) else range(len(known)))]
    if strange or not len(columns):
        raise ValueError(f"columns must be a list of the table's names or numbers; got {strange}.")
    figure, planes = panels(len(columns), 4, (3.0, 2.4))
    for column, ax in zip(columns, planes, strict=True):
        j = known.index(column) if isinstance(column, str) else column
        _shade(som, values[:, j], ax, known[j], "magma_r")
    return figure


def _node_means(som: SelfOrganizingMap, rows: Rows) -> Array:
    if rows.n_rows != len(som.labels_):
        raise ValueError(f"X has {rows.n_rows} rows, but the map was fitted on {len(som.labels_)}.")
    sums, counts = group_sums(rows, som.labels_, len(som.positions_), None, 1)
    return sums / np.where(counts > 0, counts, np.nan)


def cluster_map(model: object, names: Names = None, *, ax: Axes | None = None) -> Axes:
    """The map coloured by cluster, with empty nodes pale.

    names is the result of `describe_clusters`, or one name for each cluster.
    """
    clustering, ax = find(model, TwoLevelClustering), axes(ax, (10, 7))
    som, labels = clustering.som_, clustering.node_labels_
    texts, colours = cluster_names(names, clustering.n_clusters_), palette(clustering.n_clusters_)
    whiteness = np.where(som.hits_ > 0, 0.25, 0.65)[:, None]
    cells = _cells(som, ax, f"{clustering.n_clusters_} clusters")
    cells.set_facecolor(colours[labels] * (1 - whiteness) + whiteness)

    some, others = som._lattice.touching_pairs()
    steps = som.positions_[others] - som.positions_[some]
    is_border = (labels[some] != labels[others]) & (np.abs(steps).max(axis=1) < 1.1)
    middles, steps = (som.positions_[some] + steps / 2)[is_border], steps[is_border]
    along = steps[:, ::-1] * [-1, 1] / (2 * np.sqrt(3) if som._lattice.is_hexagonal else 2)
    borders = np.stack([middles - along, middles + along], axis=1)
    ax.add_collection(LineCollection(list(borders), colors="0.25", lw=1, capstyle="round"))
    _write_names(ax, som, labels, texts)
    return ax


def _write_names(ax: Axes, som: SelfOrganizingMap, labels: Array, texts: list[str]) -> None:
    """Each name on the most central node of its cluster where it covers no other name.

    Where there is no such node, the cluster shows its number, and its name goes in a key.
    """
    ax.apply_aspect()
    size = 9 if len(texts) <= 20 else 7
    card = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.65, "linewidth": 0}
    style = {"ha": "center", "va": "center", "size": size, "bbox": card, **AS_TYPED}
    numbers, homes, key = [], [], []
    for label in range(len(texts)):
        places = som.positions_[(labels == label) & (som.hits_ > 0)]
        homes.append(places[np.argsort(cdist(places, places).sum(axis=1))[:12]])
        x, y = homes[-1][0]
        numbers.append(ax.text(x, y, str(label), **style))
    boxes = [number.get_window_extent().padded(3) for number in numbers]
    for label, (written, text) in enumerate(zip(numbers, texts, strict=True)):
        written.set_text(text.replace(", ", "\n"))
        for place in homes[label]:
            written.set_position(place)
            box = written.get_window_extent().padded(3)
            if text == str(label) or not box.count_overlaps(boxes[:label] + boxes[label + 1 :]):
                boxes[label] = box
                break
        else:
            written.set(text=str(label), position=homes[label][0])
            key.append(f"{label}  {text}")
    if key:
        ax.text(1.04, 0.98, "\n".join(key), size=size, va="top", transform=ax.transAxes, **AS_TYPED)
