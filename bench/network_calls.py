"""For calls.py: the auto-encoders, the classifier, and saving."""

import os
import pickle
from collections.abc import Iterator
from functools import partial

import network_peers
import numpy as np
import patch_peers
import torch
from autoencoder import peers_gain_from_bfloat16, training_flop
from call_inputs import (
    FORTRAN,
    IMAGES,
    MEDIUM,
    SMALL,
    SPARSE,
    Case,
    case,
)
from factored import smooth_bytes
from file_sets import scratch_folder
from scipy.special import softmax
from sklearn.kernel_ridge import KernelRidge

import tensorae as ta


def without_compiling(peers: dict) -> dict:
    """Compiling PyTorch for every case would take long; bench/autoencoder.py does it for some."""
    return {
        name.removesuffix(" float32"): peer for name, peer in peers.items() if "compile" not in name
    }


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
        peers = {
            k: p.fit
            for k, p in without_compiling(
                network_peers.trainers(recipe, peers_gain_from_bfloat16())
            ).items()
        }
        flop = training_flop(recipe, X.shape[0])
        fit = case("TensorAutoencoder.fit", X, model.fit, flop, **peers)
        fit.input += f", batch {batch_size}"
        yield fit
        if X is not MEDIUM and X is not IMAGES:
            continue
        peers, n_weights = (
            without_compiling(network_peers.encoders(model, peers_gain_from_bfloat16())),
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
        if X is MEDIUM:
            yield case("TensorAutoencoder.encode", X, model.encode, flop, **peers)
            yield case(
                "TensorAutoencoder.score_samples", X, model.score_samples, 2 * flop, PyTorch=errors
            )
        steps = network_peers.further_trainers(model)
        for rows in X[:batch_size], X[:1024]:
            yield case("TensorAutoencoder.partial_fit", rows, model.partial_fit, **steps)


def patch_cases() -> Iterator[Case]:
    for X, n_filters in (IMAGES, 150), (smooth_bytes(65, (9, 25, 19)), 70):
        model = ta.PatchAutoencoder(n_filters=n_filters, random_state=0).fit(X)
        yield case("PatchAutoencoder.fit", X, model.fit, PyTorch=partial(patch_peers.fit, model))
        encode = patch_peers.encoders(model, False)["PyTorch"]
        for rows in X[:1], X[:257]:
            flop = len(rows) * len(model._geometry.corners()) * model.filters_.size
            yield case("PatchAutoencoder.transform", rows, model.transform, flop, PyTorch=encode)
    yield case("PatchAutoencoder.encode", X, model.encode, flop, PyTorch=encode)
    peer = partial(patch_peers.fit, model, goes_on=True)
    yield case("PatchAutoencoder.partial_fit", X, model.partial_fit, PyTorch=peer)

    y, encoder = np.arange(len(IMAGES)) % 7, ta.PatchAutoencoder(n_filters=150).fit(IMAGES)
    ours = ta.TensorClassifier(encoder, mirror=False)
    encode, peer = patch_peers.encoders(encoder, False)["PyTorch"], KernelRidge(kernel="rbf")

    def fit(X):
        """With three ridges tried on held-out rows, where ours leaves out one at a time."""
        features, targets = encode(X), np.eye(7, dtype=np.float32)[y]
        for ridge in 0.005, 0.025, 0.1:
            peer.set_params(alpha=ridge).fit(features[:1200], targets[:1200]).predict(
                features[-300:]
            )
        return peer.fit(features, targets)

    yield case("TensorClassifier.fit", IMAGES, partial(ours.fit, y=y), glued=fit)
    ours.fit(IMAGES, y), fit(IMAGES)
    centres, halves = peer.X_fit_, np.square(peer.X_fit_).sum(axis=1) / 2

    def scores(X):
        """KernelRidge.predict would check all its rows, and measure them, at each call."""
        features = encode(X)
        exponents = features @ centres.T - halves - np.square(features).sum(axis=1)[:, None] / 2
        return np.exp(exponents / centres.shape[1]) @ peer.dual_coef_

    for rows in IMAGES[:1], IMAGES[:1024]:
        yield case(
            "TensorClassifier.predict", rows, ours.predict, glued=lambda X: scores(X).argmax(axis=1)
        )
    rows = IMAGES[:65]
    yield case(
        "TensorClassifier.predict_proba",
        rows,
        ours.predict_proba,
        glued=lambda X: softmax(scores(X), axis=1),
    )
    yield case(
        "TensorClassifier.transform",
        rows,
        ours.transform,
        PyTorch=lambda X: (encode(X) - 0.1) * 0.5,
    )


def file_cases() -> Iterator[Case]:
    """Pickle checks nothing. Its file, like ours, replaces the old one once it is on the disk."""
    model, folder = ta.TensorAutoencoder([1001], n_epochs=0).fit(IMAGES), scratch_folder()
    ours, theirs = folder / "model.tae", folder / "model.pickle"
    save = partial(ta.save, model, ours)

    def dump():
        with (draft := folder / "draft").open("wb") as file:
            pickle.dump(model, file, protocol=5)
            file.flush()
            os.fsync(file)
        draft.replace(theirs)

    save(), dump()
    yield Case("save", "12 MB", save, {"pickle": dump})
    yield Case(
        "load",
        "12 MB",
        partial(ta.load, ours),
        {"pickle": lambda: pickle.loads(theirs.read_bytes())},
    )


GROUPS = network_cases, patch_cases, file_cases
