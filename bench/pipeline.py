"""The second paper's pipeline against the same recipe from other libraries.

python bench/pipeline.py [speed] [growth]
"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness  # first: it prepares the environment

# isort: split
import datasets
import faiss
import fastersom
import numpy as np
import scipy.sparse as sp
import torch
from harness import compared, duration, race
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh, svds
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import tensorae as ta

Table = np.ndarray | sp.csr_array


def ours(X: Table, k: int) -> np.ndarray:
    return make_pipeline(ta.HybridFeatures(random_state=0), ta.TwoLevelClustering(k)).fit_predict(X)


def reduced(X: Table) -> np.ndarray:
    if not sp.issparse(X):
        return PCA(50, random_state=0).fit_transform(X.astype(np.float32))
    A, n = TfidfTransformer(sublinear_tf=True).fit_transform(X), X.shape[1]
    if n <= 1000:
        V = eigh((A.T @ A).toarray(), subset_by_index=(n - 50, n - 1), check_finite=False)[1]
    else:
        V = svds(A, 50, tol=1e-5**0.5, rng=0, solver="propack")[2].T
    return normalize(A @ V).astype(np.float32)


def diffused(scores: np.ndarray, learned: np.ndarray) -> np.ndarray:
    points, n = scores[learned], len(learned)
    index = faiss.index_factory(50, "Flat" if n < 4000 else f"IVF{int(np.sqrt(n))},Flat")
    if n >= 4000:  # finds about 98% of the neighbours
        index.cp.niter, index.cp.max_points_per_centroid, index.nprobe = 5, 50, 8
        index.train(points)
    index.add(points)
    squares, ids = index.search(scores, 16)
    squares = squares.clip(1e-12, 1e12)
    widths = np.sqrt(squares[:, 7])
    weights = np.exp(-np.minimum(squares / widths[:, None] / widths[learned][ids], 30))
    starts = np.arange(0, 16 * len(scores) + 1, 16)
    steps = sp.csr_array((weights.ravel(), ids.clip(0).ravel(), starts), (len(scores), n))
    links = steps[learned] - sp.diags_array(steps[learned].diagonal())
    links = links.maximum(links.T)
    for _ in ("density correction", "symmetric form"):
        ends = links.sum(axis=1) ** -0.5
        links = (links * ends * ends[:, None]).tocsr()
    values, vectors = eigsh(links, 39, which="LA", tol=1e-3, v0=np.ones(n, np.float32))
    coordinates = vectors[:, :-1] * ends[:, None] * values[:-1] ** 8
    extended = steps @ coordinates
    extended[learned] = coordinates
    return normalize(extended)


def encoded(scores: np.ndarray, learned: np.ndarray) -> np.ndarray:
    torch.manual_seed(0)
    everything = torch.from_numpy((scores - scores.mean(0)) / np.sqrt(scores.var(0).mean()))
    data, n_epochs = everything[learned], int(np.clip(round(30_000 / len(learned)), 1, 50))
    up, top, down, out = (torch.nn.Linear(*s) for s in ((50, 128), (128, 32), (32, 128), (128, 50)))
    relu = torch.nn.ReLU()

    def train(network: torch.nn.Module, rows: torch.Tensor) -> None:
        optimiser = torch.optim.Adam(network.parameters(), 0.005, fused=True)
        for _ in range(n_epochs):
            clean = rows[torch.randperm(len(rows))]
            noisy = clean * (torch.rand(clean.shape) > 0.3) / 0.7
            for x, y in zip(noisy.split(128), clean.split(128), strict=True):
                optimiser.zero_grad()
                torch.nn.functional.mse_loss(network(x), y).backward()
                optimiser.step()

    train(torch.nn.Sequential(up, relu, out), data)
    train(torch.nn.Sequential(top, relu, down), relu(up(data)).detach())
    train(torch.nn.Sequential(up, relu, top, relu, down, relu, out), data)
    with torch.no_grad():
        return relu(top(relu(up(everything)))).numpy()


def glued(X: Table, k: int) -> np.ndarray:
    """With the same merging of copies, sample of rows, sizes and epochs. It draws no curves."""
    X = X if sp.issparse(X) else X.reshape(len(X), -1)
    keys = X @ np.random.default_rng(0).random(X.shape[1], np.float64 if sp.issparse(X) else "f4")
    firsts, groups = np.unique(keys, return_index=True, return_inverse=True)[1:]
    scores = reduced(X[firsts])
    learned = np.sort(np.random.default_rng(0).permutation(len(scores))[:16_000])
    blocks = scores, diffused(scores, learned), encoded(scores, learned)
    features = np.hstack(
        [
            w * (b - b.mean(0)) / b.var(0).sum() ** 0.5
            for w, b in zip((1, 2, 1), blocks, strict=True)
        ]
    ).astype(np.float32)
    side = min(int(np.sqrt(5 * np.sqrt(len(features)))) + 2, 22)
    som = fastersom.SOM(side, side, n_epochs=10, device="cpu", random_state=0)
    som.fit(features[learned])
    prototypes = np.reshape(som.weights_, (side**2, -1))
    nodes, winners = np.unique(faiss.knn(features, prototypes, 1)[1][:, 0], return_inverse=True)
    return fcluster(linkage(prototypes[nodes], "average"), k, "maxclust")[winners][groups]


def speed_rows() -> Iterator[harness.Row]:
    names = "reuters_counts", "debtags", "pbmc700", "mnist5k", "fashion_mnist"
    sets = {"54000x800": (datasets.topic_counts(), None)} | {n: datasets.whole(n) for n in names}
    for name, (X, y) in sets.items():
        k = 50 if y is None else len(set(y))
        times, labels = race({"ours": partial(ours, X, k), "glued": partial(glued, X, k)}, 2)
        scores = "" if y is None else ", ".join(f"{nmi(y, found):.2f}" for found in labels.values())
        yield [name, *compared(times), scores]


GROWTH = """
import sys, time, datasets, tensorae as ta
X = datasets.topic_counts(int(sys.argv[1]))
for fit in (
    lambda: ta.TwoLevelClustering().fit(ta.HybridFeatures().fit_transform(X)),
    lambda: ta.TagRecommender().fit(X),
):
    start = time.perf_counter()
    fit()
    print(time.perf_counter() - start)
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def growth_rows() -> Iterator[harness.Row]:
    for n_rows in 5400, 54_000, 540_000:
        command = [sys.executable, "-c", GROWTH, str(n_rows)]
        said = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, check=True)
        *times, kilobytes = map(float, said.stdout.split())
        yield [f"{n_rows}x800", *map(duration, times), f"{kilobytes * 1024 / 1e9:.2f} GB"]


if __name__ == "__main__":
    harness.main(
        {
            "speed": lambda: harness.print_table(
                "Features and clusters",
                ["Set", "Ours", "Peer", "Ratio", "NMI: ours, peer's"],
                speed_rows(),
            ),
            "growth": lambda: harness.print_table(
                "Growth with the rows",
                ["Table", "Features and clusters", "Recommender", "Peak memory of the process"],
                growth_rows(),
            ),
        }
    )
