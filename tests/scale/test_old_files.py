"""Files of every format version still open, and give the results that they gave.

For a new version, `PYTHONPATH=tests python tests/scale/test_old_files.py` adds its folder. The
files of a released version never change.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import scipy.sparse as sp
import soundfile
from models import QUICK, fit, name_of, seeded, suited, use
from PIL import Image
from reference import assert_close
from sklearn.pipeline import make_pipeline

import tensorae as ta
from tensorae import represent
from tensorae._archive import FORMAT_VERSION

SAVED = Path(__file__).with_name("saved")
SAMPLES = np.sin(np.arange(40 * 30).reshape(40, 6, 5) ** 1.3) + 1
ENDINGS = {"Image": "png", "Audio": "wav", "Video": "gif", "XML": "xml"}


def input_of(name, model, folder):
    if "Tensorizer" not in name:
        return (
            sp.csr_array(SAMPLES[:, 0] * (SAMPLES[:, 0] > 1))
            if "sparse" in name
            else suited(model, SAMPLES)
        )
    frames = [Image.fromarray(np.uint8(100 * sample)) for sample in SAMPLES[:3]]
    frames[0].save(folder / "a.png")
    frames[0].save(folder / "a.gif", save_all=True, append_images=frames[1:], duration=40)
    soundfile.write(folder / "a.wav", SAMPLES.ravel() / 4, 8000)
    (folder / "a.xml").write_text("<menu><dish>soup</dish><dish>rice</dish></menu>")
    if name == "FusedTensorizer":
        return [[folder / "a.png", folder / "a.xml"]]
    return [folder / f"a.{ENDINGS[name.removesuffix('Tensorizer')]}"]


def models():
    yield from ((name_of(model), seeded(model)) for model in QUICK)
    yield "TensorClassifier-kernel", ta.TensorClassifier(ta.PatchAutoencoder(3, 4), mirror=True)
    yield "Pipeline-sparse", make_pipeline(ta.DiffusionMap(2), ta.SelfOrganizingMap((2, 2)))
    for name in ENDINGS:
        yield f"{name}Tensorizer", getattr(represent, f"{name}Tensorizer")()
    parts = [represent.ImageTensorizer(), represent.XMLTensorizer()]
    yield "FusedTensorizer", represent.FusedTensorizer(parts)


def result_of(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else use(model, X)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_old_files_give_their_results(version, variant, tmp_path):
    results = np.load(SAVED / str(version) / "results.npz")
    assert version < FORMAT_VERSION or set(results) == set(dict(models()))
    for name, want in results.items():
        model = ta.load(SAVED / str(version) / f"{name}.tae")
        assert_close(1.0 * result_of(model, input_of(name, model, tmp_path)), 1.0 * want, 5e-3)


if __name__ == "__main__":
    (target := SAVED / str(FORMAT_VERSION)).mkdir(parents=True)
    results = {}
    with TemporaryDirectory() as folder:
        for name, model in models():
            X = input_of(name, model, Path(folder))
            ta.save(fit(model, X), target / f"{name}.tae")
            results[name] = result_of(model, X)
    np.savez_compressed(target / "results.npz", **results)
