"""One quick model of each kind, for the tests that every estimator must pass."""

import numpy as np
from sklearn.base import clone

import tensorae as ta

QUICK = [
    ta.TensorAutoencoder([60, 5], n_epochs=2, noise=0.1),
    ta.TensorClassifier(ta.TensorAutoencoder([60], n_epochs=2), n_epochs=2),
    ta.LanczosSVD(3, center=True),
    ta.DiffusionMap(4),
    ta.SelfOrganizingMap((5, 4), n_epochs=3),
]
ROW_METHODS = (
    "transform",
    "encode",
    "predict",
    "predict_proba",
    "score_samples",
    "reconstruction_error",
    "impute",
)


def name_of(model):
    return type(model).__name__


def seeded(model):
    model = clone(model)
    return model.set_params(**{k: 0 for k in model.get_params(deep=False) if k == "random_state"})


def fit(model, X):
    return model.fit(X, np.arange(np.shape(X)[0]) % 3)


def features(model, X):
    return fit(clone(model), X).transform(X)


def row_methods(model):
    """Its methods that give a result for each sample."""
    return [getattr(model, name) for name in ROW_METHODS if hasattr(model, name)]


def low_rank(rng, n_rows, n_columns, rank=4):
    factors = rng.normal(size=(n_rows, rank)) @ rng.normal(size=(rank, n_columns))
    return factors + 0.3 * rng.normal(size=factors.shape)
