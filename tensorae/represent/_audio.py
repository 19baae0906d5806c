"""Sound files as log spectrograms."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils._param_validation import Interval

from .._estimator import AUTO, COUNT
from .._input import Array
from ._containers import refuse_truncated
from ._files import File, FilePath
from ._spectrogram import (
    BLOCK_SAMPLES,
    DEFAULT_DYNAMIC_RANGE,
    DEFAULT_MAX_FREQUENCY,
    LOWEST_FREQUENCY,
    MAX_RATE,
    MAX_SECONDS,
    Spectrogram,
    check_duration,
)
from ._tensorizer import SHARED_CONSTRAINTS, Tensorizer

_PASSBAND = 0.9  # the share of the Nyquist frequency that resamplers leave alone

# libsndfile reads what there is of a cut file, and says so only in its log.
_SIZE_IN_LOG = re.compile(
    r"^ *(RIF[FX]|riff|Riff size|FORM|data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.M
)
_ID3_IN_LOG = re.compile(r"header length :\s*(\d+)")
# Programs that write to a pipe cannot go back to the header, and put a size near 2 or 4 GiB there.
_PLACEHOLDER_SIZES = 0x7F000000, 0x7FFFF000, 2**31, 2**32
_UNKNOWN_LENGTH = 2**63 - 1


class AudioTensorizer(Tensorizer):
    """Sound files, of any lengths, rates and channel counts, as log mel spectrograms.

    Values are decibels below the clip's loudest cell, so the recording level does not matter.
    Any format that soundfile decodes will do: WAV, FLAC, Ogg, MP3, AIFF and more.

    Parameters
    ----------
    n_bands, n_steps : int
        Mel bands, lowest first, and steps in time.
    duration : float, optional
        By default the steps span each clip, however long. With a number they span that many
        seconds from its start: a longer clip is cut, and silence follows a shorter one.
    trim : float or None
        Without a ``duration``, silence at each end is left out: whatever is more than this many
        decibels below the loudest moment. None keeps it.
    derivatives : {0, 1, 2}
        How many temporal derivatives to add, along a last mode.
    max_frequency : "auto" or float
        In hertz. "auto" is 8000, or less if the training files' lowest rate does not reach that.
    dynamic_range : float
        In decibels. Quieter cells are raised to this floor.
    memmap_dir : path, optional
        Write each result to a new .npy file in this folder, and return it memory-mapped.
    n_threads : int, optional
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    sample_shape_ : tuple
        (n_bands, n_steps), or (n_bands, n_steps, 1 + derivatives).
    dtype_ : str
        "float32".
    max_frequency_ : float
    """

    _kind, _library, _extra = "sound", "soundfile", "audio"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SHARED_CONSTRAINTS,
        "n_bands": [COUNT],
        "n_steps": [COUNT],
        "duration": [Interval(Real, 0, MAX_SECONDS, closed="right"), None],
        "trim": [Interval(Real, 0, 300, closed="right"), None],
        "derivatives": [Interval(Integral, 0, 2, closed="both"), "boolean"],
        "max_frequency": [AUTO, Interval(Real, LOWEST_FREQUENCY, MAX_RATE, closed="right")],
        "dynamic_range": [Interval(Real, 0, 300, closed="right")],
    }

    def __init__(
        self,
        n_bands: int = 32,
        n_steps: int = 32,
        *,
        duration: float | None = None,
        trim: float | None = 30.0,
        derivatives: int = 0,
        max_frequency: float | str = "auto",
        dynamic_range: float = DEFAULT_DYNAMIC_RANGE,
        memmap_dir: FilePath | None = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_bands = n_bands
        self.n_steps = n_steps
        self.duration = duration
        self.trim = trim
        self.derivatives = derivatives
        self.max_frequency = max_frequency
        self.dynamic_range = dynamic_range
        self.memmap_dir = memmap_dir
        self.n_threads = n_threads
        self.verbose = verbose

    def _fit(self, files: list[File]) -> None:
        if self.derivatives and self.n_steps < 2:
            raise ValueError("derivatives need n_steps of at least 2.")
        reached = _PASSBAND * min(self._survey(_rate, files)) / 2
        self.max_frequency_ = (
            min(DEFAULT_MAX_FREQUENCY, reached)
            if isinstance(self.max_frequency, str)
            else float(self.max_frequency)
        )
        channels = (1 + int(self.derivatives),) if self.derivatives else ()
        self.sample_shape_ = (int(self.n_bands), int(self.n_steps), *channels)
        self.dtype_ = "float32"

    def _reader(self) -> Callable[[str], Array]:
        n_bands, n_steps, *channels = self.sample_shape_
        trim = None if self.duration else self.trim
        spectrogram = Spectrogram(n_bands, n_steps, self.max_frequency_, self.dynamic_range, trim)

        def read(path: str) -> Array:
            with _open(path) as sound:
                n_samples = _length(sound, path)
                seconds = self.duration or n_samples / sound.samplerate
                layers = [spectrogram.of(_blocks(sound, n_samples), sound.samplerate, seconds)]
            if not channels:
                return layers[0]
            while len(layers) < channels[0]:
                layers.append(np.gradient(layers[-1], axis=1))
            return np.stack(layers, axis=-1)

        return read


@cache
def _forward_only_file() -> type:
    import soundfile

    class ForwardOnlyFile(soundfile.SoundFile):
        """soundfile seeks after each read of a seekable file, which leaves clicks in an MP3."""

        def seekable(self) -> bool:
            return False

    return ForwardOnlyFile


def _open(path: str) -> Any:
    import soundfile

    try:
        # Given a name, libsndfile would take any bytes for sound if the name ended in .au or .gsm.
        return _forward_only_file()(os.open(path, os.O_RDONLY))
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{error.error_string} WAV, FLAC, Ogg, MP3 and AIFF are read; AAC and M4A are not"
        ) from None


def _rate(path: str) -> int:
    with _open(path) as sound:
        return sound.samplerate


def _length(sound: Any, path: str) -> int:
    """How many samples the file should give, unless its header already shows a fault."""
    log, n_samples = sound.extra_info, sound.frames
    _refuse_cut(log)
    refuse_truncated(path, sound.format.lower())
    if n_samples == _UNKNOWN_LENGTH or (sound.format == "MP3" and not _states_length(path, log)):
        n_samples = 0
        with _open(path) as again:
            while n_read := len(again.read(BLOCK_SAMPLES, "float32")):
                n_samples += n_read
                check_duration(n_samples / sound.samplerate)
    if not n_samples:
        raise ValueError("it holds no samples")
    check_duration(n_samples / sound.samplerate)
    return n_samples


def _refuse_cut(log: str) -> None:
    for chunk, stated, found in _SIZE_IN_LOG.findall(log):
        is_placeholder = any(abs(int(stated) - size) < 1024 for size in _PLACEHOLDER_SIZES)
        # Some programs count the outer chunk's own 8 bytes into its size.
        slack = 0 if chunk in ("data", "SSND") else 8
        if int(stated) - int(found) > slack and not is_placeholder:
            raise ValueError(f"it is truncated: its header states {stated} bytes; it has {found}")


def _states_length(mp3_path: str, log: str) -> bool:
    """Only an MP3 whose first frame is a summary does. For others, libsndfile makes a guess."""
    with open(mp3_path, "rb") as file:
        file.seek(sum(map(int, _ID3_IN_LOG.findall(log))))
        return re.search(b"Xing|Info", file.read(64)) is not None


def _blocks(sound: Any, n_samples: int) -> Iterator[Array]:
    for start in range(0, n_samples, BLOCK_SAMPLES):
        n_wanted = min(BLOCK_SAMPLES, n_samples - start)
        try:
            block = sound.read(n_wanted, "float32", always_2d=True)
        except RuntimeError as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        if len(block) < n_wanted:
            raise ValueError(
                f"it is truncated: it has {start + len(block):,} of its {n_samples:,} samples"
            )
        yield block
