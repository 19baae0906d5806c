"""Finding a video's evenly spaced frames, and decoding little else."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from .._input import Array
from ._containers import refuse_truncated
from ._pictures import check_pixels
from ._spectrogram import check_duration

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream

# Left to itself FFmpeg also plays text, still images, and playlists that name other files or hosts.
_OPEN_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,asf,flv,mpeg,mpegts,mpegvideo,ogg,mxf,dv,nut,ivf,"
    "gif,apng,yuv4mpegpipe,h264,hevc,m4v",
}
_TIMESTAMP_ROUNDING = 0.0015  # seconds; Matroska keeps whole milliseconds


@contextmanager
def open_video(path: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    import av

    try:
        url = "file:" + os.path.abspath(path)
        # Before version 19, PyAV refuses a file whose title or other tags are not UTF-8.
        lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}
        container = av.open(url, "r", container_options=_OPEN_OPTIONS, **lenient)
    except (av.error.InvalidDataError, av.error.EOFError):
        raise ValueError("it is truncated, damaged or not a video") from None
    except av.error.ArgumentError:
        raise ValueError("its format is not one of video") from None
    with container:
        refuse_truncated(path, container.format.name)
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams:
            raise ValueError("it has no video track")
        if (decoder := streams[0].codec_context) is None:
            raise ValueError("its codec is not one that PyAV decodes")
        check_pixels(decoder.height, decoder.width)
        check_duration((container.duration or 0) / av.time_base)
        decoder.thread_count = 1  # files are read in parallel already
        try:
            yield container, streams[0]
        except av.FFmpegError as error:
            raise ValueError(f"it is truncated or damaged ({error.strerror})") from None


@dataclass(frozen=True)
class Timeline:
    """A video's packets in stored order, from a pass that decodes nothing."""

    stamps: Array  # when each is shown, in ticks
    is_key: Array
    shown: Array  # the stamps in rising order, less those that an edit leaves out
    end: float
    tick: float  # in seconds
    stamps_match_frames: bool

    @classmethod
    def of(cls, path: str) -> Timeline:
        with open_video(path) as (container, stream):
            facts: list[tuple[Any, ...]] = []
            for packet in _packets(container, stream):
                if packet.is_corrupt:
                    raise ValueError(f"it is truncated or damaged at frame {len(facts)}")
                facts.append((packet.pts, packet.duration, packet.is_keyframe, packet.is_discard))
            if all(is_left_out for *_, is_left_out in facts):
                raise ValueError("it has no frames")
            stamps, lengths, is_key, is_left_out = zip(*facts, strict=True)
            tick = float(stream.time_base or 1)
            usual = 1 / float(stream.guessed_rate or 25) / tick
            # AVI has no stamps of its own, and those that FFmpeg makes up ignore any reordering.
            is_reordered_avi = container.format.name == "avi" and stream.codec_context.has_b_frames
            # A program stream, as on a DVD, stamps only some frames.
            has_stamps = None not in stamps and container.format.name != "mpeg"
        times = np.array(stamps) if has_stamps else usual * np.arange(len(stamps))
        shown = np.sort(times[~np.array(is_left_out)])
        last = has_stamps and lengths[int(np.argmax(times == shown[-1]))]
        end = shown[-1] + (last or usual)
        check_duration((end - shown[0]) * tick)
        return cls(times, np.array(is_key), shown, end, tick, has_stamps and not is_reordered_avi)

    def evenly_spaced(self, n_frames: int) -> Array:
        """The stamps of the frames on screen in the middle of each of n equal spans of time."""
        shown, slack = self.shown, _TIMESTAMP_ROUNDING / self.tick
        halves = 2 * np.arange(n_frames) + 1
        steady = np.linspace(shown[0], self.end, len(shown) + 1)[:-1]
        if np.abs(shown - steady).max() <= slack:  # count, so that rounding cannot tip a choice
            return shown[halves * len(shown) // (2 * n_frames)]
        moments = shown[0] + halves * (self.end - shown[0]) / (2 * n_frames)
        return shown[np.searchsorted(shown, moments + slack, side="right") - 1]

    def needed_for(self, wanted: Array) -> Array:
        """Which packets lead from a key frame to a wanted one."""
        needed, keys = np.zeros(len(self.stamps), bool), np.flatnonzero(self.is_key)
        for place in np.flatnonzero(np.isin(self.stamps, wanted)):
            # A frame that is stored after a key frame but shown before it needs the one before.
            usable = keys[(keys <= place) & (self.stamps[keys] <= self.stamps[place])]
            needed[usable.max(initial=0) : place + 1] = True
        return needed


def pictures(
    path: str, timeline: Timeline, n_frames: int, convert: Callable[[VideoFrame], Array]
) -> list[Array]:
    """``convert(frame)`` for evenly spaced frames."""
    wanted = timeline.evenly_spaced(n_frames).tolist()
    found: dict[Any, Array] = {}
    if timeline.stamps_match_frames:
        distinct = set(wanted)
        for frame in _decode_needed(path, timeline, distinct):
            if frame.pts in distinct and not frame.is_corrupt:
                found[frame.pts] = convert(frame)
    if len(found) < len(set(wanted)):  # some streams mark key frames that cannot stand alone
        for stamp, frame in _on_screen(path, timeline, sorted(set(wanted))):
            if frame.is_corrupt:
                raise ValueError(f"it is damaged near {stamp * timeline.tick:.1f} s")
            found[stamp] = convert(frame)
    return [found[stamp] for stamp in wanted]


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def _decode_needed(path: str, timeline: Timeline, wanted: set[int]) -> Iterator[VideoFrame]:
    import av

    needed = np.append(np.trim_zeros(timeline.needed_for(np.array(list(wanted))), "b"), False)
    with open_video(path) as (container, stream):
        decoder = stream.codec_context
        marks_references = decoder.name == "h264"
        for place, packet in zip(range(len(needed) - 1), _packets(container, stream), strict=False):
            if not needed[place]:
                continue
            if marks_references:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            try:
                yield from decoder.decode(packet)
                if not needed[place + 1]:
                    yield from decoder.decode(None)
                    decoder.flush_buffers()
            except av.FFmpegError:  # decoding everything will show whether the file is at fault
                return


def _on_screen(
    path: str, timeline: Timeline, wanted: list[Any]
) -> Iterator[tuple[Any, VideoFrame]]:
    """Each wanted stamp with the frame that is on screen then, by decoding from the start."""
    with open_video(path) as (container, stream):
        packets = chain(_packets(container, stream), [None])
        frames = (frame for packet in packets for frame in stream.codec_context.decode(packet))
        current = None
        for in_order, frame in zip(timeline.shown, frames, strict=False):
            stamp = frame.pts if timeline.stamps_match_frames else None
            while wanted and wanted[0] < (in_order if stamp is None else stamp):
                yield wanted.pop(0), current or frame
            current = frame
            if not wanted:
                return
        if current is None:
            raise ValueError("none of its frames can be decoded")
        for stamp in wanted:
            yield stamp, current
