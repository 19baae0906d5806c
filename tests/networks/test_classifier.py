import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import assert_close
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_iris, load_wine, make_moons
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score

from tensorae import TensorAutoencoder, TensorClassifier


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
    for before, after in zip(encoder._stack.layers[:2], model._stack.layers, strict=False):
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
    with pytest.raises(ValueError, match="encoder was fitted on"):
        quick(TensorAutoencoder(n_epochs=0).fit(X[:, :4])).fit(X, y)
