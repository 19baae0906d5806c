"""Pooled patch codes as a classifier's input, and the trials that choose among their kinds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._input import Array, Rows, Shape
from ._examples import Examples
from ._geometry import Geometry, ordered_modes
from ._kernel_head import RIDGES, Trial, best_trial
from ._patches import PatchAutoencoder

# Features are held as bytes, from 3.4 standard deviations below their mean to 5.7 above.
_MEAN_LEVEL, _LEVELS_IN_A_DEVIATION = 96, 28
_ROWS_AT_A_TIME, _ELEMENTS_AT_A_TIME = 512, 2**24
_SHORTEST_SIGNAL = 32
_NEAR_TIE = 1.03
# The fine grid's cells along a mode, by the number of modes that a patch slides along.
_FINE_CELLS = 32, 7, 5, 3
_FEATURES = 2304, 4608  # of a default encoder; fewer for more samples, to bound the time
_ALL_FEATURES = 24_000_000
_FILTERS = 64, 512


@dataclass
class PatchFeatures:
    """Some encoders' features in levels from 0 to 255; if mirrored, alike for a mirror image."""

    encoders: list[PatchAutoencoder]
    is_mirrored: bool
    offset: Array
    factor: Array

    @classmethod
    def for_codes(
        cls, encoders: list[PatchAutoencoder], is_mirrored: bool, codes: Array
    ) -> PatchFeatures:
        mean, spread = codes.mean(axis=0), codes.std(axis=0)
        spread += 0.2 * spread.mean() + 1e-4 * np.abs(mean).mean() + 1e-20  # some hardly ever fire
        factor = _LEVELS_IN_A_DEVIATION / spread
        return cls(encoders, is_mirrored, _MEAN_LEVEL - mean * factor, factor)

    def of_codes(self, codes: Array) -> Array:
        levels = codes * self.factor
        levels += self.offset
        return levels.clip(0, 255, out=levels)

    def standardised(self, levels: Array) -> Array:
        return (levels - _MEAN_LEVEL) / _LEVELS_IN_A_DEVIATION

    def parts(self, rows: Rows, n_threads: int) -> Iterator[tuple[slice, Array]]:
        n_rows = min(_ROWS_AT_A_TIME, _ELEMENTS_AT_A_TIME // max(len(self.factor), rows.n_columns))
        for span, block in rows.blocks(max(n_rows, 1)):
            part = rows.shaped(span, block)
            codes = _codes(self.encoders, part, n_threads)
            if self.is_mirrored:
                codes += _codes(self.encoders, _mirrored(part, self.encoders[0]), n_threads)
            yield span, self.of_codes(codes)

    def as_bytes(self, rows: Rows, n_threads: int) -> Array:
        out = np.empty((rows.n_rows, len(self.factor)), np.uint8)
        for span, levels in self.parts(rows, n_threads):
            out[span] = np.rint(levels, out=levels)
        return out


def _codes(encoders: list[PatchAutoencoder], rows: Rows, n_threads: int) -> Array:
    return np.hstack([encoder._features(rows, n_threads) for encoder in encoders])


def _mirrored(rows: Rows, encoder: PatchAutoencoder) -> Rows:
    """Left to right: along the last mode that a patch slides along."""
    mode = int(np.flatnonzero(np.logical_not(encoder._geometry.is_channel))[-1])
    return Rows(rows.data[:, ::-1] if rows.is_sparse else np.flip(rows.data, mode + 1))


def default_encoders(rows: Rows, n_samples: int) -> list[PatchAutoencoder]:
    """If neighbouring elements are alike: a coarse grid with many filters, and a fine one.

    The first suits things that may be anywhere in a sample; the second, things that are aligned.
    """
    if rows.n_columns < _SHORTEST_SIGNAL or not any(ordered_modes(rows)):
        return []
    geometry = Geometry.settle(rows, None, None, None)
    coarse = geometry.pool_shape
    finest = _FINE_CELLS[min(len(coarse), len(_FINE_CELLS)) - 1]
    fine = tuple(min(n, finest) for n in geometry.n_places)
    n_features = np.clip(_ALL_FEATURES / n_samples, *_FEATURES)

    def encoder(cells: Shape) -> PatchAutoencoder:
        n_filters = np.clip(32 * round(n_features / math.prod(cells) / 32), *_FILTERS)
        patch = geometry.patch_shape  # given, so that any rows lead to this geometry
        return PatchAutoencoder(patch, int(n_filters), geometry.with_channels(cells))

    return [encoder(cells) for cells in dict.fromkeys([coarse, fine])]


@dataclass(frozen=True)
class Candidate:
    features: PatchFeatures
    codes: Array  # of the trial's rows, as are the examples
    examples: Examples
    trial: Trial


@dataclass(frozen=True)
class Trials:
    """Judges kinds of features by the leave-one-out error of a kernel head on some examples."""

    examples: Examples
    n_classes: int
    n_threads: int

    def best(
        self, encoders: list[PatchAutoencoder], mirror: bool | str, may_join: bool
    ) -> Candidate:
        """One of the encoders or all of them together, and then with or without the mirror."""
        rows, n_threads = self.examples.rows, self.n_threads
        tried = [self._try([model], False, model._features(rows, n_threads)) for model in encoders]
        best = min(tried, key=_loss)
        if may_join and len(encoders) > 1:
            joined = self._try(encoders, False, np.hstack([each.codes for each in tried]))
            # More features gain from more rows than a trial has, so they win a near tie.
            best = joined if _loss(joined) < _NEAR_TIE * _loss(best) else best
        encoders = best.features.encoders
        if mirror and (mirror != "auto" or len(encoders[0].pool_shape_) > 1):
            codes = best.codes + _codes(encoders, _mirrored(rows, encoders[0]), n_threads)
            mirrored = self._try(encoders, True, codes)
            best = min(best, mirrored, key=_loss) if mirror == "auto" else mirrored
        return best

    def loss_without_patches(self) -> float:
        """With the samples' own elements as features."""
        flat = self.examples.rows.copy_of(slice(None))
        centred = flat - flat.mean(axis=0, dtype=np.float64)
        centred /= np.abs(centred).max() or 1
        return self._trial(replace(self.examples, rows=Rows(centred.astype(np.float32)))).loss

    def _try(self, encoders: list[PatchAutoencoder], is_mirrored: bool, codes: Array) -> Candidate:
        features = PatchFeatures.for_codes(encoders, is_mirrored, codes)
        levels = np.rint(features.of_codes(codes)).astype(np.uint8)
        examples = replace(self.examples, rows=Rows(levels))
        return Candidate(features, codes, examples, self._trial(examples))

    def _trial(self, examples: Examples) -> Trial:
        return best_trial(examples, self.n_classes, self.n_threads, RIDGES[1:2])


def _loss(candidate: Candidate) -> float:
    return candidate.trial.loss
