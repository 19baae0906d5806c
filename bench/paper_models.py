"""The models that the first paper compares, from this library's parts.

Each yields, for one to four hidden layers, its test predictions and its seconds of training.
"""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from paper_tasks import Split, Task
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline

from tensorae import TensorAutoencoder, TensorClassifier

Outcomes = Iterator[tuple[np.ndarray, float]]

DEPTHS = 1, 2, 3, 4
HIDDEN_SHAPES = {1: (64,), 2: (8, 8), 3: (4, 4, 4), 4: (4, 4, 2, 2)}  # by the samples' order
BATCH_SIZE, PRETRAINING_STEPS, TUNING_STEPS = 32, 1000, 2000
ITERATIONS, RATES = 200, 3.0 ** np.arange(-4, 3)  # of Algorithm 1
CROSS_ENTROPY = {"loss": "cross_entropy", "sigma": 0.0}
TENSOR_DISTANCE = {"sigma": 1.0, "euclidean_weight": 0.0}


def timed(fit: Callable, *arguments: np.ndarray) -> tuple[TensorClassifier, float]:
    start = time.process_time()
    return fit(*arguments), time.process_time() - start


def unit_range(split: Split) -> Split:
    """Each element's mean at 0.5, and 2.5 typical deviations to each side within [0, 1].

    On pixels divided by 255 the mean image swamps the gradient, and these networks learn nothing.
    """
    mean, variance = split[0].mean(axis=0), split[0].var(axis=0)
    spread = np.sqrt(variance[variance > 1e-10].mean())
    return tuple(np.clip(0.5 + (X - mean) / (5 * spread), 0, 1) for X in split)


def flat(split: Split) -> Split:
    return tuple(X.reshape(len(X), -1) for X in split)


def sigmoid_stack(X: np.ndarray, depth: int, seed: int, **settings: object) -> TensorAutoencoder:
    return TensorAutoencoder(
        [HIDDEN_SHAPES[X.ndim - 1]] * depth,
        activation="sigmoid",
        output_activation="sigmoid",
        scaling=None,
        weight_decay=1e-4,
        fine_tune=False,
        n_epochs=round(PRETRAINING_STEPS * BATCH_SIZE / len(X)),
        batch_size=BATCH_SIZE,
        random_state=seed,
        n_threads=1,
    ).set_params(**settings)


def tuned_stacks(
    X: np.ndarray, y: np.ndarray, deepest: int, seed: int, **settings: object
) -> Iterator[tuple[TensorClassifier, float]]:
    """A fine-tuned classifier of each depth, with its time.

    Pre-training is greedy, so one run serves every depth; each is charged for all of it.
    """
    stack, pretraining = timed(sigmoid_stack(X, deepest, seed, **settings).fit, X)
    for depth in range(1, deepest + 1):
        encoder = copy.copy(stack).set_params(solver="adam")
        encoder.hidden_shapes = encoder.hidden_shapes_ = stack.hidden_shapes_[:depth]
        n_epochs = round(TUNING_STEPS * BATCH_SIZE / len(X))
        plain = TensorClassifier(encoder, n_epochs=n_epochs, noise=0, dropout=0, label_smoothing=0)
        classifier, tuning = timed(plain.fit, X, y)
        yield classifier, pretraining + tuning


def stacked(split: Split, y: np.ndarray, deepest: int, seed: int, **settings: object) -> Outcomes:
    for classifier, seconds in tuned_stacks(split[0], y, deepest, seed, **settings):
        yield classifier.predict(split[1]), seconds


def sae(task: Task, seed: int) -> Outcomes:
    split = flat(unit_range(task.small))
    return stacked(split, task.labels[0], DEPTHS[-1], seed, **CROSS_ENTROPY)


def tdl_with_adam(task: Task, seed: int) -> Outcomes:
    return stacked(unit_range(task.small), task.labels[0], DEPTHS[-1], seed, **TENSOR_DISTANCE)


def tdl_as_printed(task: Task, seed: int) -> Outcomes:
    """The paper gives no rate. This takes the one with the lowest loss in a short trial."""
    split = unit_range(task.small)
    sample, settings = split[0][:128], {**TENSOR_DISTANCE, "solver": "gd"}

    def trial(rate: float) -> float:
        model = sigmoid_stack(sample, 1, seed, **settings, n_epochs=30, learning_rate=rate)
        return np.mean(model.fit(sample).loss_curve_[-5:])

    settings |= {"n_epochs": ITERATIONS, "learning_rate": min(RATES, key=trial)}
    return stacked(split, task.labels[0], DEPTHS[-1], seed, **settings)


def mdl(task: Task, seed: int) -> Outcomes:
    """A fine-tuned stack for each modality, then one shared layer on all their codes."""
    y, inputs = task.labels[0], [flat(unit_range(split)) for split in task.modalities]

    def shared_layer(codes: list[Split]) -> tuple[np.ndarray, float]:
        joined = tuple(map(np.hstack, zip(*codes, strict=True)))
        return next(stacked(joined, y, 1, seed, **CROSS_ENTROPY))

    yield shared_layer(inputs)
    towers = [tuned_stacks(X, y, DEPTHS[-1] - 1, seed, **CROSS_ENTROPY) for X, _ in inputs]
    for level in zip(*towers, strict=True):
        models, times = zip(*level, strict=True)
        codes = [tuple(map(m.transform, split)) for m, split in zip(models, inputs, strict=True)]
        predictions, seconds = shared_layer(codes)
        yield predictions, seconds + sum(times)


def linear(size: str, task: Task, seed: int) -> Outcomes:
    """Ridge regression on the flat input, with its penalty chosen by leaving one row out."""
    X, X_test = (A.astype(np.float64) for A in flat(getattr(task, size)))
    ridge = RidgeClassifierCV(X.var(axis=0).sum() * np.logspace(-3, 2, 11))
    model, seconds = timed(make_pipeline(VarianceThreshold(), ridge).fit, X, task.labels[0])
    yield model.predict(X_test), seconds


def defaults(task: Task, seed: int) -> Outcomes:
    classifier = TensorClassifier(random_state=seed, n_threads=1)
    model, seconds = timed(classifier.fit, task.full[0], task.labels[0])
    yield model.predict(task.full[1]), seconds


MODELS: dict[str, Callable[[Task, int], Outcomes]] = {
    "sae": sae,
    "mdl": mdl,
    "tdl": tdl_as_printed,
    "tdl-adam": tdl_with_adam,
    "linear-small": partial(linear, "small"),
    "linear": partial(linear, "full"),
    "defaults": defaults,
}
