import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import assert_close
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.pipeline import make_pipeline

import tensorae as ta
from tensorae.features._outliers import Ball

SVD_ONLY = {"diffusion": "drop", "autoencoder": "drop"}


def hybrid(**arguments):
    return ta.HybridFeatures(random_state=0, **arguments)


def clusters(X, k):
    return make_pipeline(hybrid(), ta.TwoLevelClustering(k)).fit_predict(X)


def test_counts_are_weighted_as_by_scikit_learn(topics):
    X = topics[0][np.unique(topics[0].toarray(), axis=0, return_index=True)[1]]
    U, s, _ = np.linalg.svd(TfidfTransformer(sublinear_tf=True).fit_transform(X).toarray(), False)
    want = U[:, :6] * s[:6] / np.linalg.norm(U[:, :6] * s[:6], axis=1, keepdims=True)
    got = hybrid(svd=ta.LanczosSVD(6), block_weights=None, **SVD_ONLY).fit_transform(X)
    assert_close(got @ got.T, want @ want.T, 1e-4)


def test_blocks_are_centred_and_weighted(digits):
    model = hybrid(block_weights=(1, 3, 0.5))
    features = model.fit_transform(digits[0])
    assert np.abs(features.mean(axis=0)).max() < 1e-5
    spreads = [features[:, span].var(axis=0).sum() ** 0.5 for span in model.blocks_.values()]
    assert_close(spreads, [1, 3, 0.5], 1e-4)
    assert model.get_feature_names_out()[model.blocks_["diffusion"]][0] == "diffusion0"


def test_the_papers_literal_form(rng):
    A = rng.random((80, 12)) * np.arange(1, 13)
    svd = ta.LanczosSVD(4, center=False, scale="inverse_sqrt_std", whiten=True)
    parts = svd, ta.DiffusionMap(3, random_state=1), ta.TensorAutoencoder([5], random_state=1)
    model = ta.HybridFeatures(
        *parts, normalization=None, chain=False, unit_rows=False, block_weights=None
    )
    features = model.fit_transform(A)
    U = np.linalg.svd(A * A.std(axis=0, ddof=1) ** 0.5)[0][:, :4]
    assert_close(np.abs(features[:, :4]), np.abs(U) * np.sqrt(79), 1e-5)
    assert_close(features[:, 4:], np.hstack([part.fit_transform(A) for part in parts[1:]]), 1e-5)


def test_the_kind_of_table_follows_its_values(topics, digits):
    pixels = digits[0].reshape(-1, 64)
    for X, kind in (
        (topics[0], "tfidf"),
        (pd.DataFrame(topics[0].toarray()), "tfidf"),
        (load_wine().data, "std"),
        (sp.csr_array(load_wine().data), "std"),
        (pixels, None),
        (sp.csr_array(pixels * (pixels > 8)), None),
        (topics[0].toarray().reshape(-1, 10, 12), None),
    ):
        assert hybrid(**SVD_ONLY).fit(X).normalization_ == kind


@pytest.mark.parametrize("max_samples", [None, 150])
def test_transform_agrees_and_treats_rows_alone(topics, max_samples):
    X = sp.vstack([topics[0], topics[0][:40], sp.csr_array((5, 120))], "csr")
    model = hybrid(max_samples=max_samples)
    features = model.fit_transform(X)
    assert_close(model.transform(X), features, 1e-5)
    assert_close(model.transform(X.toarray()[7:8]), features[7:8], 1e-5)
    assert not features[-5:].any()


def test_empty_rows_change_nothing(topics):
    X = sp.vstack([sp.csr_array((3000, 120)), topics[0]], "csr")
    assert_close(hybrid().fit_transform(X)[3000:], hybrid().fit_transform(topics[0]), 1e-5)


def test_a_flood_of_copies_leaves_the_clusters(topics):
    X, y = topics
    flooded = X[np.r_[: len(y), np.zeros(20_000, int)]]
    assert adjusted_rand_score(y, clusters(flooded, 6)[: len(y)]) > 0.9


def test_a_row_of_unseen_columns_is_the_mean(topics):
    model = hybrid().fit(sp.hstack([topics[0], sp.csr_array((len(topics[1]), 1))]))
    assert not model.transform(np.eye(121)[-1:]).any()


def test_the_whole_method_beats_k_means_on_digits(digits):
    assert normalized_mutual_info_score(digits[1], clusters(digits[0], 10)) > 0.82  # k-means: 0.75


def test_units_do_not_matter(digits):
    X = digits[0][:300]
    want = hybrid(**SVD_ONLY).fit_transform(X)[:, :10]
    for moved in X * 1e-30, X * 1e30, X + 1e9:
        assert_close(hybrid().fit_transform(moved)[:, :10], want, 1e-3)


def test_parts_are_cloned_seeded_and_may_be_foreign(digits):
    X, network = digits[0].reshape(-1, 64)[:300], ta.TensorAutoencoder([4], n_epochs=1)
    models = [hybrid(svd=PCA(5), autoencoder=network, diffusion="drop") for _ in range(2)]
    first, second = (model.fit_transform(X) for model in models)
    assert first.shape == (300, 9)
    assert np.array_equal(first, second)
    assert network.random_state is None
    assert hybrid(svd="drop").fit(X).autoencoder_.sample_shape_ == (64,)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"svd": "drop", **SVD_ONLY}, "at least one"),
        ({"block_weights": (1, 2)}, "three numbers"),
        ({"block_weights": (1, np.nan, 1)}, "three numbers"),
        ({"normalization": "tfidf"}, "Negative values"),
        ({"svd": ta.LanczosSVD(9)}, "n_components=9 is too large"),
    ],
)
def test_bad_arguments(rng, arguments, words):
    with pytest.raises(ValueError, match=words):
        hybrid(**arguments).fit(rng.normal(size=(30, 4)))


def test_a_few_far_rows_do_not_take_a_cluster():
    X, y = load_breast_cancer(return_X_y=True)
    features = ta.HybridFeatures(random_state=0).fit_transform(X)
    assert (
        adjusted_rand_score(y, ta.TwoLevelClustering(2, random_state=0).fit_predict(features)) > 0.4
    )


def test_a_standardised_table_has_one_svd_dense_or_sparse(rng):
    X = np.maximum(rng.normal(size=(3000, 5)) @ rng.normal(size=(5, 80)), 0) * np.geomspace(
        1, 1e4, 80
    )
    want = np.linalg.svd((X - X.mean(0)) / X.std(0), compute_uv=False)[:50]
    for table in X, sp.csr_array(X):
        assert_close(hybrid(**SVD_ONLY).fit(table).svd_.singular_values_, want, 1e-6)


def test_the_seed_and_a_new_thread_count_reach_the_parts(topics):
    part = make_pipeline(ta.LanczosSVD(5), ta.TensorAutoencoder([3], n_epochs=1))
    model = hybrid(autoencoder=part, n_threads=2)
    assert_close(model.fit_transform(topics[0]), model.fit_transform(topics[0]), 0)
    assert model.set_params(n_threads=1).diffusion_.n_threads == 1


def test_a_negative_count_is_named_by_its_own_row():
    X = np.vstack([np.zeros((5, 4)), np.ones((9, 4)), -np.ones((1, 4))])
    with pytest.raises(ValueError, match="in row 14"):
        hybrid(normalization="tfidf").fit(X)


@pytest.mark.parametrize("size", [1e-140, 1.0, 1e140])
def test_a_ball_pulls_far_rows_in(variant, size, rng):
    X = size * (5 + rng.standard_cauchy((200, 7)))
    ball, out = Ball.about(X, 2.0), np.ones((200, 9), np.float32)
    offsets = (X - np.median(X, axis=0)) / size
    radii = np.linalg.norm(offsets, axis=1, keepdims=True)
    radii = np.maximum(radii / (2 * np.median(radii)), 1)
    ball.limit(X, size * np.arange(7), 3 / size, out[:, 1:8], 2)
    assert_close(out[:, 1:8], 3 * (offsets * (1 + np.log(radii) / 4) / radii - np.arange(7)), 1e-6)
    assert (out[:, ::8] == 1).all()
