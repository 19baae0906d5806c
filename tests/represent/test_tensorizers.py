"""What every tensorizer promises."""

import gc
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import active_children
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from tensorae.represent import (
    AudioTensorizer,
    FusedTensorizer,
    ImageTensorizer,
    VideoTensorizer,
    XMLTensorizer,
    fuse,
)

ROOT = Path(__file__).parents[2]
EXTRAS = {
    "image": (ImageTensorizer, "png", "PIL.Image"),
    "audio": (AudioTensorizer, "wav", "soundfile"),
    "video": (VideoTensorizer, "gif", "av"),
    "xml": (XMLTensorizer, "xml", "lxml.etree"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for k in range(4):
        frames = list(map(Image.fromarray, rng.integers(256, size=(3, 8, 9 + k), dtype=np.uint8)))
        frames[0].save(folder / f"{k}.png")
        frames[0].save(folder / f"{k}.gif", save_all=True, append_images=frames[1:], duration=40)
        soundfile.write(folder / f"{k}.wav", rng.normal(0, 0.1, 500 + 99 * k), 8000)
        (folder / f"{k}.xml").write_text(f"<a><b{k}>word{k}</b{k}></a>")
    return {extra: sorted(folder.glob(f"*.{ending}")) for extra, (_, ending, _) in EXTRAS.items()}


@pytest.fixture(params=EXTRAS)
def extra(request):
    return request.param


@pytest.fixture
def paths(files, extra):
    return files[extra]


@pytest.fixture
def fitted(extra, paths):
    return EXTRAS[extra][0]().fit(paths)


def test_rows_are_independent_and_survive_copying(fitted, paths):
    with pytest.raises(NotFittedError):
        clone(fitted).transform(paths)
    expected = clone(fitted).fit_transform(iter(paths))
    assert (expected.shape, expected.dtype) == ((4, *fitted.sample_shape_), fitted.dtype_)
    assert len(np.unique(expected, axis=0)) == 4
    copy = pickle.loads(pickle.dumps(fitted))
    assert_array_equal([copy.transform([path])[0] for path in paths], expected)


@pytest.mark.parametrize("n_files", [30, 210], ids=["threads", "processes"])
def test_workers_keep_the_order(fitted, paths, rng, n_files, capsys):
    chosen = rng.integers(4, size=n_files)
    expected = fitted.set_params(n_threads=1).transform(paths)[chosen]
    result = fitted.set_params(n_threads=3, verbose=True).transform([paths[k] for k in chosen])
    assert_array_equal(result, expected)
    assert f"{n_files}/{n_files}" in capsys.readouterr().err
    assert not active_children()


def test_calls_from_several_threads(files):
    fitted = AudioTensorizer(n_threads=2).fit(files["audio"])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fitted.transform, [files["audio"] * 60] * 2)
    assert_array_equal(first, second)
    assert_array_equal(first[-4:], fitted.transform(files["audio"]))


def test_workers_leave_their_parents_garbage_alone(files, tmp_path, monkeypatch):
    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    tensorizer = ImageTensorizer(n_threads=2).fit(files["image"])
    monkeypatch.setattr(ImageTensorizer, "_read", lambda *_: 0 * gc.collect(1))
    gc.disable()
    try:
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        tensorizer.transform(files["image"] * 60)
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]


def test_containers_of_paths(files):
    paths = files["image"]
    fitted, names = ImageTensorizer().fit(paths), list(map(str, paths))
    series = pd.Series(names, index=[9, 3, 1, 0])
    for X in names, tuple(paths), np.array(names), series, series.to_frame():
        assert_array_equal(fitted.transform(X), fitted.transform(paths))


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        ("folder", "list of paths"),
        ([], "empty"),
        ([None], "Sample 0 of X is not a path"),
        (np.zeros((3, 8, 8)), "1 path"),
    ],
)
def test_what_is_not_a_list_of_paths(X, cause):
    with pytest.raises(ValueError, match=cause):
        ImageTensorizer().fit(X)


def test_odd_file_names(fitted, paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["-", "rtp:a b#é.RAW", os.fsdecode(b"caf\xe9")][: 3 if sys.platform == "linux" else 2]
    for name in names:
        Path(name).write_bytes(paths[0].read_bytes())
    assert_array_equal(fitted.transform(names), fitted.transform(paths[:1] * len(names)))


def test_bad_files_are_named(fitted, files, extra, refusal, tmp_path):
    (tmp_path / "empty").touch()
    assert "no such file" in refusal(fitted, tmp_path / "absent")
    assert "empty" in refusal(fitted, tmp_path / "empty")
    assert "folder" in refusal(fitted, tmp_path)
    for other in files.keys() - {extra, "video" if extra == "image" else extra}:
        refusal(fitted, files[other][0])


def test_a_failed_fit_changes_nothing(fitted, paths, files, extra):
    before = fitted.transform(paths)
    with pytest.raises(ValueError, match="Cannot read"):
        fitted.fit([paths[0], files["audio" if extra == "xml" else "xml"][0]])
    assert_array_equal(fitted.transform(paths), before)


def test_memory_mapped_results_are_kept_apart(fitted, paths, tmp_path):
    expected = fitted.transform(paths)
    fitted.set_params(memmap_dir=tmp_path / "new")
    first, second = fitted.transform(paths), fitted.transform(paths[::-1])
    assert_array_equal(np.load(first.filename), expected)
    assert_array_equal(np.load(second.filename), expected[::-1])


@pytest.mark.parametrize("n_copies", [3, 60])
def test_a_failure_leaves_the_old_output(files, tmp_path, n_copies):
    paths, out = files["image"], tmp_path / "out.npy"
    tensorizer = ImageTensorizer(n_threads=2)
    mapped = tensorizer.fit_transform(paths, out=out)
    expected = np.array(mapped)
    with pytest.raises(ValueError, match=r"0\.xml as an image"):
        tensorizer.transform([*paths * n_copies, files["xml"][0], *paths], out=out)
    assert list(tmp_path.iterdir()) == [out]
    assert_array_equal(np.load(out), expected)
    assert len(tensorizer.transform(paths[:1], out=out)) == 1
    assert_array_equal(mapped, expected)
    with pytest.raises(ValueError, match=r"\.npy"):
        tensorizer.transform(paths, out=paths[0])


def test_a_result_too_large_is_refused_first(files, tmp_path):
    tensorizer = ImageTensorizer(10**7).fit(files["image"])
    with pytest.raises(MemoryError, match="memmap_dir"):
        tensorizer.transform(files["image"])
    with pytest.raises(OSError, match="GB free"):
        tensorizer.transform(files["image"], out=tmp_path / "out.npy")


def test_ctrl_c_ends_the_workers_and_leaves_no_file(files, tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    tensorizer = ImageTensorizer(n_threads=2).fit(files["image"])
    monkeypatch.setattr(ImageTensorizer, "_read", lambda *_: time.sleep(0.001) or 0)
    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    timer.daemon = True
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        tensorizer.transform(files["image"] * 3000, out=tmp_path / "out.npy")
    assert not active_children()
    assert not list(tmp_path.iterdir())


def test_an_absent_library_names_its_extra(fitted, paths, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, EXTRAS[extra][2], None)
    for call in fitted.fit, fitted.transform:
        with pytest.raises(ImportError, match=re.escape(f'pip install "tensorae[{extra}]"')):
            call(paths)


def test_importing_needs_no_decoder():
    absent = "sys.modules.update(dict.fromkeys(['PIL', 'soundfile', 'av', 'lxml']))"
    script = f"import sys; {absent}; from tensorae.represent import *"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_rows_of_several_files_are_fused(files):
    parts, columns = [VideoTensorizer(), AudioTensorizer()], [files["video"], files["audio"]]
    result = FusedTensorizer(parts).fit_transform(zip(*columns, strict=True))
    assert not hasattr(parts[0], "sample_shape_")
    assert_array_equal(result, fuse(*map(lambda t, X: t.fit_transform(X), parts, columns)))
    with pytest.raises(ValueError, match="2 path"):
        FusedTensorizer(parts).fit(files["video"])


@pytest.mark.parametrize("name", ["images", "audio", "video", "xml_documents", "fusion"])
def test_the_examples_classify_well(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1]) >= 90
