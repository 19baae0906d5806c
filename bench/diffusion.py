"""DiffusionMap against a neighbour library plus eigsh: python bench/diffusion.py [SECTION...]"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness  # first: it prepares the environment

# isort: split
import datasets
import faiss
import numpy as np
import scipy.sparse as sp
from harness import compared, duration, race
from pynndescent import NNDescent
from scipy.sparse.linalg import eigsh
from sklearn.decomposition import PCA

from tensorae import DiffusionMap

K = 15
RECALL = 0.98


def by_descent(X: np.ndarray, n_neighbors: int) -> tuple[np.ndarray, ...]:
    ids, distances = NNDescent(X, n_neighbors=n_neighbors, low_memory=False).neighbor_graph
    return distances[:, : K + 1], ids[:, : K + 1]


def by_cells(X: np.ndarray, n_probes: int, queries: slice = slice(None)) -> tuple[np.ndarray, ...]:
    index = faiss.index_factory(X.shape[1], f"IVF{int(np.sqrt(len(X)))},Flat")
    index.cp.niter, index.cp.max_points_per_centroid, index.nprobe = 5, 50, n_probes
    index.train(X)
    index.add(X)
    squares, ids = index.search(X[queries], K + 1)
    return np.sqrt(np.maximum(squares, 0)), ids


def by_all_pairs(X: np.ndarray) -> tuple[np.ndarray, ...]:
    squares, ids = faiss.knn(X, X, K + 1)
    return np.sqrt(np.maximum(squares, 0)), ids


def recall(X: np.ndarray, ids_of_first_rows: np.ndarray) -> float:
    true = faiss.knn(X[: len(ids_of_first_rows)], X, K + 1)[1][:, 1:]
    return (true[:, :, None] == ids_of_first_rows[:, None]).any(axis=2).mean()


def fastest_search(X: np.ndarray) -> tuple[str, Any]:
    """Of the peers' searches, each at its cheapest setting that reaches the recall."""
    if len(X) < 5000:
        return "faiss", by_all_pairs
    first = slice(2000)
    n_probes = next(
        n
        for n in (2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64, 90, 128, len(X))
        if recall(X, by_cells(X, n, first)[1]) >= RECALL
    )
    searches = {f"faiss, {n_probes} probes": partial(by_cells, n_probes=n_probes)}
    by_descent(X[:60_000], K + 1)  # compiles it
    for n_neighbors in 16, 20, 25, 30, 40:
        took, (_, ids) = harness.best_time(partial(by_descent, X, n_neighbors), 0)
        if recall(X, ids[first]) >= RECALL or len(X) > 10**5:  # a large set gets one try
            break
    print(f"    pynndescent {duration(took)}, recall {recall(X, ids[first]):.3f}", file=sys.stderr)
    times = race({name: partial(search, X) for name, search in searches.items()}, rounds=1)[0]
    if took < min(times.values()) and recall(X, ids[first]) >= RECALL:
        return f"pynndescent, {n_neighbors}", partial(by_descent, n_neighbors=n_neighbors)
    return searches.popitem()


def glued(X: np.ndarray, search: Any, n_components: int) -> tuple[np.ndarray, ...]:
    """The same walk. eigsh runs in float32 at the loosest tolerance that matches our residuals."""
    distances, ids = (part[:, 1:] for part in search(X))
    widths, n = np.maximum(distances[:, K // 2 - 1], 1e-10), len(X)
    weights = np.exp(-np.minimum(distances**2 / widths[:, None] / widths[ids], 30))
    starts = np.arange(0, n * K + 1, K, dtype=np.int32)
    S = sp.csr_array((weights.ravel(), np.int32(ids).ravel(), starts), shape=(n, n))
    S = S.maximum(S.T)
    for _ in "density correction", "symmetric form":
        roots = S.sum(axis=1) ** -0.5
        S.data *= np.repeat(roots, np.diff(S.indptr)) * roots[S.indices]
    values, vectors = eigsh(S, n_components + 1, which="LA", tol=2e-6)
    return values[-2::-1], vectors[:, -2::-1] * roots[:, None] * values[-2::-1]


def row(name: str, X: np.ndarray, search: Any, n_components: int, rounds: int = 3) -> harness.Row:
    model = DiffusionMap(n_components, random_state=0)
    calls = {"ours": partial(model.fit, X), search[0]: partial(glued, X, search[1], n_components)}
    times, results = race(calls, rounds)
    gap = abs(model.eigenvalues_ - results[search[0]][0]).max()
    return [name, n_components, *compared(times), f"{model.neighbor_recall_:.3f}", f"{gap:.0e}"]


def medium_rows() -> Iterator[harness.Row]:
    images = datasets.labelled("fashion_mnist")[0].reshape(-1, 784)
    X = PCA(50).fit_transform(images).astype(np.float32, order="C")
    search = fastest_search(X)
    for n_components in 16, 60:
        yield row("Fashion-MNIST, 60000x50", X, search, n_components, rounds=2)
    yield row("300 of its rows", X[:300], fastest_search(X[:300]), 10)

    model, index = DiffusionMap(16).fit(X[:50_000]), faiss.IndexFlatL2(50)
    index.add(X[:50_000])

    def extended(rows):
        squares, ids = index.search(rows, K)
        steps = np.exp(-squares / squares[:, 6:7])
        return np.einsum("nk,nkc->nc", steps / steps.sum(1, keepdims=True), model.embedding_[ids])

    for rows in X[50_000:], X[-1:]:
        times, _ = race({"ours": partial(model.transform, rows), "faiss": partial(extended, rows)})
        yield [f"`transform`, {len(rows)} new rows", 16, *compared(times), "", ""]


def large_rows() -> Iterator[harness.Row]:
    X = datasets.clustered_table(1_000_000, 30)
    yield row("clusters, 1000000x30", X, fastest_search(X), 16, rounds=1)


def growth_rows() -> Iterator[harness.Row]:
    program = (
        "import datasets, re, sys, time, tensorae\n"
        "X, start = datasets.clustered_table(int(sys.argv[1]), 30), time.perf_counter()\n"
        "recall = tensorae.DiffusionMap(16, random_state=0).fit(X).neighbor_recall_\n"
        "peak = re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]\n"
        "print(time.perf_counter() - start, recall, int(peak) * 1024 / 1e9)"
    )
    for n_rows in 125_000, 1_000_000:
        command = [sys.executable, "-c", program, str(n_rows)]
        took, found, peak = map(
            float, subprocess.check_output(command, cwd=Path(__file__).parent).split()
        )
        yield [n_rows, duration(took), f"{found:.3f}", f"{peak:.2f} GB"]


HEADER = ["Data", "Components", "Ours", "Peer", "Ratio", "Our recall", "Eigenvalues differ by"]

if __name__ == "__main__":
    harness.main(
        {
            "medium": lambda: harness.print_table("diffusion map", HEADER, medium_rows()),
            "large": lambda: harness.print_table("a million rows", HEADER, large_rows()),
            "growth": lambda: harness.print_table(
                "growth", ["Rows", "Time", "Recall", "Peak memory of the process"], growth_rows()
            ),
        }
    )
