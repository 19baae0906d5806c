"""Under OMP_PROC_BIND, an OpenMP runtime pins the thread that loads it to one core.

scikit-learn brings a runtime of its own. Loaded after it, ours would take that one core for the
whole machine; and any new thread or process would inherit it.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import sklearn  # noqa: F401 (so that its runtime is among the loaded ones)
import threadpoolctl

_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def _bound_cpus() -> set[int]:
    """Those among which the loaded runtimes place their threads."""
    cpus: set[int] = set()
    if hasattr(os, "sched_setaffinity") and any(name in os.environ for name in _SETTINGS):
        for runtime in (
            threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
        ):
            for place in range(runtime.dynlib.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.dynlib.omp_get_place_num_procs(place))()
                runtime.dynlib.omp_get_place_proc_ids(place, numbers)
                cpus.update(numbers)
    return cpus


_CPUS = _bound_cpus()


def unbind() -> None:
    """Give the calling thread back the CPUs that it had before."""
    if _CPUS:
        os.sched_setaffinity(0, _CPUS)


@contextmanager
def unbound() -> Iterator[None]:
    pinned = os.sched_getaffinity(0) if _CPUS else None
    unbind()
    try:
        yield
    finally:
        if pinned:
            os.sched_setaffinity(0, pinned)


unbind()  # before our runtime is loaded
