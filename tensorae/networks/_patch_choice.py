"""Which patch features suit a set of labelled samples."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from .._columns import column_statistics
from .._input import Array, Rows, Shape
from .._matrices import scaled_copy
from ._channels import has_order
from ._examples import Examples
from ._geometry import LARGEST_DEFAULT_PATCH, Geometry
from ._kernel_head import RIDGES, Trial, best_trial
from ._patch_features import PatchFeatures, joined_codes, mirror_images, own_columns
from ._patches import PatchAutoencoder

_SHORTEST_SIGNAL = 32
_NEAR_TIE = 1.03
# The fine grid's cells along a mode, by the number of modes that a patch slides along.
_FINE_CELLS = 32, 7, 5, 3
_FEATURES = 2304, 4608  # of a default encoder; fewer for more samples, to bound the time
_ALL_FEATURES = 24_000_000
_FILTERS = 64, 512


def default_encoders(rows: Rows, n_samples: int) -> list[PatchAutoencoder]:
    """If neighbouring elements are alike: a coarse grid with many filters, and a fine one.

    The first suits things that may be anywhere in a sample; the second, things that are aligned.
    """
    if rows.n_columns < _SHORTEST_SIGNAL or not has_order(rows):
        return []
    geometry = Geometry.settle(rows, None, None, None)
    if math.prod(geometry.patch_shape) > LARGEST_DEFAULT_PATCH:
        return []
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
class Judge:
    """Ranks kinds of features by the leave-one-out error of a kernel head on some examples."""

    examples: Examples
    n_classes: int
    n_threads: int

    def best(
        self, encoders: list[PatchAutoencoder], mirror: bool | str, n_samples: int
    ) -> Candidate:
        """One of the encoders or all of them together, and then with or without the mirror."""
        rows, n_threads = self.examples.rows, self.n_threads
        codes = joined_codes(encoders, rows, n_threads)
        best = self._try(encoders, False, codes)
        # More features gain more from more rows. So they win a near tie, and a large set untried.
        if len(encoders) > 1 and n_samples <= 4 * rows.n_rows:
            parts = zip(encoders, own_columns(encoders), strict=True)
            singles = (self._try([encoder], False, codes[:, own]) for encoder, own in parts)
            single = min(singles, key=_loss)
            best = single if _NEAR_TIE * _loss(single) < _loss(best) else best
        encoders = best.features.encoders
        if mirror and (mirror != "auto" or len(encoders[0].pool_shape_) > 1):
            more = joined_codes(encoders, mirror_images(rows, encoders[0]), n_threads)
            mirrored = self._try(encoders, True, np.add(more, best.codes, out=more))
            best = min(best, mirrored, key=_loss) if mirror == "auto" else mirrored
        return best

    def loss_without_patches(self) -> float:
        """With the samples' own elements as features."""
        rows = self.examples.rows
        statistics, ones = column_statistics(rows, None, self.n_threads), np.ones(rows.n_columns)
        scaling = np.stack(
            [statistics.mean, ones / (statistics.largest(statistics.mean, ones) or 1)]
        )
        centred = scaled_copy(rows, scaling, np.float32, self.n_threads)[:, : rows.n_columns]
        return self._trial(replace(self.examples, rows=Rows(centred))).loss

    def _try(self, encoders: list[PatchAutoencoder], is_mirrored: bool, codes: Array) -> Candidate:
        features = PatchFeatures.for_codes(encoders, is_mirrored, codes, self.n_threads)
        levels = features.bytes_of_codes(codes, self.n_threads)
        examples = replace(self.examples, rows=Rows(levels))
        return Candidate(features, codes, examples, self._trial(examples))

    def _trial(self, examples: Examples) -> Trial:
        return best_trial(examples, self.n_classes, self.n_threads, RIDGES[1:2])


def _loss(candidate: Candidate) -> float:
    return candidate.trial.loss
