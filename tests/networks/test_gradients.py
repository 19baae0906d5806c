"""The kernels' losses, gradients and updates, against the equations and finite differences."""

from functools import reduce

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from reference import assert_close

from tensorae import PatchAutoencoder, TensorAutoencoder, TensorMetric
from tensorae._input import as_rows
from tensorae.networks._examples import Examples
from tensorae.networks._factored import FactoredLayer
from tensorae.networks._layers import DenseLayer, Parameters
from tensorae.networks._trainer import Objective, Regularisers

pytestmark = pytest.mark.usefixtures("variant")

PAPER = {
    "activation": "sigmoid",
    "output_activation": "sigmoid",
    "sigma": 1.0,
    "euclidean_weight": 0,
    "scaling": None,
    "solver": "gd",
}
MODELS = [
    *({"activation": f} for f in ("relu", "sigmoid", "tanh", "linear")),
    *({"activation": f, "contraction": 0.3, "sparsity": 0.2} for f in ("relu", "sigmoid", "tanh")),
    {"activation": "linear", "contraction": 0.3, "tied_weights": True},
    {"activation": "sigmoid", "sparsity": 0.5, "sparsity_target": 0.1},
    {"activation": "sigmoid", "loss": "cross_entropy"},
    {"activation": "tanh", "loss": "cross_entropy", "tied_weights": True, "weight_decay": 0.1},
    {"weight_decay": 0.1, "sigma": 0.8},
    PAPER,
]


def new_trainer(
    X,
    level=None,
    weights=None,
    labels=None,
    shapes=((3, 7), 5),
    batch_size="auto",
    kind="dense",
    **arguments,
):
    """A trainer for an untrained model with random biases."""
    arguments = {"solver": "gd", "precision": "float64", "random_state": 0, **arguments}
    model = TensorAutoencoder(
        list(shapes), n_epochs=0, batch_size=batch_size, weights=kind, **arguments
    ).fit(X)
    rng, objective = np.random.default_rng(1), model._objective(level)
    if labels is not None:
        encoders, dtype = objective.layers[: len(shapes)], objective.layers[0].dtype
        head = DenseLayer(Parameters(5, 19, dtype), Parameters(1, 19, dtype), "linear")
        head.matrix[...] = rng.normal(size=(5, 19))
        dropout = [Regularisers(masking=model.noise)] * 3
        objective = Objective(
            [*encoders, head], dropout, "softmax", TensorMetric(19, 0), smoothing=0.1
        )
    for layer in objective.frozen + objective.layers:
        layer.bias.values[...] = 0.3 * rng.normal(size=layer.n_outputs)
    examples = Examples(as_rows(X), weights, labels)
    return model._solver().trainer(model._stack, objective, examples, seed=5)


def full_matrix(layer):
    if not isinstance(layer, FactoredLayer):
        return layer.matrix
    matrix = reduce(np.kron, layer.factors)
    return matrix.T if layer.expands else matrix


def literal_loss(trainer, X):
    objective, examples = trainer.objective, trainer.examples
    offset, factor = trainer.stack.scaling.offset_and_factor
    x = ((X.toarray() if sp.issparse(X) else X.reshape(len(X), -1)) - offset) * factor
    frozen, layers = (
        [(full_matrix(layer), layer.bias.values[0], layer.activation) for layer in part]
        for part in (objective.frozen, objective.layers)
    )
    G = reference.metric_matrix_by_mode(objective.metric.shape, objective.metric.sigmas)
    decay = sum((layer.matrix**2).sum() for layer in objective.layers if not layer.transposed)
    return objective.weight_decay / 2 * decay + reference.objective(
        reference.forward(x, frozen)[1],
        layers,
        loss=objective.loss,
        G=G + objective.euclidean_weight * np.eye(len(G)),
        labels=examples.labels,
        weights=np.ones(len(x)) if examples.weights is None else examples.weights,
        smoothing=objective.smoothing,
        penalties=[(r.sparsity, r.sparsity_target, r.contraction) for r in objective.regularisers],
    )


def gradients(trainer):
    """The loss and its gradients, under the same noise at every call."""
    trainer.n_steps = 0
    loss = trainer.find_gradient(trainer.examples.counted())
    return loss, [parameters.plane(1).copy() for parameters in trainer.parameters]


def check_finite_differences(trainer, loss_now):
    rng = np.random.default_rng(2)
    for parameters, gradient in zip(trainer.parameters, gradients(trainer)[1], strict=True):
        start = parameters.values.copy()
        for direction in rng.normal(size=(2, *start.shape)):
            losses = []
            for step in 1e-6, -1e-6:
                parameters.values[...] = start + step * direction
                losses.append(loss_now())
            slope = (losses[0] - losses[1]) / 2e-6
            rounding = 1e-15 * losses[0] / 1e-6
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=rounding)
        parameters.values[...] = start


def samples(rng, kind):
    if kind == "sparse":
        return sp.random_array((23, 70), density=0.07, rng=rng, format="csr")
    return rng.random((23, 5, 7, 2))


@pytest.mark.parametrize("arguments", MODELS, ids=str)
@pytest.mark.parametrize("level", [0, 1, None])
@pytest.mark.parametrize("kind", ["tensor", "sparse"])
def test_autoencoder_loss_and_gradient(arguments, level, kind, rng):
    X = samples(rng, kind)
    # The Kullback-Leibler term is defined on a batch; all others add up over batches.
    batch_size = 128 if "sparsity_target" in arguments else 9
    trainer = new_trainer(X, level, rng.random(23), batch_size=batch_size, **arguments)
    assert gradients(trainer)[0] == pytest.approx(literal_loss(trainer, X), rel=1e-12)
    check_finite_differences(trainer, lambda: literal_loss(trainer, X))


@pytest.mark.parametrize("arguments", [m for m in MODELS if "contraction" not in m], ids=str)
@pytest.mark.parametrize("level", [0, 1, None])
def test_factored_loss_and_gradient(arguments, level, rng):
    X, batch_size = samples(rng, "tensor"), 128 if "sparsity_target" in arguments else 11
    trainer = new_trainer(
        X, level, rng.random(23), None, [(3, 9, 2), (2, 3, 1)], batch_size, "factored", **arguments
    )
    assert gradients(trainer)[0] == pytest.approx(literal_loss(trainer, X), rel=1e-12)
    check_finite_differences(trainer, lambda: literal_loss(trainer, X))


def test_the_gradient_of_a_patch_model(rng):
    model = PatchAutoencoder(3, 10, precision="float64", solver="gd", n_epochs=0)
    model.fit(X := rng.random((4, 6, 7, 2)))
    patches, inner = model._whitened(model._draw(as_rows(X))), model.autoencoder_
    trainer = inner._solver().trainer(
        inner._stack, inner._objective(), Examples(as_rows(patches)), 0
    )
    check_finite_differences(trainer, lambda: literal_loss(trainer, patches))


@pytest.mark.parametrize("kind", ["tensor", "sparse"])
def test_classifier_loss_and_gradient(kind, rng):
    X = samples(rng, kind)
    trainer = new_trainer(X, weights=rng.random(23), labels=rng.integers(19, size=23))
    assert gradients(trainer)[0] == pytest.approx(literal_loss(trainer, X), rel=1e-12)
    check_finite_differences(trainer, lambda: literal_loss(trainer, X))


@pytest.mark.parametrize("kind", ["tensor", "sparse"])
@pytest.mark.parametrize(
    "arguments",
    [{"level": 0}, {"level": 1}, {"noise_kind": "gaussian"}, {"labels": np.arange(23) % 19}],
    ids=["input", "codes", "gaussian", "dropout"],
)
def test_gradient_under_noise(kind, arguments, rng):
    X = samples(rng, kind)
    trainer = new_trainer(X, noise=0.3, activation="tanh", **arguments)
    assert gradients(trainer)[0] != pytest.approx(literal_loss(trainer, X), rel=1e-4)
    check_finite_differences(trainer, lambda: gradients(trainer)[0])


@pytest.mark.parametrize(("kind", "variance"), [("masking", 0.3 / 0.7), ("gaussian", 0.09)])
def test_noise_has_its_stated_size(kind, variance):
    """Through identity layers, the loss is half the noise's squared length."""
    X = np.ones((4000, 37))
    trainer = new_trainer(
        X, shapes=[37], activation="linear", scaling=None, noise=0.3, noise_kind=kind
    )
    for layer in trainer.objective.layers:
        layer.matrix[...], layer.bias.values[...] = np.eye(37), 0
    loss, (_, _, _, mean_error) = gradients(trainer)
    assert loss == pytest.approx(37 * variance / 2, rel=0.02)
    assert np.abs(mean_error).max() < 4 * np.sqrt(variance / 4000)


@pytest.mark.parametrize(("n_rows", "n_columns", "n_codes"), [(301, 531, 277), (7, 1, 300)])
@pytest.mark.parametrize("tied", [False, True])
def test_products_of_many_blocks_in_every_precision(n_rows, n_columns, n_codes, tied, rng):
    X = rng.normal(size=(n_rows, n_columns))
    arguments = {"shapes": [n_codes], "activation": "tanh", "batch_size": 512, "tied_weights": tied}
    exact = new_trainer(X, **arguments)
    layers = [
        (layer.matrix, layer.bias.values, layer.activation) for layer in exact.objective.layers
    ]
    x = (X - X.mean(0)) * exact.stack.scaling.offset_and_factor[1]
    (z, y), _ = reference.forward(x, layers)
    top = (y - x) / n_rows
    below = top @ layers[1][0].T / np.cosh(z) ** 2
    matrices = [x.T @ below + top.T @ np.tanh(z)] if tied else [x.T @ below, np.tanh(z).T @ top]
    wanted = [*matrices, below.sum(0, keepdims=True), top.sum(0, keepdims=True)]
    for precision, tolerance in (
        ("float64", 1e-12),
        ("float32", 2e-5),
        ("int16", 2e-3),
        ("bfloat16", 3e-2),
    ):
        got = gradients(new_trainer(X, precision=precision, **arguments))[1]
        for gradient, want in zip(got, wanted, strict=True):
            assert_close(gradient, want, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-11), ("float32", 1e-4)])
@pytest.mark.parametrize("kind", ["tensor", "sparse"])
def test_fused_adam_is_adam(precision, tolerance, kind, rng):
    X = samples(rng, kind)
    arguments = {"activation": "tanh", "weight_decay": 0.01, "learning_rate": 0.01}
    fused = new_trainer(X, solver="adam", precision=precision, **arguments)
    plain = new_trainer(X, **arguments)
    moments = [[0, 0] for _ in plain.parameters]
    for t in range(1, 6):
        fused.adam_epoch(np.arange(23), np.ones(1))
        for parameters, g, m in zip(plain.parameters, gradients(plain)[1], moments, strict=True):
            m[:] = 0.9 * m[0] + 0.1 * g, 0.999 * m[1] + 0.001 * g**2
            step = m[0] / (1 - 0.9**t) / np.sqrt(m[1] / (1 - 0.999**t) + 1e-16)
            parameters.values[...] -= 0.01 * step
    for got, want in zip(fused.parameters, plain.parameters, strict=True):
        assert_close(got.values, want.values, tolerance)


@pytest.mark.parametrize(
    ("shape", "hidden"), [((11,), (3,)), ((5, 3), (2, 2)), ((3, 4, 3), (3, 1, 7))]
)
@pytest.mark.parametrize("stops_at", [None, 3])
def test_gd_is_algorithm_1(shape, hidden, stops_at, rng):
    X = rng.random((13, *shape))
    model = TensorAutoencoder(
        [hidden], **PAPER, learning_rate=0.7, weight_decay=0.01, batch_size=5, precision="float64"
    ).set_params(random_state=0, n_epochs=0)
    model.fit(X)
    start = [model.weights_[0], model.biases_[0], model.weights_[1], model.biases_[1]]
    threshold = 0.0
    if stops_at:
        threshold = reference.algorithm_1(X, *start, 1.0, 0.7, 0.01, 6)[1][stops_at] * (1 + 1e-9)
    want, costs = reference.algorithm_1(X, *start, 1.0, 0.7, 0.01, 6, threshold)

    model.set_params(n_epochs=6, threshold=threshold).fit(X)
    assert len(costs) == (stops_at or 5) + 1
    assert_close(model.loss_curve_, costs, 1e-10)
    got = [model.weights_[0], model.biases_[0], model.weights_[1], model.biases_[1]]
    for array, wanted in zip(got, want, strict=True):
        assert_close(array, wanted, 1e-10)
