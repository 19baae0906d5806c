"""What the process may use: threads and memory."""

from __future__ import annotations

import os
import platform
import resource
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import version
from numbers import Integral
from pathlib import Path
from typing import TypeVar

import joblib
import threadpoolctl

from . import _core

__version__ = "0.1.0.dev0"

T = TypeVar("T")

MAX_THREADS = 1024
# Multiply-adds in one call into compiled code: about a tenth of a second, so that Ctrl-C works.
WORK_PER_CALL = 4 * 10**9

_is_forked_child = False
_has_one_thread = ContextVar("has_one_thread", default=False)


def _note_fork() -> None:
    global _is_forked_child
    _is_forked_child = True
    _BlasLimit.lock = threading.Lock()  # another thread of the parent may have held it


os.register_at_fork(after_in_child=_note_fork)


@cache
def _allowed_cpus(_in_affinity: int) -> int:
    """Under the affinity, which a job's launcher may narrow at any time, and any quota."""
    with _core.unbound():
        return int(joblib.cpu_count())


def worker_threads(n_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_threads, initializer=_core.unbind)


def thread_count(n_threads: int | None) -> int:
    """The number of threads to run for an ``n_threads`` argument; None or -1 is all allowed."""
    if n_threads is None or n_threads == -1:
        n_threads = min(_allowed_cpus(_core.count_cpus()), _core.openmp_thread_limit())
    elif not isinstance(n_threads, (int, Integral)) or not 1 <= n_threads <= MAX_THREADS:
        raise ValueError(
            f"n_threads must be from 1 to {MAX_THREADS}, or None or -1 for all; got {n_threads!r}."
        )
    # A forked child that started a team would wait for ever for its parent's OpenMP threads.
    is_serial = _is_forked_child or _has_one_thread.get() or not _core.has_openmp()
    return 1 if is_serial else int(n_threads)


def for_each(step: Callable[[T, int], None], items: Sequence[T], n_threads: int) -> None:
    """``step(item, threads)`` for independent items, which share the threads out among them.

    So the NumPy work between a step's kernels runs side by side as well.
    """
    if (n_workers := min(n_threads, len(items) // 2)) < 2:
        for item in items:
            step(item, n_threads)
        return
    with worker_threads(n_workers) as pool:
        list(pool.map(step, items, [n_threads // n_workers] * len(items)))


class _BlasLimit:
    """The limit is process-wide, so the first thread to want it sets it and the last lifts it."""

    lock = threading.Lock()
    n_users = 0
    before: list[int]


@cache
def _blas_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")  # a search of about 1 ms


@cache
def _no_pools() -> threadpoolctl.ThreadpoolController:
    return _blas_pools().select(user_api=[])


def _set_blas_threads(counts: list[int]) -> list[int]:
    """Returns the counts that held before."""
    pools = _blas_pools().lib_controllers
    before = [pool.get_num_threads() for pool in pools]
    if before != counts:
        # threadpoolctl heeds only the thread that last set OpenBLAS's limit, until a block ends.
        with _no_pools().limit(limits=None):
            for pool, count in zip(pools, counts, strict=True):
                pool.set_num_threads(count)
    return before


@contextmanager
def serial_blas() -> Iterator[None]:
    """Run BLAS and LAPACK on one thread.

    Their pools spin after each call, taking cores from the kernels, and their results change with
    their thread count.
    """
    with _BlasLimit.lock:
        if not _BlasLimit.n_users:
            _BlasLimit.before = _set_blas_threads([1] * len(_blas_pools()))
        _BlasLimit.n_users += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.n_users -= 1
            if not _BlasLimit.n_users:
                _set_blas_threads(_BlasLimit.before)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep to the calling thread, whatever ``n_threads`` says: it is one of someone else's pool."""
    token = _has_one_thread.set(True)
    try:
        with serial_blas():
            yield
    finally:
        _has_one_thread.reset(token)


def _system_field(path: str, name: str = "") -> str | None:
    """What follows the name on its line of a system file, where there is such a file."""
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return None
    return next((line[len(name) :].strip(" \t:") for line in lines if line.startswith(name)), None)


def available_memory() -> int:
    """Bytes that this process can still take, under the machine's, container's and own limits."""
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page]
    mapped, resident, shared = (
        int(pages) * page for pages in (_system_field("/proc/self/statm") or "0 0 0").split()[:3]
    )
    if free := _system_field("/proc/meminfo", "MemAvailable"):
        limits.append(int(free.split()[0]) * 1024)
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        if (quota := _system_field(path)) and quota.isdigit():
            limits.append(int(quota) - (resident - shared))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space - mapped)
    return max(0, min(limits))


def require_memory(n_bytes: float, what: str, cure: str) -> None:
    """Raise MemoryError, before any work starts, if that many bytes are not to be had."""
    if n_bytes > 2**24 and n_bytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB of memory, "
            f"and {available / 1e9:,.1f} GB is available. {cure}"
        )


def show_config() -> None:
    """Print the CPU, the kernel variant, the thread count, the BLAS libraries and the versions."""
    blas = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'any')} kernels, "
        f"{pool['num_threads']} threads)"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    ]
    packages = [f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn")]
    facts = {
        "tensorae": __version__,
        "CPU": _system_field("/proc/cpuinfo", "model name") or platform.machine(),
        "kernel variant": f"{_core.variant()} (of {', '.join(_core.available_variants())})",
        "auto precision": "int16 and float32" if _core.has_fast_int16() else "float32",
        "bfloat16": "by MKL" if _core.bfloat16_gemm() else "by the tile",
        "threads": f"{thread_count(None)} ({'' if _core.has_openmp() else 'no '}OpenMP)",
        "BLAS": "; ".join(blas),
        "versions": ", ".join([f"Python {platform.python_version()}", *packages]),
    }
    for name, fact in facts.items():
        print(f"{name:>14}: {fact}")
