import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import Distribution
from importlib.util import find_spec
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from threadpoolctl import threadpool_info, threadpool_limits

import tensorae
from tensorae import _core, _runtime
from tensorae._columns import column_statistics
from tensorae._input import as_rows
from tensorae._runtime import serial_blas, thread_count


def test_show_config_names_the_variant_in_use(variant, capsys):
    tensorae.show_config()
    assert f"kernel variant: {variant} " in capsys.readouterr().out
    assert _core.kernels(np.float32).__name__.endswith(f".{variant}_float32")


def test_an_unknown_variant_is_refused():
    result = subprocess.run(
        [sys.executable, "-c", "import tensorae; tensorae.show_config()"],
        env={**os.environ, "TENSORAE_KERNELS": "sse9"},
        capture_output=True,
        text=True,
    )
    assert "TENSORAE_KERNELS='sse9' is not a variant" in result.stderr


def test_the_default_thread_count_heeds_threadpoolctl():
    with threadpool_limits(1):
        assert thread_count(None) == 1


def test_kernels_leave_subnormal_arithmetic_on():
    tensorae.TensorMetric(9).apply(np.ones(9))
    assert np.float64(3e-308) / 4 > 0


@pytest.mark.parametrize("storage", [np.asarray, np.asfortranarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(200, 1100), (9001, 21)])
def test_column_statistics(variant, storage, shape, rng):
    X = rng.normal(size=shape) * (rng.random(shape) < np.linspace(0, 1.2, shape[1])) + 0.0
    X[:, -1] = abs(X[:, -1])
    X[:, -2] += 1e9
    weights = rng.integers(3, size=len(X)).astype(float)
    got, repeated = (
        column_statistics(as_rows(storage(X)), weights, 3),
        X.repeat(np.intp(weights), 0),
    )
    assert_close([got.lowest, got.highest], [repeated.min(0), repeated.max(0)], 0)
    assert_close(got.mean, repeated.mean(0), 1e-14)
    assert_close(got.variance, repeated.var(0), 1e-10)
    assert_close(got.density, (repeated != 0).mean(0), 1e-12)


@pytest.mark.kernels
@given(
    starts=st.lists(st.integers(-1, 9), min_size=2, max_size=6)
    | st.lists(st.integers(0, 8), min_size=2, max_size=6).map(sorted),
    indices=st.lists(st.integers(0, 9) | st.integers(-1, 10), min_size=8, max_size=8),
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_the_kernels_check_of_a_csr_table(starts, indices, dtype):
    parts = {
        "data": np.ones(8),
        "indices": np.array(indices, dtype),
        "indptr": np.array(starts, dtype),
    }
    table = partial(
        _core.kernels(np.float32).Table, SimpleNamespace(shape=(len(starts) - 1, 10), **parts)
    )
    rows = [indices[first:last] for first, last in pairwise(starts)]
    is_in_order = starts == sorted(starts) and starts[0] >= 0 and starts[-1] <= 8
    if is_in_order and all(0 <= j < 10 for row in rows for j in row):
        assert table().has_rising_indices == all(row == sorted(set(row)) for row in rows)
    else:
        with pytest.raises(ValueError, match="corrupt"):
            table()


def test_the_blas_limit_holds_and_is_lifted_whichever_thread_is_last():
    def limits():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    before = limits()
    with ThreadPoolExecutor(1) as other:
        for opener, closer in [(other.submit, None), (None, other.submit)]:
            first, second = serial_blas(), serial_blas()
            on(opener, first.__enter__)
            on(closer, second.__enter__)
            on(opener, first.__exit__, None, None, None)
            assert set(limits()) == {1}
            on(closer, second.__exit__, None, None, None)
            assert limits() == before


def on(submit, function, *args):
    return submit(function, *args).result() if submit else function(*args)


@pytest.mark.kernels
@pytest.mark.skipif("ASAN_OPTIONS" not in os.environ, reason="for ./run sanitize")
def test_the_sanitizer_sees_a_kernel_read_past_an_array(tmp_path):
    program = """
import numpy as np, tensorae
too_long = np.lib.stride_tricks.as_strided(np.ones((500, 8)), (501, 8), (64, 8))
tensorae.TensorMetric(8).apply(too_long)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert "heap-buffer-overflow" in result.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_the_default_thread_count_follows_the_affinity_and_the_quota(monkeypatch):
    allowed = os.sched_getaffinity(0)
    thread_count(None)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert thread_count(None) == 1
    finally:
        os.sched_setaffinity(0, allowed)
    _runtime._allowed_cpus.cache_clear()
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda n: 1)
    assert thread_count(None) == 1
    _runtime._allowed_cpus.cache_clear()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("first", ["sklearn", "tensorae"])
def test_binding_threads_to_cores_leaves_us_all_of_them(first):
    program = f"""
import os, {first}, tensorae
from tensorae._runtime import thread_count, worker_threads
print(thread_count(None), len(worker_threads(1).submit(os.sched_getaffinity, 0).result()))
"""
    said = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "OMP_PROC_BIND": "true"}
    )
    assert list(map(int, said.split())) == [thread_count(None), len(os.sched_getaffinity(0))]


def test_ctrl_c_does_not_wait_for_a_long_decomposition(rng, monkeypatch):
    has_ended, may_end = [], threading.Event()

    def long_call(matrix):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_ended.append(may_end.wait(20))

    monkeypatch.setattr(np.linalg, "eigh", long_call)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tensorae.LanczosSVD(300).fit(rng.normal(size=(800, 750)))
    signal.signal(signal.SIGINT, handler)
    assert not has_ended
    may_end.set()


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("imports", ["torch, tensorae", "tensorae, torch"])
def test_pytorch_may_be_imported_before_or_after(imports):
    program = f"""
import numpy as np, {imports}
torch.set_num_threads(3)
X = np.random.default_rng(0).random((600, 200))
values = tensorae.LanczosSVD(5, n_threads=2).fit(X).singular_values_
assert np.allclose(values, torch.linalg.svdvals(torch.tensor(X - X.mean(0)))[:5])
assert torch.get_num_threads() == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(not any(Distribution.discover(name="mkl")), reason="needs MKL")
@pytest.mark.parametrize("shape", [(700, 531, 277), (400, 9, 600), (5, 300, 33)])
@pytest.mark.parametrize("tied", [False, True])
def test_mkl_gives_the_tiles_bfloat16_products(shape, tied, variant, rng, monkeypatch):
    X, codes = rng.normal(size=shape[:2]), {}
    model = tensorae.TensorAutoencoder(shape[2], activation="tanh", tied_weights=tied, solver="gd")
    model.set_params(precision="bfloat16", batch_size=512, n_epochs=3, random_state=0)
    for choice in "10":
        monkeypatch.setenv("TENSORAE_MKL", choice)
        _core.bfloat16_gemm.cache_clear()
        assert bool(_core.bfloat16_gemm()) == (choice == "1")
        codes[choice] = model.fit_transform(X)
    _core.bfloat16_gemm.cache_clear()
    assert_close(codes["1"], codes["0"], 3e-3)
    assert shape[1] < 100 or not np.array_equal(codes["1"], codes["0"])  # sums in another order
