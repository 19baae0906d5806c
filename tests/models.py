"""One quick model of each kind, for the tests that every estimator must pass."""

import numpy as np
from sklearn.base import clone

import tensorae as ta

QUICK = [
    ta.TensorAutoencoder([60, 5], n_epochs=2, noise=0.1),
    ta.TensorClassifier(ta.TensorAutoencoder([60], n_epochs=2), n_epochs=2),
    ta.TensorAutoencoder(weights="factored", n_epochs=2, noise=0.1),
    ta.PatchAutoencoder(3, 13, n_patches=1000, n_epochs=1),
    ta.TensorClassifier(ta.PatchAutoencoder(3, 6, n_patches=500, n_epochs=1), n_epochs=2),
    ta.LanczosSVD(3, center=True),
    ta.DiffusionMap(4),
    ta.SelfOrganizingMap((5, 4), n_epochs=3),
    ta.HybridFeatures(ta.LanczosSVD(3), autoencoder=ta.TensorAutoencoder([8], n_epochs=1)),
    ta.TwoLevelClustering(3, som=ta.SelfOrganizingMap((5, 4), n_epochs=3)),
    ta.TagRecommender(autoencoder=ta.TensorAutoencoder([40], n_epochs=2, noise=0.3)),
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
    kinds = getattr(model, "weights", None), type(getattr(model, "encoder", None)).__name__
    suffix = "".join(f"-{kind}" for kind in kinds if kind in ("factored", "PatchAutoencoder"))
    return type(model).__name__ + suffix


def seeded(model):
    model = clone(model)
    return model.set_params(**{k: 0 for k in model.get_params(deep=False) if k == "random_state"})


def fit(model, X):
    return model.fit(X, np.arange(np.shape(X)[0]) % 3)


def use(model, X):
    """The model's main result for each sample."""
    if hasattr(model, "recommend"):
        return model.recommend(X, 3)[1]
    return model.transform(X) if hasattr(model, "transform") else model.predict(X)


def features(model, X):
    return use(fit(clone(model), X), X)


def suited(model, X):
    """Samples that the model takes: for a recommender, a table with the larger values as tags."""
    if not isinstance(model, ta.TagRecommender):
        return X
    table = X.reshape(len(X), -1)
    return table * (table > np.quantile(table, 0.8))


def row_methods(model):
    """Its methods that give a result for each sample."""
    methods = [getattr(model, name) for name in ROW_METHODS if hasattr(model, name)]
    return methods or [lambda X, i=i: model.recommend(X, n=4)[i] for i in range(2)]


def with_small_samples(model, monkeypatch):
    """Shrink the bounded samples that some models learn from, to well below a test's data."""
    for name, size in {
        "recommend._recommender._MOST_STREAMED_ROWS": 300,
        "networks._factored._START_ELEMENTS": 2**16,
        "networks._patches._MOST_ELEMENTS": 2**16,
        "networks._classifier._TRIAL_ROWS": 300,
    }.items():
        monkeypatch.setattr(f"tensorae.{name}", size)
    names = [name for name in model.get_params() if name.endswith(("n_landmarks", "max_samples"))]
    return model.set_params(**dict.fromkeys(names, 300))


def low_rank(rng, n_rows, n_columns, rank=4):
    factors = rng.normal(size=(n_rows, rank)) @ rng.normal(size=(rank, n_columns))
    return factors + 0.3 * rng.normal(size=factors.shape)
