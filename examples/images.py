"""Tell rings from crosses, in PNG and JPEG files of mixed sizes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageDraw
from sklearn.pipeline import make_pipeline

from tensorae import TensorClassifier
from tensorae.represent import ImageTensorizer

rng = np.random.default_rng(0)


def draw(path: Path, shape: str) -> Path:
    side = int(rng.integers(40, 90))
    image = Image.new("RGB", (side, side), tuple(rng.integers(180, 256, 3)))
    low, high = side * rng.uniform(0.1, 0.2), side * rng.uniform(0.8, 0.9)
    pen = ImageDraw.Draw(image)
    if shape == "ring":
        pen.ellipse([low, low, high, high], outline="navy", width=side // 8)
    else:
        pen.line([low, low, high, high], "navy", side // 8)
        pen.line([low, high, high, low], "navy", side // 8)
    image.save(path)
    return path


with TemporaryDirectory() as folder:
    labels = ["ring", "cross"] * 30
    paths = [
        draw(Path(folder, f"{k}.{rng.choice(['png', 'jpg'])}"), shape)
        for k, shape in enumerate(labels)
    ]
    model = make_pipeline(ImageTensorizer(size=12, grey=True), TensorClassifier(random_state=0))
    model.fit(paths[:40], labels[:40])
    print(f"Each image is a tensor of shape {model[0].sample_shape_}")
    print(f"Test accuracy: {model.score(paths[40:], labels[40:]):.0%}")
