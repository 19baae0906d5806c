"""A limit on how far a row's features may lie from the rest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .. import _core
from .._columns import quantile
from .._input import Array, Rows

_SAMPLED_ROWS = 1000


@dataclass(frozen=True)
class Ball:
    """Where most rows lie. A row r radii from the centre moves in to 1 + ln(r) / 4."""

    centre: Array
    radius: float

    @classmethod
    def about(cls, block: Array, reach: float) -> Ball | None:
        """With that many times the median distance as its radius; None if most rows are equal."""
        columns = block[:: -(-len(block) // _SAMPLED_ROWS)].T.astype(np.float64, order="C")
        centre = quantile(columns, 0.5)
        columns -= centre[:, None]
        columns /= (unit := np.abs(columns).max() or 1)
        radius = reach * unit * quantile(np.sqrt(np.einsum("ij,ij->j", columns, columns)), 0.5)
        return cls(centre, float(radius)) if radius > 1e-12 * unit else None

    @cached_property
    def _to_radii(self) -> Array:
        return np.stack([self.centre, np.full_like(self.centre, 1 / self.radius)])

    def limit(self, block: Array, means: Array, factor: float, out: Array, n_threads: int) -> Array:
        """Write ``(offsets - means) * factor``, of the moved rows' offsets from the centre."""
        kernels = _core.kernels(np.float64)
        table, in_radii = kernels.Table(Rows(block).whole()), means / self.radius
        kernels.limit_rows(table, self._to_radii, in_radii, factor * self.radius, out, n_threads)
        return out
