"""The tensor algebra against SciPy and NumPy: python bench/algebra.py"""

from collections.abc import Iterator
from functools import partial

import harness  # first: it prepares the environment

# isort: split
import numpy as np
from harness import compared, race
from scipy.ndimage import correlate1d

from tensorae import TensorMetric, multi_dot


def filtered(X: np.ndarray, sigma: float = 1.0) -> np.ndarray:
    """Separable filters with the same band, in place after the first."""
    radius = 5 if X.dtype == np.float32 else 8
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    out = correlate1d(X, taps / (2 * np.pi * sigma**2), 1, mode="constant")
    for axis in range(2, X.ndim):
        reach = min(radius, X.shape[axis] - 1)
        correlate1d(out, taps[radius - reach : radius + reach + 1], axis, out, mode="constant")
    return out


def row(
    name: str, ours: harness.Call, peer: harness.Call, peer_name: str, n_bytes: int = 0
) -> harness.Row:
    times, results = race({"ours": ours, peer_name: peer})
    np.testing.assert_allclose(*results.values(), atol=1e-5 * abs(results["ours"]).max())
    share = f"{n_bytes / times['ours'] / harness.copy_limit():.0%}" if n_bytes else ""
    return [name, *compared(times), share]


def rows() -> Iterator[harness.Row]:
    rng = np.random.default_rng(0)
    for shape in (
        (1, 28, 28),
        (10_000, 28, 28),
        (2000, 32, 32, 3),
        (200, 96, 96, 3),
        (8, 60, 80, 100),
    ):
        for dtype in "float32", "float64":
            X, metric = rng.random(shape, dtype), TensorMetric(shape[1:])
            name = f"`apply`, {shape[0]} x {'x'.join(map(str, shape[1:]))}, {dtype}"
            yield row(name, partial(metric.apply, X), partial(filtered, X), "ndimage", 2 * X.nbytes)

    X, Y = rng.random((2, 2000, 32, 32, 3))
    metric = TensorMetric((32, 32, 3))

    def distance():
        gaps = X - Y
        return np.sqrt(np.einsum("nijk,nijk->n", gaps, filtered(gaps)))

    def pairwise():
        A, B, GA, GB = (T.reshape(len(T), -1) for T in (X, Y, filtered(X), filtered(Y)))
        return np.sqrt((A * GA).sum(1)[:, None] + (B * GB).sum(1) - 2 * GA @ B.T)

    yield row("`distance`, 2000 x 32x32x3", partial(metric.distance, X, Y), distance, "ndimage")
    yield row("`pairwise`, the same", partial(metric.pairwise, X, Y), pairwise, "ndimage, BLAS")
    W, X = np.float32(Y[:1200]), np.float32(X)
    tensordot = partial(np.tensordot, X, W, ([1, 2, 3], [1, 2, 3]))
    yield row("`multi_dot`, the same to 1200", partial(multi_dot, W, X), tensordot, "tensordot")


def algebra() -> None:
    harness.print_table("algebra", ["Call", "Ours", "Peer", "Ratio", "Of a plain copy"], rows())


if __name__ == "__main__":
    harness.main({"algebra": algebra})
