"""Saved models come back whole, and nothing else comes back."""

import copy
import json
import os
import pickle
import resource
import signal
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from models import QUICK, fit, low_rank, row_methods, seeded, suited, use
from reference import assert_close
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import tensorae as ta
from tensorae import _core
from tensorae._archive import read_archive, write_archive
from tensorae.networks._layers import Parameters

pytestmark = pytest.mark.filterwarnings("ignore:The neighbour graph")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tae"


@pytest.fixture
def reloaded(path):
    def through_a_file(model):
        ta.save(model, path)
        return ta.load(path)

    return through_a_file


def assert_same(got, want, place="model"):
    """Equal in every attribute, however deep, but for what is derived for the kernels."""
    assert type(got) is type(want) or np.isscalar(want), place
    if sp.issparse(want):
        got, want = got.toarray(), want.toarray()
    if isinstance(want, Parameters):  # without the padding
        got, want = (item.array[..., : item.n_columns] for item in (got, want))
    if isinstance(want, np.ndarray):
        assert got.dtype == want.dtype, place
        np.testing.assert_array_equal(got, want, place)
    elif isinstance(want, dict | list | tuple):
        assert len(got) == len(want), place
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key], f"{place}.{key}")
    elif hasattr(want, "__dict__") and not isinstance(want, np.dtype):
        names = [name for name in vars(want) if name != "_derived"]
        assert_same([getattr(got, k) for k in names], [vars(want)[k] for k in names], str(names))
    else:
        assert got == want, place


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array, pd.DataFrame])
def test_a_model_comes_back_whole(model, X, storage, reloaded):
    if storage is not np.asarray:
        X = storage(X.reshape(300, -1) * (X.reshape(300, -1) > 92))
    if storage is pd.DataFrame:
        X.columns = [f"é{j}" for j in X.columns]
    loaded = reloaded(fit(model, X))
    assert_same(loaded, model)
    for ours, theirs in zip(row_methods(loaded), row_methods(model), strict=True):
        if getattr(ours, "__name__", "") != "impute":
            assert_close(ours(X), theirs(X), 0)


@pytest.mark.parametrize(
    "model",
    [
        ta.TensorAutoencoder([(4, 3), 5], noise=0.2, tied_weights=True, n_epochs=1),
        ta.TensorAutoencoder([7], solver="gd", precision="float64", n_epochs=2),
        ta.SelfOrganizingMap((3, 4), n_epochs=4, metric=ta.TensorMetric((8, 9), (1, 0))),
        ta.SelfOrganizingMap((2, 2), n_epochs=0, init=np.ones((4, 8, 9)), missing="ignore"),
    ],
    ids=["adam", "gd", "metric", "unstarted"],
)
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_partial_fit_goes_on_exactly(model, start, X, reloaded):
    model = getattr(clone(model), start)(X)
    for batch in X[:40], X[40:]:
        loaded = reloaded(model)
        assert_same(loaded.partial_fit(batch), model.partial_fit(batch))


def test_a_model_loads_under_every_variant_and_thread_count(model, X, path, monkeypatch):
    ta.save(fit(model.set_params(n_threads=2), X), path)
    want = use(model, X)
    for name in _core.available_variants():
        monkeypatch.setattr(_core, "variant", lambda name=name: name)
        assert_close(use(ta.load(path).set_params(n_threads=1), X), want, 2e-3)


def test_a_diffusion_map_keeps_its_cells_and_landmarks(rng, reloaded):
    X = low_rank(rng, 4000, 5) + 1e6
    model = ta.DiffusionMap(3, n_landmarks=3000).fit(X)
    assert len(model._index.centres) > 1
    assert_close(reloaded(model).transform(X), model.transform(X), 0)


@pytest.mark.parametrize("method", ["neighbors", "autoencoder", "clusters"])
def test_each_kind_of_recommender(method, topics, reloaded):
    X, names = topics[0], ["$", "$array", *map(str, range(118))]
    model = ta.TagRecommender(method).fit(X[:100], tag_names=names)
    assert reloaded(model).recommend_names(X) == model.recommend_names(X)


def test_a_pipeline_with_its_output_setting(X, reloaded):
    table = pd.DataFrame(X.reshape(300, -1)).add_prefix("c")
    inner = make_pipeline(ta.LanczosSVD(4), "passthrough").set_output(transform="pandas")
    model = Pipeline([("reduce", inner), ("none", None), ("cluster", ta.TwoLevelClustering(2))])
    loaded = reloaded(model.fit(table))
    assert np.array_equal(loaded.predict(table), model.predict(table))
    pd.testing.assert_frame_equal(loaded[0].transform(table), model[0].transform(table))
    assert np.array_equal(loaded[-1].cut(4).labels_, model[-1].cut(4).labels_)


@pytest.mark.parametrize(
    "names",
    [
        np.array(["a", "ü", "ccc"]),
        np.array(["a", "b", "c"], object),
        np.array([-1, 2**40, 7]),
        np.array([True, False, True]),
    ],
)
def test_labels_of_any_kind_and_a_frozen_encoder(names, X, reloaded):
    encoder = FrozenEstimator(ta.TensorAutoencoder([5], n_epochs=1).fit(X))
    model = ta.TensorClassifier(encoder, n_epochs=1).fit(X, names[np.arange(300) % 3])
    assert_same(reloaded(model).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "seed",
    [np.int64(3), np.random.RandomState(1), np.random.default_rng(1)]
    + [np.random.Generator(kind(1)) for kind in (np.random.Philox, np.random.MT19937)],
)
def test_a_seed_of_any_kind_draws_the_same_again(seed, X, reloaded):
    model = ta.SelfOrganizingMap((2, 2), init="sample", n_epochs=0, random_state=seed).fit(X)
    assert_close(reloaded(model).fit(X).prototypes_, model.fit(X).prototypes_, 0)


def test_what_could_not_come_back_is_not_saved(X, path):
    fitted = ta.LanczosSVD(2).fit(X)
    table = X.reshape(300, -1)
    with pytest.raises(NotFittedError):
        ta.save(make_pipeline(ta.LanczosSVD(), fitted), path)
    with pytest.raises(ValueError, match="cannot store a StandardScaler"):
        ta.save(make_pipeline(StandardScaler(), ta.LanczosSVD(2)).fit(table), path)
    with pytest.raises(ValueError, match="model and then a path"):
        ta.save(path, fitted)
    with pytest.raises(ValueError, match="n_components"):
        ta.save(fitted.set_params(n_components=-1), path)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file_and_nothing_else(X, path):
    ta.save(ta.LanczosSVD(1).fit(X), path)
    before, larger = path.read_bytes(), ta.LanczosSVD(70).fit(X)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.tae"):
            ta.save(larger, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]
    with pytest.raises(FileNotFoundError, match="nowhere/model"):
        ta.save(larger, path.parent / "nowhere" / "model")


def test_saving_keeps_links_and_permissions(X, path):
    model, link = ta.LanczosSVD(1).fit(X), path.with_name("latest")
    ta.save(model, path)
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    ta.save(ta.LanczosSVD(2).fit(X), link)
    assert (ta.load(path).n_components, path.stat().st_mode & 0o777) == (2, 0o640)


def test_foreign_and_newer_files_are_named_as_such(X, path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    ta.save(ta.LanczosSVD(1).fit(X), path)
    with safe_open(path, "np") as file:
        arrays, metadata = load_file(path), file.metadata()
    save_file(copy.deepcopy(arrays), path, {**metadata, "version": "99"})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        ta.load(path)
    save_file({"weights": np.ones(3)}, path)
    with pytest.raises(ValueError, match="not a tensorae model"):
        ta.load(path)
    for content in b"", pickle.dumps(Hostile()), json.dumps({"$": "LanczosSVD"}).encode():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a tensorae model"):
            ta.load(path)
    write_archive(path, "tensorae model", {"model": {"$": "os.system", "command": "true"}})
    with pytest.raises(ValueError, match="does not know"):
        ta.load(path)
    assert not path.with_name("ran").exists()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each kind of model: samples, its file's bytes, and the tree in it."""
    path, rng = tmp_path_factory.mktemp("saved") / "model.tae", np.random.default_rng(0)
    saved = []
    for model in QUICK:
        X = suited(model, rng.random((60, 6, 5)))
        ta.save(fit(seeded(model), X), path)
        saved.append((X, path.read_bytes(), read_archive(path, "tensorae model")))
    return saved


@settings(max_examples=200)
@given(data=st.data())
def test_a_file_with_any_byte_changed_is_refused(files, path, data):
    whole = files[data.draw(st.integers(0, len(files) - 1))][1]
    header_end = 8 + int.from_bytes(whole[:8], "little")
    place = data.draw(st.integers(0, header_end) | st.integers(0, len(whole) - 1))
    flipped = bytes([whole[place] ^ 1 << data.draw(st.integers(0, 7))])
    rest = [flipped + whole[place + 1 :], b"", whole[place + 1 :], flipped + whole[place:]]
    path.write_bytes(whole[:place] + data.draw(st.sampled_from(rest)))
    with pytest.raises(ValueError, match=r"model\.tae"):
        ta.load(path)


def places_in(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from places_in(item)


def forgeries(value):
    others = [None, -1, 0, 1, 3, 2**31, 2**64, 1e300, np.nan, True, "", "relu", [], {}, np.ones(2)]
    if isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            changed = [value * 0, value - 1, value * 1000, value.astype("f4"), value.astype("i8")]
        return [value[:-1], value[..., 1:], value.T, value[None], value[::-1], *changed, None]
    if isinstance(value, list):
        return [value[:-1], value[1:], value * 2, value[::-1], *others]
    return [value + 1, value - 1, *others] if type(value) is int else others


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=250)
@given(seed=st.integers(0, 2**32))
def test_a_forged_file_with_a_right_checksum_harms_nothing(files, path, seed):
    """It is refused, or gives a model whose calls end in a result or a ValueError."""
    rng = np.random.default_rng(seed)
    X, _, tree = files[rng.integers(len(files))]
    tree = copy.deepcopy(tree)
    places = list(places_in(tree["model"]["state"]))
    holder, key = places[rng.integers(len(places))]
    options = forgeries(holder[key])
    holder[key] = options[rng.integers(len(options))]
    write_archive(path, "tensorae model", tree)
    with suppress(ValueError):
        model = ta.load(path)
        assert all(len(method(X)) == len(X) for method in row_methods(model))
        if hasattr(model, "partial_fit"):
            model.partial_fit(X)
