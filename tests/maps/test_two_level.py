from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score, davies_bouldin_score

import tensorae as ta
from tensorae.maps._linkage import Cuts, agglomerate
from tensorae.maps._validity import judge_splits


def merge_cost(squares, shares, some, others):
    a, b = shares[some], shares[others]
    overlap = a @ np.exp(-squares[np.ix_(some, others)]) @ b / a.sum() / b.sum()
    size = a.sum() * b.sum() / (a.sum() + b.sum())
    return np.log1p(np.log1p(0.1 / overlap)) * size**0.08


def cuts(tree, most):
    return [Cuts(tree, most).partition(k) for k in range(1, most + 1)]


@pytest.mark.parametrize("linkage", ["ward", "average", "single"])
@given(n=st.integers(2, 30), seed=st.integers(0, 999))
def test_a_weight_counts_as_that_many_points(variant, linkage, n, seed):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(n, 3)), rng.integers(1, 5, n)
    tree = agglomerate(cdist(points, points, "sqeuclidean"), weights, linkage, 2)
    want = hierarchy.linkage(np.repeat(points, weights, axis=0), linkage)
    assert hierarchy.is_valid_linkage(tree)
    assert_close(tree[:, 2], want[-(n - 1) :, 2], 1e-9)
    for k, partition in enumerate(cuts(tree, n), 1):
        expected = hierarchy.fcluster(want, k, "maxclust")
        assert adjusted_rand_score(expected, np.repeat(partition, weights)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_density_linkage_by_brute_force(variant, seed):
    rng = np.random.default_rng(seed)
    points, shares = 2 * rng.normal(size=(14, 2)), rng.dirichlet(np.ones(14))
    squares, groups = cdist(points, points, "sqeuclidean"), [[i] for i in range(14)]

    def cost(pair):
        return merge_cost(squares, shares, *pair)

    for partition in cuts(agglomerate(squares, shares, "density", 2), 13)[::-1]:
        some, others = min(combinations(groups, 2), key=cost)
        groups = [group for group in groups if group not in (some, others)] + [some + others]
        assert all(len(set(partition[group])) == 1 for group in groups)
        assert len(set(partition)) == len(groups)


@pytest.mark.parametrize("linkage", ["density", "single"])
def test_split_costs_and_modularity_by_their_definitions(variant, linkage, rng):
    points, shares = rng.normal(size=(37, 2)), rng.dirichlet(np.ones(37))
    squares = cdist(points, points, "sqeuclidean")
    tree = agglomerate(squares, shares, linkage, 2)
    costs, modularities = judge_splits(squares, shares, Cuts(tree, 20))
    steps = np.exp(-4 * squares) * shares
    links = shares[:, None] * steps / steps.sum(axis=1, keepdims=True)
    links = (links + links.T) / 2
    excess = links - np.outer(links.sum(axis=1), links.sum(axis=1))
    for split, labels in enumerate(cuts(tree, 20)[1:]):
        halves = (np.flatnonzero(labels == 2 * split + side) for side in (0, 1))
        assert costs[split] == pytest.approx(merge_cost(squares, shares, *halves))
        assert modularities[split] == pytest.approx(excess[labels[:, None] == labels].sum())


@pytest.mark.parametrize(
    "shape",
    [
        make_moons(600, noise=0.05, random_state=0),
        make_circles(800, noise=0.04, factor=0.4, random_state=0),
        make_blobs([300, 100, 30, 200, 60], 8, random_state=0),
        make_blobs(40, 3, centers=4, cluster_std=0.2, random_state=1),
    ],
)
def test_the_defaults_find_shapes_and_their_number(shape):
    X, y = shape
    assert adjusted_rand_score(y, ta.TwoLevelClustering().fit_predict(X)) > 0.98


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_davies_bouldin_is_over_the_samples(variant, digits, storage):
    X = digits[0].reshape(-1, 64)[np.r_[:500, :100, :10]]
    model = ta.TwoLevelClustering(selection="davies_bouldin", max_clusters=12).fit(storage(X))
    want = {k: davies_bouldin_score(X, model.cut(k).labels_) for k in range(2, 13)}
    assert model.davies_bouldin_ == pytest.approx(want, rel=1e-6)
    assert model.n_clusters_ == min(want, key=want.get)


def test_the_default_rule_stays_inside_its_range(digits):
    assert 6 <= ta.TwoLevelClustering().fit(digits[0]).n_clusters_ <= 16


@pytest.mark.parametrize("linkage", ["density", "ward", "average", "single"])
def test_a_cut_equals_a_new_fit(digits, linkage):
    X = digits[0][:400]
    model = ta.TwoLevelClustering(3, linkage=linkage).fit(X)
    finer, fresh = model.cut(7), ta.TwoLevelClustering(7, linkage=linkage).fit(X)
    assert (model.n_clusters_, finer.n_clusters_) == (3, 7)
    assert np.array_equal(finer.labels_, fresh.labels_)
    assert np.array_equal(finer.predict(X), finer.labels_)
    assert len(set(zip(finer.labels_, model.labels_, strict=True))) == 7
    assert (np.diff(np.bincount(finer.labels_)) <= 0).all()


def test_new_rows_reach_empty_nodes_safely():
    X, _ = make_blobs(200, centers=[[0, 0], [50, 0]], random_state=0)
    model = ta.TwoLevelClustering(2, som=ta.SelfOrganizingMap((3, 12))).fit(X)
    assert (model.som_.hits_ == 0).any()
    assert np.array_equal(model.predict([[12, 0], [38, 0]]), model.predict([[0, 0], [50, 0]]))


@pytest.mark.parametrize("n", [1, 2, 3, 7, 30])
def test_any_k_up_to_the_distinct_rows(rng, n):
    X = np.repeat(rng.normal(size=(n, 4)), 2, axis=0)
    assert len(set(ta.TwoLevelClustering(n).fit_predict(X))) == n
    assert 1 <= ta.TwoLevelClustering().fit(X).n_clusters_ <= n
    with pytest.raises(ValueError, match=f"has {n} distinct rows"):
        ta.TwoLevelClustering(n + 1).fit(X)


def test_units_do_not_matter():
    X, y = make_moons(400, noise=0.05, random_state=0)
    for moved in X * 1e-100, X * 1e100, X + 1e9:
        assert adjusted_rand_score(y, ta.TwoLevelClustering().fit_predict(moved)) == 1


@pytest.mark.parametrize("constant", [1.7e18 + 256, 1e140 / 3])
def test_a_large_constant_column_changes_nothing(constant):
    X, y = make_moons(900, noise=0.05, random_state=0)
    model = ta.TwoLevelClustering().fit(np.column_stack([X, np.full(900, constant)]))
    assert adjusted_rand_score(y, model.labels_) == 1
    assert model.davies_bouldin_[2] == pytest.approx(davies_bouldin_score(X, y))


def test_maps_with_gaps_or_a_metric(rng):
    X, y = make_blobs(200, 12, centers=3, random_state=0)
    holed = np.where(rng.random(X.shape) < 0.2, np.nan, X)
    for data, som in (
        (holed, ta.SelfOrganizingMap(missing="ignore")),
        (X.reshape(-1, 3, 4), ta.SelfOrganizingMap(metric=ta.TensorMetric((3, 4), 0.5))),
    ):
        model = ta.TwoLevelClustering(3, som=som).fit(data)
        assert adjusted_rand_score(y, model.labels_) == 1
        assert 0 < model.davies_bouldin_[3] < 1


def test_a_map_too_small_for_k_is_an_error(digits):
    with pytest.raises(ValueError, match="larger map"):
        ta.TwoLevelClustering(5, som=ta.SelfOrganizingMap((2, 2))).fit(digits[0])


def test_descriptions_name_distinctive_columns_not_common_ones(topics):
    X, y = topics
    frame = pd.DataFrame(X.toarray(), columns=[f"{j // 20}:{j}" for j in range(120)])
    frame["the"] = 9
    table = ta.describe_clusters(frame, np.array(list("abcdef"))[y], n_columns=3)
    for k, row in enumerate(table):
        assert (row.label, row.size) == ("abcdef"[k], (y == k).sum())
        assert [name[0] for name in row.columns] == [str(k)] * 3
    assert list(pd.DataFrame(table).columns) == ["label", "size", "columns", "scores"]
    assert table[0].columns[0] in str(table).splitlines()[1]


def test_descriptions_of_measurements_are_in_standard_deviations():
    X = np.array([[0, 1000, 5], [0, 3000, 5], [1, 1500, 5], [1, 3500, 5]])
    first, second = ta.describe_clusters(X, [0, 0, 1, 1], ["small", "large", "constant"])
    assert (first.columns, second.columns) == ((), ("small", "large"))
    assert second.scores == pytest.approx((1, 250 / X[:, 1].std()))
    with pytest.raises(ValueError, match="as many names"):
        ta.describe_clusters(X, [0, 0, 1, 1], ["a"])
    with pytest.raises(ValueError, match="labels has shape"):
        ta.describe_clusters(X, [0, 1])


def test_a_sparse_table_with_gaps_is_refused(rng):
    X = rng.random((50, 4))
    X[7, 1] = np.nan
    with pytest.raises(ValueError, match="NaN, first in sample 7"):
        ta.TwoLevelClustering(som=ta.SelfOrganizingMap(missing="ignore")).fit(sp.csr_array(X))
