"""A limit on how far a row's features may lie from the rest."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._input import Array

_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class Ball:
    """Where most rows lie. A row r radii from the centre moves in to 1 + ln(r) / 4."""

    centre: Array
    radius: float

    @classmethod
    def about(cls, block: Array, reach: float) -> Ball | None:
        """With that many times the median distance as its radius; None if most rows are equal."""
        some = block[:: -(-len(block) // _SAMPLED_ROWS)].astype(np.float64)
        centre = np.median(some, axis=0)
        unit = np.abs(some - centre).max() or 1
        radius = reach * unit * np.median(np.linalg.norm((some - centre) / unit, axis=1))
        return cls(centre, float(radius)) if radius > 1e-12 * unit else None

    def limit(self, block: Array) -> Array:
        """The moved rows, as offsets from the centre."""
        offsets = block - self.centre.astype(block.dtype)
        radii = np.sqrt(np.einsum("ij,ij->i", offsets, offsets, dtype=np.float64)) / self.radius
        radii = np.maximum(radii, 1)[:, None]
        offsets *= ((1 + np.log(radii) / 4) / radii).astype(block.dtype)
        return offsets
