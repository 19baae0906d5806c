"""Several modalities of the same samples as one tensor."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from .._estimator import all_or_nothing
from .._input import BLOCK_ELEMENTS, Array, Rows, real_array, refuse_non_finite
from ._files import FilePath, Paths, as_files, path_table
from ._layout import N_LEVELS, Layout
from ._output import gather
from ._tensorizer import MEMMAP_CONSTRAINT, PathTransformer, Tensorizer

_DTYPE = np.dtype(np.float32)


def fuse(*modalities: ArrayLike | Sequence[ArrayLike], out: FilePath | None = None) -> Array:
    """Join arrays of shapes (n_samples, ...) into one float32 tensor per sample.

    Each sample of each modality is scaled to mean 0 and variance 1, and enlarged by repeating its
    elements to the size of the largest modality, so that all weigh the same. The blocks lie side by
    side, with enough zeros between them that a tensor distance of sigma 1 does not couple them.
    No information is lost: each block also holds its sample's mean and size.

    Nothing is learned, so training and test samples can be fused apart, or one at a time.

    Parameters
    ----------
    *modalities : arrays, or one list of them
    out : path, optional
        Write the result to this .npy file, and return it memory-mapped.
    """
    given: Any = modalities
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    if len(given) < 2:
        raise ValueError(f"fuse needs at least two modalities; got {len(given)}.")
    parts = [_as_modality(X, f"Modality {number}") for number, X in enumerate(given)]
    if len(counts := {len(X) for X in parts}) > 1:
        raise ValueError(
            f"Modalities must hold the same samples; they have {[len(X) for X in parts]} of them."
        )
    layout, n_samples = Layout([X.shape[1:] for X in parts]), counts.pop()
    return gather(_fused_blocks(parts, layout), (n_samples, *layout.shape), _DTYPE, out, None)


def _as_modality(X: ArrayLike, name: str) -> Array:
    X = real_array(X, name)
    if not X.ndim or not X.size:
        raise ValueError(f"{name} must have shape (n_samples, ...), not empty; got {X.shape}.")
    X = X[:, None] if X.ndim == 1 else X
    if X.dtype.kind == "f":
        refuse_non_finite(Rows(X), name)
    return X


def _fused_blocks(parts: Sequence[Array], layout: Layout) -> Generator[Array, None, None]:
    step = max(1, BLOCK_ELEMENTS // layout.sources.size)
    for start in range(0, len(parts[0]), step):
        values = [_standardised(X[start : start + step]) for X in parts]
        yield layout.arrange(values)


def _standardised(X: Array) -> Array:
    """Each sample's flat z-scores, then what they leave out: mean / RMS and log RMS."""
    rows = np.array(X, np.float64, order="C").reshape(len(X), -1)
    largest = np.abs(rows).max(axis=1, keepdims=True)
    largest[largest == 0] = 1
    rows /= largest  # so that squares neither overflow nor vanish
    mean, spread = rows.mean(axis=1, keepdims=True), rows.std(axis=1, keepdims=True)
    rms = np.hypot(mean, spread)
    rms[rms == 0] = 1
    result = np.empty((len(rows), rows.shape[1] + N_LEVELS), _DTYPE)
    result[:, :-N_LEVELS] = (rows - mean) / np.where(spread > 0, spread, 1)
    result[:, -N_LEVELS:] = np.hstack([mean / rms, np.log(rms) + np.log(largest)])
    return result


class FusedTensorizer(PathTransformer):
    """`fuse` for samples of several files each, such as rows of (video path, sound path).

    Parameters
    ----------
    tensorizers : list
        One for each column of X. They are copied, never changed.
    memmap_dir : path, optional
        Write each result to a new .npy file in this folder, and return it memory-mapped.

    Attributes
    ----------
    tensorizers_ : list
        The fitted copies.
    sample_shape_ : tuple
    dtype_ : str
        "float32".
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **MEMMAP_CONSTRAINT,
        "tensorizers": [list, tuple],
    }

    def __init__(
        self, tensorizers: Sequence[Tensorizer], *, memmap_dir: FilePath | None = None
    ) -> None:
        self.tensorizers = tensorizers
        self.memmap_dir = memmap_dir

    def fit(self, X: Paths, y: object = None) -> FusedTensorizer:
        """Fit each tensorizer on its column of paths."""
        with all_or_nothing(self):
            parts = self.tensorizers
            if len(parts) < 2 or not all(isinstance(part, Tensorizer) for part in parts):
                raise ValueError(f"tensorizers must hold two or more tensorizers; got {parts!r}.")
            columns = path_table(X, len(parts)).T
            self.tensorizers_ = [
                clone(part).set_params(memmap_dir=None).fit(paths)
                for part, paths in zip(parts, columns, strict=True)
            ]
            self.sample_shape_, self.dtype_ = self._layout().shape, _DTYPE.name
        return self

    def _layout(self) -> Layout:
        return Layout([part.sample_shape_ for part in self.tensorizers_])

    def _blocks(self, X: Paths) -> tuple[int, Generator[Array, None, None]]:
        table, layout = path_table(X, len(self.tensorizers_)), self._layout()
        as_files(table.ravel())  # a missing file shows now, not after hours
        step = max(1, 16 * BLOCK_ELEMENTS // layout.sources.size)

        def blocks() -> Generator[Array, None, None]:
            for start in range(0, len(table), step):
                columns = zip(self.tensorizers_, table[start : start + step].T, strict=True)
                yield from _fused_blocks([part.transform(paths) for part, paths in columns], layout)

        return len(table), blocks()
