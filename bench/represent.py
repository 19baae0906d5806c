"""Loading files, against loops over the same libraries: python bench/represent.py [SECTION...]"""

import gc
import multiprocessing
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import harness  # first: it prepares the environment

# isort: split
import av
import datasets
import numpy as np
import scipy.fft
import soundfile
from file_sets import labelled_files, scratch_folder
from lxml import etree
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from tensorae._runtime import thread_count
from tensorae.represent import AudioTensorizer, ImageTensorizer, VideoTensorizer, XMLTensorizer

Reader = Callable[[Any, str], np.ndarray]  # given the fitted tensorizer, for its settings
HEADER = ["Files", "Ours", "Plain loop", "Ratio", "Tuned, in a pool", "Ratio", "Difference"]

_pooled: Callable[[str], np.ndarray]


def call_pooled(path: str) -> np.ndarray:
    return _pooled(path)


def in_a_pool(read: Callable[[str], np.ndarray], paths: list[str]) -> np.ndarray:
    global _pooled
    _pooled = read
    with multiprocessing.get_context("fork").Pool(thread_count(None), gc.freeze) as pool:
        return np.stack(pool.map(call_pooled, paths))


def row(name: str, ours: Any, paths: list[str], plain: Reader, tuned: Reader) -> harness.Row:
    ours.fit(paths)
    with threadpool_limits(1, "blas"):
        times, results = harness.race(
            {
                "ours": lambda: ours.transform(paths),
                "plain": lambda: np.stack([plain(ours, path) for path in paths]),
                "tuned": lambda: in_a_pool(partial(tuned, ours), paths),
            },
            seconds=0,
        )
    expected = results["plain"].astype(np.float32)
    difference = np.abs(results["ours"] - expected).mean() / np.ptp(expected)
    cells = [f"{len(paths):,} {name}", harness.duration(times["ours"])]
    for peer in "plain", "tuned":
        cells += [harness.duration(times[peer]), f"**{times[peer] / times['ours']:.1f}x**"]
    return [*cells, f"{difference:.2%}"]


def mosaic(tiles: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    grid = tiles[: n_rows * n_columns].reshape(n_rows, n_columns, *tiles.shape[1:])
    return np.hstack(np.hstack(grid))


def read_image(fitted: ImageTensorizer, path: str, tuned: bool = False) -> np.ndarray:
    height, width, _ = fitted.sample_shape_
    with Image.open(path) as image:
        if tuned:
            image.draft("RGB", (2 * width, 2 * height))
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))


def image_rows() -> Iterator[harness.Row]:
    tiles, folder = datasets.labelled("stl10")[0], scratch_folder()
    sets = {
        "PNG, 32x32": ("png", datasets.labelled("cifar10")[0]),
        "PNG, 96x96": ("png", tiles),
        "JPEG, 384x480": ("jpg", (mosaic(tiles[k:], 4, 5) for k in range(500))),
        "JPEG, 2304x3072": ("jpg", (mosaic(tiles[k:], 24, 32) for k in range(24))),
    }
    for name, (ending, pictures) in sets.items():
        paths = []
        for k, pixels in enumerate(pictures):
            paths.append(str(folder / f"{k}.{ending}"))
            Image.fromarray(pixels).save(paths[-1], quality=90)
        yield row(name, ImageTensorizer(), paths, read_image, partial(read_image, tuned=True))


@cache
def window_and_filters(rate: int, top: float) -> tuple[np.ndarray, np.ndarray]:
    length, edges = rate // 25, np.geomspace(725, 700 + top, 34) - 700
    hertz = 25.0 * np.arange(int(top / 25) + 1)
    filters = np.array([np.interp(hertz, edges[k : k + 3], [0, 1, 0]) for k in range(32)]).T
    filters /= edges[2:] - edges[:-2]
    return np.hanning(length + 1)[:-1].astype(np.float32), filters.astype(np.float32)


def read_sound(fitted: AudioTensorizer, path: str) -> np.ndarray:
    """As many windows as ours, and a hard threshold for the silence at the ends."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    window, filters = window_and_filters(rate, fitted.max_frequency_)
    n_windows = max(32, round(75 * len(samples) / rate))
    starts = ((np.arange(n_windows) + 0.5) * len(samples) / n_windows).astype(int)
    padded = np.pad(samples.mean(axis=1), len(window) // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, len(window))[starts]
    power = np.abs(scipy.fft.rfft(frames * window)[:, : len(filters)]) ** 2 @ filters
    loud = np.flatnonzero(power.max(axis=1) > 1e-3 * power.max())
    edges = np.linspace(loud[0], loud[-1] + 1, 33).astype(int)
    power = np.add.reduceat(power[: edges[-1]], edges[:-1]) / np.diff(edges).clip(1)[:, None]
    return 10 * np.log10(np.maximum(power.T / power.max(), 1e-6))


def audio_rows() -> Iterator[harness.Row]:
    paths, _, test_paths, _ = labelled_files("fsdd_wav")
    yield row("WAV, 0.4 s, 8 kHz", AudioTensorizer(), paths + test_paths, read_sound, read_sound)
    speech, folder = np.concatenate([soundfile.read(path)[0] for path in paths]), scratch_folder()
    paths = [str(folder / f"{k}.flac") for k in range(40)]
    for k, path in enumerate(paths):
        soundfile.write(path, speech[9000 * k :][:882_000, None] * [1, 0.5], 44_100)
    yield row("FLAC, 20 s, stereo", AudioTensorizer(), paths, read_sound, read_sound)


def read_video(fitted: VideoTensorizer, path: str, tuned: bool = False) -> np.ndarray:
    """Plain: decode every frame, on FFmpeg's own threads. Tuned: seek past whole key frames."""
    n_frames, height, width, _ = fitted.sample_shape_
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", int(tuned)
        step = stream.duration // stream.frames
        keys = np.array([p.pts for p in container.demux(stream) if p.is_keyframe] if tuned else [0])
        scale = partial(av.video.reformatter.VideoReformatter().reformat, threads=1)
        frames, now, result = container.decode(stream), -1, []
        for wanted in step * ((2 * np.arange(n_frames) + 1) * stream.frames // (2 * n_frames)):
            if tuned and keys[keys <= wanted][-1] > now:
                container.seek(int(wanted), stream=stream)
                frames = container.decode(stream)
            frame, now = next(frame for frame in frames if frame.pts >= wanted), wanted
            result.append(scale(frame, width, height, "rgb24").to_ndarray())
    return np.stack(result)


def video_rows() -> Iterator[harness.Row]:
    scene, folder = mosaic(datasets.labelled("stl10")[0], 10, 20), scratch_folder()
    for height, width, n_frames, n_files in (144, 192, 100, 40), (360, 640, 1500, 4):
        path = str(folder / f"{height}.mp4")
        with av.open(path, "w") as container:
            options = {"g": "50", "preset": "veryfast"}
            stream = container.add_stream("libx264", 25, options, width=width, height=height)
            for k in range(n_frames):
                view = scene[k // 3 :, 3 * k // 4 :][:height, :width]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(view.copy(), "rgb24")))
            container.mux(stream.encode())
        name, tuned = (
            f"H.264, {height}x{width}, {n_frames // 25} s",
            partial(read_video, tuned=True),
        )
        yield row(name, VideoTensorizer(), [path] * n_files, read_video, tuned)


def read_xml(fitted: XMLTensorizer, path: str) -> np.ndarray:
    tensor, texts = np.zeros(fitted.sample_shape_, np.float32), defaultdict(list)
    rows, before = {}, None
    for element in etree.parse(path).iter():
        rows[element] = own = fitted.tags_.get(element.tag, -1)
        cell = rows.get(element.getparent(), own), own
        tensor[cell[0], own, 0] += 1
        if before is None:
            root = cell
        else:
            tensor[before, own, 1] += 1
        before = own
        if text := " ".join([element.text or "", *element.attrib.values()]).strip():
            texts[cell] += re.findall(r"\w+", text.lower())
    tensor[..., :2] = np.log1p(tensor[..., :2])
    for cell, words in texts.items():
        counts = Counter(fitted.vocabulary_[word] for word in words if word in fitted.vocabulary_)
        tensor[cell][2:] = (1 + np.log(list(counts.values()))) @ fitted.word_vectors_[list(counts)]
    if texts:
        tensor[root][2:] = tensor[..., 2:].sum(axis=(0, 1))
        tensor[..., 2:] /= np.linalg.norm(tensor[root][2:])
    return tensor


def xml_rows() -> Iterator[harness.Row]:
    for name, archive in ("INEX trees", "inex2005_xml"), ("Reuters stories", "reuters_xml"):
        yield row(name, XMLTensorizer(), labelled_files(archive)[0], read_xml, read_xml)


if __name__ == "__main__":
    kinds = {"images": image_rows, "audio": audio_rows, "video": video_rows, "xml": xml_rows}
    harness.main(
        {name: partial(harness.print_table, name, HEADER, rows()) for name, rows in kinds.items()}
    )
