"""The same bits at any thread count, on inputs large enough for every kernel to share its work."""

import signal
import threading
import time

import numpy as np
import pytest
import scipy.sparse as sp

import tensorae as ta
from tensorae._groups import group_sums
from tensorae._input import as_rows
from tensorae.features._neighbours import Points, SparsePoints

RNG = np.random.default_rng(0)
TALL = RNG.normal(size=(9, 21))[RNG.integers(9, size=9001)] + RNG.normal(size=(9001, 21))
WIDE = RNG.normal(size=(400, 30)) @ (RNG.normal(size=(30, 1300)) * np.logspace(0, -9, 30)[:, None])
COUNTS = sp.csr_array(RNG.poisson(0.03, (9000, 700)), dtype=np.float32)


def clusters(X, n_threads):
    model = ta.TwoLevelClustering(random_state=0, n_threads=n_threads).fit(X)
    curves = model.davies_bouldin_, model.modularity_
    return [model.som_.prototypes_, model.linkage_matrix_, *(list(c.values()) for c in curves)]


def diffusion(X, n_threads):
    model = ta.DiffusionMap(3, random_state=0, n_threads=n_threads).fit(X)
    return [model.embedding_, model.transform(X[:3000] * 1.01)]


def distances(X, n_threads):
    metric = ta.TensorMetric((26, 50), n_threads=n_threads)
    X = X.reshape(-1, 26, 50)
    return [metric.embed(X), metric.distance(X, X[0]), metric.pairwise(X), metric.pairwise(X, X)]


def triplets(X, n_threads):
    return [
        *ta.lanczos_svd(X, 25, n_threads=n_threads),
        *ta.bidiagonalize(X, 9, n_threads=n_threads),
    ]


def descriptions(X, n_threads):
    table = ta.describe_clusters(X, np.arange(X.shape[0]) % 7, n_threads=n_threads)
    return [row.scores for row in table]


JOBS = {
    "clusters": (clusters, TALL),
    "wide clusters": (clusters, np.asfortranarray(WIDE)),
    "diffusion": (diffusion, TALL),
    "sparse diffusion": (diffusion, COUNTS[:2000]),
    "distances": (distances, WIDE),
    "wide triplets": (triplets, WIDE),
    "sparse triplets": (triplets, COUNTS),
    "descriptions": (descriptions, COUNTS),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_thread_count_changes_no_bit(name):
    job, X = JOBS[name]
    alone = job(X, 1)
    for n_threads in 3, 64:
        for want, got in zip(alone, job(X, n_threads), strict=True):
            assert np.array_equal(got, want)


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(5000, 5), (300, 601)])
@pytest.mark.parametrize("has_nan", [False, True])
def test_group_sums_in_parts_and_bands(variant, storage, shape, has_nan, rng):
    X, groups, weights = (
        rng.normal(size=shape),
        rng.integers(4, size=shape[0]),
        rng.random(shape[0]),
    )
    X[rng.random(shape) < 0.1] = np.nan if has_nan else 0
    sums, masses = group_sums(as_rows(storage(X)), groups, 5, weights, 3, has_nan)
    members = (groups == np.arange(5)[:, None]) * weights
    assert np.allclose(sums, members @ np.nan_to_num(X))
    assert np.allclose(masses, members @ ~np.isnan(X))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("n_threads", [1, 2])
def test_a_signal_ends_a_search_of_half_a_million_rows(kind, n_threads, rng):
    X = rng.random((1000, 40)) if kind == "dense" else COUNTS[:1000]
    points = X[np.arange(60_000) % 1000]  # copies tie, so that each must be measured
    index = Points(points) if kind == "dense" else SparsePoints(points)
    queries = as_rows(X[np.arange(500_000) % 1000])
    index.search(as_rows(X[:1]), 1, 1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        index.search(queries, 1, n_threads)
    signal.signal(signal.SIGINT, handler)
    assert time.process_time() - start < 5
