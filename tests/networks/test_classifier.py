import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import assert_close
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_moons
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score

import tensorae as ta
from tensorae import PatchAutoencoder, TensorAutoencoder, TensorClassifier
from tensorae._input import Rows
from tensorae.networks import _cholesky, _kernel_head
from tensorae.networks._examples import Examples


def quick(encoder=None, **arguments):
    encoder = TensorAutoencoder([40], n_epochs=5) if encoder is None else encoder
    return TensorClassifier(encoder, **{"n_epochs": 10, "random_state": 0, **arguments})


def test_digits_at_the_defaults(digits):
    X, y = digits
    model = TensorClassifier(random_state=0).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.965
    probabilities = model.predict_proba(X)
    assert_close(probabilities.sum(axis=1), np.ones(len(X)), 1e-12)
    assert np.array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(X))


@pytest.mark.parametrize(
    "data",
    [
        load_iris(return_X_y=True),
        load_wine(return_X_y=True),
        load_breast_cancer(return_X_y=True),
        make_moons(300, noise=0.1, random_state=0),
    ],
    ids=["iris", "wine", "cancer", "moons"],
)
def test_unscaled_tables_at_the_defaults(data):
    assert cross_val_score(TensorClassifier(random_state=0), *data, cv=3).mean() > 0.94


def test_every_layer_is_fine_tuned_and_a_fitted_encoder_is_left_alone(digits):
    X, y = digits
    encoder = TensorAutoencoder([30, (4, 4)], n_epochs=3, random_state=1).fit(X)
    codes = encoder.transform(X)
    assert_close(quick(encoder, n_epochs=0).fit(X, y).transform(X), codes, 0)
    assert_close(
        clone(quick(FrozenEstimator(encoder), n_epochs=0)).fit(X, y).transform(X), codes, 0
    )
    model = quick(encoder).fit(X, y)
    for before, after in zip(encoder._stack.layers[:2], model._head.layers, strict=False):
        assert not np.allclose(before.matrix, after.matrix)
    model.fit(X[:100], y[:100], X_unlabeled=X[100:])
    assert len(model.encoder_.loss_curve_) == len(encoder.loss_curve_) + 3
    assert_close(encoder.transform(X), codes, 0)


@pytest.mark.parametrize("storage", [np.float32, np.asfortranarray, sp.csr_array])
def test_unlabelled_samples_join_the_pre_training(storage, digits):
    X, y = digits[0].reshape(-1, 64), digits[1]
    encoder = TensorAutoencoder([40], n_epochs=2, precision="float64", random_state=0)
    model = quick(encoder).fit(X[:200], y[:200], X_unlabeled=storage(X[200:]))
    assert_close(model.encoder_.transform(X), clone(encoder).fit_transform(X), 1e-6)


def test_the_papers_solver_classifies(digits):
    X, y = digits
    encoder = TensorAutoencoder(
        [(5, 5)], activation="sigmoid", output_activation="sigmoid", solver="gd", n_epochs=100
    )
    assert quick(encoder, n_epochs=400, noise=0, dropout=0).fit(X, y).score(X, y) > 0.93


def test_labels_names_and_search(digits):
    table = pd.DataFrame(digits[0].reshape(-1, 64)).add_prefix("pixel")
    y = np.where(digits[1] == 3, "three", "other")
    search = GridSearchCV(quick(), {"encoder__noise": [0.0, 0.2]}, cv=2).fit(table, y)
    assert search.classes_.tolist() == ["other", "three"]
    assert search.score(table, y) > 0.97
    assert search.best_estimator_.encoder_.transform(table).shape == (len(y), 40)


def test_bad_input(digits):
    X, y = digits
    with pytest.raises(ValueError, match="1797 samples, but y has 5"):
        quick().fit(X, y[:5])
    with pytest.raises(ValueError, match="X_unlabeled has samples of shape"):
        quick().fit(X, y, X_unlabeled=X[:, :4])
    with pytest.raises(ValueError, match="X_unlabeled contains NaN"):
        quick().fit(X, y, X_unlabeled=X * np.nan)
    with pytest.raises(ValueError, match="need encoder=Patch"):
        quick(mirror=True).fit(X, y)
    with pytest.raises(ValueError, match="none of the arguments"):
        quick(PatchAutoencoder(), head="kernel").fit(X, y)
    with pytest.raises(ValueError, match="encoder was fitted on"):
        quick(TensorAutoencoder(n_epochs=0).fit(X[:, :4])).fit(X, y)


def textures(rng, n, slant):
    """Noise that is smeared along one of two directions: upright or level, or the two diagonals."""
    noise, y = gaussian_filter(rng.normal(size=(n, 14, 14)), (0, 1, 1)), np.arange(n) % 2
    steps = [(1, 1), (1, -1)] if slant else [(1, 0), (0, 1)]
    smeared = [sum(np.roll(noise, (k * a, k * b), (1, 2)) for k in range(3)) for a, b in steps]
    return np.where(y[:, None, None], *smeared), y


@pytest.mark.parametrize("head", ["kernel", "network"])
@pytest.mark.parametrize("slant", [False, True])
def test_textures_get_patches_and_a_mirror_only_where_it_keeps_the_class(
    head, slant, rng, tmp_path
):
    (X, y), (X_new, y_new) = textures(rng, 200, slant), textures(rng, 200, slant)
    arguments = {"n_epochs": 20} if head == "network" else {}
    model = TensorClassifier(random_state=0, **arguments).fit(X, y)
    assert isinstance(model.encoder_, PatchAutoencoder)
    assert ("ridge" in model.regularization_) == (head == "kernel")
    assert model.mirror_ != slant
    assert model.score(X_new, y_new) > 0.85
    assert model.transform(X).shape == (200, len(model.get_feature_names_out()))
    probabilities = model.predict_proba(X_new)
    assert_close(model.predict_proba(X_new[7:8]), probabilities[7:8], 1e-5)
    ta.save(model, tmp_path / "model")
    assert_close(ta.load(tmp_path / "model").predict_proba(X_new), probabilities, 0)
    assert_close(model.set_params(n_threads=3).fit(X, y).predict_proba(X_new), probabilities, 0)


def test_elements_without_an_order_get_dense_weights(rng):
    X, y = textures(rng, 100, False)
    X = rng.permutation(X.reshape(100, -1), axis=1).reshape(X.shape)
    assert isinstance(TensorClassifier(n_epochs=1).fit(X, y).encoder_, TensorAutoencoder)


def test_rows_without_weight_play_no_part_in_a_patch_classifier(rng):
    X, y = textures(rng, 120, False)
    model = TensorClassifier(PatchAutoencoder(n_filters=8, n_epochs=1), random_state=0)
    want = model.fit(X[:80], y[:80]).predict_proba(X)
    assert_close(model.fit(X, y, sample_weight=np.arange(120) < 80).predict_proba(X), want, 1e-5)


def test_the_gaussian_kernel_of_bytes(variant, rng):
    centres, X = rng.integers(256, size=(70, 601), dtype=np.uint8), 255 * rng.random((9, 601), "f")
    spread = np.square(centres - centres.mean(axis=0)).sum(axis=1).mean()
    want = np.exp(-cdist(X, centres, "sqeuclidean") / (4 * spread))
    kernel = _kernel_head.GaussianKernel(centres)
    assert np.abs(kernel.rows(X, 2) - want).max() < 2e-5
    assert np.abs(kernel.rows(X[4:5], 1) - kernel.rows(X, 2)[4:5]).max() == 0


def test_the_kernel_head_is_ridge_regression_and_its_trial_leaves_rows_out(rng, monkeypatch):
    monkeypatch.setattr(_kernel_head, "_BAND", 16)
    monkeypatch.setattr(_cholesky, "_BAND_ROWS", (16, 16))
    y, weights = rng.integers(3, size=70), rng.random(70) + 0.1
    X = (rng.integers(200, size=(70, 40)) + 20 * y[:, None]).astype(np.uint8)
    examples = Examples(Rows(X), weights, y)
    trial = _kernel_head.best_trial(examples, 3, 2, (0.1,))
    K = np.exp(-cdist(X, X, "sqeuclidean") / (4 * X.var(axis=0).sum()))
    shares = np.average(np.eye(3)[y], axis=0, weights=weights)

    def logits(kept):
        system = (K + np.diag(0.1 * weights.mean() / weights))[kept][:, kept]
        solution = np.linalg.solve(system, np.eye(3)[y[kept]] - shares)
        return trial.sharpness * (K[:, kept] @ solution + shares)

    head = _kernel_head.KernelHead.fit(examples, 3, trial, 2)
    assert_close(head.logits(X, 2), logits(slice(None)), 2e-3)
    left_out = np.array([logits(np.arange(70) != i)[i] for i in range(70)])
    losses = np.log(np.exp(left_out).sum(axis=1)) - left_out[np.arange(70), y]
    assert trial.loss == pytest.approx(np.average(losses, weights=weights), rel=2e-3)


def test_validation_rows_choose_the_noise(rng):
    X = rng.normal(size=(600, 100))
    noisy = (X[:, :50].sum(axis=1) + 7 * rng.normal(size=600)) > 0
    exact = X[:, 0] * X[:, 1] > 0
    strong, weak = (
        quick(n_epochs=300).fit(A, y).regularization_["dropout"]
        for A, y in ((X, noisy), (X[:, :2], exact))
    )
    assert (strong, weak) == pytest.approx((0.5, 0.25 * 1.25 * np.sqrt(2 / 600)))


def test_a_factored_encoder_is_fine_tuned(digits):
    X, y = digits
    encoder = TensorAutoencoder([(6, 6)], weights="factored")
    assert quick(encoder, n_epochs="auto").fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.93
