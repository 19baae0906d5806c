"""Pooled patch codes as a classifier's input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import numpy as np

from .._columns import column_statistics
from .._input import BLOCK_ELEMENTS, Array, Rows, spans
from .._runtime import for_each, thread_count
from ._patches import PatchAutoencoder

# Features are held as bytes, from 3.4 standard deviations below their mean to 5.7 above.
_MEAN_LEVEL, _LEVELS_IN_A_DEVIATION = 96, 28
_ROWS_AT_A_TIME, _ELEMENTS_AT_A_TIME = 512, 2**24


@dataclass
class PatchFeatures:
    """Some encoders' features in levels from 0 to 255; if mirrored, alike for a mirror image."""

    encoders: list[PatchAutoencoder]
    is_mirrored: bool
    offset: Array
    factor: Array

    @classmethod
    def for_codes(
        cls, encoders: list[PatchAutoencoder], is_mirrored: bool, codes: Array, n_threads: int
    ) -> PatchFeatures:
        statistics = column_statistics(Rows(codes), None, n_threads)
        mean, spread = np.array([statistics.mean, np.sqrt(statistics.variance)], codes.dtype)
        spread += 0.2 * spread.mean() + 1e-4 * np.abs(mean).mean() + 1e-20  # some hardly ever fire
        factor = _LEVELS_IN_A_DEVIATION / spread
        return cls(encoders, is_mirrored, _MEAN_LEVEL - mean * factor, factor)

    def of_codes(self, codes: Array) -> Array:
        levels = codes * self.factor
        levels += self.offset
        return levels.clip(0, 255, out=levels)

    def bytes_of_codes(self, codes: Array, n_threads: int) -> Array:
        out = np.empty(codes.shape, np.uint8)

        def fill(span: slice, _n_threads: int) -> None:
            out[span] = _rounded(self.of_codes(codes[span]))

        for_each(fill, list(spans(len(codes), max(1, 2**17 // codes.shape[1]))), n_threads)
        return out

    def standardised(self, levels: Array) -> Array:
        return (levels - _MEAN_LEVEL) / _LEVELS_IN_A_DEVIATION

    def parts(self, rows: Rows, n_threads: int) -> Iterator[tuple[slice, Array]]:
        n_rows = min(_ROWS_AT_A_TIME, _ELEMENTS_AT_A_TIME // max(len(self.factor), rows.n_columns))
        for span, block in rows.blocks(max(n_rows, 1)):
            part = rows.shaped(span, block)
            codes = joined_codes(self.encoders, part, n_threads)
            if self.is_mirrored:
                codes += joined_codes(
                    self.encoders, mirror_images(part, self.encoders[0]), n_threads
                )
            yield span, self.of_codes(codes)

    def as_bytes(self, rows: Rows, n_threads: int) -> Array:
        out = np.empty((rows.n_rows, len(self.factor)), np.uint8)

        def fill(span: slice, n_threads: int) -> None:
            for part, levels in self.parts(rows.shaped(span, rows.copy_of(span)), n_threads):
                out[span][part] = _rounded(levels)

        step = max(1, min(128, BLOCK_ELEMENTS // rows.n_columns))
        for_each(fill, list(spans(rows.n_rows, step)), thread_count(n_threads))  # maybe on a worker
        return out


def _rounded(levels: Array) -> Array:
    return np.rint(levels, out=levels)


def joined_codes(encoders: list[PatchAutoencoder], rows: Rows, n_threads: int) -> Array:
    parts = own_columns(encoders)
    codes = encoders[0]._room_for(rows, parts[-1].stop)
    for encoder, columns in zip(encoders, parts, strict=True):
        encoder._write_features(rows, codes[:, columns], n_threads)
    return codes


def own_columns(encoders: list[PatchAutoencoder]) -> list[slice]:
    """Each encoder's, among the joined codes."""
    edges = accumulate((encoder._n_features_out for encoder in encoders), initial=0)
    return list(starmap(slice, pairwise(edges)))


def mirror_images(rows: Rows, encoder: PatchAutoencoder) -> Rows:
    """Left to right: along the last mode that a patch slides along."""
    mode = int(np.flatnonzero(np.logical_not(encoder._geometry.is_channel))[-1])
    return Rows(rows.data[:, ::-1] if rows.is_sparse else np.flip(rows.data, mode + 1))
