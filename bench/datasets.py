"""The benchmarks' data. Real sets are read from the folder that TENSORAE_DATA names."""

import gzip
import os
import sys
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import sklearn.datasets

# Where Debian's package dataset-fashion-mnist puts its files.
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def data_file(name: str) -> Path:
    path = Path(os.environ.get("TENSORAE_DATA", "data"), f"{name}.npz")
    if not path.exists():
        sys.exit(f"{path} is missing. Set TENSORAE_DATA; docs/benchmarks.md lists the sets.")
    return path


def labelled(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """X_train, y_train, X_test, y_test."""
    if name == "fashion_mnist":
        return (*_fashion_mnist("train"), *_fashion_mnist("t10k"))
    with np.load(data_file(name)) as arrays:
        return arrays["X_train"], arrays["y_train"], arrays["X_test"], arrays["y_test"]


def _fashion_mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((FASHION_MNIST / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    X = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return X.copy(), np.frombuffer(labels, np.uint8, offset=8).astype(int)


def clustered_table(n_rows: int, n_columns: int, n_clusters: int = 20) -> np.ndarray:
    """Overlapping clusters, each near its own 8-dimensional plane, in float32."""
    rng = np.random.default_rng(0)
    X = 0.2 * rng.standard_normal((n_rows, n_columns), np.float32)
    cluster = rng.integers(n_clusters, size=n_rows)
    for k in range(n_clusters):
        rows = np.flatnonzero(cluster == k)
        plane = rng.normal(size=(8, n_columns)) / np.sqrt(8)
        X[rows] += rng.normal(size=(len(rows), 8)) @ plane + 0.5 * rng.normal(size=n_columns)
    return X


def topic_counts(n_rows: int = 54_000, n_columns: int = 800, n_groups: int = 50) -> sp.csr_array:
    """Counts like the second paper's table: about 8 a row, most from the row's own group."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(n_rows), rng.geometric(1 / 10, n_rows))
    group = (n_groups * rng.random(n_rows) ** 1.5).astype(int)[rows]
    width = n_columns // n_groups
    own = group * width + (width * rng.random(len(rows)) ** 1.5).astype(int)
    common = rng.permutation(n_columns)[(n_columns * rng.random(len(rows)) ** 3).astype(int)]
    columns = np.where(rng.random(len(rows)) < 0.7, own, common)
    places = rows.astype(np.int32), columns.astype(np.int32)
    return sp.csr_array((np.ones(len(rows)), places), shape=(n_rows, n_columns))


def sparse_table(name: str) -> sp.csr_array:
    return sp.csr_array(sp.load_npz(data_file(name)))


def whole(name: str) -> tuple[np.ndarray | sp.csr_array, np.ndarray]:
    """All samples of a set, with their classes."""
    if name in ("reuters_counts", "debtags"):
        return sparse_table(name), np.load(data_file(f"{name}_labels"))["y"]
    if name in ("pbmc700", "guo_embryo"):
        return np.load(data_file(name))["X"], np.load(data_file(name))["y"]
    if name in ("digits", "wine", "iris", "breast_cancer"):
        return getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    if name == "inex2005":  # how often each tag occurs in each training document
        arrays = np.load(data_file(name))
        tags, starts = arrays["tag_train"].astype(int), arrays["offset_train"].astype(int)
        counts = sp.csr_array((np.ones(len(tags)), tags, starts))
        return sp.csr_array(counts.toarray()), arrays["y_train"]
    if name == "avletters_audio":
        arrays = np.load(data_file("avletters"))
        return np.concatenate([arrays["audio_train"], arrays["audio_test"]]), whole("avletters")[1]
    X, y, X_test, y_test = labelled(name)
    return np.concatenate([X, X_test]), np.concatenate([y, y_test])
