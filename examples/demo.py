"""Both papers' jobs, on data that is already installed. Figures go to ./figures."""

import importlib
import re
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import tensorae as ta
from tensorae import plot

FIGURES = Path("figures")
MODULES = "fft integrate interpolate linalg ndimage optimize signal sparse spatial special stats"


def save(figure: plt.Figure, name: str) -> None:
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png")
    plt.close(figure)


def learn_from_images() -> None:
    print("Tensor auto-encoders, on scikit-learn's 8x8 digits")
    digits = load_digits()
    X, X_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)

    encoder = ta.TensorAutoencoder([(8, 8), (4, 4)], random_state=0).fit(X)
    kept = 1 - encoder.reconstruction_error(X_test).mean() / X_test.var(axis=0).mean()
    print(f"Images {X_test.shape} -> codes {encoder.encode(X_test).shape}")
    print(f"Variance kept in unseen images: {kept:.1%}")
    save(plot.loss_curve(encoder).figure, "losses")

    classifier = ta.TensorClassifier(random_state=0).fit(X[:300], y[:300], X_unlabeled=X[300:])
    print(f"Test accuracy from 300 labels: {classifier.score(X_test, y_test):.1%}")


def scipy_summaries() -> list[str]:
    """The opening of each public function's docstring."""
    modules = [importlib.import_module(f"scipy.{name}") for name in MODULES.split()]
    docs = [getattr(module, name).__doc__ for module in modules for name in module.__all__]
    return [re.split(r"\n\s*(?:Notes|References|Examples)\n", doc)[0] for doc in docs if doc]


def learn_from_tags() -> None:
    print("\nHybrid features and two-level clustering, on SciPy's functions x the words about them")
    words = CountVectorizer(stop_words="english", token_pattern="[a-z]{4,}", min_df=8, max_df=0.15)
    X, names = words.fit_transform(scipy_summaries()), words.get_feature_names_out()

    model = make_pipeline(ta.HybridFeatures(random_state=0), ta.TwoLevelClustering())
    table = ta.describe_clusters(X, model.fit_predict(X), names)
    print(table)
    save(plot.cluster_map(model, table).figure, "clusters")
    save(plot.dendrogram(model, table).figure, "dendrogram")
    save(plot.component_planes(model, [row.columns[0] for row in table], X=X, names=names), "words")
    for draw in plot.umatrix, plot.hits, plot.k_curve, plot.singular_values:
        save(draw(model).figure, draw.__name__)

    known, unseen = train_test_split(X, random_state=0)
    recommender = ta.TagRecommender(random_state=0).fit(known, tag_names=names)
    print("With 'lowpass' go:", ", ".join(recommender.recommend_names([["lowpass"]], 5)[0]))
    print(f"Recall at 10 on unseen functions: {recommender.score(unseen):.1%}")


if __name__ == "__main__":
    learn_from_images()
    learn_from_tags()
    print(f"\nThe figures are in {FIGURES}/")
