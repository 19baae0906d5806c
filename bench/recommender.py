"""TagRecommender against EASE and a PyTorch twin: python bench/recommender.py [quality] [speed]"""

from collections.abc import Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
import scipy.sparse as sp
import torch
from harness import duration, race
from scipy.linalg import lapack

from tensorae import TagRecommender, TensorAutoencoder
from tensorae.recommend._evaluation import hide_tags, ranking_quality

SETS = "debtags", "citeulike_a_tags"


def split(X: sp.csr_array, seed: int) -> tuple[sp.csr_array, sp.csr_array]:
    order, n_train = np.random.default_rng(seed).permutation(X.shape[0]), int(0.8 * X.shape[0])
    return X[order[:n_train]].astype(np.float32), X[order[n_train:]].astype(np.float32)


def ease(X: sp.csr_array, penalty: float) -> np.ndarray:
    """Steck's closed-form item model, through a float32 Cholesky inverse."""
    gram = (X.T @ X).toarray(order="F")
    gram[np.diag_indices_from(gram)] += penalty
    inverse = lapack.spotri(lapack.spotrf(gram, overwrite_a=True)[0], overwrite_c=True)[0]
    inverse += np.triu(inverse, 1).T
    inverse /= -inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    return inverse


def ease_quality(X: sp.csr_array, held: sp.csr_array, penalty: float, seed: int) -> dict:
    shown, hidden = hide_tags(held, 0.5, np.random.default_rng(seed))
    scores = shown @ ease(X, penalty)
    scores[shown.nonzero()] = -np.inf
    return ranking_quality(torch.from_numpy(scores).topk(10).indices.numpy(), hidden)


def quality_rows() -> Iterator[harness.Row]:
    for name in SETS:
        splits = [split(datasets.sparse_table(name), seed) for seed in range(3)]
        inner = split(splits[0][0], 0)
        penalty = max((10, 40, 150), key=lambda p: ease_quality(*inner, p, 0)["recall"])
        results = {"EASE": [ease_quality(*pair, penalty, s) for s, pair in enumerate(splits)]}
        for method in "blend", "neighbors", "autoencoder", "clusters":
            results[method] = [
                TagRecommender(method, random_state=seed).fit(X).evaluate(held, random_state=seed)
                for seed, (X, held) in enumerate(splits)
            ]
        for method, runs in results.items():
            yield [name, method, *(f"{np.mean([r[m] for r in runs]):.3f}" for m in runs[0])]


def twin(X: sp.csr_array, like: TensorAutoencoder) -> None:
    """The same auto-encoder on the same distinct rows, with a sparse first layer."""
    keys = X @ np.random.default_rng(0).random(X.shape[1])
    _, firsts, copies = np.unique(keys, return_index=True, return_counts=True)
    X, weights = X[firsts[1:]], torch.from_numpy(np.sqrt(copies[1:], dtype=np.float32))
    (n_rows, n_tags), width = X.shape, like.hidden_shapes[0]
    W = torch.nn.Parameter(torch.randn(n_tags, width) * (2 / (n_tags + width)) ** 0.5)
    b, c = torch.nn.Parameter(torch.zeros(width)), torch.nn.Parameter(torch.full((n_tags,), -5.0))
    optimiser, F = torch.optim.Adam([W, b, c], like.learning_rate, fused=True), torch.nn.functional
    for _ in range(like.n_epochs):
        for chosen in np.array_split(
            np.random.default_rng().permutation(n_rows), -(-n_rows // 256)
        ):
            batch = X[chosen]
            tags, starts = (torch.from_numpy(a).long() for a in (batch.indices, batch.indptr[:-1]))
            kept = (torch.rand(len(tags)) > 0.5) * 2.0
            sums = F.embedding_bag(tags, W, starts, mode="sum", per_sample_weights=kept)
            logits = F.linear(F.dropout(torch.relu(sums + b), 0.2), W, c)
            with torch.no_grad():  # the gradient by hand is faster than through the loss
                delta = torch.sigmoid(logits)
                delta[batch.nonzero()] -= 1
                delta *= weights[chosen, None] / weights[chosen].sum()
            optimiser.zero_grad()
            logits.backward(delta)
            optimiser.step()


def speed_rows() -> Iterator[harness.Row]:
    for name in SETS:
        X, held = split(datasets.sparse_table(name), 0)
        model = TagRecommender(random_state=0).fit(X)
        calls = {"twin": partial(twin, X, model.autoencoder_), "EASE": partial(ease, X, 40)}
        times = race({"ours": partial(model.fit, X), **calls}, 2)[0]
        held = held[np.argsort(-np.diff(held.indptr), kind="stable")]
        one = held[held.shape[0] // 4 :][:1]
        served = race({k: partial(model.recommend, v) for k, v in (("one", one), ("all", held))})[0]
        yield [
            name,
            duration(times["ours"]),
            *(f"{duration(times[p])}, **{times[p] / times['ours']:.2g}x**" for p in calls),
            duration(served["one"]),
            duration(served["all"] / held.shape[0]),
        ]


if __name__ == "__main__":
    harness.main(
        {
            "quality": lambda: harness.print_table(
                "At 10, mean of three splits", ["Set", "Method", "Recall", "NDCG"], quality_rows()
            ),
            "speed": lambda: harness.print_table(
                "Fitting and serving",
                ["Set", "fit", "PyTorch twin", "EASE", "recommend, one row", "A row in a batch"],
                speed_rows(),
            ),
        }
    )
