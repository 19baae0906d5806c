"""Dask arrays, on a cluster of two worker processes and on the local scheduler."""

import os
import signal
from collections import Counter
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster
from models import features, fit, low_rank, row_methods, use, with_small_samples
from reference import assert_close
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info

import tensorae as ta
from tensorae._input import as_rows
from tensorae._runtime import thread_count

pytestmark = pytest.mark.filterwarnings("ignore:The neighbour graph")


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(client):
    with client.as_current(), dask.config.set(scheduler="dask.distributed"):
        yield client


def in_blocks(X, n_rows=80):
    return da.from_array(X, chunks=(n_rows, *X.shape[1:]))


def never_computed(block):
    raise AssertionError("a block was computed")


def test_results_are_lazy_and_equal_those_in_memory(model, X):
    poisoned = in_blocks(X).map_blocks(never_computed, meta=X[:0])
    with pytest.raises(NotFittedError):
        use(model, poisoned)
    for method in row_methods(fit(model, X)):
        want, lazy = method(X), method(poisoned)
        assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, want.shape, want.dtype)
        assert_close(method(da.from_array(X, chunks=(70, 5, 4)[: X.ndim])).compute(), want, 1e-6)
    with pytest.raises(ValueError, match=r"shape|features"):
        use(model, poisoned[:, 1:])


def test_a_lazy_result_is_that_of_the_model_as_it_was(model, X):
    want, lazy = use(fit(model, X), X), use(model, in_blocks(X))
    fit(model, X[::-1, ::-1]) if not hasattr(model, "partial_fit") else model.partial_fit(X)
    assert_close(lazy.compute(), want, 1e-6)


def test_blocks_may_be_empty_or_of_unknown_size(model, X):
    table = X.reshape(300, -1)
    table[80:160, 0] = -1
    lazy, kept = in_blocks(table), table[table[:, 0] >= 0]
    lazy, labels = lazy[lazy[:, 0] >= 0], np.arange(len(kept)) % 3
    assert_close(use(model.fit(lazy, labels), lazy).compute(), features(model, kept), 1e-6)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
def test_every_estimator_runs_on_a_cluster(model, storage, cluster, rng):
    table = np.maximum(low_rank(rng, 400, 30) - 1, 0)
    lazy = in_blocks(table).map_blocks(storage)
    assert as_rows(lazy).is_on_cluster
    both = getattr(model, "fit_transform", None) or getattr(model, "fit_predict", None)
    Z = both(lazy, np.arange(400) % 3) if both else use(fit(model, lazy), lazy)
    assert isinstance(Z, da.Array)
    assert_close(Z.compute(), use(model, storage(table)), 1e-6)
    if "networks" not in type(model).__module__:
        tolerance = 1e-3 if isinstance(model, ta.HybridFeatures) else 1e-9
        assert_close(Z.compute(), features(model, storage(table)), tolerance)


def test_the_whole_pipeline_on_sparse_blocks(topics, cluster):
    X, y = topics
    lazy = in_blocks(X.toarray(), 150).map_blocks(sp.csr_array)
    pipeline = make_pipeline(
        ta.HybridFeatures(random_state=0), ta.TwoLevelClustering(random_state=0)
    )
    labels = pipeline.fit_predict(lazy)
    assert isinstance(labels, da.Array)
    assert adjusted_rand_score(labels.compute(), y) > 0.9
    assert ta.describe_clusters(lazy, labels)[0][:3] == ta.describe_clusters(X, labels)[0][:3]


def test_a_bad_value_is_named_by_its_place_in_the_array(model, X):
    fit(model, X)
    X[[250, 260], 1] = np.inf
    for call in partial(fit, model), lambda bad: use(model, bad).compute():
        with pytest.raises(ValueError, match="infinity, first in sample 250"):
            call(in_blocks(X))


def test_a_bad_value_is_named_by_its_place_under_a_metric_too(X):
    som = ta.SelfOrganizingMap((2, 2), metric=ta.TensorMetric(X.shape[1:])).fit(X)
    X[250, 1] = np.nan
    with pytest.raises(ValueError, match="NaN, first in sample 250"):
        som.predict(in_blocks(X)).compute()


@pytest.mark.parametrize("largest_gram", [6000, 10])
@pytest.mark.parametrize("storage", [np.asarray, sp.csc_array])
def test_the_svd_agrees_with_lapack(storage, largest_gram, rng, monkeypatch):
    monkeypatch.setattr("tensorae.features._streamed.LARGEST_GRAM", largest_gram)
    X = np.maximum(low_rank(rng, 600, 14), 0) + np.eye(14)[0] * 1e6
    lazy = da.from_array(X, chunks=(250, 9)).map_blocks(storage)
    got = ta.LanczosSVD(4, center=True, scale="std").fit(lazy).singular_values_
    want = np.linalg.svd((X - X.mean(0)) / X.std(0, ddof=1), compute_uv=False)
    assert_close(got, want[:4], 1e-8)
    U, s, Vt = ta.lanczos_svd(lazy, 14)
    assert_close(U * s @ Vt, X, 1e-12)


def test_the_exact_route_for_bytes_holds_for_unlike_blocks(rng):
    X = np.sort(rng.integers(256, size=(9000, 200), dtype=np.uint8), axis=0)
    X[:, ::2] = rng.permuted(X[:, ::2], axis=0)
    got = ta.LanczosSVD(5).fit(in_blocks(X, 3000)).singular_values_
    assert_close(got, np.linalg.svd(X - X.mean(0), compute_uv=False)[:5], 1e-9)


def test_a_weighted_map_is_the_one_in_memory(cluster, rng):
    X, weights = low_rank(rng, 2000, 10), rng.integers(3, size=2000)
    som = ta.SelfOrganizingMap(n_epochs=3, random_state=0)
    spread = clone(som).fit(in_blocks(X, 170), sample_weight=in_blocks(weights))
    som.fit(X, sample_weight=weights)
    assert_close(spread.prototypes_, som.prototypes_, 1e-12)
    assert np.array_equal(spread.labels_, som.labels_)
    assert spread.quantization_error(in_blocks(X, 500)) == pytest.approx(-som.score(X))


def test_averaged_networks_learn_sorted_data_as_well_as_one(cluster, rng):
    X = np.vstack([low_rank(rng, 4000, 32, 2) + 3 * rng.normal(size=32) for _ in range(4)])
    weights = rng.integers(3, size=len(X))
    model = ta.TensorAutoencoder([12], n_epochs=6, batch_size=32, random_state=0)
    spread = clone(model).fit(in_blocks(X, 2000), sample_weight=weights)
    assert spread.score(X) == pytest.approx(model.fit(X, sample_weight=weights).score(X), rel=0.1)


def test_gradient_descent_sums_the_blocks_exactly(cluster, rng):
    X, weights = low_rank(rng, 900, 12), rng.random(900)
    model = ta.TensorAutoencoder(
        [5], solver="gd", n_epochs=3, weight_decay=0.1, precision="float64", random_state=0
    )
    spread = clone(model).fit(in_blocks(X, 200), sample_weight=weights)
    model.fit(X, sample_weight=weights)
    assert_close(spread.loss_curve_, model.loss_curve_, 1e-12)
    assert_close(spread.weights_[0], model.weights_[0], 1e-12)


def test_a_task_keeps_to_its_one_thread():
    def threads(rows):
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        return max(thread_count(8), *(pool["num_threads"] for pool in pools))

    assert as_rows(in_blocks(np.ones((400, 3)))).total(threads, merge=max) == 1


def test_the_client_never_receives_the_data(model, cluster, monkeypatch):
    received, gather = [], Client.gather

    def counted(*args, **kwargs):
        received.append(dask.sizeof.sizeof(results := gather(*args, **kwargs)))
        return results

    monkeypatch.setattr(Client, "gather", counted)
    X = da.random.default_rng(0).random((24_000, 16, 16), chunks=(12_000, 16, 16))
    X = X.reshape(24_000, -1) if isinstance(model, ta.TagRecommender) else X
    with_small_samples(model, monkeypatch)
    fit(model, X)
    assert 0 < sum(received) < X.nbytes / 4


@pytest.mark.parametrize(
    "model",
    [
        ta.SelfOrganizingMap((5, 4), n_epochs=4, random_state=0),
        ta.TensorAutoencoder([6], n_epochs=4, batch_size=4, random_state=0),
    ],
    ids=["map", "network"],
)
def test_a_killed_worker_changes_nothing(model, cluster, rng, monkeypatch):
    cluster.wait_for_workers(2, timeout=60)
    X = in_blocks(low_rank(rng, 2400, 10), 300)
    want = clone(model).fit(X).transform(X).compute()

    def kill_after_two(losses, *arguments):
        for epoch, loss in enumerate(losses):
            if epoch == 1:
                holders = {worker for worker, keys in cluster.has_what().items() if keys}
                killed.append(cluster.run(os.getpid)[min(holders)])
                os.kill(killed[0], signal.SIGKILL)
            yield loss

    killed = []
    for module in "maps._som", "networks._solvers":
        monkeypatch.setattr(f"tensorae.{module}.progress", kill_after_two)
    assert_close(model.fit(X).transform(X).compute(), want, 0)
    assert killed


@pytest.mark.parametrize("kind", [ta.TensorAutoencoder, ta.PatchAutoencoder])
def test_unlabelled_samples_may_be_in_blocks(kind, X):
    model, y = ta.TensorClassifier(kind(n_epochs=1), n_epochs=1, random_state=0), np.arange(50) % 2
    want = clone(model).fit(X[:50], y, X_unlabeled=X[50:]).encoder_.offset_
    assert_close(model.fit(X[:50], y, X_unlabeled=in_blocks(X[50:])).encoder_.offset_, want, 1e-12)


def test_blocks_that_lie_on_one_worker_are_shared_out(cluster):
    cluster.wait_for_workers(2, timeout=60)
    X = cluster.persist(da.ones((800, 3), chunks=(100, 3)) + 1, workers=[min(cluster.nthreads())])
    blocks = as_rows(X).lazy_blocks
    holders = Counter(min(workers) for workers in cluster.who_has(blocks).values())
    assert sorted(holders.values()) == [4, 4]
