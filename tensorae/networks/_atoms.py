"""Where a sparse auto-encoder starts: the directions that best explain a patch one at a time.

That is its sparsest form, with one active unit, and gain-shape k-means solves it in a few passes.
From a random start instead, many units die or stay alike.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from .._groups import group_sums
from .._input import Array, Rows, spans
from .._runtime import for_each
from ._layers import DenseLayer
from ._projection import Projection

_N_PASSES = 4
_THRESHOLD = 1.2  # in root mean square responses


def start_from_atoms(layer: DenseLayer, patches: Array, seed: int, n_threads: int) -> None:
    """Replace a tied ReLU layer's random weights, and set its biases so that few units fire."""
    (size, n_atoms), rng = layer.matrix.shape, np.random.default_rng(seed)
    patches = patches.reshape(-1, size)
    spread = float(np.sqrt(np.mean(np.square(patches[::16], dtype=np.float64)))) or 1.0
    # The random weights part atoms that would be equal, and stand in where a patch is blank.
    atoms = patches[rng.choice(len(patches), n_atoms, n_atoms > len(patches))] / spread
    atoms = _unit_rows(atoms + 0.1 * layer.matrix.T.astype(np.float64))
    winners, gains = np.empty(len(patches), np.intp), np.empty(len(patches))
    scaling = np.zeros(size), np.full(size, 1 / spread)

    def assign(respond: Projection, span: slice, n_threads: int) -> None:
        responses = respond.apply(Rows(patches[span]), n_threads)
        winners[span] = np.abs(responses).argmax(axis=1)
        gains[span] = responses[np.arange(len(responses)), winners[span]]

    parts = list(spans(len(patches), max(64, 2**18 // n_atoms)))
    for _ in range(_N_PASSES):
        respond = Projection(atoms.T, scaling, layer.dtype)
        for_each(partial(assign, respond), parts, n_threads)
        sums = group_sums(Rows(patches), winners, n_atoms, gains / spread, n_threads)[0]
        atoms = _unit_rows(atoms + sums)
    layer.matrix[...] = atoms.T
    layer.bias.values[...] = -_THRESHOLD * np.sqrt(np.mean((patches[::16] @ atoms.T) ** 2))


def _unit_rows(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
