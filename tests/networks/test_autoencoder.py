import pickle
import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from reference import assert_close
from sklearn.decomposition import PCA

from tensorae import TensorAutoencoder, multi_dot


def net(*shapes, **arguments):
    return TensorAutoencoder(list(shapes) or None, **{"random_state": 0, **arguments})


def share_left(model, X):
    return model.reconstruction_error(X).mean() / X.var(axis=0).mean()


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "linear"])
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("float64", 1e-12), ("float32", 1e-5), ("auto", 2e-3), ("int16", 2e-3), ("bfloat16", 3e-2)],
)
def test_outputs_follow_from_the_published_weights(variant, activation, precision, tolerance, rng):
    X = 7 + 3 * rng.normal(size=(211, 9, 31))
    model = net((67, 5), (3, 7), activation=activation, precision=precision, n_epochs=1).fit(X)
    f, a, outputs = reference.FUNCTIONS[activation], (X - model.offset_) / model.scale_, []
    for i, (W, b) in enumerate(zip(model.weights_, model.biases_, strict=True)):
        a = multi_dot(W, a, b.shape) + b
        outputs.append(a := f(a) if i < 3 else a)
    rebuilt = outputs[3] * model.scale_ + model.offset_
    assert_close(model.encode(X), outputs[1], tolerance)
    assert_close(model.transform(X), outputs[1].reshape(211, 21), tolerance)
    assert_close(model.inverse_transform(outputs[1]), rebuilt, tolerance)
    assert_close(model.reconstruction_error(X), ((rebuilt - X) ** 2).mean(axis=(1, 2)), tolerance)
    scaled_errors = (((rebuilt - X) / model.scale_) ** 2).mean(axis=(1, 2))
    assert_close(model.score_samples(X), -scaled_errors, tolerance)


@pytest.mark.parametrize("precision", ["float64", "float32", "int16", "bfloat16"])
def test_bits_depend_on_neither_threads_nor_other_rows(variant, precision, rng):
    X = rng.normal(size=(301, 19, 17))
    arguments = {"precision": precision, "n_epochs": 1, "noise": 0.2}
    model = net(290, 33, n_threads=1, **arguments).fit(X)
    codes = model.transform(X)
    for n_threads in 2, 7:
        assert_close(net(290, 33, n_threads=n_threads, **arguments).fit_transform(X), codes, 0)
    for rows in slice(1), slice(1, 2), slice(5, 12), slice(100, 140):
        assert_close(model.set_params(n_threads=2).transform(X[rows]), codes[rows], 0)


def test_fixed_point_cannot_overflow(variant):
    """Rows parallel to a unit's weights give the largest sums there are."""
    model = net(50, precision="int16", scaling=None, activation="linear", n_epochs=0)
    W = model.fit(np.eye(512)).weights_[0].astype(float)
    for scale in 1e-12, 1, -1e9:
        assert_close(model.transform(scale * W), scale * W @ W.T, 1e-3)


def test_a_linear_model_finds_the_principal_subspace(digits):
    X = digits[0].reshape(-1, 64)
    pca = PCA(8).fit(X)
    best = ((pca.inverse_transform(pca.transform(X)) - X) ** 2).mean()
    error = net(8, activation="linear", scaling="shared").fit(X).reconstruction_error(X).mean()
    assert best * 0.999 < error < best * 1.03


def test_stacking_then_fine_tuning_beats_stacking_alone(digits):
    X, held_out = digits[0][:1400], digits[0][1400:]
    tuned, greedy = (net(48, 6, n_epochs=60, fine_tune=flag).fit(X) for flag in (True, False))
    assert [stage.name for stage in tuned.history_] == ["layer 1", "layer 2", "fine-tuning"]
    assert len(tuned.loss_curve_) == 180
    assert share_left(tuned, held_out) < 0.95 * share_left(greedy, held_out)
    assert_close(greedy.weights_[0], net(48, n_epochs=60).fit(X).weights_[0], 0)


def test_codes_deep_in_a_stack_stay_alive(rng):
    X = rng.normal(size=(5000, 50))
    assert (net(128, 32, n_epochs=10).fit_transform(X).max(axis=0) == 0).sum() <= 1


def test_default_distance_keeps_pixel_error(digits):
    X, held_out = digits[0][:1400], digits[0][1400:]
    assert share_left(net().fit(X), held_out) < 1.25 * share_left(net(sigma=0).fit(X), held_out)


def test_auto_precision_turns_exact_on_nearly_exact_data(rng):
    X = rng.normal(size=(3000, 4)) @ rng.normal(size=(4, 64)) + 2e-4 * rng.normal(size=(3000, 64))
    auto, exact = (
        net(48, activation="linear", n_epochs=150, precision=p).fit(X[:2500])
        for p in ("auto", "float32")
    )
    assert auto.precision_ == "float32"
    assert share_left(exact, X[2500:]) < 1e-7
    assert share_left(auto, X[2500:]) < 1.02 * share_left(exact, X[2500:])


@pytest.mark.parametrize(("scale", "offset"), [(1e-100, 0), (1e100, 0), (1, 1e9), (1e-3, -500)])
@pytest.mark.parametrize("loss", ["squared", "cross_entropy"])
def test_units_do_not_matter(scale, offset, loss, rng):
    X = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 12)) * scale + offset
    model = net(8, loss=loss).fit(X)
    assert share_left(model, X) < 0.02
    assert ((model.inverse_transform(model.transform(X)) - X) ** 2).mean() < 0.02 * X.var(0).mean()


def test_a_column_in_small_units_is_learned_too(rng):
    X = rng.normal(size=(500, 2)) @ rng.normal(size=(2, 6)) * np.logspace(-4, 6, 6)
    model = net(6).fit(X)
    assert (
        ((model.inverse_transform(model.transform(X)) - X) ** 2).mean(0) < 0.02 * X.var(0)
    ).all()


@pytest.mark.parametrize("X", [np.zeros((9, 4)), np.full((1, 3, 3), 1e6 / 3), np.eye(2)[:, :1]])
def test_degenerate_data(X):
    model = net().fit(X)
    assert model.reconstruction_error(X).max() < 0.3


@pytest.mark.parametrize("density", [0.03, 0.5])
@pytest.mark.parametrize("arguments", [{}, {"noise": 0.3, "tied_weights": True}])
def test_sparse_and_dense_storage_give_one_model(variant, density, arguments, rng):
    X = sp.random_array((300, 90), density=density, rng=rng, format="csr")
    sparse, dense = (
        net(21, 7, n_epochs=3, precision="float64", **arguments).fit(table)
        for table in (X, X.toarray())
    )
    assert_close(sparse.transform(X), dense.transform(X.toarray()), 1e-7)
    assert_close(sparse.reconstruction_error(X), sparse.reconstruction_error(X.toarray()), 1e-12)


def test_rows_without_weight_have_no_say(digits):
    X, weights = digits[0][:600].copy(), np.arange(600) < 400
    X[400:] = 1e6
    want = net(n_epochs=3).fit(X[:400]).transform(X[:400])
    assert_close(net(n_epochs=3).fit(X, sample_weight=weights).transform(X[:400]), want, 1e-4)


def test_weights_move_the_error(digits):
    X, y = digits
    plain, weighted = (net(4).fit(X, sample_weight=w) for w in (None, 1 + 30 * (y == 8)))
    assert share_left(weighted, X[y == 8]) < 0.8 * share_left(plain, X[y == 8])


def test_penalties_do_what_they_say(digits):
    X = digits[0]
    plain = net(40, n_epochs=30).fit(X)
    assert (net(40, n_epochs=30, sparsity=1.0).fit_transform(X) > 0).mean() < 0.6 * (
        plain.transform(X) > 0
    ).mean()
    codes = net(40, activation="sigmoid", sparsity=40, sparsity_target=0.1).fit_transform(X)
    assert codes.mean() == pytest.approx(0.1, abs=0.02)
    for penalty in {"contraction": 1.0}, {"weight_decay": 1.0}:
        shrunk = net(40, n_epochs=30, **penalty).fit(X)
        assert np.linalg.norm(shrunk.weights_[0]) < 0.8 * np.linalg.norm(plain.weights_[0])
    tied = net(40, 9, n_epochs=2, tied_weights=True).fit(X)
    assert_close(tied.weights_[0].reshape(40, 64), tied.weights_[3].T, 0)


def test_denoising_undoes_noise(digits, rng):
    X, noisy = digits[0], digits[0] + 4 * rng.normal(size=digits[0].shape)
    errors = [
        ((model.inverse_transform(model.transform(noisy)) - X) ** 2).mean()
        for model in (net(100).fit(X), net(100, noise=0.9, noise_kind="gaussian").fit(X))
    ]
    assert errors[1] < 0.6 * errors[0]


def test_outliers_score_lowest(digits, rng):
    X = digits[0]
    scores = net().fit(X).score_samples(np.concatenate([X[:200], 16 * rng.random((5, 8, 8))]))
    assert set(np.argsort(scores)[:5]) == set(range(200, 205))


def test_only_auto_stops_early(rng):
    X = rng.normal(size=(2000, 20))
    stage = net(2).fit(X).history_[0]
    longer = net(2, patience=20).fit(X).history_[0]
    assert 16 <= len(stage.validation_losses) < len(longer.validation_losses)
    assert len(stage.losses) < len(longer.losses)
    assert len(net(2, n_epochs=150).fit(X).loss_curve_) == 150


@pytest.mark.parametrize("solver", ["adam", "gd"])
def test_partial_fit_learns_and_survives_pickling(solver, digits):
    X, model = digits[0], net(60, 20, solver=solver, noise=0.1)
    first = share_left(model.partial_fit(X[:300]), X)
    for start in np.tile(np.arange(0, 1500, 300), 8):
        model.partial_fit(X[start : start + 300])
    assert len(model.loss_curve_) == 41
    assert share_left(model, X) < (0.4 if solver == "adam" else 0.95) * first
    copy = pickle.loads(pickle.dumps(model))
    assert_close(copy.partial_fit(X).transform(X), model.partial_fit(X).transform(X), 0)


def test_partial_fit_goes_on_from_fit(digits):
    X = digits[0]
    model = net(60, n_epochs=30).fit(X)
    before, codes = share_left(model, X), model.transform(X)
    assert share_left(model.partial_fit(X), X) < 1.3 * before
    assert not np.array_equal(model.transform(X), codes)
    with pytest.raises(ValueError, match="cannot change"):
        model.set_params(hidden_shapes=[9]).partial_fit(X)


def test_gd_finds_its_own_rate(digits):
    model = net(20, solver="gd", n_epochs=200).fit(digits[0])
    assert share_left(model, digits[0]) < 0.25


def test_divergence_is_an_error_and_changes_nothing(digits):
    model = net(20, n_epochs=2).fit(digits[0])
    codes = model.transform(digits[0])
    with pytest.raises(ValueError, match="diverged at learning_rate=1000"):
        model.set_params(solver="gd", n_epochs=50, learning_rate=1000).fit(digits[0])
    assert_close(model.transform(digits[0]), codes, 0)


def test_a_model_too_large_is_refused():
    with pytest.raises(MemoryError, match=r"GB.*smaller hidden_shapes"):
        net((300, 400, 50)).fit(np.zeros((2, 60, 80, 100), np.uint8))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("solver", ["adam", "gd"])
def test_memory_is_20_bytes_a_weight_plus_buffers(order, solver, rng):
    X = rng.integers(256, size=(8000 if solver == "adam" else 300, 50, 40), dtype=np.uint8)
    X = X.copy(order)
    tracemalloc.start()
    net(500, n_epochs=1 if solver == "adam" else 3, solver=solver, n_threads=2).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2 * 2000 * 500 + 8e6  # X as float32 would be 64 MB


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_shapes": []}, "at least one"),
        ({"hidden_shapes": [(3, 0)]}, "positive"),
        ({"noise": 1.0}, "below 1"),
        ({"sigma": (1, 1, 1)}, "each mode"),
        ({"sparsity_target": 0.1}, "sigmoid"),
        ({"loss": "cross_entropy", "sigma": 1.0}, "no tensor distance"),
        ({"loss": "cross_entropy", "output_activation": "linear"}, "sigmoid"),
        ({"output_activation": "sigmoid", "scaling": None}, r"\[0, 1\]"),
        ({"n_threads": 0}, "n_threads"),
        ({"precision": "half"}, "precision"),
    ],
)
def test_bad_arguments(arguments, message, digits):
    with pytest.raises(ValueError, match=message):
        TensorAutoencoder(**arguments).fit(digits[0])


def test_progress_bar_only_when_asked(digits, capsys):
    net(n_epochs=3).fit(digits[0])
    assert capsys.readouterr() == ("", "")
    net(n_epochs=3, verbose=True).fit(digits[0])
    assert "3/3" in capsys.readouterr().err


def test_a_partial_fit_that_diverges_changes_nothing(digits):
    model = TensorAutoencoder([8], activation="linear", n_epochs=1).fit(X := digits[0])
    want = model.transform(X)
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(learning_rate=1e12).partial_fit(X)
    assert_close(model.transform(X), want, 0)


def test_a_few_units_leave_no_row_without_a_code(rng):
    X = rng.normal(size=(500, 16))
    codes = TensorAutoencoder([4], n_epochs=0, random_state=0).fit_transform(X)
    assert codes.any(axis=1).mean() > 0.99


@pytest.mark.parametrize("n_codes", [8, 16, 48])
def test_packing_stays_inside_weights_that_have_no_room_to_spare(variant, n_codes, rng):
    """For the sanitizer: an unpickled array ends with its last row."""
    X = rng.normal(size=(20, 32))
    model = TensorAutoencoder([n_codes], tied_weights=True, precision="int16", n_epochs=1).fit(X)
    copy = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copy.reconstruction_error(X), model.reconstruction_error(X))
