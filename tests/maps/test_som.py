import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_close, metric_matrix
from scipy.spatial.distance import cdist

from tensorae import SelfOrganizingMap, TensorMetric
from tensorae.maps import _winners

LATTICES = [(kind, wraps) for kind in ("hexagonal", "rectangular") for wraps in (False, True)]


def som(shape=(6, 5), **arguments):
    return SelfOrganizingMap(shape, **{"random_state": 0, **arguments})


def lattice_distances(model):
    """Between all nodes, on a torus by trying each shifted copy of the map."""
    rows, columns = model.shape_
    height = rows * (np.sqrt(3) / 2 if model.lattice == "hexagonal" else 1)
    turns = (-1, 0, 1) if model.toroidal else (0,)
    shifts = [(x * columns, y * height) for x in turns for y in turns]
    return np.min([cdist(model.positions_, model.positions_ + shift) for shift in shifts], axis=0)


def literal_epochs(X, W, gaps, radii, weights, G=None):
    known, filled = ~np.isnan(X), np.nan_to_num(X)
    for radius in radii:
        errors = (filled[:, None] - W) * known[:, None]
        winners = np.einsum("nki,nki->nk", errors, errors if G is None else errors @ G).argmin(1)
        H = np.exp(-(gaps[:, winners] ** 2) / (2 * radius**2)) * weights
        W = H @ filled / (H @ known)
    return W


@pytest.mark.parametrize(("lattice", "toroidal"), LATTICES)
@pytest.mark.parametrize("kind", ["dense", "sparse", "gaps", "sparse gaps", "metric"])
def test_training_is_the_batch_rule(variant, lattice, toroidal, kind, rng):
    X, W, weights = rng.normal(size=(150, 21)), rng.normal(size=(30, 21)), rng.random(150)
    arguments, G, shape = {}, None, (21,)
    if "sparse" in kind:
        X *= rng.random(X.shape) < 0.08
    if "gaps" in kind:
        X[rng.random(X.shape) < 0.2], arguments = np.nan, {"missing": "ignore"}
    if kind == "metric":
        shape = 3, 7
        arguments, G = {"metric": TensorMetric(shape, 0.8)}, metric_matrix(shape, 0.8)
    model = som(lattice=lattice, toroidal=toroidal, init=W.reshape(-1, *shape), **arguments)
    model.set_params(n_epochs=3, initial_radius=2, final_radius=0.5)
    model.fit(sp.csr_array(X) if "sparse" in kind else X.reshape(-1, *shape), sample_weight=weights)
    want = literal_epochs(X, W, lattice_distances(model), [2, 1, 0.5], weights, G)
    assert_close(model.prototypes_, want.reshape(-1, *shape), 1e-10)
    assert_close(model.hits_, np.bincount(model.labels_, weights, 30), 1e-12)


@pytest.mark.parametrize("lattice", ["hexagonal", "rectangular"])
@pytest.mark.parametrize("shape", [(1, 7), (7, 1), (5, 3), (9, 4)])
@pytest.mark.parametrize("n_columns", [1, 16, 37])
def test_the_batch_rule_on_odd_lattices(variant, lattice, shape, n_columns, rng):
    X, W = rng.normal(size=(90, n_columns)), rng.normal(size=(np.prod(shape), n_columns))
    model = som(shape, lattice=lattice, init=W, n_epochs=1, final_radius=0.8).fit(X)
    assert_close(model.prototypes_, literal_epochs(X, W, lattice_distances(model), [0.8], 1), 1e-12)


@pytest.mark.parametrize(("lattice", "toroidal"), LATTICES)
@pytest.mark.parametrize("shape", [(6, 5), (4, 9), (2, 2), (2, 1)])
def test_measures_against_brute_force(lattice, toroidal, shape, rng):
    X = rng.normal(size=(400, 4)) * [1000, 300, 200, 100] + 5000
    model = som(shape, lattice=lattice, toroidal=toroidal).fit(X)
    D, gaps = cdist(X, model.prototypes_), lattice_distances(model)
    first, second = np.argsort(D, axis=1)[:, :2].T
    assert np.array_equal(model.predict(X), first)
    assert np.array_equal(model.labels_, first)
    assert_close(model.transform(X), model.positions_[first], 0)
    assert_close(model.score_samples(X), -D.min(axis=1), 1e-12)
    assert model.quantization_error(X) == pytest.approx(D.min(axis=1).mean())
    assert model.topographic_error(X) == pytest.approx((gaps[first, second] > 1.5).mean())
    assert np.array_equal(model.hits(X).ravel(), model.hits_)
    touches = np.isclose(gaps, 1)
    want = (cdist(model.prototypes_, model.prototypes_) * touches).sum(1) / touches.sum(1)
    assert_close(model.umatrix(), want.reshape(shape), 1e-12)
    if min(shape) > 2:
        assert touches.sum(axis=1).max() == (6 if lattice == "hexagonal" else 4)


@pytest.mark.parametrize("init", ["pca", "sample"])
def test_a_square_unfolds(init, rng):
    X = rng.random((5000, 2))
    model = som((10, 10), init=init).fit(X)
    assert model.topographic_error(X) < 0.03
    assert model.quantization_error(X) < 0.05
    assert model.loss_curve_[-1] == pytest.approx(model.quantization_error(X), rel=0.05)


def test_a_large_map_is_searched_by_cells_and_still_exactly(variant, rng):
    X = rng.normal(size=(5200, 13)) * np.linspace(1, 4, 13)
    model = som((50, 51), n_epochs=2).fit(X)
    assert np.array_equal(model.labels_[::5], cdist(X[::5], model.prototypes_).argmin(axis=1))
    assert np.array_equal(model.predict(X[:50]), model.labels_[:50])


@pytest.mark.parametrize("noise", [1e-3, 0.3, 30])
def test_sketches_change_no_winner(variant, noise, monkeypatch, rng):
    X = rng.normal(size=(1100, 5)) @ rng.normal(size=(5, 301)) + noise * rng.normal(
        size=(1100, 301)
    )
    X += 1e5
    X[7] += 1e7
    want = som((12, 12), n_epochs=4).fit(X)
    monkeypatch.setattr(_winners.SketchedRows, "would_pay", lambda *_: True)
    got = som((12, 12), n_epochs=4).fit(X)
    assert np.array_equal(got.labels_, want.labels_)
    assert_close(got.prototypes_, want.prototypes_, 0)


def test_default_shape_follows_the_data(rng):
    X = rng.normal(size=(1600, 3))
    assert SelfOrganizingMap(n_epochs=0).fit(X).shape_ == (14, 14)
    assert SelfOrganizingMap(n_epochs=0).fit(X * [2, 1, 0.1]).shape_ == (10, 20)
    assert SelfOrganizingMap().fit(np.ones((50, 3))).shape_ == (1, 1)
    assert SelfOrganizingMap(toroidal=True).fit(X[:200]).shape_[0] % 2 == 0


def test_imputation_beats_column_means(rng):
    X = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 10))
    gappy = np.where(rng.random(X.shape) < 0.3, np.nan, X)
    gappy[0] = np.nan
    model = som((12, 12), missing="ignore").fit(gappy)
    filled, is_gap = model.impute(gappy), np.isnan(gappy)
    assert np.array_equal(filled[~is_gap], X[~is_gap])
    assert ((filled - X)[is_gap] ** 2).mean() < 0.1 * X.var()
    assert model.labels_[0] == model.predict(np.nanmean(gappy, axis=0)[None])[0]
    with pytest.raises(ValueError, match="infinity"):
        model.predict(np.where(is_gap, np.inf, X))
    with pytest.raises(ValueError, match="Element 4 is NaN in every sample"):
        model.fit(np.where(np.arange(10) == 4, np.nan, X))


def test_partial_fit_keeps_its_schedule(rng):
    X = rng.random((3000, 3)) * [3, 2, 1]
    whole, stepped, streamed = (som((8, 8), n_epochs=10) for _ in range(3))
    for _ in range(10):
        stepped.partial_fit(X)
    assert_close(stepped.prototypes_, whole.fit(X).prototypes_, 0)
    for part in np.split(X, 60):
        streamed.partial_fit(part)
    assert streamed.quantization_error(X) < 1.1 * whole.quantization_error(X)
    assert_close(stepped.partial_fit(X[:5]).prototypes_, whole.prototypes_, 0.02)


def test_wide_sparse_rows_stay_sparse():
    n = 40_000  # 13 GB as dense float64
    X = sp.csr_array((np.ones(n), (np.arange(n), np.arange(n) ** 2 % n)), shape=(n, n))
    assert som((2, 2), n_epochs=2).fit(X).hits_.sum() == n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (3, 4), "toroidal": True}, "even number of rows"),
        ({"shape": (3, 4, 5)}, "rows, columns"),
        ({"shape": (0, 4)}, "positive"),
        ({"init": np.ones((30, 5))}, "init must have shape"),
        ({"init": np.full((30, 2, 2), np.nan)}, "init contains NaN"),
        ({"metric": TensorMetric(4)}, "metric is for shape"),
        ({"metric": TensorMetric((2, 2)), "missing": "ignore"}, "cannot ignore"),
    ],
)
def test_bad_arguments(arguments, message, rng):
    with pytest.raises(ValueError, match=message):
        som(**arguments).fit(rng.random((20, 2, 2)))


def test_a_map_too_large_is_refused(rng):
    with pytest.raises(MemoryError, match="smaller shape"):
        som((10**5, 10**5)).fit(rng.random((20, 4)))
