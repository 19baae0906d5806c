"""How good the second paper's clusters are: python bench/clustering.py [labels] [shapes] [paper]"""

from collections.abc import Iterator

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
import scipy.sparse as sp
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.preprocessing import normalize, scale

import tensorae as ta

SEEDS = range(3)
TUNED_ON = "reuters_counts debtags pbmc700 mnist5k fashion_mnist digits wine inex2005 fsdd"
TUNED_ON += " breast_cancer"
KEPT_OUT = "guo_embryo iris avletters avletters_audio stl10_32 cifar10"
SHAPES = "Atom Chainlink Hepta Lsun Target Tetra TwoDiamonds EngyTime WingNut Lsun3D"
PAPERS_KS = 5, 15, 30, 50


def usual_features(X: np.ndarray | sp.csr_array, name: str) -> np.ndarray:
    if sp.issparse(X):
        weighted = TfidfTransformer(sublinear_tf=True).fit_transform(X)
        return normalize(TruncatedSVD(50, random_state=0).fit_transform(weighted))
    X = scale(X) if name in ("wine", "breast_cancer") else X  # their columns differ in units
    X = X.reshape(len(X), -1).astype(np.float32)
    return PCA(min(50, X.shape[1]), random_state=0).fit_transform(X)


def proposed(X: np.ndarray | sp.csr_array, seed: int) -> tuple[np.ndarray, ta.TwoLevelClustering]:
    features = ta.HybridFeatures(random_state=seed).fit_transform(X)
    return features, ta.TwoLevelClustering(random_state=seed).fit(features)


def label_rows() -> Iterator[harness.Row]:
    for name in (TUNED_ON + " " + KEPT_OUT).split():
        X, y = datasets.whole(name)
        k, models, usual = len(set(y)), [proposed(X, s)[1] for s in SEEDS], usual_features(X, name)
        ours = np.mean([nmi(y, model.cut(k).labels_) for model in models])
        theirs = [nmi(y, KMeans(k, n_init=3, random_state=s).fit_predict(usual)) for s in SEEDS]
        chosen = ", ".join(str(model.n_clusters_) for model in models)
        used = "yes" if name in TUNED_ON.split() else "no"
        yield [name, used, f"{ours:.3f}", f"{np.mean(theirs):.3f}", k, chosen]


def shape_rows() -> Iterator[harness.Row]:
    arrays = np.load(datasets.data_file("fcps"))
    for name in SHAPES.split():
        X, y = arrays[f"{name}_X"], arrays[f"{name}_y"]
        k, linkages = len(set(y)), ("density", "ward", "average", "single")
        models = [ta.TwoLevelClustering(linkage=kind, random_state=0).fit(X) for kind in linkages]
        scores = [f"{ari(y, model.cut(k).labels_):.2f}" for model in models]
        yield [name, *scores, k, models[0].n_clusters_]


def shuffled(X: np.ndarray | sp.csr_array) -> np.ndarray | sp.csr_array:
    """Each column in an order of its own: the same values, and no clusters."""
    rng = np.random.default_rng(0)
    if not sp.issparse(X):
        return rng.permuted(X.reshape(len(X), -1), axis=0)
    X = X.tocsc()
    rows = [rng.choice(X.shape[0], count, replace=False) for count in np.diff(X.indptr)]
    return sp.csc_array((X.data, np.concatenate(rows), X.indptr), X.shape).tocsr()


def paper_rows() -> Iterator[harness.Row]:
    for name in "reuters_counts", "debtags", "pbmc700", "mnist5k":
        X, y = datasets.whole(name)
        ours = proposed(X, 0)
        som = ta.SelfOrganizingMap(ours[1].som_.shape_, n_epochs=10, final_radius=0.4)
        classical = ta.TwoLevelClustering(som=som, linkage="ward", random_state=0).fit(X)
        for method, (space, model) in (
            ("proposed", ours),
            ("classical", (X, classical)),
            ("proposed, shuffled", proposed(shuffled(X), 0)),
        ):
            yield [
                name,
                method,
                *(f"{model.davies_bouldin_[k]:.2f}" for k in PAPERS_KS),
                f"{model.som_.quantization_error(space):.3g}",
                f"{model.som_.topographic_error(space):.2f}",
                f"{nmi(y, model.cut(len(set(y))).labels_):.2f}",
            ]


if __name__ == "__main__":
    harness.main(
        {
            "labels": lambda: harness.print_table(
                "NMI at the true k, mean of three seeds",
                ["Set", "Used in tuning", "Ours", "SVD + k-means", "True k", "Chosen k"],
                label_rows(),
            ),
            "shapes": lambda: harness.print_table(
                "ARI at the true k",
                ["Set", "density", "ward", "average", "single", "True k", "Chosen k"],
                shape_rows(),
            ),
            "paper": lambda: harness.print_table(
                "The paper's Tables 1 and 2",
                ["Set", "Method", *(f"DB {k}" for k in PAPERS_KS), "QE", "TE", "NMI"],
                paper_rows(),
            ),
        }
    )
