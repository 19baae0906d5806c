"""Video files as frames x height x width x colour."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._estimator import COUNT
from .._input import Array
from ._files import File, FilePath, spread
from ._frames import Timeline, open_video, pictures
from ._pictures import PICTURE_CONSTRAINTS, WHITE, Size, SizeLike, choose_size, finish, scaled_size
from ._spectrogram import BLOCK_SAMPLES, Spectrogram
from ._tensorizer import SHARED_CONSTRAINTS, Tensorizer

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

_LONGEST_DEFAULT_SIDE = 64
_VIDEOS_IN_FIT = 16  # a frame of each is decoded, since only frames tell their rotation
_SMOOTH = 0x2 | 0x40000 | 0x2000  # FFmpeg's SWS_BILINEAR, SWS_ACCURATE_RND and SWS_FULL_CHR_H_INT


class VideoTensorizer(Tensorizer):
    """Video files, of any sizes, lengths and frame rates, as frames evenly spaced in time.

    Frames are turned and proportioned as a player shows them.

    Parameters
    ----------
    n_frames : int
        A clip with fewer frames repeats some.
    size : "auto", int or (height, width)
        "auto" is the training videos' median size, shrunk so that no side exceeds 64.
    grey : bool
        Give 0.299 R + 0.587 G + 0.114 B in place of the three colours.
    sound : bool
        Add a last channel that holds, for each frame, the log mel spectrogram of its span of time:
        bands down the height, time along the width. Every file must then have a sound track.
    resize : {"stretch", "crop", "pad"}
        For a video of other proportions: distort it, keep its centre, or add white margins.
    memmap_dir : path, optional
        Write each result to a new .npy file in this folder, and return it memory-mapped.
    n_threads : int, optional
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    sample_shape_ : tuple
        (n_frames, height, width, channels); without the last mode for grey with no sound.
    dtype_ : str
        "uint8".
    """

    _kind, _library, _extra = "a video", "av", "video"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SHARED_CONSTRAINTS,
        **PICTURE_CONSTRAINTS,
        "n_frames": [COUNT],
        "sound": ["boolean"],
    }

    def __init__(
        self,
        n_frames: int = 16,
        size: SizeLike = "auto",
        *,
        grey: bool = False,
        sound: bool = False,
        resize: str = "stretch",
        memmap_dir: FilePath | None = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_frames = n_frames
        self.size = size
        self.grey = grey
        self.sound = sound
        self.resize = resize
        self.memmap_dir = memmap_dir
        self.n_threads = n_threads
        self.verbose = verbose

    def _fit(self, files: list[File]) -> None:
        sizes = list(self._workers().results(_shown_size, spread(files, _VIDEOS_IN_FIT)))
        size = choose_size(self.size, sizes, _LONGEST_DEFAULT_SIDE)
        n_channels = (1 if self.grey else 3) + int(self.sound)
        self.sample_shape_ = (int(self.n_frames), *size, n_channels)[: 3 if n_channels == 1 else 4]
        self.dtype_ = "uint8"

    def _reader(self) -> Callable[[str], Array]:
        return self._read

    def _read(self, path: str) -> Array:
        n_frames, height, width, n_channels = (*self.sample_shape_, 1)[:4]
        timeline = Timeline.of(path)
        channels = []
        if n_channels in (2, 4):
            levels = _sound_levels(path, timeline, Spectrogram(height, n_frames * width))
            channels.append(levels.reshape(height, n_frames, width, 1).swapaxes(0, 1))
        convert = _Converter(path, (height, width), self.resize, grey=n_channels < 3)
        frames = np.reshape(
            pictures(path, timeline, n_frames, convert), (n_frames, height, width, -1)
        )
        return np.concatenate([frames, *channels], axis=-1).reshape(self.sample_shape_)


@dataclass(frozen=True)
class _Display:
    """How a player shows a stream's stored frames."""

    is_sideways: bool
    directions: tuple[int, int]  # of the rows and the columns, once it is upright
    size: Size

    @classmethod
    def of(cls, frame: VideoFrame, pixel_aspect: float) -> _Display:
        # The point (x, y) is shown at (a x + c y, b x + d y).
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        size = frame.height, max(1, round(frame.width * pixel_aspect))
        is_sideways = bool(abs(b) > abs(a))
        down, right = (b, c) if is_sideways else (d, a)
        directions = (-1 if down < 0 else 1), (-1 if right < 0 else 1)
        return cls(is_sideways, directions, size[::-1] if is_sideways else size)


def _shown_size(path: str) -> Size:
    with open_video(path) as (container, stream):
        for frame in container.decode(stream):
            return _Display.of(frame, float(stream.sample_aspect_ratio or 1)).size
    raise ValueError("it has no frames")


class _Converter:
    """Turns one video's frames into upright pixels of the target size."""

    def __init__(self, path: str, target: Size, resize: str, grey: bool) -> None:
        from av.video.reformatter import VideoReformatter

        self.target, self.resize, self.grey = target, resize, grey
        self.scaler = VideoReformatter()
        self.display: _Display | None = None
        self.pixel_aspect = 1.0
        if resize != "stretch":
            with open_video(path) as (_, stream):
                self.pixel_aspect = float(stream.sample_aspect_ratio or 1)

    def __call__(self, frame: VideoFrame) -> Array:
        display = self.display = self.display or _Display.of(frame, self.pixel_aspect)
        size = scaled_size(display.size, self.target, self.resize)
        width, height = size if display.is_sideways else size[::-1]
        scaled = self.scaler.reformat(
            frame, width, height, "rgb24", interpolation=_SMOOTH, threads=1
        )
        pixels = scaled.to_ndarray()
        pixels = pixels.swapaxes(0, 1) if display.is_sideways else pixels
        down, right = display.directions
        return finish(pixels[::down, ::right], self.target, self.grey)


def _sound_levels(path: str, timeline: Timeline, spectrogram: Spectrogram) -> Array:
    """The spectrogram of what is heard while the frames are shown, from 0 to 255."""
    start, end = timeline.shown[0] * timeline.tick, timeline.end * timeline.tick
    with open_video(path) as (container, _):
        if not container.streams.audio:
            raise ValueError("it has no sound track. Leave it out, or pass sound=False")
        rate = container.streams.audio[0].codec_context.sample_rate
        decibels = spectrogram.of(_sound_blocks(container, rate, start), rate, end - start)
    return np.rint(WHITE * (1 + decibels / spectrogram.dynamic_range)).astype(np.uint8)


def _sound_blocks(container: InputContainer, rate: int, start: float) -> Iterator[Array]:
    """The first sound track from that time on, with silence where it begins later."""
    import av

    frames = container.decode(audio=0)
    if (first := next(frames, None)) is None:
        raise ValueError("its sound track is empty")
    n_early = 0 if first.time is None else round((start - first.time) * rate)
    for n_left in range(-n_early, 0, -BLOCK_SAMPLES):
        yield np.zeros((min(n_left, BLOCK_SAMPLES), 1), np.float32)
    to_floats = av.AudioResampler("flt", rate=rate, frame_size=BLOCK_SAMPLES)
    for frame in chain([first], frames, [None]):
        for block in to_floats.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1)[max(0, n_early) :]
            n_early -= block.samples
