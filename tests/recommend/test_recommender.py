import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from sklearn.metrics import ndcg_score

import tensorae as ta
from tensorae import _core
from tensorae._matrices import sparse_kernel
from tensorae.recommend._evaluation import hide_tags, ranking_quality

METHODS = ["blend", "neighbors", "autoencoder", "clusters"]


@pytest.fixture(scope="module", params=METHODS)
def model(request, topics):
    return ta.TagRecommender(request.param, random_state=0).fit(topics[0][:500])


@given(
    n_rows=st.integers(1, 70) | st.just(1500),
    n_tags=st.integers(1, 70) | st.just(500),
    n=st.integers(1, 80),
    seed=st.integers(0, 999),
)
def test_the_kernel_by_brute_force(variant, n_rows, n_tags, n, seed):
    rng, kernels = np.random.default_rng(seed), _core.kernels(np.float32)
    has, queries = rng.random((n_rows, n_tags)) < 0.3, rng.random((9, n_tags)) < 0.2
    by_tag, weights = has.T * rng.integers(1, 4, (n_tags, n_rows)), rng.random(n_rows) + 0.5
    bias, priors = rng.normal(size=n_tags), rng.random((9, n_tags), np.float32) - 0.1
    k = int(rng.integers(1, min(n_rows, 150) + 1))
    tables = (sparse_kernel(sp.csr_array(A), np.float32) for A in (by_tag, has * weights[:, None]))
    ranker = kernels.Ranker(*tables, bias.astype(np.float32), k, 2.5, 0.01, 0.7)
    scores, ids = np.empty((9, n), np.float32), np.empty((9, n), np.intp)
    ranker.rank(kernels.Table(sp.csr_array(queries, dtype=np.float32)), priors, scores, ids, 2)

    for query, prior, got, tags in zip(queries, priors, scores, ids, strict=True):
        similarities = query @ by_tag
        nearest = np.argsort(-similarities, kind="stable")[:k]
        say = similarities[nearest] ** 2.5 * weights[nearest]
        votes = say @ has[nearest] / (say.sum() or 1)
        want = np.log(votes + 0.01) + 0.7 * np.log(prior.clip(0) + 0.01) + bias
        m = min(n, (~query).sum())
        assert (tags[m:] == -1).all()
        assert not query[tags[:m]].any()
        assert np.allclose(got[:m], np.sort(want[~query])[::-1][:m], atol=1e-4)
        assert np.allclose(got[:m], want[tags[:m]], atol=1e-4)


def test_every_method_beats_popularity(model, topics):
    shown, hidden = hide_tags(topics[0][500:], 0.5, np.random.default_rng(0))
    popular = np.argsort(shown.toarray().astype(bool) - model.popularity_)[:, :10]
    baseline = ranking_quality(popular, hidden)["recall"]
    assert model.score(topics[0][500:]) > 2 * baseline > 0.1


def test_rows_of_every_fullness(model):
    X = np.tri(121, 120, -1)
    ids, scores = model.recommend(X, 130)
    for has, row, score in zip(X, ids, scores, strict=True):
        m = int(120 - has.sum())
        assert sorted(row[:m]) == list(np.flatnonzero(has == 0))
        assert (row[m:] == -1).all()
        assert (np.diff(score) <= 0).all()
        assert np.isfinite(score).all()
    assert np.array_equal(ids[0, :120], np.argsort(-model.popularity_, kind="stable"))


def test_rows_are_independent_and_only_presence_counts(model, topics):
    X = topics[0][500:]
    ids, scores = model.recommend(X)
    stored_zeros = sp.csr_array(np.ones(X.shape))
    stored_zeros.data[:] = X.toarray().ravel()
    for same in X.toarray() > 0, 7 * X, stored_zeros:
        assert np.array_equal(model.recommend(same)[0], ids)
    assert_close(model.recommend(X[3:4])[1], scores[3:4], 1e-5)
    assert stored_zeros.nnz == X.shape[0] * X.shape[1]


def test_cluster_profiles_are_the_papers_shares(topics):
    X = topics[0]
    model = ta.TagRecommender("clusters", clustering=ta.TwoLevelClustering(6)).fit(X)
    shares = (X.toarray() > 0)[model.clustering_.labels_ == model.clustering_.labels_[0]].mean(0)
    ids, scores = model.recommend(X[:1], 5)
    assert_close(scores[0], shares[ids[0]], 1e-3)
    assert_close(scores[0], np.sort(shares[X[:1].toarray()[0] == 0])[:-6:-1], 1e-3)


def test_one_seed_gives_one_result_at_any_thread_count(topics):
    one, many = (
        ta.TagRecommender(random_state=0, n_threads=n).fit(topics[0]).recommend(topics[0])
        for n in (1, 5)
    )
    assert np.array_equal(one, many)


def test_names_and_a_tag_never_seen():
    frame = pd.DataFrame([[1, 1, 0, 0, 0]] * 5 + [[0, 0, 1, 1, 0]] * 4, columns=list("abcde"))
    model = ta.TagRecommender(random_state=0).fit(frame)
    assert model.recommend_names([["a"], ["d"], []], 1) == [["b"], ["c"], ["a"]]
    assert model.recommend_names(frame[:1], 9)[0][2:] == ["e"]
    for bad, words in ([["z"]], "Unknown tags"), (["a"], "list of tags"), ([], "empty"):
        with pytest.raises(ValueError, match=words):
            model.recommend_names(bad)
    with pytest.raises(ValueError, match="no names"):
        ta.TagRecommender().fit(frame.to_numpy()).recommend_names([["a"]])


def test_the_measures_against_scikit_learn(rng):
    table = sp.csr_array(rng.random((50, 30)) < 0.2, dtype=float)
    shown, hidden = hide_tags(table, 0.5, rng)
    counts = np.diff(table.indptr)
    assert np.array_equal((shown + hidden).toarray(), table.toarray()[counts > 1])
    assert np.array_equal(np.diff(hidden.indptr), counts[counts > 1] // 2)
    scores, truth = rng.random(hidden.shape), hidden.toarray()
    ids = np.argsort(-scores)[:, :3]
    recalls = np.take_along_axis(truth, ids, 1).sum(1) / np.minimum(3, truth.sum(1))
    want = {"recall": recalls.mean(), "ndcg": ndcg_score(truth, scores, k=3)}
    assert ranking_quality(ids, hidden) == pytest.approx(want)


@pytest.mark.parametrize(
    ("X", "words"),
    [
        (np.zeros((4, 3)), "No row of X has a tag"),
        ([[1, -1], [0, 1]], "Negative values"),
        ([[1, 0], [np.nan, 1]], "NaN, first in sample 1"),
        (np.ones((4, 3, 2)), "items x tags"),
    ],
)
def test_bad_tables(X, words):
    with pytest.raises(ValueError, match=words):
        ta.TagRecommender().fit(X)
