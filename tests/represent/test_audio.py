import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import get_window

from tensorae.represent import AudioTensorizer


def song(rate, seconds=1.0):
    """Three gliding partials that swell and fade, all below 3 kHz."""
    t = np.arange(round(rate * seconds)) / rate
    phase = 2 * np.pi * (300 * t + 300 * t**2 / seconds)
    return np.sin(np.pi * t / seconds) * sum(0.5 / k**2 * np.sin(k * phase) for k in (1, 2, 3))


@pytest.fixture
def save(tmp_path):
    def write(samples, rate=16_000, name="clip.wav", subtype=None):
        soundfile.write(tmp_path / name, samples, rate, subtype)
        return tmp_path / name

    return write


@pytest.fixture
def clean(save):
    """A fitted tensorizer, and its result for the song."""
    tensorizer = AudioTensorizer()
    return tensorizer, tensorizer.fit_transform([save(song(16_000), name="clean.wav")])[0]


@pytest.mark.parametrize("seconds", [0.12, 9.6])
def test_the_definition(save, rng, seconds):
    """Against windows, a Fourier sum and triangles written out, also across blocks."""
    rate, n_bands, n_steps, top = 15_000, 6, 9, 4000
    samples = rng.normal(size=round(rate * seconds)) * np.linspace(0.01, 0.2, round(rate * seconds))
    padded, hertz = np.pad(samples, 300), 25.0 * np.arange(301)
    fourier = np.exp(-2j * np.pi * np.outer(np.arange(600) / rate, hertz))
    frames = [padded[start : start + 600] for start in range(100, len(samples), 200)]
    power = np.abs((frames * get_window("hann", 600)) @ fourier) ** 2
    mels = np.linspace(*2595 * np.log10(1 + np.array([25, top]) / 700), n_bands + 2)
    edges = 700 * (10 ** (mels / 2595) - 1)
    triangles = [np.interp(hertz, edges[k : k + 3], [0, 1, 0]) for k in range(n_bands)]
    bands = (triangles / (edges[2:] - edges[:-2])[:, None]) @ power.T
    expected = bands.reshape(n_bands, n_steps, -1).mean(axis=2)

    tensorizer = AudioTensorizer(n_bands, n_steps, trim=None, max_frequency=top)
    result = tensorizer.fit_transform([save(samples, rate, subtype="FLOAT")])
    assert result.dtype == np.float32
    assert_allclose(result[0], 10 * np.log10(expected / expected.max()), atol=1e-3)


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000, 96_000, 12_345])
def test_rates_agree(save, clean, rate):
    tensorizer, expected = clean
    assert_allclose(tensorizer.transform([save(song(rate), rate)])[0], expected, atol=0.5)


@pytest.mark.parametrize(
    ("name", "subtype", "tolerance"),
    [
        ("a.wav", "PCM_24", 0.01),
        ("a.wav", "DOUBLE", 0.01),
        ("a.flac", None, 0.01),
        ("a.aiff", None, 0.01),
        ("a.wav", "PCM_U8", 0.5),
        ("a.ogg", None, 0.5),
        ("a.mp3", None, 0.5),
    ],
)
def test_formats_agree(save, name, subtype, tolerance):
    samples = song(16_000, 9)  # several blocks
    paths = [save(samples, name="clean.wav"), save(samples, 16_000, name, subtype)]
    expected, result = AudioTensorizer(n_steps=200).fit_transform(paths)
    assert np.abs(result - expected).mean() < tolerance
    assert np.abs(result - expected).max() < 25 * tolerance


@pytest.mark.parametrize("gains", [[0.1], [1, 1], [0, 1], [1, -1], [1, 0, 0.5, 0, 0, 1]])
def test_channels_and_level_do_not_matter(save, clean, gains):
    tensorizer, expected = clean
    path = save(np.outer(song(16_000), gains), subtype="FLOAT")
    assert_allclose(tensorizer.transform([path])[0], expected, atol=0.05)


def test_silence_at_the_ends_is_trimmed(save, clean):
    tensorizer, expected = clean
    path = save(np.pad(song(16_000), (9000, 30_000)))
    assert np.abs(tensorizer.transform([path])[0] - expected).mean() < 0.2
    assert_allclose(AudioTensorizer(trim=None).fit_transform([path])[0, :, -10:], -60)


def test_a_duration_cuts_and_pads(save):
    tensorizer = AudioTensorizer(n_steps=20, duration=2)
    long = song(16_000, 3)
    whole, cut, short = tensorizer.fit_transform(
        [save(long[:n], name=f"{n}.wav") for n in (None, 33_000, 16_000)]
    )
    assert_array_equal(whole, cut)
    assert_allclose(short[:, 11:], -60)
    assert short[:, 9].max() == 0


def test_derivatives_are_differences_in_time(save, clean):
    result = AudioTensorizer(derivatives=2).fit_transform([save(song(16_000))])[0]
    assert_array_equal(result[..., 0], clean[1])
    assert_allclose(result[:, 1:-1, 1:], (result[:, 2:, :2] - result[:, :-2, :2]) / 2, atol=1e-5)


def test_bands_end_where_the_lowest_rate_does(save):
    paths = [save(song(rate), rate, f"{rate}.wav") for rate in (44_100, 8000)]
    assert AudioTensorizer().fit(paths).max_frequency_ == 3600
    assert AudioTensorizer().fit(paths[:1]).max_frequency_ == 8000


def test_no_band_is_empty(save, rng):
    result = AudioTensorizer(400, 2).fit_transform([save(rng.normal(0, 0.1, 32_000))])
    assert result.min() > -10


def test_silence_and_a_single_sample(save, clean):
    assert_allclose(clean[0].transform([save(np.zeros(500))]), -60)
    assert clean[0].transform([save([0.5])]).max() == 0


@pytest.mark.parametrize("extension", ["wav", "aiff", "au", "w64", "rf64", "flac", "ogg", "mp3"])
@pytest.mark.parametrize("share", [0.6, 0.97])
def test_a_truncated_file_is_refused(save, clean, refusal, rng, extension, share):
    path = save(rng.normal(0, 0.1, 64_000), name=f"a.{extension}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert "truncated" in refusal(clean[0], path)


def test_files_that_state_no_length_are_whole(save, clean, tmp_path):
    av = pytest.importorskip("av")

    class Pipe:
        def __init__(self, file):
            self.write = file.write

    for kind, codec in ("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"):
        path = tmp_path / f"piped.{kind}"
        with path.open("wb") as file, av.open(Pipe(file), "w", kind) as container:
            stream = container.add_stream(codec, rate=16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(song(16_000)[None], "dbl", "mono")
            frame.sample_rate = 16_000
            container.mux(stream.encode(frame) + stream.encode())
        assert np.abs(clean[0].transform([path])[0] - clean[1]).mean() < 0.5


def test_unusable_sound_is_refused(save, clean, refusal, tmp_path):
    tensorizer = clean[0]
    assert "no samples" in refusal(tensorizer, save([]))
    assert "NaN" in refusal(tensorizer, save([0, np.nan, 0], subtype="FLOAT"))
    assert "limit is 24" in refusal(tensorizer, save(np.zeros(90_000), rate=1))
    (tmp_path / "text.au").write_text("not sound " * 100)
    assert "not recognised" in refusal(tensorizer, tmp_path / "text.au")
