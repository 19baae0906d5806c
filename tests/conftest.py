import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import HealthCheck, settings
from models import QUICK, name_of, seeded, suited
from sklearn.datasets import load_digits

from tensorae import _core

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "variant" in item.fixturenames:
            item.add_marker("kernels")


@pytest.fixture(params=_core.available_variants())
def variant(request, monkeypatch):
    """Runs a test once under each kernel variant that this machine can run."""
    monkeypatch.setenv("TENSORAE_KERNELS", request.param)
    _core.variant.cache_clear()
    yield request.param
    _core.variant.cache_clear()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=QUICK, ids=name_of)
def model(request):
    """Runs a test once for each kind of estimator."""
    return seeded(request.param)


@pytest.fixture
def X(request, rng):
    X = rng.integers(100, size=(300, 8, 9)).astype(np.float64)
    return suited(request.getfixturevalue("model"), X) if "model" in request.fixturenames else X


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    data.images.flags.writeable = False
    return data.images, data.target


@pytest.fixture(scope="session")
def topics():
    """Counts of 120 words in 600 rows, each mostly from its own one of six sets of 20 words."""
    rng, y = np.random.default_rng(0), np.arange(600) % 6
    words = 0.15 / 120 + 0.85 * np.kron(np.eye(6), rng.dirichlet(np.full(20, 2)))
    return sp.csr_array(rng.multinomial(rng.integers(6, 16, 600), words[y]), dtype=float), y
