from fractions import Fraction

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tensorae.represent import AudioTensorizer, VideoTensorizer, _frames


def counting(n_frames):
    """Frame k has grey level 20 + 3 k on top, and a texture below that moves, for the encoder."""
    # x265 corrupts its memory when it encodes frames narrower than 64.
    texture = np.random.default_rng(0).integers(256, size=(16, 64, 3), dtype=np.uint8)
    return [
        np.vstack([np.full((32, 64, 3), 20 + 3 * k, np.uint8), np.roll(texture, k, axis=1)])
        for k in range(n_frames)
    ]


def numbers(tensor):
    return np.rint((tensor[:, :12].mean(axis=(1, 2, 3)) - 20) / 3)


@pytest.fixture
def save(tmp_path):
    def write(
        frames, name="a.mp4", codec="libx264", *, ticks=None, sound=None, edit=None, **options
    ):
        """``ticks`` are the frames' times in 30ths of a second; ``sound`` is (start, samples)."""
        layout = {"movflags": "faststart"} if name.endswith("mp4") else {}
        with av.open(str(tmp_path / name), "w", options=layout) as container:
            quality = {"crf": "10"} if codec.startswith("lib") else {"qmax": "2", "bf": "0"}
            stream = container.add_stream(codec, 30, options={**quality, **options})
            encoder = stream.codec_context
            encoder.height, encoder.width = frames[0].shape[:2]
            encoder.pix_fmt = {"png": "rgb24", "gif": "rgb8"}.get(codec, "yuv420p")
            if edit:
                edit(stream)
            if sound:
                track = container.add_stream("pcm_f32le", 16_000, layout="stereo")
                frame = av.AudioFrame.from_ndarray(sound[1].repeat(2)[None], "dbl", "stereo")
                frame.sample_rate, frame.time_base = 16_000, Fraction(1, 16_000)
                frame.pts = round(16_000 * sound[0])
                container.mux(track.encode(frame) + track.encode())
            for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame = frame.reformat(
                    format=encoder.pix_fmt,
                    dst_colorspace={"bt709": "ITU709"}.get(options.get("colorspace")),
                    dst_color_range={"pc": "JPEG"}.get(options.get("color_range")),
                )
                frame.pts, frame.time_base = tick, Fraction(1, 30)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return tmp_path / name

    return write


def read(path, *arguments, **options):
    return VideoTensorizer(*arguments, **options).fit_transform([path])[0]


def test_lossless_frames_give_their_pixels(save):
    frames = np.array(counting(6))
    path = save(frames, "a.mov", "png")
    assert_array_equal(read(path, 6), frames)
    assert_array_equal(read(path, 12), frames.repeat(2, axis=0))
    assert_allclose(read(path, 6, grey=True), frames @ [0.299, 0.587, 0.114], atol=0.501)


ENCODINGS = {
    "closed groups": ("a.mp4", "libx264", {"g": "12"}),
    "open groups": ("a.mp4", "libx264", {"x264-params": "keyint=10:open-gop=1:b-adapt=0"}),
    "intra refresh": ("a.mkv", "libx264", {"x264-params": "keyint=10:intra-refresh=1"}),
    "hevc": (
        "a.mp4",
        "libx265",
        {"x265-params": "keyint=10:log-level=none", "preset": "fast"},
    ),
    "vp9": ("a.webm", "libvpx-vp9", {"g": "20", "cpu-used": "5"}),
    "reordered avi": ("a.avi", "libx264", {"g": "12"}),
    "plain avi": ("a.avi", "mpeg4", {}),
    "transport stream": ("a.ts", "libx264", {"g": "12"}),
    "program stream": ("a.mpg", "mpeg2video", {"bf": "2"}),
    "flash": ("a.flv", "libx264", {}),
    "windows media": ("a.wmv", "wmv2", {}),
    "no container": ("a.h264", "libx264", {}),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_frames_are_evenly_spaced(save, encoding):
    name, codec, options = ENCODINGS[encoding]
    path = save(counting(64), name, codec, **options)
    for n in 1, 5, 16, 64:
        assert_array_equal(numbers(read(path, n)), (np.arange(n) + 0.5) * 64 // n)


def test_few_frames_are_decoded(save, monkeypatch):
    decoded, decode = [], _frames._decode_needed
    monkeypatch.setattr(_frames, "_on_screen", None)
    monkeypatch.setattr(
        _frames, "_decode_needed", lambda *a: (decoded.append(f) or f for f in decode(*a))
    )
    assert_array_equal(numbers(read(save(counting(70), g="10"), 2)), [17, 52])
    assert len(decoded) <= 2 * 10


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_by_time(save, name):
    frames, ticks = counting(60), [*range(20), 20, 35, 36, 50, *range(52, 60)]
    path = save([frames[tick] for tick in ticks], name, ticks=ticks)
    on_screen = [max(tick for tick in ticks if tick <= moment) for moment in range(2, 60, 4)]
    assert_array_equal(numbers(read(path, 15)), on_screen)


def test_frames_that_an_edit_hides_are_left_out(save):
    path = save(counting(40), ticks=range(-8, 32))
    assert_array_equal(numbers(read(path, 4)), [12, 20, 28, 36])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="needs PyAV 18")
def test_rotation_is_undone(save, photo, turns, mirrored):
    stored = np.rot90(np.fliplr(photo) if mirrored else photo, -turns)
    path = save(
        [stored], "a.mov", "png", edit=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    assert_array_equal(read(path, 1)[0], photo)


@pytest.mark.parametrize("tags", [{}, {"colorspace": "bt709"}, {"color_range": "pc"}])
def test_colour_tags_are_heeded(save, tags):
    colour = np.full((32, 32, 3), (220, 40, 90), np.uint8)
    assert_allclose(read(save([colour], **tags), 1)[0], colour, atol=2)


def test_size_follows_the_shape_of_the_pixels(save):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = save([np.zeros((48, 48, 3), np.uint8)], edit=widen)
    assert read(path).shape == (16, 32, 64, 3)
    assert_array_equal(
        read(path, 1, 8, grey=True, resize="pad")[0, :, 0] > 9, [1, 1, 0, 0, 0, 0, 1, 1]
    )
    assert read(path, 1, 8, resize="crop").max() < 9


@pytest.mark.parametrize(("sound_starts", "first_tick"), [(0, 0), (0.5, 0), (0, 15)])
def test_sound_lines_up_with_the_frames(save, tmp_path, sound_starts, first_tick):
    soundfile = pytest.importorskip("soundfile")
    t = np.arange(40_000) / 16_000
    samples = 0.5 * np.sin(2 * np.pi * 1000 * t**2) * (t >= 0.5)
    ticks, track = range(first_tick, first_tick + 60), samples[round(16_000 * sound_starts) :]
    path = save(counting(60), "a.mkv", ticks=ticks, sound=(sound_starts, track))
    result = read(path, 4, (24, 10), sound=True)
    assert_array_equal(result[..., :3], read(path, 4, (24, 10)))

    soundfile.write(tmp_path / "a.wav", samples[first_tick * 16_000 // 30 :], 16_000, "FLOAT")
    heard = AudioTensorizer(24, 40, duration=2, max_frequency=8000).fit_transform(
        [tmp_path / "a.wav"]
    )
    assert np.abs(np.hstack(result[..., 3]) - 255 * (1 + heard[0] / 60)).mean() < 1


def test_missing_sound_is_not_made_up(save, refusal):
    path = save(counting(3))
    assert "no sound track" in refusal(VideoTensorizer(sound=True).fit([path]), path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.wmv", "wmv2"),
        ("a.gif", "gif"),
        ("a.ts", "libx264"),
    ],
)
def test_a_truncated_file_is_refused(save, refusal, name, codec):
    path = save(counting(30), name, codec)
    tensorizer, content = VideoTensorizer().fit([path]), path.read_bytes()
    for share in 0.1, 0.5, 0.9:
        path.write_bytes(content[: int(share * len(content)) | 1])
        assert "truncated" in refusal(tensorizer, path)


def test_what_ffmpeg_would_play_but_is_no_video(save, photo, refusal, tmp_path):
    tensorizer = VideoTensorizer().fit([save(counting(3))])
    Image.fromarray(photo).save(tmp_path / "still.png")
    (tmp_path / "notes.txt").write_text("Some words.\n" * 500)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for name in "still.png", "notes.txt", "list.mp4":
        assert "video" in refusal(tensorizer, tmp_path / name).partition(":")[2]


def test_the_limit_on_duration(save, refusal):
    tensorizer = VideoTensorizer().fit([save(counting(3))])
    path = save(counting(2), "long.mkv", ticks=[0, 25 * 3600 * 30])
    assert "limit is 24" in refusal(tensorizer, path)


def test_tags_that_are_not_utf8_do_no_harm(save):
    path = save(counting(6), edit=lambda stream: stream.metadata.update(handler_name="cafe!"))
    want = read(path, 3)
    assert b"cafe!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert_array_equal(read(path, 3), want)
