"""The compiled kernels: one source, built once per instruction set, picked at run time."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ._binding import unbind, unbound  # first: see there
from ._mkl import bfloat16_gemm
from .cpu import count_cpus, has_openmp, openmp_thread_limit, supported_variants

if TYPE_CHECKING:
    from .interface import Kernels

FloatType: TypeAlias = np.dtype | type[np.floating]

__all__ = [
    "FloatType",
    "available_variants",
    "bfloat16_gemm",
    "count_cpus",
    "has_fast_int16",
    "has_openmp",
    "kernels",
    "openmp_thread_limit",
    "unbind",
    "unbound",
    "variant",
]


def available_variants() -> list[str]:
    """The variants that were built and that this processor runs, slowest first."""
    return [name for name in supported_variants() if find_spec(f"{__name__}.{name}_float32")]


@cache
def variant() -> str:
    """The variant in use: the fastest available, unless TENSORAE_KERNELS names another."""
    available = available_variants()
    name = os.environ.get("TENSORAE_KERNELS") or available[-1]
    if name not in available:
        raise ValueError(
            f"TENSORAE_KERNELS={name!r} is not a variant that runs here. "
            f"Unset it, or choose from {', '.join(available)}."
        )
    return name


def has_fast_int16() -> bool:
    """Whether 16-bit integer products beat float32 here.

    Without VNNI, AVX-512 needs two instructions on the same two ports for twice the work.
    """
    return variant() in ("avx2", "avx512vnni", "avx512bf16")


def kernels(dtype: FloatType) -> Kernels:
    """The kernels that compute in float32 or in float64."""
    return _load(variant(), dtype)  # type: ignore[arg-type]


@cache
def _load(name: str, dtype: FloatType) -> Kernels:
    bits = np.dtype(dtype).itemsize * 8
    if bits == 64 and name.startswith("avx512"):
        name = "avx512"  # the later variants only add 16-bit instructions
    return import_module(f"{__name__}.{name}_float{bits}")
