"""Whether a file is as long as its container says. Decoders play a cut one without a word."""

from __future__ import annotations

import os
from typing import BinaryIO


def refuse_truncated(path: str, format_name: str) -> None:
    """For FFmpeg's name of the format. Those that give no sign of their length pass."""
    stated_size = _STATED_SIZES.get(format_name.partition(",")[0])
    if stated_size is not None:
        with open(path, "rb") as file:
            stated, found = stated_size(file), os.path.getsize(path)
        if stated > found:
            raise ValueError(f"it is truncated: it has {found:,} bytes of at least {stated:,}")


def _mp4_size(file: BinaryIO) -> int:
    """The end of the last top-level box that playing needs."""
    start, needed, file_size = 0, 0, os.fstat(file.fileno()).st_size
    while start + 8 <= file_size:
        file.seek(start)
        header = file.read(16)
        size = int.from_bytes(header[:4], "big")
        size = int.from_bytes(header[8:], "big") if size == 1 else size
        if size < 8:  # it runs to the end of the file
            break
        start += size
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            needed = start
    return needed


def _matroska_size(file: BinaryIO) -> int:
    """The end of the segment, which is the second element."""
    end = 0
    for _ in range(2):
        file.seek(end + 4)
        field = file.read(8).ljust(8, b"\0")
        n_bytes = 9 - field[0].bit_length()  # the first set bit marks the size's own length
        all_ones = (1 << 7 * n_bytes) - 1
        size = int.from_bytes(field[:n_bytes], "big") & all_ones
        if size == all_ones:  # unknown, as in a live recording
            return 0
        end += 4 + n_bytes + size
    return end


def _avi_size(file: BinaryIO) -> int:
    """The end of the last RIFF chunk; a file of over a gigabyte has several."""
    end = 0
    while (header := file.read(8)).startswith(b"RIFF") and header[4:] != b"\xff" * 4:
        end = file.seek(end + 8 + int.from_bytes(header[4:], "little"))
    return end


def _asf_size(file: BinaryIO) -> int:
    """The end of the data object, which is the second."""
    end = 0
    for _ in range(2):
        file.seek(end + 16)
        end += int.from_bytes(file.read(8), "little")
    return end


def _transport_stream_size(file: BinaryIO) -> int:
    """It states no size, but is a whole number of packets of one of three lengths."""
    size = file.seek(0, os.SEEK_END)
    return size + min(-size % length for length in (188, 192, 204))


def _ogg_size(file: BinaryIO) -> int:
    """The end of the last page, and one more if that page does not end its stream."""
    offset = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**17))  # pages are under 64 KiB
    before, mark, rest = file.read().rpartition(b"OggS\0")
    page = (mark + rest).ljust(27, b"\0")
    n_segments, is_last = page[26], page[5] & 4
    end = offset + len(before) + 27 + n_segments + sum(page[27 : 27 + n_segments])
    return end if is_last else max(end, file.tell() + 1)


def _gif_size(file: BinaryIO) -> int:
    """A GIF states no size, but it ends in an empty block and a semicolon."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
    return 0 if b"\0;" in file.read() else file.tell() + 1


_STATED_SIZES = {
    "mov": _mp4_size,
    "matroska": _matroska_size,
    "avi": _avi_size,
    "asf": _asf_size,
    "mpegts": _transport_stream_size,
    "ogg": _ogg_size,
    "gif": _gif_size,
}
