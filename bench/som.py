"""SelfOrganizingMap against fastersom and MiniSom: python bench/som.py [SECTION...]

Both run at their own default radii, on a rectangular lattice, for 10 epochs.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import harness  # first: it prepares the environment

# isort: split
import datasets
import fastersom
import numpy as np
from harness import compared, race
from minisom import MiniSom

from tensorae import SelfOrganizingMap


def ours(side: int, **arguments: Any) -> SelfOrganizingMap:
    arguments = {"n_epochs": 10, "random_state": 0, **arguments}
    return SelfOrganizingMap((side, side), lattice="rectangular", **arguments)


def peer(side: int) -> fastersom.SOM:
    return fastersom.SOM(side, side, n_epochs=10, device="cpu", random_state=0)


def errors(prototypes: np.ndarray, side: int, X: np.ndarray) -> str:
    """Both measures by one method, whoever made the map."""
    X, prototypes = X[:60_000], np.reshape(prototypes, (side**2, -1))
    judge = ours(side, init=prototypes, n_epochs=0).fit(X[:1])
    return f"{judge.quantization_error(X):.4g}, {judge.topographic_error(X):.3f}"


def fit_row(name: str, X: np.ndarray, side: int, rounds: int = 2) -> harness.Row:
    calls = {"ours": partial(ours(side).fit, X), "fastersom": partial(peer(side).fit, X)}
    times, maps = race(calls, rounds)
    return [
        f"{name}, {side}x{side}",
        *compared(times),
        errors(maps["ours"].prototypes_, side, X),
        errors(maps["fastersom"].weights_, side, X),
    ]


def fit_rows() -> Iterator[harness.Row]:
    X = datasets.clustered_table(480_000, 34)
    yield fit_row("480000x34", X, 30)
    yield fit_row("300x34", X[:300], 8)
    images = datasets.labelled("fashion_mnist")[0].reshape(-1, 784).astype(np.float32)
    yield fit_row("Fashion-MNIST", images, 20)

    def minisom(rows):
        som = MiniSom(30, 30, 34, sigma=7.5, random_seed=0)
        som.random_weights_init(rows)
        som.train_batch_offline(rows, 10)
        return som

    rows = X[:4800]
    times, maps = race({"ours": partial(ours(30).fit, rows), "MiniSom": partial(minisom, rows)}, 1)
    yield [
        "4800x34, 30x30",
        *compared(times),
        errors(maps["ours"].prototypes_, 30, rows),
        errors(maps["MiniSom"].get_weights(), 30, rows),
    ]


def large_rows() -> Iterator[harness.Row]:
    yield fit_row("480000x34", datasets.clustered_table(480_000, 34), 100, rounds=1)


def use_rows() -> Iterator[harness.Row]:
    X = datasets.clustered_table(100_000, 34)
    som = ours(30).fit(X)
    other = fastersom.SOM.from_weights(np.float32(som.prototypes_), n_rows=30, n_cols=30)
    for rows in X, X[:300]:
        for method in "predict", "transform", "quantization_error", "topographic_error":
            # The peer's transform is all distances; a place on the map takes its predict.
            theirs = getattr(other, "predict" if method == "transform" else method)
            calls = {"ours": getattr(som, method), "fastersom": theirs}
            times, _ = race({name: partial(call, rows) for name, call in calls.items()}, 2)
            yield [f"`{method}`, {len(rows)} rows", *compared(times)]


HEADER = ["Data and map", "Ours", "Peer", "Ratio", "Our two errors", "The peer's"]

if __name__ == "__main__":
    harness.main(
        {
            "fit": lambda: harness.print_table("fit", HEADER, fit_rows()),
            "large": lambda: harness.print_table("a large map", HEADER, large_rows()),
            "use": lambda: harness.print_table("a fitted map", ["Call", *HEADER[1:4]], use_rows()),
        }
    )
