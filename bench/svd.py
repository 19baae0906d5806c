"""The Lanczos SVD against SciPy and scikit-learn: python bench/svd.py [sparse] [dense]"""

from collections.abc import Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
import scipy.sparse as sp
from harness import compared, race
from scipy.linalg import eigh
from scipy.sparse.linalg import svds
from sklearn.decomposition import PCA

from tensorae import LanczosSVD, lanczos_svd

K = 50


def by_gram(A: sp.csr_array) -> tuple[np.ndarray, ...]:
    n = A.shape[1]
    values, V = eigh((A.T @ A).toarray(), subset_by_index=(n - K, n - 1), check_finite=False)
    return A @ (V / np.sqrt(values)), np.sqrt(values), V.T


def sparse_rows() -> Iterator[harness.Row]:
    tables = {"54000x800": datasets.topic_counts(), "400x300": datasets.topic_counts(400, 300)}
    for name in "debtags", "citeulike_a_tags", "reuters_counts":
        tables[name] = sp.csr_array(sp.load_npz(datasets.data_file(name)), dtype=np.float64)
    for name, A in tables.items():
        calls = {
            "ours": partial(lanczos_svd, A, K),
            "ARPACK": partial(svds, A, K, tol=1e-9**0.5, rng=0),  # it squares this tolerance
            "PROPACK": partial(svds, A, K, tol=1e-9**0.5, rng=0, solver="propack"),
        }
        if A.shape[1] <= 2000:  # beyond, it takes many times as long as the others
            calls["Gram + eigh"] = partial(by_gram, A)
        times, results = race(calls)
        exact = np.sort(svds(A, K, rng=0)[1])[::-1]
        yield [name, *compared(times), f"{abs(results['ours'][1] / exact - 1).max():.0e}"]


def dense_rows() -> Iterator[harness.Row]:
    images = datasets.labelled("fashion_mnist")[0].reshape(-1, 784)
    exact = PCA(K).fit(images).singular_values_
    for dtype in "uint8", "float32", "float64":
        X = images.astype(dtype)
        times, models = race({"ours": partial(LanczosSVD(K).fit, X), "PCA": partial(PCA(K).fit, X)})
        error = abs(models["ours"].singular_values_ / exact - 1).max()
        yield [f"`fit`, Fashion-MNIST, {dtype}", *compared(times), f"{error:.0e}"]
        for rows in X, X[:1]:
            times, _ = race(
                {name: partial(model.transform, rows) for name, model in models.items()}
            )
            yield [f"`transform`, {len(rows)} of its rows", *compared(times), ""]
    X = datasets.clustered_table(300, 50).astype(np.float64)
    times, _ = race({"ours": partial(LanczosSVD(10).fit, X), "PCA": partial(PCA(10).fit, X)})
    yield ["`fit`, 10 components of 300x50", *compared(times), ""]


HEADER = ["Ours", "Fastest peer", "Ratio", "Error of our values"]

if __name__ == "__main__":
    harness.main(
        {
            "sparse": lambda: harness.print_table("50 triplets", ["Table", *HEADER], sparse_rows()),
            "dense": lambda: harness.print_table("50 components", ["Call", *HEADER], dense_rows()),
        }
    )
