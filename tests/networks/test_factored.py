import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from scipy.ndimage import gaussian_filter

from tensorae import TensorAutoencoder


def by_einsum(X, factors):
    order = len(factors)
    operands = [x for k, U in enumerate(factors) for x in (U, [order + k + 1, k + 1])]
    return np.einsum(
        X, range(order + 1), *operands, [0, *range(order + 1, 2 * order + 1)], optimize=True
    )


@given(
    lengths=st.lists(st.tuples(st.integers(1, 19), st.integers(1, 9)), min_size=2, max_size=4),
    n_rows=st.sampled_from([1, 4]),
    tied=st.booleans(),
)
def test_layers_are_mode_products(lengths, n_rows, tied, variant, rng):
    shape, hidden = zip(*lengths, strict=True)
    X = rng.normal(size=(n_rows, *shape))
    model = TensorAutoencoder([hidden], weights="factored", activation="tanh", tied_weights=tied)
    model.set_params(precision="float64", n_epochs=1).fit(X)
    (up, down), (first, second) = model.weights_, model.biases_
    codes = np.tanh(by_einsum((X - model.offset_) / model.scale_, up) + first)
    assert_close(model.encode(X) + 1, codes + 1, 1e-10)
    rebuilt = (by_einsum(codes, down) + second) * model.scale_ + model.offset_
    assert_close(model.inverse_transform(codes), rebuilt, 1e-10)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"n_epochs": 0},
        {"activation": "tanh"},
        {"tied_weights": True},
        {"loss": "cross_entropy"},
    ],
    ids=str,
)
@pytest.mark.parametrize("hidden", [[(5, 4, 3)], [(9, 8, 3), (5, 4, 3)]], ids=["one", "two"])
def test_it_reconstructs_as_well_as_a_tucker_projection(arguments, hidden, rng):
    X = gaussian_filter(rng.normal(size=(300, 20, 16, 3)), (0, 1.5, 1.5, 0))
    centred = X - X[:200].mean(axis=0)
    bases = []
    for mode, rank in enumerate(hidden[-1], 1):
        unfolded = np.moveaxis(centred[:200], mode, 0).reshape(X.shape[mode], -1)
        bases.append(np.linalg.svd(unfolded, full_matrices=False)[0][:, :rank])
    tucker = np.mean((by_einsum(centred, [U @ U.T for U in bases]) - centred)[200:] ** 2)
    model = TensorAutoencoder(hidden, weights="factored", random_state=0, **arguments).fit(X[:200])
    assert model.reconstruction_error(X[200:]).mean() < 1.1 * tucker


def test_a_dense_model_that_cannot_fit_names_the_option():
    X = np.zeros((2, 192, 144, 3, 100), np.uint8)
    with pytest.raises(MemoryError, match="weights='factored'"):
        TensorAutoencoder([(48, 36, 3, 25)]).fit(X)


def test_hidden_shapes_need_every_mode(digits):
    with pytest.raises(ValueError, match="one length for each mode"):
        TensorAutoencoder([16], weights="factored").fit(digits[0])


def test_the_start_copes_with_a_long_mode_and_heeds_weights(rng):
    X = np.einsum("nrc,rl->nlc", rng.normal(size=(200, 3, 2)), rng.normal(size=(3, 20_000)))
    X[150:] = 1e30 * rng.normal(size=(50, 20_000, 2))
    model = TensorAutoencoder([(4, 2)], weights="factored", activation="linear", n_epochs=0)
    assert model.fit(X, sample_weight=np.arange(200) < 150).score(X[:150]) > -1e-6
