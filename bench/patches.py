"""Patch models: python bench/patches.py [accuracy] [transform] [cnn]"""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
import patch_peers
from autoencoder import peers_gain_from_bfloat16
from harness import compared, duration, race

from tensorae import PatchAutoencoder, TensorClassifier

SETS = "cifar10", "stl10_32", "stl10", "fashion_mnist", "mnist5k", "fsdd", "avletters"
TARGET = 0.70


def fitted(X: np.ndarray, y: np.ndarray, **arguments: object) -> tuple[TensorClassifier, float]:
    start = time.perf_counter()
    return TensorClassifier(random_state=0, **arguments).fit(X, y), time.perf_counter() - start


def accuracy_rows() -> Iterator[harness.Row]:
    for name in SETS:
        X, y, *test = datasets.labelled(name)
        model, took = fitted(X, y)
        grids = " + ".join("x".join(map(str, e.pool_shape_)) for e in model.encoders_)
        control = ""
        if X.shape[-1] == 3:  # one encoder of the default size, learned and left random
            encoders = PatchAutoencoder(), PatchAutoencoder(n_epochs=0)
            pair = (fitted(X, y, encoder=encoder)[0] for encoder in encoders)
            control = " / ".join(f"{each.score(*test):.3f}" for each in pair)
        chosen = grids + ", mirror" * model.mirror_
        yield [name, len(X), f"**{model.score(*test):.3f}**", duration(took), chosen, control]


def transform_rows() -> Iterator[harness.Row]:
    for name, n_filters, counts in (
        ("cifar10", 512, (1, 1000)),
        ("fashion_mnist", 96, (1000,)),
        ("stl10", 512, (200,)),
        ("avletters", 512, (1, 200)),
    ):
        X = datasets.labelled(name)[0][:1000]
        model = PatchAutoencoder(n_filters=n_filters, random_state=0).fit(X)
        peers = patch_peers.encoders(model, peers_gain_from_bfloat16())
        for n in counts:
            calls = {"ours": model.transform, **peers}
            times, codes = race({key: partial(call, X[:n]) for key, call in calls.items()})
            gap = np.abs(codes["ours"] ** 2 - codes["PyTorch"] ** 2).max()
            flop = n * len(model._geometry.corners()) * model.filters_.size  # half are negatives
            share = flop / times["ours"] / harness.float32_limit()
            job = f"{'x'.join(map(str, X.shape[1:]))}, {n_filters} filters"
            yield [job, n, *compared(times), f"{gap:.0e}", f"{share:.0%}"]


def cnn_rows() -> Iterator[harness.Row]:
    """The CNN's runs get longer until one reaches the target; each is timed by itself."""
    X, y, *test = datasets.labelled("cifar10")
    model, took = fitted(X, y)
    yield ["`TensorClassifier()`", f"{model.score(*test):.3f}", duration(took)]
    for n_epochs in itertools.count(4):
        start = time.perf_counter()
        network = patch_peers.trained_cnn(X, y, n_epochs, peers_gain_from_bfloat16())
        took, accuracy = time.perf_counter() - start, patch_peers.cnn_accuracy(network, *test)
        yield [f"CNN, {n_epochs} epochs", f"{accuracy:.3f}", duration(took)]
        if accuracy >= TARGET or n_epochs > 30:
            return


if __name__ == "__main__":
    accuracy = ["Set", "Samples", "Test accuracy", "Fit", "It chose", "Learned / random filters"]
    transform = ["Samples", "Rows", "Ours", "Fastest peer", "Ratio", "Off by", "Of the limit"]
    harness.main(
        {
            "accuracy": lambda: harness.print_table("accuracy", accuracy, accuracy_rows()),
            "transform": lambda: harness.print_table("transform", transform, transform_rows()),
            "cnn": lambda: harness.print_table("cnn", ["Model", "Accuracy", "Fit"], cnn_rows()),
        }
    )
