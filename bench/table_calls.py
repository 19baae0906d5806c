"""For calls.py: the tensor algebra, and the parts of the second paper."""

import copy
from collections.abc import Iterator
from functools import partial

import algebra
import diffusion
import faiss
import fastersom
import network_peers
import numpy as np
import pandas as pd
import pipeline
import recommender
import scipy.sparse as sp
import som
import torch
from call_inputs import (
    BYTES,
    FORTRAN,
    FRAME,
    IMAGES,
    MEDIUM,
    SMALL,
    SPARSE,
    TALL,
    WIDE,
    Case,
    as_float32,
    case,
    flat,
    label,
)
from factored import smooth_bytes
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.linalg import svds
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

import tensorae as ta
from tensorae.recommend._evaluation import hide_tags, ranking_quality


def algebra_cases() -> Iterator[Case]:
    for X in np.float64(IMAGES[:3]), np.float32(IMAGES), np.float64(smooth_bytes(9, (31, 45, 57))):
        metric, Y = ta.TensorMetric(X.shape[1:]), X[::-1].copy()

        def distance(X, Y=Y):
            gaps = np.subtract(X, Y, dtype=np.float64)
            return np.sqrt(np.einsum("ij,ij->i", flat(gaps), flat(algebra.filtered(gaps))))

        def pairwise(X):
            products = flat(X := np.float64(X)) @ flat(algebra.filtered(X)).T
            squares = products.diagonal()
            return np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))

        bands = (np.exp(-(np.subtract.outer(range(n), range(n)) ** 2) / 2) for n in X.shape[1:])
        roots = [np.linalg.cholesky(band).astype(X.dtype) for band in bands]

        def embed(X, roots=roots):
            for root in roots:
                X = np.tensordot(X, root, (1, 0))
            return flat(X)

        moved = {"n_bytes": 2 * X.nbytes}
        yield case("TensorMetric.apply", X, metric.apply, **moved, SciPy=algebra.filtered)
        yield case("TensorMetric.distance", X, partial(metric.distance, Y), **moved, SciPy=distance)
        yield case("TensorMetric.embed", X, metric.embed, **moved, NumPy=embed)
        yield case("TensorMetric.pairwise", X, metric.pairwise, SciPy=pairwise)
        W, modes = np.resize(X, (77, *X.shape[1:])), [1, 2, 3]
        peer = partial(np.tensordot, b=W, axes=(modes, modes))
        yield case("multi_dot", X, partial(ta.multi_dot, W), 2 * 77 * X.size, NumPy=peer)
    places, shape = np.arange(100_003), (61, 47, 53)
    index = np.array(np.unravel_index(places, shape))
    peer = partial(np.unravel_index, shape=shape)
    yield case("tensor_index", places, partial(ta.tensor_index, shape=shape), NumPy=peer)
    peer = partial(np.ravel_multi_index, dims=shape)
    yield case("flat_index", index, partial(ta.flat_index, shape=shape), NumPy=peer)
    tensor, peer = places[:83_167].reshape(7, 109, 109), partial(np.ravel, order="F")
    yield case("tensor_to_vec", tensor, partial(ta.tensor_to_vec, order="F"), NumPy=peer)
    ours, peer = (partial(f, shape=tensor.shape) for f in (ta.vec_to_tensor, np.reshape))
    yield case("vec_to_tensor", tensor.ravel(), ours, NumPy=peer)

    def kronecker():
        gaps = [np.subtract.outer(range(n), range(n)) for n in (21, 23, 3)]
        bands = [sp.coo_array(np.exp(-(gap**2) / 2) * (abs(gap) <= 8)) for gap in gaps]
        return sp.kron(sp.kron(bands[0] / (2 * np.pi), bands[1], "coo"), bands[2], "csr")

    ours = ta.TensorMetric((21, 23, 3)).to_sparse
    yield Case("TensorMetric.to_sparse", "21x23x3", ours, {"SciPy": kronecker})


def golub_kahan(A: np.ndarray, k: int = 25) -> None:
    P, Q = np.zeros((k + 1, A.shape[0])), np.zeros((k, A.shape[1]))
    P[0] = A.shape[0] ** -0.5
    for j in range(k):
        for basis, row, vector in (Q, j, lambda j: A.T @ P[j]), (P, j + 1, lambda j: A @ Q[j]):
            v = vector(j)
            v -= basis[:row] @ v @ basis[:row]
            basis[row] = v / np.linalg.norm(v)


def svd_cases() -> Iterator[Case]:
    for X in SMALL, MEDIUM, TALL, WIDE, FORTRAN, FRAME, BYTES, SPARSE:
        ours = ta.LanczosSVD(13, random_state=0)
        peer = TruncatedSVD(13, algorithm="arpack") if sp.issparse(X) else PCA(13, random_state=0)
        yield case("LanczosSVD.fit", X, ours.fit, sklearn=peer.fit)
        if X is FORTRAN or X is WIDE:
            continue
        ours.fit(X), peer.fit(X)
        for rows in (X[:1], X[:33], X) if X is MEDIUM else (X,):
            n_bytes = getattr(rows, "nbytes", 0)
            yield case(
                "LanczosSVD.transform", rows, ours.transform, 0, n_bytes, sklearn=peer.transform
            )
        if X is MEDIUM:
            calls = ours.inverse_transform, peer.inverse_transform
            yield case(
                "LanczosSVD.inverse_transform", ours.transform(X), calls[0], sklearn=calls[1]
            )
    for A in SMALL, WIDE, SPARSE:
        arpack = partial(svds, k=13, tol=1e-9**0.5, rng=0)
        peers = {"ARPACK": arpack, "PROPACK": partial(arpack, solver="propack", maxiter=300)}
        yield case("lanczos_svd", A, partial(ta.lanczos_svd, k=13), **peers)
        yield case("bidiagonalize", A, partial(ta.bidiagonalize, k=25), NumPy=golub_kahan)


def extended(rows: object, points: np.ndarray, embedding: np.ndarray) -> np.ndarray:
    squares, ids = faiss.knn(as_float32(rows), points, 15)
    steps = np.exp(-squares / squares[:, 6:7])
    return np.einsum("nk,nkc->nc", steps / steps.sum(1)[:, None], embedding[ids])


def diffusion_cases() -> Iterator[Case]:
    for X in SMALL, FRAME, TALL[:30_011]:
        model, points = ta.DiffusionMap(9, random_state=0), as_float32(X)
        search = (
            diffusion.by_all_pairs if len(X) < 6000 else partial(diffusion.by_cells, n_probes=8)
        )

        def glued(X, search=search):
            return diffusion.glued(as_float32(X), search, 9)

        yield case("DiffusionMap.fit", X, model.fit, faiss=glued)
        peer = partial(extended, points=points, embedding=model.fit(X).embedding_)
        for rows in X[:1] * 1.01, X[:1024] * 1.01:
            yield case("DiffusionMap.transform", rows, model.transform, faiss=peer)


def map_cases() -> Iterator[Case]:
    for X, side in (SMALL, 7), (MEDIUM, 17), (TALL, 23), (FORTRAN, 11), (BYTES, 13):
        ours, flop = som.ours(side), 2 * X.size * side**2

        def fit(X, side=side):
            return som.peer(side).fit(as_float32(X))

        yield case("SelfOrganizingMap.fit", X, ours.fit, 11 * flop, fastersom=fit)
        nodes = np.float32(ours.fit(X).prototypes_)
        other = fastersom.SOM.from_weights(nodes, n_rows=side, n_cols=side)

        def theirs(method, other=other):
            return lambda some: getattr(other, method)(as_float32(some))

        def search(X, nodes=nodes):
            return faiss.knn(as_float32(X), nodes, 1)

        for rows in (X[:1], X[:33], X) if X is MEDIUM else (X,):
            peers = {"fastersom": theirs("predict"), "faiss": search}
            work = flop * len(rows) / len(X)
            yield case("SelfOrganizingMap.predict", rows, ours.predict, work, **peers)
        if X is MEDIUM or X is SMALL:
            for name in "quantization_error", "topographic_error":
                call = getattr(ours, name)
                yield case(f"SelfOrganizingMap.{name}", X, call, flop, fastersom=theirs(name))
        if X is MEDIUM:
            yield from minor_map_cases(ours, other, X)


def minor_map_cases(
    ours: ta.SelfOrganizingMap, other: fastersom.SOM, X: np.ndarray
) -> Iterator[Case]:
    nodes, places = np.float32(ours.prototypes_), ours.positions_
    flop, H = 2 * X.size * len(nodes), np.float32(np.exp(-cdist(places, places, "sqeuclidean")))

    def winners(X):
        return faiss.knn(X, nodes, 1)[1][:, 0]

    def imputed(X):
        is_known, filled = ~np.isnan(X), np.nan_to_num(X)
        best = (np.float32(is_known) @ (nodes**2).T - 2 * filled @ nodes.T).argmin(axis=1)
        return np.where(is_known, X, nodes[best])

    def epoch(X):
        won = winners(X)
        members = sp.csc_array((np.ones(len(X), "f"), won, np.arange(len(X) + 1)), (len(H), len(X)))
        moved = (
            H
            @ (members @ X)
            / (H @ np.float32(np.bincount(won, minlength=len(H))) + 1e-30)[:, None]
        )
        return faiss.knn(X, moved, 1)  # for the labels

    name = "SelfOrganizingMap"
    yield case(f"{name}.transform", X, ours.transform, flop, faiss=lambda X: places[winners(X)])
    yield case(f"{name}.hits", X, ours.hits, flop, faiss=lambda X: np.bincount(winners(X)))
    yield case(
        f"{name}.score_samples",
        X,
        ours.score_samples,
        flop,
        faiss=lambda X: -(faiss.knn(X, nodes, 1)[0] ** 0.5),
    )
    gappy = np.where(np.arange(X.size).reshape(X.shape) % 11, X, np.nan)
    yield case(f"{name}.impute", gappy, ours.impute, 2 * flop, NumPy=imputed)
    yield Case(f"{name}.umatrix", "17x17 of 203", ours.umatrix, {"fastersom": other.distance_map})
    for rows in X[:65], X[:2001]:
        yield case(f"{name}.partial_fit", rows, copy.deepcopy(ours).partial_fit, faiss=epoch)


def clustering_cases() -> Iterator[Case]:
    for X in SMALL, FRAME, TALL:
        model = ta.TwoLevelClustering(7, random_state=0)
        side = model.fit(X).som_.shape_[0]

        def glued(X, side=side):
            X = as_float32(X)
            nodes = np.reshape(som.peer(side).fit(X[:16_000]).weights_, (side**2, -1))
            winners = faiss.knn(X, nodes, 1)[1][:, 0]
            return fcluster(linkage(nodes, "average"), 7, "maxclust")[winners]

        def predict(X, model=model, nodes=np.float32(model.som_.prototypes_)):  # noqa: B008
            return model.node_labels_[faiss.knn(as_float32(X), nodes, 1)[1][:, 0]]

        def described(X, labels=model.labels_):
            frame = pd.DataFrame(X)
            excess = (frame.groupby(labels).mean() - frame.mean()) / frame.std()
            return np.argsort(-excess.to_numpy())[:, :5]

        yield case("TwoLevelClustering.fit", X, model.fit, fastersom=glued)
        yield case("TwoLevelClustering.predict", X, model.predict, faiss=predict)
        ours = partial(ta.describe_clusters, labels=model.labels_)
        yield case("describe_clusters", X, ours, pandas=described)

    def cut(tree=model.linkage_matrix_, leaves=model._leaf_of_node, winners=model.som_.labels_):
        return fcluster(tree, 13, "maxclust")[leaves][winners]

    yield Case("TwoLevelClustering.cut", label(X), partial(model.cut, 13), {"SciPy": cut})

    def distinctive(X, labels=np.arange(SPARSE.shape[0]) % 30):  # noqa: B008
        members = sp.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
        means = (members @ TfidfTransformer(sublinear_tf=True).fit_transform(X)).toarray()
        return np.argsort(means.mean(axis=0) - means)[:, :5]

    ours = partial(ta.describe_clusters, labels=np.arange(SPARSE.shape[0]) % 30)
    yield case("describe_clusters", SPARSE, ours, sklearn=distinctive)


def feature_cases() -> Iterator[Case]:
    for X in FRAME[:401].to_numpy(), MEDIUM, SPARSE:

        def features(X):
            scores = pipeline.reduced(X)
            learned = np.arange(min(len(scores), 16_000))
            return np.hstack(
                [scores, *(f(scores, learned) for f in (pipeline.diffused, pipeline.encoded))]
            )

        ours = ta.HybridFeatures(random_state=0).fit_transform
        yield case("HybridFeatures.fit_transform", X, ours, glued=features)

    model, pca = ta.HybridFeatures(random_state=0).fit(MEDIUM), PCA(50, random_state=0)
    scores, embedding = pca.fit_transform(MEDIUM), np.float32(model.diffusion_.embedding_)
    encode = network_peers.encoders(model.autoencoder_, False)["PyTorch float32"]

    def joined(X):
        own = pca.transform(X)
        blocks = own, normalize(extended(own, scores, embedding)), encode(own)
        return np.hstack([(block - 0.1) * 0.5 for block in blocks])  # as if centred and weighted

    for rows in MEDIUM[:1] * 1.01, MEDIUM[:1024] * 1.01:
        yield case("HybridFeatures.transform", rows, model.transform, glued=joined)


def recommender_cases() -> Iterator[Case]:
    model, X = ta.TagRecommender(random_state=0).fit(SPARSE), np.float32(1) * (SPARSE > 0)
    twin = partial(recommender.twin, like=model.autoencoder_)
    yield case("TagRecommender.fit", X, model.fit, PyTorch=twin)
    inner, known = model.autoencoder_, model._rows
    W, (b, c) = torch.tensor(inner.weights_[1]), map(torch.tensor, inner.biases_)
    by_tag = known.T.tocsr()

    def blended(X):
        """Neighbours' votes times the network's output, as ours are."""
        similar, ids = torch.from_numpy((X @ by_tag).toarray()).topk(120)
        starts = np.arange(0, ids.numel() + 1, 120)
        weights = sp.csr_array(
            (similar.ravel() ** 3.5, ids.ravel(), starts), (len(ids), by_tag.shape[1])
        )
        prior = torch.sigmoid(torch.relu(torch.from_numpy(X @ W.numpy()) + b) @ W.T + c)
        scores = torch.from_numpy((weights @ known).toarray()) * prior
        scores[X.nonzero()] = -1
        return scores.topk(10)

    for rows in X[:1], X[:33], X[:1024]:
        yield case("TagRecommender.recommend", rows, model.recommend, glued=blended)

    def named(X):
        return [[names[j] for j in row] for row in blended(X)[1].tolist()]

    def evaluated(X):
        shown, hidden = hide_tags(X, 0.5, np.random.default_rng(0))
        return ranking_quality(blended(shown)[1].numpy(), hidden)

    names = model.tag_names_ = [f"tag {j}" for j in range(X.shape[1])]
    yield case("TagRecommender.recommend_names", X[:33], model.recommend_names, glued=named)
    yield case("TagRecommender.evaluate", X[:1024], model.evaluate, glued=evaluated)


GROUPS = (
    algebra_cases,
    svd_cases,
    diffusion_cases,
    map_cases,
    clustering_cases,
    feature_cases,
    recommender_cases,
)
