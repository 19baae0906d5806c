"""Sort XML documents by both their words and the order of their elements."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.pipeline import make_pipeline

from tensorae import TensorClassifier
from tensorae.represent import XMLTensorizer

rng = np.random.default_rng(0)
WORDS = {"food": ["flour", "salt", "oven", "then"], "tool": ["screw", "drill", "wood", "then"]}


def write(path: Path, label: str) -> Path:
    topic, order = label.split()
    steps = f"<step>{' '.join(rng.choice(WORDS[topic], 5))}</step>" * rng.integers(1, 4)
    body = f"<parts/>{steps}" if order == "parts-first" else f"{steps}<parts/>"
    path.write_text(f"<guide>{body}</guide>", encoding="utf-8")
    return path


with TemporaryDirectory() as folder:
    labels = ["food parts-first", "food parts-last", "tool parts-first", "tool parts-last"] * 15
    paths = [write(Path(folder, f"{k}.xml"), label) for k, label in enumerate(labels)]
    model = make_pipeline(XMLTensorizer(), TensorClassifier(random_state=0))
    model.fit(paths[:40], labels[:40])
    print(f"Each document is a tensor of shape {model[0].sample_shape_}")
    print(f"Test accuracy: {model.score(paths[40:], labels[40:]):.0%}")
