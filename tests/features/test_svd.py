import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from scipy.linalg import block_diag
from scipy.sparse.linalg import aslinearoperator
from sklearn.decomposition import PCA, TruncatedSVD

from tensorae import LanczosSVD, bidiagonalize, lanczos_svd
from tensorae.features import _operators

STORAGES = {
    "dense": np.asarray,
    "fortran": np.asfortranarray,
    "sparse": sp.csr_array,
    "operator": aslinearoperator,
}


def with_spectrum(rng, m, n, values):
    U, V = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (m, n))
    return U * values @ V.T


def check_svd(A, k, storage=np.asarray, **arguments):
    U, s, Vt = lanczos_svd(storage(A), k, **arguments)
    want = np.linalg.svd(A, compute_uv=False)[:k]
    assert np.all(np.abs(s - want) <= 1e-8 * want + 1e-13 * want[0])
    assert_close([U.T @ U, Vt @ Vt.T], [np.eye(k)] * 2, 1e-8)
    assert np.abs(np.vstack([A @ Vt.T - U * s, A.T @ U - Vt.T * s])).max() <= 1e-8 * want[0]
    assert np.all(Vt.max(axis=1) >= -Vt.min(axis=1) * (1 - 1e-5))
    return U, s, Vt


@pytest.fixture(params=[True, False], ids=["gram", "products"])
def route(request, monkeypatch):
    """Runs a test both with A'A formed and without, whichever would be cheaper."""
    for kind in _operators.DenseMatrix, _operators.SparseMatrix:
        monkeypatch.setattr(kind, "prefers_gram", lambda *_: request.param)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "values",
    [
        np.linspace(2, 1, 200),
        np.logspace(0, -30, 60),
        np.r_[[5.0] * 4, [4.0] * 7, 3.9, 3.9, np.linspace(3.8, 3, 187)],
        np.r_[2, 2 - 1e-10, 2 - 1e-7, np.linspace(1.99, 1, 197)],
        np.r_[1e9, [2.0] * 3, np.linspace(1.9, 1, 196)],
        np.ones(200),
        np.array([3.0, 3, 1]),
        np.zeros(1),
    ],
    ids=["flat", "steep", "repeats", "near", "outlier", "equal", "low-rank", "zero"],
)
def test_hard_spectra(route, storage, values, rng):
    check_svd(with_spectrum(rng, 230, 201, values), 14, STORAGES[storage])


@pytest.mark.parametrize("storage", STORAGES)
def test_copies_that_rounding_never_mixes_in(route, storage, rng):
    block = rng.normal(size=(70, 60))
    check_svd(block_diag(*[block] * 5), 12, STORAGES[storage])
    check_svd(np.diag(np.r_[[3.0] * 6, np.linspace(2.9, 0, 300)]), 8, STORAGES[storage])


@given(st.integers(1, 25), st.integers(1, 25), st.sampled_from(list(STORAGES)), st.data())
def test_any_small_matrix(m, n, storage, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    A = rng.integers(-2, 3, (m, n)) * (rng.random((m, n)) < data.draw(st.floats(0, 1))) * 1.0
    check_svd(A, data.draw(st.sampled_from([1, min(m, n), -(-min(m, n) // 2)])), STORAGES[storage])


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("shape", [(1100, 301), (301, 1100)])
def test_every_variant_and_thread_count(variant, route, storage, shape, rng):
    A = rng.normal(size=shape) * (rng.random(shape) < 0.3) * np.linspace(1, 3, shape[1])
    first = check_svd(A, 5, STORAGES[storage], n_threads=1)
    for got, want in zip(lanczos_svd(STORAGES[storage](A), 5, n_threads=3), first, strict=True):
        assert_close(got, want, 0)
    assert_close(lanczos_svd(STORAGES[storage](A), 5, random_state=9)[2], first[2], 1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e140])
@pytest.mark.parametrize("storage", STORAGES)
def test_extreme_scales(scale, storage, rng):
    A = block_diag(*[rng.normal(size=(50, 40))] * 3)
    s = lanczos_svd(STORAGES[storage](A * scale), 5)[1]
    assert_close(s / scale, np.linalg.svd(A, compute_uv=False)[:5], 1e-9)


@pytest.mark.parametrize(
    "change",
    [
        np.uint8,
        lambda X: X / 255,
        lambda X: X / 127.5 - 1,
        lambda X: np.where(X > 99, 0.7, -1),
        lambda X: X + 1e9,
        lambda X: X + 1e-7 * (X > 254),
    ],
    ids=["bytes", "unit", "signed", "two levels", "far", "off-grid"],
)
@pytest.mark.parametrize("center", [True, False])
def test_eight_bit_data_is_exact_in_any_scale(variant, change, center, rng):
    X = change(255.9 * rng.beta(0.3, 0.3, (3000, 190)) // 1)
    want = np.linalg.svd(X - center * X.mean(axis=0), compute_uv=False)[:4]
    assert_close(LanczosSVD(4, center=center).fit(X).singular_values_, want, 1e-11)


def test_one_value_off_the_grid_is_noticed(rng):
    X = rng.integers(256, size=(3001, 190)) * 1.0
    X[1234, 5] = 100.5
    want = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[:4]
    assert_close(LanczosSVD(4).fit(X).singular_values_, want, 1e-12)


@pytest.mark.parametrize("decades", [1, 5])
def test_float32_stays_float32_and_accurate(variant, decades, rng):
    A = np.float32(with_spectrum(rng, 900, 60, np.logspace(0, -3 * decades, 60)))
    U, s, Vt = lanczos_svd(A, 20)
    assert U.dtype == s.dtype == Vt.dtype == np.float32
    assert_close(s / np.linalg.svd(A.astype(float), compute_uv=False)[:20], np.ones(20), 1e-5)
    assert_close(U.T @ U, np.eye(20), 1e-4)


@pytest.mark.parametrize(
    ("floor", "types"), [(0.08, [np.float32]), (0.012, [np.float32, np.float64])]
)
def test_float32_products_are_kept_if_their_measured_error_allows(floor, types, rng, monkeypatch):
    """In both cases the bound alone would not."""
    values = np.append(np.ones(25), np.linspace(1.2 * floor, floor, 75))
    A, used = np.float32(with_spectrum(rng, 3000, 100, values)), []
    gram = _operators.DenseMatrix.gram
    monkeypatch.setattr(_operators.DenseMatrix, "gram", lambda m, t: used.append(t) or gram(m, t))
    s = lanczos_svd(A, 100)[1]
    assert np.finfo(np.float32).eps * (values**2).sum() > 2e-4 * floor**2
    assert used == types
    assert_close(s / np.linalg.svd(A.astype(float), compute_uv=False), np.ones(100), 2e-5)


def test_float32_scores_are_centred_beside_a_far_wider_column(variant, rng):
    X = np.float32(rng.normal(size=(500, 9)) * [1000, *[0.01] * 8] + 1000.1)
    assert np.abs(LanczosSVD(9, whiten=True).fit_transform(X).mean(axis=0)).max() < 1e-5


def test_bad_arguments_and_failure_to_converge(rng):
    A = with_spectrum(rng, 400, 400, np.linspace(1, 0.999, 400) ** 0.01)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        lanczos_svd(aslinearoperator(A), 3, tol=0, max_restarts=0)
    for bad in A * 1j, sp.csr_array(A * 1j), aslinearoperator(A * 1j):
        with pytest.raises(ValueError, match="Complex"):
            lanczos_svd(bad, 3)
    for k in 0, 401, 2.5:
        with pytest.raises(ValueError, match="from 1 to 400"):
            lanczos_svd(A, k)
    with pytest.raises(ValueError, match="finite"):
        lanczos_svd(aslinearoperator(A * np.nan), 3)
    with pytest.raises(ValueError, match="from 1 to 399"):
        bidiagonalize(A, 400)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("m", "n", "k"), [(30, 12, 12), (12, 30, 11), (300, 200, 90)])
@pytest.mark.parametrize("rank", [0, 1, 5, 200])
def test_bidiagonalize(storage, m, n, k, rank, rng):
    A = rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n))
    P, B, Q = bidiagonalize(STORAGES[storage](A), k)
    assert np.abs(A @ Q - P @ B).max() <= 1e-12 * np.abs(A).max()
    assert_close(P.T @ P, np.eye(k + 1), 1e-13)
    assert_close(Q.T @ Q, np.eye(k), 1e-13)
    assert_close(B, np.tril(np.triu(B, -1)), 0)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("values", [np.logspace(0, -18, 90), np.linspace(2, 1, 90), np.ones(90)])
def test_bidiagonalize_keeps_both_relations_to_the_end(variant, storage, values, rng):
    U, V = (np.linalg.qr(rng.normal(size=(n, 90)))[0] for n in (130, 90))
    A = U * values @ V.T
    P, B, Q = bidiagonalize(storage(A), 90)
    assert np.abs(A @ Q - P @ B).max() < 1e-14
    assert np.abs(A.T @ P - Q @ B.T).max() < 1e-14


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_rows", [40, 1000])
def test_dense_input_gets_pca(digits, whiten, n_rows):
    X, new = digits[0][:n_rows], digits[0][-50:]
    model = LanczosSVD(9, whiten=whiten).fit(X)
    pca = PCA(9, whiten=whiten, svd_solver="full").fit(X.reshape(-1, 64))
    for name in (
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ):
        assert_close(getattr(model, name), getattr(pca, name), 1e-9)
    codes = pca.transform(new.reshape(-1, 64))
    assert_close(model.transform(new), codes, 1e-9)
    assert_close(
        model.inverse_transform(codes), pca.inverse_transform(codes).reshape(new.shape), 1e-9
    )


@pytest.mark.parametrize("offset", [0, 1e7])
def test_sparse_input_is_not_centred(offset, rng):
    X = sp.random_array((200, 90), density=0.1, rng=rng).toarray()
    X[:, 0] += offset
    model = LanczosSVD(6).fit(sp.csr_array(X))
    assert_close(model.singular_values_ / np.linalg.svd(X)[1][:6], np.ones(6), 1e-6)
    shares = (X @ model.components_.T).var(axis=0) / X.var(axis=0).sum()
    assert_close(model.explained_variance_ratio_, shares, 1e-6)
    if not offset:
        peer = TruncatedSVD(6, algorithm="arpack").fit(sp.csr_array(X))
        assert_close(model.transform(X), peer.transform(X), 1e-7)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("shape", [(300, 130), (130, 300)])
@pytest.mark.parametrize(
    ("scale", "power"), [(None, 0), ("std", -1), ("sqrt_std", -0.5), ("inverse_sqrt_std", 0.5)]
)
def test_centring_and_scaling_inside_the_products(route, storage, shape, scale, power, rng):
    X = rng.random(shape) * (rng.random(shape) < 0.2) * rng.uniform(1, 9, shape[1])
    X[:, 0], X[:, 1] = 1e6 / 3, 1e9 + rng.integers(9, size=len(X))
    scaled = (X - X[0] - (X - X[0]).mean(axis=0))[:, 1:]
    scaled *= scaled.std(axis=0, ddof=1) ** power
    U, s, _ = np.linalg.svd(scaled, full_matrices=False)
    model = LanczosSVD(5, center=True, scale=scale)
    codes = model.fit_transform(STORAGES[storage](X))
    assert_close(model.singular_values_, s[:5], 1e-9)
    assert_close(np.abs(codes), np.abs(U[:, :5] * s[:5]), 1e-6)


def test_whitening_a_zero_component_gives_zeros(rng):
    X = rng.normal(size=(50, 2)) @ rng.normal(size=(2, 6))
    model = LanczosSVD(whiten=True).fit(X)
    assert_close(model.transform(X).std(axis=0, ddof=1), [1, 1, 0, 0, 0, 0], 1e-9)
    assert_close(model.inverse_transform(model.transform(X)), X, 1e-9)
    with pytest.raises(ValueError, match="at most 6"):
        LanczosSVD(7).fit(X)
