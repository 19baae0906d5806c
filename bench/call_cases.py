"""The calls that calls.py times, on generated inputs of odd shapes that nothing was tuned to."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import algebra
import datasets
import diffusion
import faiss
import fastersom
import network_peers
import numpy as np
import pandas as pd
import patch_peers
import pipeline
import recommender
import scipy.sparse as sp
import som
import torch
from autoencoder import training_flop
from factored import smooth_bytes
from file_sets import scratch_folder
from harness import Call
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.linalg import svds
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.kernel_ridge import KernelRidge

import tensorae as ta


@dataclass
class Case:
    call: str
    input: str
    ours: Call
    peers: dict[str, Call]
    flop: float = 0  # or bytes moved, whichever bounds the job; neither for a mixed one
    n_bytes: float = 0


def label(X: object) -> str:
    kind = "sparse" if sp.issparse(X) else "DataFrame" if isinstance(X, pd.DataFrame) else X.dtype
    order = ", F" * (isinstance(X, np.ndarray) and not X.flags.c_contiguous)
    return f"{'x'.join(map(str, X.shape))} {kind}{order}"


def case(call: str, X: object, ours: Call, flop: float = 0, n_bytes: float = 0, **peers) -> Case:
    calls = {name: partial(peer, X) for name, peer in peers.items()}
    return Case(call, label(X), partial(ours, X), calls, flop, n_bytes)


def as_float32(X: object) -> np.ndarray:
    return np.ascontiguousarray(X, np.float32).reshape(len(X), -1)


table = datasets.clustered_table
SMALL, MEDIUM, TALL = np.float64(table(211, 37)), table(9001, 203), table(150_001, 23)
WIDE, FORTRAN = np.float64(table(307, 4001)), np.asfortranarray(MEDIUM, np.float64)
FRAME = pd.DataFrame(np.float64(table(5003, 61))).add_prefix("c")
IMAGES, SPARSE = smooth_bytes(2049, (21, 23, 3)), datasets.topic_counts(20_011, 1503, 40)
BYTES = IMAGES.reshape(len(IMAGES), -1)


def flat(X: np.ndarray) -> np.ndarray:
    return X.reshape(len(X), -1)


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

        def embed(X):
            for n in X.shape[1:]:
                band = np.exp(-(np.subtract.outer(range(n), range(n)) ** 2) / 2)
                X = np.tensordot(X, np.linalg.cholesky(band).astype(X.dtype), (1, 0))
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


def diffusion_cases() -> Iterator[Case]:
    for X in SMALL, FRAME, TALL[:30_011]:
        model, points = ta.DiffusionMap(9, random_state=0), as_float32(X)
        search = (
            diffusion.by_all_pairs if len(X) < 6000 else partial(diffusion.by_cells, n_probes=8)
        )

        def glued(X, search=search):
            return diffusion.glued(as_float32(X), search, 9)

        def extended(rows, model=model, points=points):
            squares, ids = faiss.knn(as_float32(rows), points, 15)
            steps = np.exp(-squares / squares[:, 6:7])
            return np.einsum("nk,nkc->nc", steps / steps.sum(1)[:, None], model.embedding_[ids])

        yield case("DiffusionMap.fit", X, model.fit, faiss=glued)
        model.fit(X)
        for rows in X[:1] * 1.01, X[:1024] * 1.01:
            yield case("DiffusionMap.transform", rows, model.transform, faiss=extended)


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
    for X in FRAME[:401].to_numpy(), MEDIUM, SPARSE:

        def features(X):
            scores = pipeline.reduced(X)
            learned = np.arange(min(len(scores), 16_000))
            return np.hstack(
                [scores, *(f(scores, learned) for f in (pipeline.diffused, pipeline.encoded))]
            )

        ours = ta.HybridFeatures(random_state=0).fit_transform
        yield case("HybridFeatures.fit_transform", X, ours, glued=features)

    def distinctive(X, labels=np.arange(SPARSE.shape[0]) % 30):  # noqa: B008
        members = sp.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
        means = (members @ TfidfTransformer(sublinear_tf=True).fit_transform(X)).toarray()
        return np.argsort(means.mean(axis=0) - means)[:, :5]

    ours = partial(ta.describe_clusters, labels=np.arange(SPARSE.shape[0]) % 30)
    yield case("describe_clusters", SPARSE, ours, sklearn=distinctive)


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


def _eager_and_jax(peers: dict) -> dict:
    """Compiling PyTorch for every case would take long; bench/autoencoder.py does it for some."""
    return {name.split()[0]: peer for name, peer in peers.items() if "compile" not in name}


def network_cases() -> Iterator[Case]:
    for X, widths, batch_size, n_epochs in (
        (SMALL, [19], 1, 3),
        (SMALL, [19, 7], 16, 30),
        (MEDIUM, [67], 16, 1),
        (FORTRAN, [301, 33], 1024, 3),
        (IMAGES, [333], 100, 2),
        (SPARSE, [97], 256, 1),
    ):
        model = ta.TensorAutoencoder(widths, n_epochs=n_epochs, batch_size=batch_size).fit(X)
        recipe = network_peers.Recipe.of(model)
        peers = {k: p.fit for k, p in _eager_and_jax(network_peers.trainers(recipe, False)).items()}
        flop = training_flop(recipe, X.shape[0])
        fit = case("TensorAutoencoder.fit", X, model.fit, flop, **peers)
        fit.input += f", batch {batch_size}"
        yield fit
        if X is not MEDIUM and X is not IMAGES:
            continue
        peers, n_weights = (
            _eager_and_jax(network_peers.encoders(model, False)),
            model.weights_[0].size,
        )
        for rows in X[:1], X[:33], X[:1024]:
            yield case(
                "TensorAutoencoder.transform",
                rows,
                model.transform,
                2 * n_weights * len(rows),
                **peers,
            )
        W, b = torch.tensor(model.weights_[1]), torch.tensor(model.biases_[1]).ravel()
        offset, scale = (torch.tensor(np.float32(a)).ravel() for a in (model.offset_, model.scale_))

        def decode(codes, W=W, b=b, offset=offset, scale=scale):
            return torch.addcmul(offset, torch.addmm(b, torch.from_numpy(codes), W.T), scale)

        def errors(X, encode=peers["PyTorch"], decode=decode):
            return decode(encode(X)).sub_(torch.from_numpy(X).flatten(1)).square_().mean(1)

        flop, codes = 2 * n_weights * len(X), model.transform(X)
        yield case(
            "TensorAutoencoder.inverse_transform",
            codes,
            model.inverse_transform,
            flop,
            PyTorch=decode,
        )
        yield case(
            "TensorAutoencoder.reconstruction_error",
            X,
            model.reconstruction_error,
            2 * flop,
            PyTorch=errors,
        )


def patch_cases() -> Iterator[Case]:
    for X, n_filters in (IMAGES, 150), (smooth_bytes(65, (9, 25, 19)), 70):
        model = ta.PatchAutoencoder(n_filters=n_filters, random_state=0).fit(X)
        yield case("PatchAutoencoder.fit", X, model.fit, PyTorch=partial(patch_peers.fit, model))
        encode = patch_peers.encoders(model, False)["PyTorch"]
        for rows in X[:1], X[:257]:
            flop = len(rows) * len(model._geometry.corners()) * model.filters_.size
            yield case("PatchAutoencoder.transform", rows, model.transform, flop, PyTorch=encode)

    y, encoder = np.arange(len(IMAGES)) % 7, ta.PatchAutoencoder(n_filters=150).fit(IMAGES)
    ours = ta.TensorClassifier(encoder, mirror=False)
    encode, peer = patch_peers.encoders(encoder, False)["PyTorch"], KernelRidge(kernel="rbf")

    def fit(X):
        """With three ridges tried on held-out rows, as ours tries them."""
        features, targets = encode(X), np.eye(7, dtype=np.float32)[y]
        for ridge in 0.005, 0.025, 0.1:
            peer.set_params(alpha=ridge).fit(features[:1200], targets[:1200]).predict(
                features[-300:]
            )
        return peer.fit(features, targets)

    yield case("TensorClassifier.fit", IMAGES, partial(ours.fit, y=y), glued=fit)
    ours.fit(IMAGES, y), fit(IMAGES)
    for rows in IMAGES[:1], IMAGES[:1024]:
        yield case(
            "TensorClassifier.predict", rows, ours.predict, glued=lambda X: peer.predict(encode(X))
        )


def file_cases() -> Iterator[Case]:
    """Pickle neither checks nor flushes anything."""
    model, folder = ta.TensorAutoencoder([1001], n_epochs=0).fit(IMAGES), scratch_folder()
    ours, theirs = folder / "model.tae", folder / "model.pickle"
    save, dump = partial(ta.save, model, ours), lambda: theirs.write_bytes(pickle.dumps(model))
    save(), dump()
    yield Case("save", "12 MB", save, {"pickle": dump})
    yield Case(
        "load",
        "12 MB",
        partial(ta.load, ours),
        {"pickle": lambda: pickle.loads(theirs.read_bytes())},
    )


def cases() -> Iterator[Case]:
    for group in (
        algebra_cases,
        svd_cases,
        diffusion_cases,
        map_cases,
        clustering_cases,
        recommender_cases,
        network_cases,
        patch_cases,
        file_cases,
    ):
        yield from group()
