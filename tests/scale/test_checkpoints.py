"""A fit that is cut off and run again gives the result of an unbroken one."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from models import features, low_rank
from reference import assert_close
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import tensorae as ta
from tensorae import _checkpoints
from tensorae.features import _diffusion, _svd
from tensorae.maps._passes import Passes
from tensorae.networks._trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:The neighbour graph")

COSTLY = [
    (Trainer, "_pass"),
    (Passes, "tally"),
    (_svd.Solver, "solve"),
    (_diffusion, "leading_eigenpairs"),
]


class Work:
    """Counts the costly calls, and cuts the fit off at one of them."""

    def __init__(self, monkeypatch):
        self.done, self.limit = 0, None
        for owner, name in COSTLY:
            monkeypatch.setattr(owner, name, self.counted(getattr(owner, name)))

    def counted(self, function):
        def call(*args):
            if self.done == self.limit:
                raise KeyboardInterrupt
            self.done += 1
            return function(*args)

        return call

    def run(self, call, limit=None):
        self.done, self.limit = 0, limit
        return call()


@pytest.fixture
def work(monkeypatch):
    return Work(monkeypatch)


def test_a_finished_fit_is_not_done_again(model, X, work, tmp_path):
    want, n_calls = features(model, X), work.done
    for _ in range(2):
        with ta.checkpoints(tmp_path):
            assert_close(work.run(lambda: features(model, X)), want, 0)
    assert work.done < n_calls
    assert work.done <= 1  # the plane that a map starts from


@pytest.mark.parametrize(
    "model",
    [
        ta.TensorAutoencoder([6, 3], noise=0.2, weight_decay=0.01, n_epochs=3),
        ta.TensorAutoencoder([6], batch_size=4, patience=1, tol=0.2),
        ta.TensorAutoencoder([6], solver="gd", n_epochs=60),
        ta.TensorAutoencoder([40], activation="linear", batch_size=32, n_epochs=60),
        ta.SelfOrganizingMap((4, 4), init="sample", n_epochs=7),
    ],
    ids=["stack", "until level", "gd", "nearly exact", "map"],
)
def test_resuming_again_and_again_repeats_no_epoch(model, work, rng, tmp_path):
    X = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 32))
    unbroken = clone(model).set_params(random_state=0).fit(X)
    n_calls, resumed, n_done = work.done, clone(unbroken), 0
    while not hasattr(resumed, "loss_curve_"):
        try:
            with ta.checkpoints(tmp_path, every=0):
                work.run(lambda: resumed.fit(X), limit=max(2, n_calls // 12))
        except KeyboardInterrupt:
            resumed.set_params(n_threads=1)
        n_done += work.done
    work.limit = None
    assert n_done == n_calls
    assert resumed.loss_curve_ == unbroken.loss_curve_
    assert_close(
        resumed.partial_fit(X).score_samples(X), unbroken.partial_fit(X).score_samples(X), 0
    )


def test_other_data_or_arguments_start_afresh(model, X, tmp_path):
    changed = X[[1, 0, *range(2, len(X))]]
    changed[-1] = X[5]
    other = clone(model).set_params(random_state=1)
    wanted = features(model, changed), features(other, X)
    with ta.checkpoints(tmp_path):
        features(model, X)
        assert_close([features(model, changed), features(other, X)], wanted, 0)


def test_a_pipeline_without_seeds_resumes_too(topics, work, tmp_path):
    pipeline, X = make_pipeline(ta.HybridFeatures(), ta.TwoLevelClustering()), topics[0]
    np.random.seed(0)  # noqa: NPY002
    want, n_calls = clone(pipeline).fit(X)[-1].som_.prototypes_, work.done
    np.random.seed(0)  # noqa: NPY002
    with pytest.raises(KeyboardInterrupt), ta.checkpoints(tmp_path, every=0):
        work.run(lambda: pipeline.fit(X), limit=n_calls - 4)
    with ta.checkpoints(tmp_path, every=0):
        assert_close(work.run(lambda: pipeline.fit(X))[-1].som_.prototypes_, want, 0)
    assert work.done <= 4 + 2  # and two small SVDs that are not worth keeping


PROGRAM = """
import os, signal, sys, numpy as np, tensorae as ta
from tensorae import _archive
flush, calls = _archive._flush, []
def killed_while_writing(path):
    calls.append(path)
    os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 9 else flush(path)
_archive._flush = killed_while_writing
with ta.checkpoints(sys.argv[1], every=0):
    ta.TensorAutoencoder([6], n_epochs=8, random_state=0).fit(np.load(sys.argv[2]))
"""


def test_a_process_that_is_killed_while_it_writes(work, rng, tmp_path):
    np.save(tmp_path / "X.npy", X := low_rank(rng, 500, 10))
    command = [sys.executable, "-c", PROGRAM, tmp_path / "run", tmp_path / "X.npy"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    model = ta.TensorAutoencoder([6], n_epochs=8, random_state=0)
    with ta.checkpoints(tmp_path / "run"):
        got = features(model, X)
    assert work.done == 5
    assert_close(got, features(model, X), 0)


def test_nothing_is_written_before_its_time(X, tmp_path, monkeypatch):
    written = []
    with ta.checkpoints(tmp_path):
        monkeypatch.setattr(_checkpoints, "write_archive", lambda *args: written.append(args))
        ta.TensorAutoencoder([4], n_epochs=9, random_state=0).fit(X)
    assert len(written) == 1


def test_a_damaged_checkpoint_is_an_error(X, tmp_path):
    model = ta.SelfOrganizingMap((2, 2), random_state=0)
    with ta.checkpoints(tmp_path):
        model.fit(X)
        (file,) = tmp_path.iterdir()
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(ValueError, match=file.name):
            model.fit(X)
