"""Tell which way a bar moves, in MP4 files of mixed lengths."""

from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from sklearn.pipeline import make_pipeline

from tensorae import TensorClassifier
from tensorae.represent import VideoTensorizer

rng = np.random.default_rng(0)


def film(path: Path, direction: str) -> Path:
    places = np.linspace(rng.integers(6), 24 - rng.integers(6), rng.integers(8, 16)).astype(int)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=32, height=32)
        for left in places if direction == "right" else places[::-1]:
            pixels = rng.integers(60, size=(32, 32), dtype=np.uint8)
            pixels[:, left : left + 8] += 180
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())
    return path


with TemporaryDirectory() as folder:
    labels = ["left", "right"] * 20
    paths = [film(Path(folder, f"{k}.mp4"), direction) for k, direction in enumerate(labels)]
    model = make_pipeline(VideoTensorizer(n_frames=4, size=4), TensorClassifier(random_state=0))
    model.fit(paths[:26], labels[:26])
    print(f"Each video is a tensor of shape {model[0].sample_shape_}")
    print(f"Test accuracy: {model.score(paths[26:], labels[26:]):.0%}")
