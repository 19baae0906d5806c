"""The data of the first paper's experiments, at full size and shrunk for its dense models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import datasets
import numpy as np
from file_sets import labelled_files

from tensorae.represent import AudioTensorizer, XMLTensorizer, fuse

Split = tuple[np.ndarray, np.ndarray]  # training samples, test samples


@dataclass
class Task:
    labels: Split
    full: Split
    small: Split
    modalities: list[Split] = field(default_factory=list)  # of the small input
    is_new: np.ndarray | None = None  # which test samples do not occur in training


def shrunk(X: np.ndarray, factor: int) -> np.ndarray:
    """Block means over modes 1 and 2."""
    n, height, width, *rest = X.shape
    blocks = X.reshape(n, height // factor, factor, width // factor, factor, *rest)
    return blocks.mean(axis=(2, 4), dtype=np.float32)


def stl10() -> Task:
    X, y, X_test, y_test = datasets.labelled("stl10")
    return Task((y, y_test), (X, X_test), (shrunk(X, 3), shrunk(X_test, 3)))


def lips() -> Task:
    X, y, X_test, y_test = datasets.labelled("avletters")
    small = [np.moveaxis(shrunk(np.moveaxis(A, 1, 3), 2), 3, 1).copy() for A in (X, X_test)]
    return Task((y, y_test), (X, X_test), tuple(small))


def audio() -> Task:
    with np.load(datasets.data_file("avletters")) as arrays:
        X = arrays["audio_train"], arrays["audio_test"]
        return Task((arrays["y_train"], arrays["y_test"]), X, X)


def both() -> Task:
    seen, heard = lips(), audio()
    full, small = map(fuse, seen.full, heard.full), map(fuse, seen.small, heard.small)
    return Task(seen.labels, tuple(full), tuple(small), [seen.small, heard.small])


def from_files(name: str, default: Callable, small: Callable | None = None) -> Task:
    paths, y, test_paths, y_test = labelled_files(name)

    def tensors(make: Callable) -> Split:
        tensorizer = make()
        return tensorizer.fit_transform(paths), tensorizer.transform(test_paths)

    full = tensors(default)
    return Task((y, y_test), full, tensors(small) if small else full)


def inex() -> Task:
    task = from_files("inex2005_xml", XMLTensorizer, partial(XMLTensorizer, n_tags=16))
    paths, _, test_paths, _ = labelled_files("inex2005_xml")
    seen = {Path(path).read_bytes() for path in paths}  # equal trees are written alike
    task.is_new = np.array([Path(path).read_bytes() not in seen for path in test_paths])
    return task


TASKS: dict[str, Callable[[], Task]] = {
    "stl10": stl10,
    "lips": lips,
    "audio": audio,
    "both": both,
    "inex": inex,
    "reuters": partial(from_files, "reuters_xml", XMLTensorizer, partial(XMLTensorizer, 5, 26)),
    "fsdd": partial(from_files, "fsdd_wav", AudioTensorizer),
}
