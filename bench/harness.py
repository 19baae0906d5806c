"""Side-by-side timing, the machine's measured limit, and Markdown tables."""

import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

# These pin OpenBLAS to older kernels, which would slow the peers. They are read on import.
for _name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(_name, None)

# Under TENSORAE_KERNELS, the peers get the instructions of that variant and no more.
_VARIANTS = "portable", "avx2", "avx512", "avx512vnni", "avx512bf16"
_PEER_LIMITS = {
    "OPENBLAS_CORETYPE": ("Nehalem", "Haswell", "SkylakeX", "SkylakeX", "Cooperlake"),
    "ATEN_CPU_CAPABILITY": ("default", "avx2", "avx512", "avx512", "avx512"),
    "ONEDNN_MAX_CPU_ISA": ("SSE41", "AVX2", "AVX512_CORE", "AVX512_CORE_VNNI", "AVX512_CORE_BF16"),
    "MKL_ENABLE_INSTRUCTIONS": ("SSE4_2", "AVX2", "AVX512", "AVX512_E1", "AVX512_E3"),
    "FAISS_SIMD_LEVEL": ("NONE", "AVX2", "AVX512", "AVX512", "AVX512"),
    "XLA_FLAGS": [
        f"--xla_cpu_max_isa={name}"
        for name in ("SSE4_2", "AVX2", "AVX512", "AVX512_VNNI", "AVX512_BF16")
    ],
}
if (_variant := os.environ.get("TENSORAE_KERNELS")) in _VARIANTS and platform.machine() == "x86_64":
    os.environ |= {name: own[_VARIANTS.index(_variant)] for name, own in _PEER_LIMITS.items()}

import numpy as np  # noqa: E402

import tensorae  # noqa: E402

Call = Callable[[], Any]
Row = list[Any]


def best_time(call: Call, seconds: float) -> tuple[float, Any]:
    """The shortest of as many runs as fit in that time (at least one), and the last result."""
    time.sleep(0.15)  # other libraries' thread pools spin for a while after their last call
    best, deadline = np.inf, time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        result = call()
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return best, result


def race(
    calls: Mapping[str, Call], rounds: int = 3, seconds: float = 0.3
) -> tuple[dict[str, float], dict[str, Any]]:
    """Each call's best time and its result. The calls take turns, so all meet the same noise.

    The first round also pays for any compilation. After the second, a call that takes over twice
    as long as the second fastest drops out.
    """
    times: dict[str, float] = {}
    results: dict[str, Any] = {}
    for turn in range(rounds):
        cut = 2 * sorted(times.values())[:2][-1] if turn > 1 else np.inf
        for name, call in calls.items():
            if times.get(name, 0) <= cut:
                took, results[name] = best_time(call, seconds)
                times[name] = min(took, times.get(name, np.inf))
    print("   ", ", ".join(f"{name} {duration(t)}" for name, t in times.items()), file=sys.stderr)
    return times, results


def fastest(times: Mapping[str, float], names: Iterable[str]) -> str:
    return min(names, key=times.__getitem__)


def compared(times: Mapping[str, float]) -> list[str]:
    """Table cells: our time, the fastest peer's with its name, and their ratio."""
    peer = fastest(times, set(times) - {"ours"})
    ratio = times[peer] / times["ours"]
    return [duration(times["ours"]), f"{duration(times[peer])} ({peer})", f"**{ratio:.1f}x**"]


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


_float32_rates: list[float] = []


def float32_limit() -> float:
    """The most FLOP/s seen so far from a large float32 product in NumPy's BLAS, on all threads.

    Each call tries again, since a shared machine has slow spells.
    """
    A = np.ones((2048, 2048), np.float32)
    _float32_rates.append(
        2 * len(A) ** 3 / best_time(lambda: A @ A, 0.5 if _float32_rates else 3)[0]
    )
    return max(_float32_rates)


@cache
def copy_limit() -> float:
    """Bytes per second, read plus written, of a copy through memory on one thread."""
    source, target = np.ones(2**25), np.ones(2**25)
    return 2 * source.nbytes / best_time(lambda: np.copyto(target, source), 0.5)[0]


def print_table(title: str, header: list[str], rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main(sections: Mapping[str, Callable[[], None]]) -> None:
    """Run the sections named on the command line, or all of them."""
    names = sys.argv[1:] or list(sections)
    if unknown := set(names) - set(sections):
        sys.exit(f"No section {', '.join(unknown)}. Choose from {', '.join(sections)}.")
    tensorae.show_config()
    print(f"{'limits':>14}: {float32_limit() / 1e9:.0f} GFLOP/s, {copy_limit() / 1e9:.0f} GB/s")
    for name in names:
        sections[name]()
    print(f"\nBest float32 rate seen: {float32_limit() / 1e9:.0f} GFLOP/s")
