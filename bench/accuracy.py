"""What the networks' defaults reach on real data: python bench/accuracy.py [SECTION...]"""

import time
from collections.abc import Iterator

import harness  # first: it prepares the environment

# isort: split
import datasets

from tensorae import TensorAutoencoder, TensorClassifier

SETS = "cifar10", "stl10_32", "mnist5k", "fsdd", "fashion_mnist"


def classifier_rows() -> Iterator[harness.Row]:
    for name in SETS:
        X, y, X_test, y_test = datasets.labelled(name)
        start = time.perf_counter()
        model = TensorClassifier(TensorAutoencoder(), random_state=0).fit(X, y)
        took = harness.duration(time.perf_counter() - start)
        yield [name, len(X), f"{model.score(X_test, y_test):.3f}", took]


def reconstruction_rows() -> Iterator[harness.Row]:
    for name in "mnist5k", "fsdd":
        X, _, X_test, _ = datasets.labelled(name)
        default, euclidean, float32 = (
            TensorAutoencoder(random_state=0, **change).fit(X).reconstruction_error(X_test).mean()
            for change in ({}, {"sigma": 0}, {"precision": "float32"})
        )
        left = default / X_test.var(axis=0).mean()
        yield [name, f"{left:.1%}", f"{default / euclidean:.3f}", f"{default / float32:.3f}"]


def classifier() -> None:
    header = ["Set", "Training samples", "Test accuracy", "One fit"]
    harness.print_table("classifier", header, classifier_rows())


def reconstruction() -> None:
    header = ["Set", "Test error / variance", "Against sigma=0", "Against float32"]
    harness.print_table("reconstruction", header, reconstruction_rows())


if __name__ == "__main__":
    harness.main({"classifier": classifier, "reconstruction": reconstruction})
