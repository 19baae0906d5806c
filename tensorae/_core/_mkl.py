"""Finds the bfloat16 product of the optional package `mkl`."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

_SEQUENTIAL = 1


def _has_amx() -> bool:
    cpus = Path("/proc/cpuinfo")
    return cpus.exists() and "amx_bf16" in cpus.read_text()


@cache
def bfloat16_gemm() -> int:
    """Its address, if the CPU has AMX or TENSORAE_MKL is 1, and that is not 0; else 0."""
    if (wish := os.environ.get("TENSORAE_MKL")) == "0" or not (wish == "1" or _has_amx()):
        return 0
    try:
        path = next(file for file in files("mkl") or () if file.name.startswith("libmkl_rt.so"))
    except (PackageNotFoundError, StopIteration):
        if wish == "1":
            raise ValueError("TENSORAE_MKL=1 needs MKL: pip install 'tensorae[mkl]'") from None
        return 0
    library = ctypes.CDLL(str(path.locate()))
    if library.MKL_Set_Threading_Layer(_SEQUENTIAL) != _SEQUENTIAL:
        return 0  # another user of this copy has given it threads, which would nest within ours
    return ctypes.cast(library.cblas_gemm_bf16bf16f32, ctypes.c_void_p).value or 0
