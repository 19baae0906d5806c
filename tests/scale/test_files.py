"""Arrays in files give the results of arrays in memory, a part at a time."""

import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest
import zarr
from models import features, fit, low_rank, row_methods, suited, use, with_small_samples
from reference import assert_close
from sklearn.base import clone

import tensorae as ta
from tensorae._groups import count_distinct
from tensorae._input import _files, as_rows
from tensorae.networks._examples import Examples


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(_files, "PART_BYTES", 2**16)


@pytest.fixture
def small_windows(small_parts, monkeypatch):
    monkeypatch.setattr(_files, "WINDOW_BYTES", 2**20)
    monkeypatch.setattr(_files, "_MOST_RUNS", 64)


def in_npy(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


def in_zarr(X, folder):
    array = zarr.open(folder / "X.zarr", mode="w", shape=X.shape, dtype=X.dtype, chunks=100)
    array[...] = X
    return array


def in_hdf5(X, folder):
    return h5py.File(folder / "X.h5", "w").create_dataset("X", data=X)


@pytest.fixture(params=[in_npy, in_zarr, in_hdf5])
def store(request, tmp_path_factory):
    return lambda X: request.param(X, tmp_path_factory.mktemp("store"))


def test_a_file_gives_the_model_and_the_results_of_an_array(model, X, store, small_parts):
    stored = store(X)
    assert as_rows(stored).is_streamed
    assert_close(features(model, stored), features(model, X), 1e-9)
    for method in row_methods(fit(model, X)):
        assert_close(method(stored), method(X), 1e-6)


def test_a_bad_value_is_named_by_its_place_in_the_file(model, X, small_parts, tmp_path):
    fit(model, X)
    X[250, 1] = np.nan
    for call in partial(use, model), lambda bad: fit(model, bad):
        with pytest.raises(ValueError, match="NaN, first in sample 250"):
            call(in_hdf5(X, tmp_path))


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", ">f4", "f2"])
def test_types_that_need_a_copy(dtype, X, store, small_parts):
    X = np.tile(X % 2, (4, 1, 1)).astype(dtype)
    model = ta.LanczosSVD(3, random_state=0)
    assert_close(features(model, store(X)), features(model, X), 1e-4)


def test_files_of_the_wrong_kind_are_refused(tmp_path):
    file = h5py.File(tmp_path / "X.h5", "w")
    for name, shape, dtype, message in [
        ("complex", (9, 3), "c8", "real numbers"),
        ("empty", (0, 3), "f4", "not be empty"),
        ("flat", (9,), "f4", "2D array"),
    ]:
        with pytest.raises(ValueError, match=message):
            ta.LanczosSVD().fit(file.create_dataset(name, shape, dtype))


def test_working_memory_does_not_grow_with_the_rows(
    model, small_windows, rng, tmp_path, monkeypatch
):

    def peak(n_rows):
        (tmp_path / str(n_rows)).mkdir()
        X = suited(model, low_rank(rng, n_rows, 256).reshape(-1, 16, 16))
        stored = in_hdf5(X, tmp_path / str(n_rows))
        tracemalloc.start()
        results = use(fit(model, stored), stored)
        most = tracemalloc.get_traced_memory()[1] - max(0, results.nbytes - 100 * n_rows)
        tracemalloc.stop()
        return most

    with_small_samples(model, monkeypatch)
    # A row has 2,048 bytes. Its results, and a label, take up to 300.
    assert peak(8000) - peak(4200) < 3800 * 400


@pytest.mark.parametrize("shape", [(3000, 21), (40, 900)])
def test_the_svd_of_a_file_resolves_ten_decades(shape, rng, small_parts, tmp_path):
    U, V = (np.linalg.qr(rng.normal(size=(n, 21)))[0] for n in shape)
    want = np.logspace(0, -10, 21)
    stored = in_hdf5(U * want @ V.T, tmp_path)
    left, values, right = ta.lanczos_svd(stored, 21)
    assert_close(left * values @ right, stored[...], 1e-12)
    for got in values, ta.LanczosSVD(21, center=False).fit(stored).singular_values_:
        assert_close(got / want, np.ones(21), 1e-4)


def test_a_wide_file_takes_the_krylov_route(rng, small_parts, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorae.features._streamed.LARGEST_GRAM", 10)
    X = low_rank(rng, 900, 40) + 100
    got = ta.LanczosSVD(5).fit(in_npy(X, tmp_path)).singular_values_
    assert_close(got, np.linalg.svd(X - X.mean(0), compute_uv=False)[:5], 1e-9)


def test_an_epoch_takes_each_row_once_from_all_over_the_file(small_windows, rng, tmp_path):
    X = np.arange(20_000.0)[:, None] * np.ones(16)
    weights = rng.integers(3, size=len(X)).astype(float)
    training, held = Examples(as_rows(in_hdf5(X, tmp_path)), weights).split(0.1, seed=0)
    seen = []
    for stream in training, held:
        for window, order in stream.windows((0, 0)):
            numbers = window.rows.copy_of(order)[:, 0].astype(int)
            assert np.array_equal(window.weights[order], weights[numbers])
            assert np.ptp(numbers[:128]) > 8000
            seen.append(numbers)
    assert len(seen) > 2
    assert np.array_equal(np.sort(np.concatenate(seen)), np.flatnonzero(weights))


@pytest.mark.parametrize("arguments", [{"n_epochs": 4}, {"n_epochs": 5, "solver": "gd"}])
def test_a_sorted_file_trains_as_well_as_an_array(arguments, small_windows, rng, tmp_path):
    X = np.vstack([low_rank(rng, 4000, 32, 2) + 3 * rng.normal(size=32) for _ in range(4)])
    model = ta.TensorAutoencoder([12], random_state=0, **arguments)
    streamed, whole = clone(model).fit(in_hdf5(X, tmp_path)), model.fit(X)
    tolerance = 1e-5 if "solver" in arguments else 0.1
    assert streamed.score(X) == pytest.approx(whole.score(X), rel=tolerance)
    assert streamed.loss_curve_[-1] == pytest.approx(whole.loss_curve_[-1], rel=tolerance)


def test_a_map_with_weights_gaps_or_a_metric(X, rng, small_parts, tmp_path):
    weights, gappy = rng.integers(3, size=len(X)), np.where(X < 20, np.nan, X)
    for data, arguments in (gappy, {"missing": "ignore"}), (X, {"metric": ta.TensorMetric((8, 9))}):
        som = ta.SelfOrganizingMap(n_epochs=3, random_state=0, **arguments)
        stored = in_npy(data, tmp_path)
        streamed = clone(som).fit(stored, sample_weight=weights)
        som.fit(data, sample_weight=weights)
        assert_close(streamed.prototypes_, som.prototypes_, 1e-12)
        assert_close(streamed.loss_curve_, som.loss_curve_, 1e-12)
        assert np.array_equal(streamed.labels_, som.labels_)
        assert streamed.topographic_error(stored) == som.topographic_error(data)


def test_landmarks_stand_in_for_all_rows(rng):
    along = rng.random(6000) * 5
    X = np.column_stack([np.cos(along), np.sin(along), 0.2 * rng.random(6000)])
    model = ta.DiffusionMap(1, n_landmarks=800, random_state=0)
    Z = model.fit_transform(X)
    assert abs(np.corrcoef(Z[:, 0], along)[0, 1]) > 0.95
    assert len(set(model.landmarks_)) == 800
    assert_close(Z[model.landmarks_], model.embedding_, 0)


def test_distinct_rows_are_counted_in_bounded_memory(rng):
    for n, tolerance in (1000, 0), (300_000, 0.015):
        X = np.tile(rng.random((n, 2)), (2, 1))
        assert count_distinct(as_rows(X), None, 1) == pytest.approx(n, rel=tolerance)
