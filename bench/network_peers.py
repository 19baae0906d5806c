"""TensorAutoencoder's default model, written for speed in PyTorch and in JAX.

Each peer has the same scaling, initial weights (in distribution), loss, rates and schedule. Both
scale and densify the whole table once, which costs memory and saves time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
import torch

from tensorae import TensorAutoencoder
from tensorae.networks._solvers import COOLING_SHARE, adam_rates, auto_rate

Tensor = np.ndarray | torch.Tensor | jax.Array
Table = np.ndarray | sp.csr_array


@dataclass(frozen=True, eq=False)
class Recipe:
    """The settings that a fitted TensorAutoencoder resolved."""

    shape: tuple[int, ...]
    widths: list[int]
    bands: dict[int, np.ndarray]  # G's matrix for each coupled mode
    constant: float
    euclidean_weight: float
    rates: list[list[float]]  # of each stage's layers
    n_epochs: int
    batch_size: int

    @classmethod
    def of(cls, model: TensorAutoencoder) -> "Recipe":
        shape, bands = model.sample_shape_, {}
        for mode, sigma in enumerate(model.metric_.sigmas):
            if sigma:
                gaps = np.subtract.outer(range(shape[mode]), range(shape[mode])) / sigma
                bands[mode] = np.float32(np.exp(-(gaps**2) / 2) * (abs(gaps) < 5.8))
        return cls(
            shape,
            [math.prod(s) for s in (shape, *model.hidden_shapes_)],
            bands,
            model.metric_.constant,
            model.euclidean_weight,
            [
                [auto_rate(layer, model._stack) for layer in model._objective(level).layers]
                for level in [*range(len(model.hidden_shapes_)), None]
            ],
            model.n_epochs,
            model._solver().batch_size,
        )

    def stages(self) -> Iterator[tuple[int, list[int]]]:
        """The number of frozen layers, and the layers to train."""
        depth = len(self.widths) - 1
        for level in range(depth):
            yield level, [level, 2 * depth - 1 - level]
        if depth > 1:
            yield 0, list(range(2 * depth))

    def batches(self, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Each step's rows and share of the full rate. A short last batch is dropped."""
        rng, n_batches = np.random.default_rng(0), n_rows // self.batch_size
        orders = [
            rng.permutation(n_rows)[: n_batches * self.batch_size] for _ in range(self.n_epochs)
        ]
        n_steps = n_batches * self.n_epochs
        shares = adam_rates(np.arange(n_steps), n_steps, max(1, int(COOLING_SHARE * n_steps)))
        return np.reshape(orders, (n_steps, -1)), np.float32(shares)

    def spreads(self) -> Iterator[tuple[int, int, float]]:
        for a, b in pairwise(self.widths):
            yield a, b, math.sqrt(6 / (a + b))


def coupled(recipe: Recipe, errors: Tensor, bands: dict[int, Tensor]) -> Tensor:
    """(G + euclidean_weight I) e. One small dense product per mode beats any convolution here."""
    if not bands:
        return errors
    out = errors
    for mode, band in bands.items():
        if len(band) == math.prod(recipe.shape[mode:]):
            out = out.reshape(-1, len(band)) @ band
        else:
            out = band @ out.reshape(-1, len(band), math.prod(recipe.shape[mode + 1 :]))
    return recipe.constant * out.reshape(errors.shape) + recipe.euclidean_weight * errors


def band_matrices(recipe: Recipe) -> dict[int, np.ndarray]:
    """A mode just before a short channel mode absorbs it, to make one wide product."""
    bands, before_channels = dict(recipe.bands), len(recipe.shape) - 2
    if before_channels in bands and recipe.shape[-1] <= 4:
        bands[before_channels] = np.kron(
            bands[before_channels], np.eye(recipe.shape[-1], dtype="f")
        )
    return bands


def scaled(X: Table, shared: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The scaled table, its offset and its factor."""
    if sp.issparse(X):
        X = sp.csr_array(X, dtype=np.float32)
        factor = 1 / np.maximum(X.max(axis=0).toarray().ravel(), 1)
        variance = X.power(2).mean(axis=0) - X.mean(axis=0) ** 2
        factor = np.float32(factor / np.sqrt(np.mean(variance * factor**2)))
        table = torch.from_numpy((X @ sp.diags_array(factor)).toarray())
        return table, torch.zeros(len(factor)), torch.from_numpy(factor)
    table = torch.from_numpy(X).flatten(1).to(torch.float32, copy=True).contiguous()
    offset = table.mean(0)
    table -= offset
    factor = torch.ones(len(offset))
    if not shared:
        factor = 1 / (table.amax(0) - table.amin(0))
        table *= factor
    gain = torch.dot(table.view(-1), table.view(-1)).div(table.numel()).rsqrt()
    return table.mul_(gain), offset, factor * gain


def through(layers: list, x: Tensor, relu: Callable, ends_linear: bool) -> Tensor:
    for i, (W, b) in enumerate(layers):
        x = torch.addmm(b, x, W) if isinstance(x, torch.Tensor) else x @ W + b
        x = x if ends_linear and i == len(layers) - 1 else relu(x)
    return x


@dataclass
class Fitted:
    layers: list
    offset: torch.Tensor
    factor: torch.Tensor

    def reconstruction_error(self, X: Table) -> np.ndarray:
        layers = [[np.asarray(p, np.float32) for p in layer] for layer in self.layers]
        X = X.toarray() if sp.issparse(X) else X.reshape(len(X), -1)
        x = (X - self.offset.numpy()) * self.factor.numpy()
        y = through(layers, x, partial(np.maximum, 0), ends_linear=True)
        return (((y - x) / self.factor.numpy()) ** 2).mean(axis=1)


class TorchPeer:
    def __init__(self, recipe: Recipe, compiled: bool, bfloat16: bool) -> None:
        self.recipe, self.bfloat16 = recipe, bfloat16
        self.bands = {mode: torch.from_numpy(G) for mode, G in band_matrices(recipe).items()}
        self.loss = torch.compile(self._loss, dynamic=False) if compiled else self._loss

    def _loss(self, layers: list, x: Tensor, is_first: bool) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            y = through(layers, x, torch.relu, ends_linear=True)
        errors = y.float() - x
        # G is symmetric, so with G e held fixed this has the loss's gradient at half the cost.
        pull = coupled(self.recipe, errors.detach(), self.bands if is_first else {})
        return (errors * pull).sum() / len(x)

    def fit(self, X: Table) -> Fitted:
        recipe = self.recipe
        table, offset, factor = scaled(X, shared=len(recipe.shape) > 1)
        torch.manual_seed(0)
        ups = [torch.empty(a, b).uniform_(-limit, limit) for a, b, limit in recipe.spreads()]
        matrices = ups + [W.T.contiguous() for W in reversed(ups)]
        layers = [
            (W.requires_grad_(), torch.zeros(W.shape[1], requires_grad=True)) for W in matrices
        ]
        for (n_frozen, chosen), rates in zip(recipe.stages(), recipe.rates, strict=False):
            with torch.no_grad():
                inputs = through(layers[:n_frozen], table, torch.relu, ends_linear=False)
            trained = [layers[i] for i in chosen]
            optimiser = torch.optim.Adam([{"params": layer} for layer in trained], fused=True)
            rows, shares = recipe.batches(len(table))
            for batch, share in zip(torch.from_numpy(rows), shares.tolist(), strict=True):
                for group, rate in zip(optimiser.param_groups, rates, strict=True):
                    group["lr"] = rate * share
                optimiser.zero_grad()
                self.loss(trained, inputs.index_select(0, batch), n_frozen == 0).backward()
                optimiser.step()
        return Fitted([[p.detach() for p in layer] for layer in layers], offset, factor)


class JaxPeer:
    """Each stage is one compiled scan over all its steps."""

    def __init__(self, recipe: Recipe, bfloat16: bool) -> None:
        self.recipe, self.bands = recipe, band_matrices(recipe)
        self.dtype = jnp.bfloat16 if bfloat16 else jnp.float32
        self.train = jax.jit(self._train, static_argnames="is_first", donate_argnames="layers")

    def _loss(self, layers: list, x: Tensor, is_first: bool) -> Tensor:
        layers, narrow = jax.tree.map(lambda p: p.astype(self.dtype), (layers, x))
        errors = through(layers, narrow, jax.nn.relu, ends_linear=True).astype(jnp.float32) - x
        pull = coupled(self.recipe, jax.lax.stop_gradient(errors), self.bands if is_first else {})
        return (errors * pull).sum() / len(x)

    def _train(
        self,
        layers: list,
        inputs: Tensor,
        rows: Tensor,
        shares: Tensor,
        rates: list,
        is_first: bool,
    ) -> list:
        def step(state, batch):
            (layers, m, v), (chosen, share, t) = state, batch
            g = jax.grad(self._loss)(layers, inputs[chosen], is_first)
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
            v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
            size = share * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            layers = jax.tree.map(
                lambda p, m, v, rate: p - size * rate * m * jax.lax.rsqrt(v + 1e-16),
                layers,
                m,
                v,
                rates,
            )
            return (layers, m, v), None

        zeros = jax.tree.map(jnp.zeros_like, layers)
        steps = jnp.arange(1.0, len(shares) + 1)
        return jax.lax.scan(step, (layers, zeros, zeros), (rows, shares, steps))[0][0]

    def fit(self, X: Table) -> Fitted:
        recipe, rng = self.recipe, np.random.default_rng(0)
        table, offset, factor = scaled(X, shared=len(recipe.shape) > 1)
        table = jnp.from_dlpack(table)
        ups = [(2 * rng.random((a, b), "f") - 1) * limit for a, b, limit in recipe.spreads()]
        ups = [jnp.asarray(W) for W in ups]
        layers = [(W, jnp.zeros(W.shape[1])) for W in ups + [W.T for W in reversed(ups)]]
        for (n_frozen, chosen), rates in zip(recipe.stages(), recipe.rates, strict=False):
            trained = self.train(
                [layers[i] for i in chosen],
                through(layers[:n_frozen], table, jax.nn.relu, ends_linear=False),
                *recipe.batches(len(table)),
                [(rate, rate) for rate in rates],
                is_first=n_frozen == 0,
            )
            for i, layer in zip(chosen, trained, strict=True):
                layers[i] = layer
        return Fitted(jax.block_until_ready(layers), offset, factor)


def further_trainers(model: TensorAutoencoder) -> dict:
    """The peers' partial_fit, for a model of one hidden layer. Each keeps its weights."""
    recipe = replace(Recipe.of(model), n_epochs=1)
    arrays = [
        (np.ascontiguousarray(W.reshape(len(W), -1).T), np.float32(b.ravel()))
        for W, b in zip(model.weights_, model.biases_, strict=True)
    ]
    offset, factor = np.float32(model.offset_.ravel()), np.float32(1 / model.scale_.ravel())
    layers = [[torch.tensor(p, requires_grad=True) for p in layer] for layer in arrays]
    optimiser = torch.optim.Adam([p for layer in layers for p in layer], 1e-4, fused=True)
    loss, train = TorchPeer(recipe, False, False).loss, JaxPeer(recipe, False).train
    state, rates = jax.tree.map(jnp.asarray, arrays), [(1e-4, 1e-4)] * 2

    def in_torch(X):
        table = torch.from_numpy((X.reshape(len(X), -1) - offset) * factor)
        for batch in torch.from_numpy(recipe.batches(len(X))[0]):
            optimiser.zero_grad()
            loss(layers, table.index_select(0, batch), True).backward()
            optimiser.step()

    def in_jax(X):
        table = (X.reshape(len(X), -1) - offset) * factor
        state[:] = jax.block_until_ready(
            train(state, table, *recipe.batches(len(X)), rates, is_first=True)
        )

    return {"PyTorch": in_torch, "JAX": in_jax}


def encoders(model: TensorAutoencoder, with_bfloat16: bool) -> dict:
    """The peers' transform, from and to NumPy arrays, with that model's weights."""
    depth = len(model.hidden_shapes_)
    arrays = [
        (np.ascontiguousarray(W.reshape(len(W), -1).T), np.float32(b.ravel()))
        for W, b in zip(model.weights_[:depth], model.biases_[:depth], strict=True)
    ]
    offset, factor = np.float32(model.offset_.ravel()), np.float32(1 / model.scale_.ravel())

    def in_torch(dtype, compiled):
        layers = [[torch.tensor(p, dtype=dtype) for p in layer] for layer in arrays]
        shift, gain = torch.tensor(offset), torch.tensor(factor)

        def encode(x):
            x = (x.flatten(1) - shift).mul_(gain).to(dtype)
            return through(layers, x, torch.relu_, ends_linear=False).float()

        run = torch.inference_mode()(torch.compile(encode, dynamic=False) if compiled else encode)
        return lambda X: run(torch.from_numpy(X)).numpy()

    def in_jax(dtype):
        layers = jax.tree.map(lambda p: jnp.asarray(p, dtype), arrays)

        @jax.jit
        def encode(layers, x):
            x = ((x.reshape(len(x), -1) - offset) * factor).astype(dtype)
            return through(layers, x, jax.nn.relu, ends_linear=False).astype(jnp.float32)

        return lambda X: np.asarray(encode(layers, X))

    peers = {}
    for name in ["float32", "bfloat16"][: 1 + with_bfloat16]:
        peers[f"PyTorch {name}"] = in_torch(getattr(torch, name), compiled=False)
        peers[f"torch.compile {name}"] = in_torch(getattr(torch, name), compiled=True)
        peers[f"JAX {name}"] = in_jax(getattr(jnp, name))
    return peers


def trainers(recipe: Recipe, with_bfloat16: bool) -> dict:
    peers = {}
    for name in ["float32", "bfloat16"][: 1 + with_bfloat16]:
        peers[f"PyTorch {name}"] = TorchPeer(recipe, False, name == "bfloat16")
        peers[f"torch.compile {name}"] = TorchPeer(recipe, True, name == "bfloat16")
        peers[f"JAX {name}"] = JaxPeer(recipe, name == "bfloat16")
    return peers
