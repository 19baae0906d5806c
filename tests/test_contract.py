"""What every estimator promises."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from inspect import signature

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import features, fit, name_of, use
from reference import assert_close
from sklearn.base import BaseEstimator, clone
from sklearn.utils import estimator_checks

import tensorae as ta

DEFAULTS = [
    ta.TensorAutoencoder(),
    ta.TensorAutoencoder(weights="factored"),
    ta.PatchAutoencoder(),
    ta.TensorClassifier(),
    ta.LanczosSVD(),
    ta.DiffusionMap(),
    ta.SelfOrganizingMap(),
    ta.HybridFeatures(),
    ta.TwoLevelClustering(),
    ta.TagRecommender(),
]
ENDLESS = [ta.TensorAutoencoder([128], n_epochs=10**6), ta.SelfOrganizingMap(n_epochs=10**6)]


@pytest.mark.filterwarnings("ignore:The neighbour graph")
@estimator_checks.parametrize_with_checks(DEFAULTS)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_param_validation,
    ],
)
def test_further_scikit_learn_checks(model, check):
    if not hasattr(model, "transform") and "param" not in check.__name__:
        pytest.skip("it is no transformer")
    check(type(model).__name__, model)


def test_type_and_layout_do_not_matter(model, X, tmp_path):
    fitted = fit(model, X)
    want = use(fitted, X)
    np.save(tmp_path / "X.npy", X)
    misaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float64).reshape(X.shape)
    misaligned[...] = X
    for same in (
        np.asfortranarray(X),
        X[::-1].copy()[::-1],
        np.repeat(X, 2, axis=-1)[..., ::2],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        misaligned,
        X.tolist(),
        X.astype(">f8"),
        X.astype(np.longdouble),
    ):
        assert_close(features(model, same), want, 0)
    for dtype in "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4":
        assert_close(use(fitted, X.astype(dtype)), want, 1e-5)


def test_tables_of_any_kind(model, X):
    table = (X.reshape(300, -1) > 50) * 1.0
    want = use(fit(model, table), table)
    for same in table > 0, np.asfortranarray(table), table[:, ::-1].copy()[:, ::-1]:
        assert_close(use(model, same), want, 1e-5)
    for kind in sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_array, sp.bsr_array:
        assert_close(use(model, kind(table > 0)), want, 1e-5)
    assert_close(features(model, pd.DataFrame(table).convert_dtypes()), want, 1e-5)


def test_untidy_sparse_input_is_summed_and_left_alone(model, rng):
    columns, values = rng.integers(20, size=800), rng.integers(256, size=800, dtype=np.uint8)
    X = sp.csr_array((values.copy(), columns.copy(), np.arange(0, 801, 8)), shape=(100, 20))
    tidy = np.zeros((100, 20), np.float32)
    np.add.at(tidy, (np.arange(800) // 8, columns), values)
    assert_close(features(model, X), features(model, sp.csr_array(tidy)), 0)
    assert np.array_equal(X.indices, columns)
    assert np.array_equal(X.data, values)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
@pytest.mark.parametrize(
    ("part", "value"), [("indices", -1), ("indices", 2**30), ("indptr", 10**6)]
)
def test_corrupt_sparse_input_is_refused(model, X, kind, part, value):
    table = kind(X.reshape(300, -1))
    fit(model, table)
    getattr(table, part)[3] = value
    for call in partial(use, model), lambda bad: fit(model, bad):
        with pytest.raises(ValueError, match="corrupt"):
            call(table)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_bad_values_are_refused_and_change_nothing(model, X, storage, value, word):
    table = X.reshape(300, -1) * (X.reshape(300, -1) > 94)
    want = use(fit(model, storage(table)), storage(table))
    bad = table.copy()
    bad[299, 71] = value
    calls = [
        partial(use, model),
        lambda X: fit(model, X),
        getattr(model, "partial_fit", partial(use, model)),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"{word}, first in sample 299"):
            call(storage(bad))
    with pytest.raises(ValueError, match=word):
        fit(model, storage(bad[:, 3:]))
    assert_close(use(model, storage(table)), want, 0)


def test_wrong_shapes_masks_and_huge_values_are_refused(model, X):
    fit(model, X)
    for shape in (5, 8, 8), (5, 9, 8), (5, 72), (8, 9), (5, 8, 9, 1):
        if shape[1:] != X.shape[1:]:
            with pytest.raises(ValueError, match=r"shape \((8, 9|72,)\)|expecting 72"):
                use(model, np.ones(shape))
    with pytest.raises(ValueError, match="masked"):
        use(model, np.ma.masked_less(X, 3))
    if isinstance(model, ta.TagRecommender):  # only whether a value is zero matters
        return assert_close(features(model, X * 1e200), use(model, X), 0)
    for call in partial(use, model), lambda X: fit(model, X):
        with pytest.raises(ValueError, match="values"):
            call(X * 1e200)


def test_one_seed_gives_one_result_at_any_thread_count(model, X):
    want = features(model.set_params(n_threads=1), X)
    for n_threads in 2, 64:
        assert_close(features(model.set_params(n_threads=n_threads), X), want, 0)


def test_a_read_only_copy_works(model, X):
    buffers = []
    rest = pickle.dumps(fit(model, X), protocol=5, buffer_callback=buffers.append)
    frozen = pickle.loads(rest, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert_close(use(frozen, X), use(model, X), 0)
    if hasattr(model, "partial_fit"):
        assert_close(frozen.partial_fit(X).transform(X), model.partial_fit(X).transform(X), 0)


def test_calls_from_several_threads(model, X):
    want = features(model, X)
    fit(model, X)
    with ThreadPoolExecutor(3) as pool:
        results = [
            *pool.map(partial(use, model), [X] * 6),
            *pool.map(features, [model] * 3, [X] * 3),
        ]
    assert_close(results, [want] * 9, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fit_in_a_forked_child(model, X):
    want = features(model.set_params(n_threads=2), X)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            os._exit(0 if np.array_equal(features(model, X), want) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("endless", ENDLESS, ids=name_of)
def test_ctrl_c_ends_a_fit_and_leaves_no_half_model(endless, rng):
    model, handler = clone(endless), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model.fit(rng.normal(size=(2000, 256)))
    signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 10
    assert vars(model) == vars(clone(model))


def test_the_defaults_meet_their_constraints(model):
    default = type(model)()
    BaseEstimator._validate_params(default)
    assert default._get_param_names() == sorted(signature(type(model)).parameters)


def test_a_subclass_has_the_arguments_that_it_passes_on_checked(X):
    class Map(ta.SelfOrganizingMap):
        def __init__(self, **arguments):
            super().__init__(**arguments)

    with pytest.raises(ValueError, match="lattice"):
        Map(lattice="hex").fit(X)


def test_a_subclass_has_its_own_defaults_checked(X):
    class Map(ta.SelfOrganizingMap):
        def __init__(self, lattice="hex"):
            super().__init__(lattice=lattice)

    with pytest.raises(ValueError, match="lattice"):
        Map().fit(X)
