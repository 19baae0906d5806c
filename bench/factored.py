"""Factored weights: python bench/factored.py [error] [step] [largest]"""

import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
import torch
from harness import compared, duration, race
from network_peers import Recipe, band_matrices, coupled
from scipy.ndimage import gaussian_filter

from tensorae import TensorAutoencoder
from tensorae._input import Rows
from tensorae.networks._examples import Examples

PAPERS_SHAPES = ((96, 96, 3), 1000), ((60, 80, 100), 100), ((192, 144, 3, 100), 24)


def smooth_bytes(n: int, shape: tuple[int, ...]) -> np.ndarray:
    """Coarse noise, enlarged, under fine noise."""
    rng, X = np.random.default_rng(0), np.empty((n, *shape), np.uint8)
    for sample in X:
        coarse = gaussian_filter(rng.normal(size=[-(-length // 4) for length in shape]), 1)
        levels = np.uint8(np.clip(120 + 40 * coarse / coarse.std(), 0, 240))
        sample[...] = levels[np.ix_(*(np.arange(length) // 4 for length in shape))]
        sample += rng.integers(16, size=shape, dtype=np.uint8)
    return X


def along_modes(X: np.ndarray, matrices: dict[int, np.ndarray]) -> np.ndarray:
    for mode, matrix in matrices.items():
        X = np.moveaxis(np.moveaxis(X, mode, -1) @ matrix, -1, mode)
    return X


def tucker_error(X: np.ndarray, X_test: np.ndarray, ranks: tuple[int, ...]) -> float:
    """Of the centred projection that two sweeps of orthogonal iteration find."""
    mean, bases = X.mean(axis=0, dtype=np.float32), {}
    for mode, rank in 2 * list(enumerate(ranks, 1)):
        core = along_modes(X - mean, {k: U for k, U in bases.items() if k != mode})
        unfolded = np.moveaxis(core, mode, 0).reshape(X.shape[mode], -1)
        bases[mode] = np.linalg.eigh(unfolded @ unfolded.T)[1][:, -rank:]
    kept = along_modes(X_test - mean, {mode: U @ U.T for mode, U in bases.items()})
    return float(np.mean((kept + mean - X_test) ** 2))


def error_rows() -> Iterator[harness.Row]:
    for name in "stl10", "avletters":
        X, _, X_test, _ = datasets.labelled(name)
        model = TensorAutoencoder(weights="factored", random_state=0).fit(X)
        (ranks,) = model.hidden_shapes_
        yield [name, ranks, f"{-model.score(X_test) / tucker_error(X, X_test, ranks):.3f}"]


def torch_steps(model: TensorAutoencoder, X: np.ndarray, size: int, compiled: bool) -> Callable:
    recipe, order = Recipe.of(model), X.ndim - 1
    bands = {mode: torch.from_numpy(G) for mode, G in band_matrices(recipe).items()}
    table = torch.from_numpy(np.float32((X - model.offset_) / model.scale_)).flatten(1)
    up, down = ([torch.tensor(U, requires_grad=True) for U in W] for W in model.weights_)
    biases = [torch.tensor(b.ravel(), requires_grad=True) for b in model.biases_]
    optimiser = torch.optim.Adam([*up, *down, *biases], 1e-4, fused=True)

    def through(x: torch.Tensor, factors: list, modes: range) -> torch.Tensor:
        lengths, n = [U.shape[1] for U in factors], len(x)
        for mode in modes:  # each is one product, with no transposed copy
            U, rest = factors[mode], math.prod(lengths[mode + 1 :])
            x = U @ x.reshape(-1, U.shape[1], rest) if rest > 1 else x.reshape(-1, U.shape[1]) @ U.T
            lengths[mode] = len(U)
        return x.reshape(n, -1)

    def loss(x: torch.Tensor) -> torch.Tensor:
        codes = torch.relu(through(x, up, range(order)) + biases[0])
        errors = through(codes, down, range(order)[::-1]) + biases[1] - x
        return (errors * coupled(recipe, errors.detach(), bands)).sum() / len(x)

    run = torch.compile(loss, dynamic=False) if compiled else loss

    def steps() -> None:
        for batch in torch.randperm(len(table)).split(size):
            optimiser.zero_grad()
            run(table[batch]).backward()
            optimiser.step()

    return steps


def step_rows() -> Iterator[harness.Row]:
    for shape, _ in PAPERS_SHAPES:
        model = TensorAutoencoder(weights="factored", n_epochs=0, random_state=0)
        size = model._batch_size(shape)
        model.fit(X := smooth_bytes(2 * size, shape))
        peers = {"PyTorch": False, "torch.compile": True}
        calls = {name: torch_steps(model, X, size, compiled) for name, compiled in peers.items()}
        trainer = model._solver().trainer(model._stack, model._objective(), Examples(Rows(X)), 0)
        calls["ours"] = partial(trainer.adam_epoch, np.arange(len(X)), np.ones(2))
        yield [shape, size, *compared({name: t / 2 for name, t in race(calls)[0].items()})]


def largest_rows() -> Iterator[harness.Row]:
    for shape, n in PAPERS_SHAPES:
        X = smooth_bytes(n, shape)
        tracemalloc.start()
        start = time.perf_counter()
        model = TensorAutoencoder(weights="factored", random_state=0).fit(X)
        took, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        left = -model.score(X[:4]) / X[:4].var()
        yield [shape, n, duration(took), f"{peak / 1e9:.2f} GB", f"{left:.1%}"]


if __name__ == "__main__":
    error = ["Set", "Ranks", "Test error / Tucker's"]
    step = ["Sample", "Batch", "Ours", "Fastest peer", "Ratio"]
    largest = ["Sample", "Samples", "Default fit", "Peak memory beside X", "Error / variance"]
    harness.main(
        {
            "error": lambda: harness.print_table("error", error, error_rows()),
            "step": lambda: harness.print_table("step", step, step_rows()),
            "largest": lambda: harness.print_table("largest", largest, largest_rows()),
        }
    )
