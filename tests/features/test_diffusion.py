import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_close
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist

from tensorae import DiffusionMap
from tensorae.features import _diffusion, _spectrum


def dmap(k, **arguments):
    return DiffusionMap(k, **{"random_state": 0, **arguments})


def literal_links(X, n_neighbors, bandwidth):
    D = cdist(X, X) + np.diag(np.full(len(X), np.inf))
    nearest = np.sort(D, axis=1)
    s = nearest[:, n_neighbors // 2 - 1]
    if bandwidth != "local":
        s = np.full(len(X), np.median(s) if bandwidth == "fixed" else bandwidth)
    is_near = nearest[:, [n_neighbors - 1]] >= D
    return np.exp(-(D**2) / np.outer(s, s)) * (is_near | is_near.T)


def literal_walk(K, alpha):
    """The transition matrix, its stationary distribution, and its eigenvalues by a dense solver."""
    W = K / np.outer(K.sum(1), K.sum(1)) ** alpha
    degrees = W.sum(axis=1)
    values = np.linalg.eigvalsh(W / np.sqrt(np.outer(degrees, degrees)))[::-1]
    return W / degrees[:, None], degrees / degrees.sum(), values[1:]


def check_walk(model, K, tolerance=1e-5):
    P, stationary, values = literal_walk(K, model.alpha)
    k = len(model.eigenvalues_)
    psi = model.embedding_ / model.eigenvalues_**model.t
    assert_close(model.eigenvalues_, values[:k], tolerance / 5)
    assert_close(P @ psi, psi * model.eigenvalues_, 10 * tolerance)
    assert_close(psi.T * stationary @ psi, np.eye(k), tolerance)
    assert np.abs(stationary @ psi).max() < tolerance


def circle(n, unevenness=0.0):
    u = np.linspace(0, 2 * np.pi, n, endpoint=False)
    angles = u + unevenness * np.sin(u)
    return angles, np.column_stack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize("n_rows", [90, 700])
@pytest.mark.parametrize(
    ("bandwidth", "alpha", "t"), [("local", 0.5, 1), ("fixed", 1, 3), (1.5, 0, 0)]
)
def test_against_a_dense_solver(variant, n_rows, bandwidth, alpha, t, rng):
    X = rng.random((n_rows, 4)) * [4, 3, 2, 1]
    model = dmap(7, n_neighbors=12, bandwidth=bandwidth, alpha=alpha, t=t).fit(X)
    K = literal_links(X, 12, bandwidth)
    assert_close(model.affinity_matrix_.toarray(), K, 1e-12)
    check_walk(model, K)


def test_distance_in_the_full_embedding_is_diffusion_distance(rng):
    X = rng.normal(size=(40, 3))
    model = dmap(39, t=2).fit(X)
    P, stationary, _ = literal_walk(model.affinity_matrix_.toarray(), 0.5)
    assert_close(pdist(model.embedding_), pdist(P @ P / np.sqrt(stationary)), 1e-9)


def test_alpha_one_finds_the_harmonics_of_an_unevenly_sampled_circle():
    angles, X = circle(1500, unevenness=0.6)

    def misfit(alpha):
        model = dmap(4, n_neighbors=200, bandwidth=0.06, alpha=alpha, t=0).fit(X)
        harmonics = [np.column_stack([np.cos(j * angles), np.sin(j * angles)]) for j in (1, 2)]
        pairs = np.hsplit(model.embedding_, 2)
        left = [
            np.linalg.lstsq(h, psi)[1].sum() / (psi**2).sum()
            for h, psi in zip(harmonics, pairs, strict=True)
        ]
        return max(left), -np.log(model.eigenvalues_)

    error, rates = misfit(1)
    assert error < 2e-3
    assert_close(rates / rates[:2].mean(), [1, 1, 4, 4], 0.02)
    assert misfit(0)[0] > 0.1


def test_a_long_even_circle_with_its_double_eigenvalues():
    X = circle(4000)[1]
    psi = dmap(2, n_neighbors=10, t=0).fit_transform(X)
    assert_close(np.hypot(*psi.T), np.full(4000, np.sqrt(2)), 1e-3)
    assert np.linalg.lstsq(X, psi)[1].max() < 1e-6 * 4000


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_copies_are_weights(storage, rng):
    distinct = rng.normal(size=(300, 3))
    nodes = np.r_[:300, [0] * 200, rng.integers(300, size=100)]
    model = dmap(5, t=1).fit(storage(distinct[nodes]))
    assert np.array_equal(model.node_of_sample_, nodes)
    check_walk(model, literal_links(distinct, 15, "local")[np.ix_(nodes, nodes)])


@pytest.mark.parametrize(("n_pieces", "k"), [(3, 6), (12, 2), (12, 8)])
def test_a_graph_in_pieces(n_pieces, k, rng):
    piece = np.arange(600) % n_pieces
    X = 100 * rng.normal(size=(n_pieces, 5))[piece] + rng.normal(size=(600, 5))
    with pytest.warns(UserWarning, match=f"{n_pieces} pieces"):
        model = dmap(k).fit(X)
    assert model.n_connected_components_ == n_pieces
    check_walk(model, model.affinity_matrix_.toarray())
    assert pdist(model.embedding_[:n_pieces, : n_pieces - 1]).min() > 1e-2
    assert_close(model.transform(X + 0.01)[:, 0], model.embedding_[:, 0], 1e-9)


def test_nearly_separate_groups_and_outliers(rng):
    group = np.arange(900) % 30
    X = np.column_stack([group % 6, group // 6]) * 30.0 + rng.normal(size=(900, 2))
    X[0] = 1e4
    model = dmap(32, n_neighbors=40, alpha=0).fit(X)
    values = literal_walk(model.affinity_matrix_.toarray(), 0)[2]
    assert_close(model.eigenvalues_, values[:32], 1e-5)
    assert np.abs(model.embedding_[0]).max() <= np.abs(model.embedding_[1:]).max() * 1.5


@pytest.mark.parametrize("bandwidth", ["local", 0.3])
@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_transform(bandwidth, storage, rng):
    X = rng.random((3000, 2)) * [3, 1]
    model = dmap(2, n_neighbors=30, bandwidth=bandwidth, alpha=1).fit(storage(X[:2500]))
    assert_close(model.transform(X[:2500]), model.embedding_, 0)
    assert_close(model.transform(sp.csr_array(X[:99] + 1e-9)), model.embedding_[:99], 1e-6)
    first = model.transform(X[2500:])[:, 0]
    assert abs(np.corrcoef(first, np.cos(np.pi * X[2500:, 0] / 3))[0, 1]) > 0.99
    assert np.abs(model.transform(X[:9] * 1e6)).max() < 1.2 * np.abs(model.embedding_).max()


def test_the_approximate_search_takes_over_for_many_rows(monkeypatch, rng):
    X = rng.normal(size=(5000, 8)) * np.linspace(1, 3, 8)
    exact = dmap(3).fit(X)
    monkeypatch.setattr(_diffusion, "_EXACT_UP_TO", 4000)
    model = dmap(3).fit(X)
    assert 0.98 < model.neighbor_recall_ < exact.neighbor_recall_ == 1
    assert_close(model.eigenvalues_, exact.eigenvalues_, 5e-3)
    assert_close(model.transform(X), model.embedding_, 0)


def test_defaults_shrink_and_explicit_values_do_not(monkeypatch, rng):
    assert DiffusionMap().fit_transform(np.eye(4)[[0, 1, 2, 3, 3]]).shape == (5, 3)
    for arguments in {"n_components": 4}, {"n_neighbors": 4}:
        with pytest.raises(ValueError, match="4 distinct rows"):
            DiffusionMap(**arguments).fit(np.eye(4))
    with pytest.raises(ValueError, match="two distinct rows"):
        DiffusionMap().fit(np.ones((9, 2)))
    monkeypatch.setattr(_spectrum, "_MOST_PRODUCTS", 10)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        dmap(2).fit(rng.random((600, 2)))


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_links_stay_single_and_symmetric_among_ties(storage, rng):
    X = np.unique(rng.integers(2, size=(400, 10)), axis=0) * 0.1
    K = dmap(2, n_neighbors=60).fit(storage(X)).affinity_matrix_
    assert K.nnz == np.count_nonzero(K.toarray())
    assert np.array_equal(K.toarray(), K.toarray().T)
    assert np.diff(K.indptr).min() >= 60


@pytest.mark.parametrize("n_neighbors", [1, 2, 3])
def test_the_pieces_are_those_of_the_graph(variant, n_neighbors, rng):
    with pytest.warns(UserWarning, match="pieces"):
        model = DiffusionMap(2, n_neighbors=n_neighbors).fit(rng.normal(size=(700, 2)))
    n_pieces, pieces = connected_components(model.affinity_matrix_)
    assert model.n_connected_components_ == n_pieces
    firsts = np.unique(pieces, return_index=True)[1]
    assert np.array_equal(model.embedding_, model.embedding_[firsts[pieces]])
