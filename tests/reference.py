"""The papers' equations, written literally in float64. Nothing here imports tensorae."""

import itertools
import math

import numpy as np
from scipy.special import expit, log_expit, log_softmax

FUNCTIONS = {
    "sigmoid": expit,
    "tanh": np.tanh,
    "relu": lambda z: z * (z > 0),
    "linear": lambda z: z,
}
SLOPES = {
    "sigmoid": lambda z: expit(z) * expit(-z),
    "tanh": lambda z: np.cosh(z) ** -2.0,
    "relu": lambda z: 1.0 * (z > 0),
    "linear": np.ones_like,
}


def assert_close(got, want, tolerance):
    """Equal shapes, and values equal to within that share of the largest wanted value."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    assert np.abs(got - want).max(initial=0) <= tolerance * np.abs(want).max(initial=0)


def places(shape):
    """Every index of a tensor, the last running fastest."""
    return list(itertools.product(*map(range, shape)))


def vector_place(index, shape):
    """Definition 1, with indices counted from 1."""
    return index[-1] + sum(
        (index[i] - 1) * math.prod(shape[i + 1 :]) for i in range(len(shape) - 1)
    )


def vector_place_first_fastest(index, shape):
    """Section 2.2, with its missing factor (i_j - 1), and indices counted from 1."""
    return index[0] + sum((index[j] - 1) * math.prod(shape[:j]) for j in range(1, len(shape)))


def metric_matrix(shape, sigma):
    """Eqs. 2-4."""
    if sigma == 0:
        return np.eye(math.prod(shape))
    p = np.array(places(shape), float)
    squared_distance = ((p[:, None] - p[None]) ** 2).sum(axis=2)
    return np.exp(-squared_distance / (2 * sigma**2)) / (2 * np.pi * sigma**2)


def metric_matrix_by_mode(shape, sigmas):
    """Eq. 2 with a sigma for each mode; elements apart along a mode of sigma 0 are not coupled."""
    p, sigmas = np.array(places(shape), float), np.array(sigmas, float)
    gaps, coupled = p[:, None] - p[None], sigmas > 0
    G = np.exp(-((gaps[..., coupled] / sigmas[coupled]) ** 2).sum(axis=2) / 2)
    G *= (gaps[..., ~coupled] == 0).all(axis=2)
    return G / (2 * np.pi * np.exp(np.log(sigmas[coupled]).mean()) ** 2) if coupled.any() else G


def algorithm_1(X, W1, b1, W2, b2, sigma, rate, decay, n_iterations, threshold=0.0):
    """Section 3.3, one example and one unit at a time. Returns the parameters and each J."""
    shape, hidden, G = X.shape[1:], b1.shape, metric_matrix(X.shape[1:], sigma)
    costs = []
    for _ in range(n_iterations):
        dW1, db1, dW2, db2 = map(np.zeros_like, (W1, b1, W2, b2))
        J = decay / 2 * ((W1**2).sum() + (W2**2).sum())  # eq. 12
        for x in X:
            a2, a3 = np.zeros(hidden), np.zeros(shape)
            for alpha, j in enumerate(places(hidden)):
                a2[j] = expit((W1[alpha] * x).sum() + b1[j])  # eqs. 7, 8
            for beta, i in enumerate(places(shape)):
                a3[i] = expit((W2[beta] * a2).sum() + b2[i])  # eqs. 9, 10
            error = (a3 - x).ravel()
            J += error @ G @ error / 2 / len(X)  # eq. 11
            delta3 = a3 * (1 - a3) * (G @ error).reshape(shape)  # eq. 15
            delta2 = sum(W2[beta] * delta3[i] for beta, i in enumerate(places(shape)))
            delta2 = delta2 * a2 * (1 - a2)  # eq. 16
            for beta, i in enumerate(places(shape)):
                dW2[beta] += a2 * delta3[i]  # eq. 19
            for alpha, j in enumerate(places(hidden)):
                dW1[alpha] += x * delta2[j]
            db1, db2 = db1 + delta2, db2 + delta3  # eq. 20
        costs.append(J)
        if threshold >= J:
            break
        W1, W2 = W1 - rate * (dW1 / len(X) + decay * W1), W2 - rate * (dW2 / len(X) + decay * W2)
        b1, b2 = b1 - rate * db1 / len(X), b2 - rate * db2 / len(X)  # eqs. 13, 14
    return (W1, b1, W2, b2), costs


def forward(x, layers):
    """layers: (matrix, bias, activation) with x @ matrix. Returns each layer's z and the output."""
    sums = []
    for matrix, bias, activation in layers:
        sums.append(x @ matrix + bias)
        x = FUNCTIONS[activation](sums[-1])
    return sums, x


def objective(x, layers, *, loss, G, labels, weights, smoothing, penalties):
    """The weighted mean loss without weight decay.

    penalties: for each layer, the sparse penalty's weight and target and the contractive weight.
    """
    sums, y = forward(x, layers)
    weights = weights / weights.sum()
    if loss == "squared":
        total = weights @ np.einsum("ni,ij,nj->n", y - x, G, y - x) / 2
    elif loss == "cross_entropy":
        total = -weights @ (x * log_expit(sums[-1]) + (1 - x) * log_expit(-sums[-1])).sum(axis=1)
    else:
        target = (1 - smoothing) * np.eye(y.shape[1])[labels] + smoothing / y.shape[1]
        total = -weights @ (target * log_softmax(y, axis=1)).sum(axis=1)

    for z, (matrix, _, f), (sparsity, rho, contraction) in zip(
        sums, layers, penalties, strict=True
    ):
        mean = weights @ np.abs(FUNCTIONS[f](z))
        if rho:
            mean = rho * np.log(rho / mean) + (1 - rho) * np.log((1 - rho) / (1 - mean))
        jacobians = SLOPES[f](z)[:, None, :] * matrix  # eq. 26
        total += sparsity * mean.sum() + contraction * weights @ (jacobians**2).sum(axis=(1, 2))
    return total
