"""Tell rising whistles from falling ones, in files of mixed lengths and rates."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import chirp
from sklearn.pipeline import make_pipeline

from tensorae import TensorClassifier
from tensorae.represent import AudioTensorizer

rng = np.random.default_rng(0)


def whistle(path: Path, direction: str) -> Path:
    rate, seconds = rng.choice([8000, 16_000, 44_100]), rng.uniform(0.3, 1)
    low, high = rng.uniform(300, 800), rng.uniform(1500, 3000)
    sound = chirp(np.arange(0, seconds, 1 / rate), low, seconds, high)
    sound = 0.5 * sound + rng.normal(0, 0.05, len(sound))
    soundfile.write(path, sound if direction == "rising" else sound[::-1], rate)
    return path


with TemporaryDirectory() as folder:
    labels = ["rising", "falling"] * 30
    paths = [whistle(Path(folder, f"{k}.wav"), direction) for k, direction in enumerate(labels)]
    model = make_pipeline(AudioTensorizer(n_bands=12, n_steps=12), TensorClassifier(random_state=0))
    model.fit(paths[:40], labels[:40])
    print(f"Each clip is a tensor of shape {model[0].sample_shape_}")
    print(f"Test accuracy: {model.score(paths[40:], labels[40:]):.0%}")
