import math

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from tensorae import flat_index, multi_dot, tensor_index, tensor_to_vec, vec_to_tensor

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=6).map(tuple)
PAPER = {"C": reference.vector_place, "F": reference.vector_place_first_fastest}


def test_a_small_tensor_in_both_orders():
    X = [[1, 2, 3], [4, 5, 6]]
    assert tensor_to_vec(X).tolist() == [1, 2, 3, 4, 5, 6]
    assert tensor_to_vec(X, "F").tolist() == [1, 4, 2, 5, 3, 6]
    assert (flat_index((1, 0), (2, 3)), flat_index((1, 0), (2, 3), "F")) == (3, 1)


@given(shapes, st.sampled_from("CF"), st.data())
def test_maps_follow_the_paper_and_invert_each_other(shape, order, data):
    X = np.arange(math.prod(shape)).reshape(shape)
    index = tuple(data.draw(st.integers(0, n - 1)) for n in shape)
    flat = flat_index(index, shape, order)
    assert flat + 1 == PAPER[order]([i + 1 for i in index], shape)
    assert tensor_index(flat, shape, order) == index
    for same in X, np.asfortranarray(X):
        assert tensor_to_vec(same, order)[flat] == X[index]
        assert np.array_equal(vec_to_tensor(tensor_to_vec(same, order), shape, order), X)


@given(shapes, st.sampled_from("CF"))
def test_arrays_of_indices(shape, order):
    flat = np.arange(math.prod(shape))
    assert np.array_equal(flat_index(tensor_index(flat, shape, order), shape, order), flat)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flat_index((2, 0), (2, 3)), "mode 0"),
        (lambda: flat_index((0, -1), (2, 3)), "mode 1"),
        (lambda: flat_index((0,), (2, 3)), "one entry per mode"),
        (lambda: flat_index((0.5, 0), (2, 3)), "integers"),
        (lambda: tensor_index(6, (2, 3)), "out of bounds"),
        (lambda: vec_to_tensor(np.ones(5), (2, 3)), "6 elements"),
        (lambda: vec_to_tensor(np.ones(6), (-1, 3)), "positive"),
        (lambda: tensor_to_vec(np.ones(6), "K"), "order"),
        (lambda: multi_dot(np.ones((4, 2, 3)), np.ones((3, 2))), r"shape \(2, 3\)"),
        (lambda: multi_dot(np.ones((4, 2)), np.ones(2), (3,)), "4 elements"),
        (lambda: multi_dot(np.ones((4, 2)), np.ones(2) * 1j), "real numbers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(shapes, shapes, st.integers(0, 5), st.sampled_from("CF"))
def test_multi_dot_agrees_with_einsum(shape, out_shape, n_samples, order):
    rng, modes = np.random.default_rng(0), "ijklmo"[: len(shape)]
    W = rng.normal(size=(math.prod(out_shape), *shape)).copy(order)
    X = rng.normal(size=(n_samples, *shape)).copy(order)
    want = np.einsum(f"a{modes},n{modes}->na", W, X)
    reference.assert_close(multi_dot(W, X), want, 1e-12)
    reference.assert_close(multi_dot(W, X, out_shape), want.reshape(n_samples, *out_shape), 1e-12)
    if n_samples:
        reference.assert_close(multi_dot(W, X[0], out_shape), want[0].reshape(out_shape), 1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_samples", [1, 2, 17, 32, 33])
def test_multi_dot_of_long_samples(variant, dtype, n_samples, rng):
    W, X = rng.random((41, 7, 101), dtype), rng.integers(9, size=(n_samples, 7, 101), dtype="u1")
    got = multi_dot(W, X)
    assert got.dtype == dtype
    reference.assert_close(got, np.einsum("aij,nij->na", W, 1.0 * X), 1e-5)


def test_index_maps_agree_with_numpy_on_large_arrays(rng):
    shape, flat = (2**20, 3, 2**40 + 1), rng.integers(3 * 2**60, size=(3, 9001))
    for order in "CF":
        index = tensor_index(flat, shape, order)
        assert np.array_equal(index, np.unravel_index(flat, shape, order))
        assert np.array_equal(flat_index(index, shape, order), flat)
    assert flat_index(([[0], [1]], [0, 2]), (2, 3)).tolist() == [[0, 2], [3, 5]]
    with pytest.raises(ValueError, match="too many elements"):
        flat_index((0, 0), (2**40, 2**40))


def test_multi_dot_of_small_integers_does_not_wrap():
    X = np.full((2, 300), 255, np.uint8)
    assert multi_dot(X, X).tolist() == [[300 * 255**2] * 2] * 2
    assert multi_dot(X.astype(np.float32), X).dtype == np.float32
