"""TensorAutoencoder against PyTorch and JAX: python bench/autoencoder.py [fit] [transform]"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

import harness  # first: it prepares the environment

# isort: split
import datasets
import network_peers
import numpy as np
import torch
from harness import duration, fastest, race

from tensorae import TensorAutoencoder

torch._dynamo.config.recompile_limit = 256


def jobs() -> Iterator[tuple]:
    """Name, training rows, held-out rows, hidden shapes and epochs."""
    X, _, held_out, _ = datasets.labelled("fashion_mnist")
    yield "28x28 to 500", X[:25_600], held_out, [500], 2
    X, _, held_out, _ = datasets.labelled("cifar10")
    yield "32x32x3 to 20x20x3", X[:5120], held_out, [(20, 20, 3)], 2
    X, _, held_out, _ = datasets.labelled("stl10")
    yield "96x96x3 to 20x20x3", X[:896], held_out, [(20, 20, 3)], 3
    X = datasets.clustered_table(6000, 50)
    yield "5000x50 to 128 to 32", X[:5000], X[5000:], [128, 32], 20
    X = datasets.topic_counts(56_000)
    yield "sparse 54000x800 to 128", X[:54_000], X[54_000:], [128], 2


@cache
def peers_gain_from_bfloat16() -> bool:
    """Without the instructions, their bfloat16 is so slow that racing it would take hours."""
    A = torch.ones(256, 1024)
    B = A.bfloat16()
    times, _ = race({"float32": lambda: A @ A.T, "bfloat16": lambda: B @ B.T})
    return times["bfloat16"] < 1.5 * times["float32"]


def training_flop(recipe: network_peers.Recipe, n_rows: int) -> float:
    """Of the dense products: three per layer and step, less the first layer's error terms."""
    sizes = [a * b for a, b in pairwise(recipe.widths)]
    sizes += sizes[::-1]
    per_row = sum(
        3 * sum(sizes[i] for i in layers) - sizes[layers[0]] for _, layers in recipe.stages()
    )
    return 2 * per_row * n_rows * recipe.n_epochs


def fit_rows() -> Iterator[harness.Row]:
    for name, X, held_out, shapes, n_epochs in jobs():
        ours = {
            precision: TensorAutoencoder(
                shapes, n_epochs=n_epochs, precision=precision, random_state=0
            )
            for precision in ("auto", "float32")
        }
        recipe = network_peers.Recipe.of(ours["auto"].fit(X))
        peers = network_peers.trainers(recipe, peers_gain_from_bfloat16())
        times, models = race({key: partial(m.fit, X) for key, m in (ours | peers).items()})
        for precision in ours:
            peer = fastest(times, [p for p in peers if precision == "auto" or "float32" in p])
            errors = [
                models[key].reconstruction_error(held_out).mean() for key in (precision, peer)
            ]
            rate = training_flop(recipe, X.shape[0]) / times[precision]
            yield [
                name,
                precision,
                duration(times[precision]),
                f"{duration(times[peer])} ({peer})",
                f"**{times[peer] / times[precision]:.1f}x**",
                f"{errors[0] / errors[1]:.2f}",
                f"{rate / harness.float32_limit():.0%}",
            ]


def transform_rows() -> Iterator[harness.Row]:
    for name, X, _, shapes, _ in jobs():
        if not isinstance(X, np.ndarray):
            continue
        model = TensorAutoencoder(shapes, n_epochs=1, random_state=0).fit(X[:1024])
        peers = network_peers.encoders(model, peers_gain_from_bfloat16())
        n_weights = sum(W.size for W in model.weights_) // 2
        for n_rows in 1, 10_000:
            rows = X[np.arange(n_rows) % len(X)]
            calls = {"ours": model.transform, **peers}
            times, codes = race({key: partial(call, rows) for key, call in calls.items()})
            peer, exact = fastest(times, peers), codes["PyTorch float32"]
            yield [
                name,
                n_rows,
                duration(times["ours"]),
                f"{duration(times[peer])} ({peer})",
                f"**{times[peer] / times['ours']:.1f}x**",
                f"{abs(codes['ours'] - exact).max() / exact.max():.0e}",
                f"{2 * n_weights * n_rows / times['ours'] / harness.float32_limit():.0%}",
            ]


def fit() -> None:
    header = ["Job", "precision", "Ours", "Fastest peer", "Ratio", "Error / peer's", "Of the limit"]
    harness.print_table("fit", header, fit_rows())


def transform() -> None:
    header = ["Model", "Rows", "Ours", "Fastest peer", "Ratio", "Off float32 by", "Of the limit"]
    harness.print_table("transform", header, transform_rows())


if __name__ == "__main__":
    harness.main({"fit": fit, "transform": transform})
