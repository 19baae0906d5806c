"""Every estimator, on the kinds of input that libraries like this one are known to get wrong."""

import numpy as np
import pytest
import scipy.sparse as sp
from models import QUICK, features, fit, name_of, seeded, use
from reference import assert_close
from scipy.spatial.distance import cdist
from sklearn.base import clone

import tensorae as ta

pytestmark = pytest.mark.filterwarnings("ignore:The neighbour graph")

GROUPS = np.arange(150) % 3


def with_cell(X, place, value):
    X[place] = value
    return X


DISGUISES = {
    "tiny": lambda X: X * 1e-140,
    "huge": lambda X: X * 1e140,
    "far from zero": lambda X: X + 1e12,
    "float32, nearly infinite": lambda X: (X * 1e36).astype("f4"),
    "float32, far from zero": lambda X: (X + 1e5).astype("f4"),
    "float16, whose squares overflow": lambda X: (X * 2000).astype("f2"),
    "int8, whose gaps overflow": lambda X: (X * 6).astype("i1"),
    "int64, likewise": lambda X: (X * 3e17).astype("i8"),
    "uint64, beyond int64": lambda X: (X * 1e17 + 1e19).astype("u8"),
    "constant columns": lambda X: with_cell(X, np.s_[:, :3], [0, 0.1, 1e6 / 3]),
    "one wild row": lambda X: with_cell(X, -1, 1e4),
    "one wild value": lambda X: with_cell(X, (-1, 0), 1e5),
    "nothing but copies": lambda X: X[np.arange(150) % 6],
}
FOR_ANY_NUMBERS = [
    ta.TensorAutoencoder([8], n_epochs=3),
    ta.TensorClassifier(ta.TensorAutoencoder([16], n_epochs=1), n_epochs=3),
    ta.TwoLevelClustering(),
    *(
        model
        for model in QUICK
        if not isinstance(
            model,
            ta.TensorAutoencoder | ta.TensorClassifier | ta.TwoLevelClustering | ta.TagRecommender,
        )
    ),
]


@pytest.fixture
def blobs(rng):
    return 5 * rng.normal(size=(3, 12))[GROUPS] + rng.normal(size=(150, 12))


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("model", FOR_ANY_NUMBERS, ids=name_of)
def test_clear_groups_stay_apart(model, disguise, blobs):
    if isinstance(model, ta.PatchAutoencoder) and disguise == "constant columns":
        pytest.skip("to a patch these are not columns, but a step in the signal")
    Z = features(seeded(model), DISGUISES[disguise](blobs))[:-1].reshape(149, -1)
    distances = cdist(*[Z / np.abs(Z).max()] * 2) + np.diag(np.full(149, np.inf))
    assert (GROUPS[distances.argmin(axis=1)] == GROUPS[:-1]).mean() > 0.95


def test_an_outlier_that_the_map_never_saw_hides_no_cluster(blobs, monkeypatch):
    monkeypatch.setattr("tensorae.maps._two_level._MOST_TRAINING_ROWS", 60)
    for outlier in range(0, 150, 30):
        model = ta.TwoLevelClustering(random_state=0).fit(with_cell(blobs.copy(), outlier, 1e6))
        pairs = set(zip(*np.delete([model.labels_, GROUPS], outlier, axis=1), strict=True))
        assert len(pairs) == len({label for label, _ in pairs}) >= 3


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 5), (2, 1), (5, 3), (3, 1, 1, 2), (17, 16), (4, 257)]
)
@pytest.mark.parametrize("fill", ["zeros", "ones", "ties"])
def test_degenerate_data_gives_finite_results_or_a_clear_error(model, shape, fill, rng):
    X = {"zeros": np.zeros, "ones": np.ones, "ties": lambda s: rng.integers(2, size=s)}[fill](shape)
    try:
        Z = features(model, X)
    except ValueError as error:
        causes = "too large", "distinct row", "class", "nothing to learn", "items x tags"
        assert any(cause in str(error) for cause in causes), error
    else:
        assert len(Z) == len(X)
        assert np.isfinite(Z).all()


def test_equal_rows_get_equal_results(model, X):
    X[100:200], X[200:230] = X[0], 0
    Z = features(model, X)
    assert_close(Z[100:230], Z[[0] * 100 + [200] * 30], 1e-6)


def test_a_second_fit_keeps_nothing_of_the_first(model, X):
    use(fit(model, other := sp.csr_array(X.reshape(300, -1)[:90, :40])), other)
    assert_close(use(fit(model, X), X), features(model, X), 0)


def test_a_model_shares_no_memory_with_its_input_or_its_results(model, X):
    for storage in np.array, lambda X: sp.csr_array(X.reshape(300, -1)):
        given = storage(X)
        first = use(fit(model, given), given)
        want = first.copy()
        first[...], (given.data if sp.issparse(given) else given)[...] = 1, 1
        assert_close(use(model, storage(X)), want, 0)


def test_what_transform_has_copied_cannot_be_changed(X):
    with pytest.raises(ValueError, match="read-only"):
        ta.LanczosSVD(2).fit(X).components_[0] *= -1


@pytest.mark.kernels
def test_sparse_rows_that_overlap_or_stick_out_are_refused(model):
    hollow, listed = sp.csr_array((40, 9)), sp.lil_array(np.ones((40, 9)))
    hollow.indptr[3], listed.rows[3][-1] = 10**9, 10**6
    for bad in hollow, listed:
        with pytest.raises(ValueError, match="corrupt"):
            fit(model, bad)


@pytest.mark.parametrize(
    "model", [ta.SelfOrganizingMap((3, 3)), ta.TensorAutoencoder(n_epochs=2)], ids=name_of
)
def test_weights_of_any_size(model, blobs):
    want = features(model := seeded(model), blobs * 1e100)
    for weight in 1e-200, 1e100:
        fitted = clone(model).fit(blobs * 1e100, sample_weight=np.full(150, weight))
        assert_close(fitted.transform(blobs * 1e100), want, 1e-4)
    with pytest.raises(ValueError, match="at most 1e100"):
        model.fit(blobs, sample_weight=np.full(150, 1e300))


@pytest.mark.parametrize(
    "model",
    [
        ta.TensorAutoencoder([2**40]),
        ta.TensorAutoencoder([(2**32, 2**32)]),
        ta.SelfOrganizingMap((2**32, 2**32)),
        ta.LanczosSVD(2**64),
        ta.DiffusionMap(n_neighbors=2**32 + 5),
        ta.TwoLevelClustering(2**32 + 2),
    ],
    ids=name_of,
)
def test_sizes_that_would_overflow_are_refused(model, blobs):
    with pytest.raises((ValueError, MemoryError), match=r"too large|GB of memory"):
        model.fit(blobs)


def test_a_row_does_not_depend_on_the_others_in_any_variant(model, X, variant):
    Z = features(model, X)
    assert_close(use(fit(model, X), X[::-1][:7]), Z[::-1][:7], 1e-5)
