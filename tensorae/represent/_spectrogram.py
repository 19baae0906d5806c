"""A log mel spectrogram of a fixed shape, from sound of any rate and length.

Windows are set in seconds and bands in hertz, so no rate needs resampling to agree with another.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import as_strided

from .._input import Array

MAX_SECONDS = 24 * 3600
MAX_RATE = 2_000_000
BLOCK_SAMPLES = 2**16
DEFAULT_MAX_FREQUENCY = 8000.0
DEFAULT_DYNAMIC_RANGE = 60.0
LOWEST_FREQUENCY = 25.0  # the bin above the one that a constant offset leaks into

# A whole, and quickly transformed, number of samples at every usual rate.
_WINDOW_SECONDS = 0.04
# Squared Hann windows at this spacing add up to a constant, so every sample counts alike.
_LONGEST_HOP = _WINDOW_SECONDS / 3
_SLICES_PER_STEP = 128
_TRIM_SOFTNESS = 5.0  # decibels to each side


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise ValueError(
            f"it lasts {seconds / 3600:,.1f} hours, and the limit is {MAX_SECONDS // 3600}. "
            "Cut it into clips"
        )


@dataclass(frozen=True)
class Spectrogram:
    n_bands: int
    n_steps: int
    max_frequency: float = DEFAULT_MAX_FREQUENCY
    dynamic_range: float = DEFAULT_DYNAMIC_RANGE
    trim: float | None = None  # ends that are this many decibels below the peak are left out

    def of(self, blocks: Iterable[Array], rate: int, seconds: float) -> Array:
        """Decibels below the loudest cell, (n_bands, n_steps), over the first seconds of a sound.

        Blocks are float32, (n_samples, n_channels); silence follows them.
        """
        if not 100 <= rate <= MAX_RATE:
            raise ValueError(f"its sample rate, {rate:,} Hz, is outside 100 to {MAX_RATE:,} Hz")
        n_slices = self.n_steps
        if self.trim:  # finer first, since it is not yet known what span the steps will cover
            n_slices = max(n_slices, min(_count_hops(seconds), _SLICES_PER_STEP * n_slices))
        power = self._power(blocks, rate, seconds, n_slices)
        if not np.isfinite(power.sum()):
            raise ValueError("it has samples that are NaN, infinite or far too large")
        if self.trim:
            power = _resampled(power, *_loud_span(power.max(axis=1), self.trim), self.n_steps)
        return _decibels(power.T, self.dynamic_range)

    def _power(self, blocks: Iterable[Array], rate: int, seconds: float, n_slices: int) -> Array:
        """For each equal slice of the time, the summed power of windows spread evenly over it."""
        window, filters = _window_and_filters(rate, self.n_bands, self.max_frequency)
        per_slice = _count_hops(seconds / n_slices)
        n_windows = per_slice * n_slices
        power, hop = np.zeros((n_slices, self.n_bands)), seconds * rate / n_windows
        with np.errstate(over="ignore", invalid="ignore"):  # the caller refuses the result
            for numbers, frames in _frames(map(_mono, blocks), len(window), hop, n_windows):
                frames *= window
                bands = np.square(np.abs(scipy.fft.rfft(frames)[:, : len(filters)])) @ filters
                first, n_before = divmod(numbers[0], per_slice)
                if per_slice > 1:
                    bands = np.add.reduceat(
                        bands, np.arange(-n_before, len(bands), per_slice).clip(0)
                    )
                power[first : first + len(bands)] += bands
        return power


def _count_hops(seconds: float) -> int:
    return max(1, math.ceil(seconds / _LONGEST_HOP - 0.01))  # a round length is not a near tie


def _decibels(power: Array, dynamic_range: float) -> Array:
    return 10 * np.log10(np.maximum(power / (power.max() or 1), 10 ** (-dynamic_range / 10)))


def _loud_span(power: Array, trim: float) -> tuple[float, float]:
    """Where sound starts and ends, in slices.

    The threshold is soft, or a noise just at it would tell two encodings of one clip apart.
    """
    if not power.any():
        return 0, len(power)
    softness = min(trim, _TRIM_SOFTNESS)
    is_loud = np.minimum((_decibels(power, trim + softness) + trim + softness) / (2 * softness), 1)
    end = np.maximum.accumulate(is_loud[::-1]).sum()
    return len(power) - np.maximum.accumulate(is_loud).sum(), end


def _resampled(slices: Array, start: float, end: float, n_steps: int) -> Array:
    """Sums over equal steps between two places, which may lie inside slices."""
    edges = start + (end - start) / n_steps * np.arange(n_steps + 1)
    totals = np.concatenate([np.zeros_like(slices[:1]), slices.cumsum(axis=0)])
    inside = np.minimum(edges.astype(np.intp), len(slices) - 1)
    before = totals[inside] + (edges - inside)[:, None] * slices[inside]
    return before[1:] - before[:-1]


def _mono(block: Array) -> Array:
    """The channels' mean, or the first channel where they cancel, as with one wired backwards."""
    n_channels = block.shape[1]
    if n_channels == 1:
        return block[:, 0]
    mean, first = block @ np.full(n_channels, 1 / n_channels, np.float32), block[:, 0]
    return first if 100 * n_channels**2 * (mean @ mean) < first @ first else mean


def _frames(
    blocks: Iterable[Array], length: int, hop: float, n_windows: int
) -> Iterator[tuple[Array, Array]]:
    """Batches of window numbers and copies of their samples. Window k centres on (k + 1/2) hop."""
    blocks, batch = chain(blocks, repeat(np.zeros(length, np.float32))), BLOCK_SAMPLES // length + 1
    samples, offset = np.zeros(length // 2, np.float32), 0
    for first in range(0, n_windows, batch):
        numbers = np.arange(first, min(first + batch, n_windows))
        starts = np.rint((numbers + 0.5) * hop).astype(np.intp) - offset
        parts, n_missing = [samples], starts[-1] + length - len(samples)
        while n_missing > 0:
            parts.append(next(blocks))
            n_missing -= len(parts[-1])
        samples = np.concatenate(parts) if len(parts) > 1 else samples
        shape = len(samples) - length + 1, length
        yield numbers, as_strided(samples, shape, 2 * samples.strides)[starts]
        samples, offset = samples[starts[-1] :], offset + starts[-1]


@lru_cache(maxsize=32)
def _window_and_filters(rate: int, n_bands: int, max_frequency: float) -> tuple[Array, Array]:
    """A Hann window, and triangles of unit area that are evenly spaced in mels, (bins, bands)."""
    length = round(rate * _WINDOW_SECONDS)
    spacing = rate / length
    edges = np.geomspace(700 + LOWEST_FREQUENCY, 700 + max_frequency, n_bands + 2) - 700
    centres, widths = edges[1:-1], np.maximum(np.diff(edges), spacing)  # none falls between bins
    n_bins = math.ceil((centres[-1] + widths[-1]) / spacing)
    offsets = spacing * np.arange(min(n_bins, length // 2 + 1))[:, None] - centres
    triangles = np.maximum(1 - np.maximum(-offsets / widths[:-1], offsets / widths[1:]), 0)
    window = np.sin(np.pi * np.arange(length) / length) ** 2
    filters = triangles * (2 * spacing / (widths[:-1] + widths[1:]))
    return window.astype(np.float32), filters.astype(np.float32)
