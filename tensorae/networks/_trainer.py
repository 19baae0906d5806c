"""The one trainer: passes over the examples, for any layers, loss and solver."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import _core
from .._archive import Tree
from .._checkpoints import Journal
from .._groups import fingerprint
from .._input import Array, Block, Indices
from .._runtime import WORK_PER_CALL
from ..algebra import TensorMetric
from ._examples import Chosen, Examples, Stream
from ._layers import DenseLayer, Parameters, Stack, parameters_of

if TYPE_CHECKING:
    from .._core import interface

# 16-bit products add about 1e-7 of the data's variance to the squared error. Where the loss falls
# below this share of the variance, precision="auto" goes on in float32.
_NEARLY_EXACT = 1e-4
# Below this batch size, converting the weights to 16 bits costs more than it saves.
_SMALL_BATCH = 32
# Multiply-adds in a step. With fewer for each, threads would mostly wait for each other.
_WORK_FOR_A_THREAD = 1_500_000


class Regularisers(NamedTuple):
    """One layer's noise (on its input) and penalties (on its output)."""

    masking: float = 0.0
    gaussian: float = 0.0
    sparsity: float = 0.0
    sparsity_target: float = 0.0  # 0 for the L1 penalty
    contraction: float = 0.0


@dataclass(frozen=True)
class Objective:
    """What to minimise, and by changing which layers."""

    layers: list[DenseLayer]
    regularisers: list[Regularisers]  # one for each of those layers
    loss: str
    metric: TensorMetric
    frozen: list[DenseLayer] = field(default_factory=list)  # the input passes these first
    euclidean_weight: float = 0.0
    smoothing: float = 0.0
    weight_decay: float = 0.0


class Trainer:
    """Runs batches of examples through an objective. The solvers decide what to run, and when."""

    def __init__(
        self,
        stack: Stack,
        objective: Objective,
        examples: Examples,
        *,
        n_planes: int,
        rate_factors: list[float],
        batch_size: int,
        seed: int,
        n_threads: int,
        n_steps: int = 0,
    ) -> None:
        self.stack, self.objective, self.examples = stack, objective, examples
        self.rate_factors, self.seed, self.n_threads = rate_factors, seed, n_threads
        self.batch_size = min(batch_size, examples.rows.n_rows)
        self.n_steps = n_steps
        self.dtype = objective.layers[0].dtype
        self.parameters: list[Parameters] = parameters_of(objective.layers)
        row_work = 3 * sum(layer.work + 1000 for layer in objective.frozen + objective.layers)
        self._step_work = row_work * (self.batch_size + 16)
        stack.forget_packed_weights()
        for parameters in self.parameters:
            parameters.set_planes(n_planes)
        self._kernel = self._new_kernel()
        self._table: tuple[Block, interface.Table] | None = None
        self._remembered: list[Array] = []
        self.journal: Journal | None = None

    def count_batches(self, chosen: Chosen) -> int:
        return -(-len(chosen) // self.batch_size)

    def adam_epoch(self, chosen: Chosen, rates: Array) -> float:
        """One step for each batch of the shuffled rows; returns the mean loss on the way."""
        return self._run(chosen, "adam", self.seed, rates)

    def find_gradient(self, chosen: Chosen) -> float:
        """Leave the gradient over those rows in plane 1, and return the loss."""
        for parameters in self.parameters:
            parameters.plane(1)[...] = 0
        return self._run(chosen, "gradient", self.seed)

    def evaluate(self, chosen: Chosen) -> float:
        """The loss on those rows without the weight decay, under the same noise at each call."""
        return self._run(chosen, "evaluate", self.seed + 1)

    def remember(self) -> None:
        self._remembered = []  # so that two copies never exist at once
        self._remembered = [parameters.array.copy() for parameters in self.parameters]

    def take_back(self) -> None:
        """Return to the parameters, and the gradient, that were last remembered."""
        for parameters, array in zip(self.parameters, self._remembered, strict=True):
            parameters.array[...] = array

    def start_journal(self, schedule: Tree) -> Journal:
        """Make the passes from here on resumable. The schedule is all that decides on them."""
        self.journal = Journal(lambda: [schedule, self._inputs()], self._state, self._restore)
        return self.journal

    def _inputs(self) -> Tree:
        objective, examples = self.objective, self.examples
        layers = objective.frozen + objective.layers
        return [
            [repr(replace(objective, layers=[], frozen=[])), self.stack.precision, self.seed],
            [layer.activation for layer in layers],
            [parameters.values for parameters in parameters_of(layers)],
            self.stack.scaling.offset_and_factor,
            [fingerprint(examples.rows, self.n_threads), examples.weights, examples.labels],
        ]

    def _state(self) -> Tree:
        arrays = [parameters.array for parameters in self.parameters]
        return {"arrays": arrays, "remembered": self._remembered, "precision": self.stack.precision}

    def _restore(self, state: Tree) -> None:
        for parameters, array in zip(self.parameters, state["arrays"], strict=True):
            parameters.array[...] = array
        self._remembered, self.stack.precision = state["remembered"], state["precision"]
        self._kernel = self._new_kernel()

    def _decay_term(self) -> float:
        if not self.objective.weight_decay:
            return 0.0
        matrices = [layer.matrix for layer in self.objective.layers if not layer.transposed]
        squares = sum(np.einsum("ij,ij->i", W, W).sum(dtype=np.float64) for W in matrices)
        return self.objective.weight_decay / 2 * float(squares)

    def _new_kernel(self) -> interface.Trainer:
        objective, precision = self.objective, self.stack.precision
        if precision == "auto" and self.batch_size < _SMALL_BATCH:
            precision = "float32"
        return _core.kernels(self.dtype).Trainer(
            [layer.kernel(precision) for layer in objective.frozen + objective.layers],
            self.stack.scaling.offset_and_factor,
            self.stack.scaling.keeps_zeros,
            self.batch_size,
            min(self.n_threads, max(1, self._step_work // _WORK_FOR_A_THREAD)),
            n_frozen=len(objective.frozen),
            regularisers=[settings._asdict() for settings in objective.regularisers],
            rate_factors=self.rate_factors,
            loss=objective.loss,
            metric=objective.metric._kernel(self.dtype),
            euclidean_weight=objective.euclidean_weight,
            smoothing=objective.smoothing,
            weight_decay=objective.weight_decay,
        )

    def _table_of(self, block: Block) -> interface.Table:
        if self._table is None or self._table[0] is not block:
            self._table = block, _core.kernels(self.dtype).Table(block)
        return self._table[1]

    def _run(self, chosen: Chosen, action: str, key: int, rates: Array | None = None) -> float:
        """The weighted mean loss over the rows; NaN if it was not finite."""

        def run() -> tuple[float, int]:
            loss = self._pass(chosen, action, key, rates)
            return loss + (0 if action == "evaluate" else self._decay_term()), self.n_steps

        loss, self.n_steps = self.journal.step(run) if self.journal else run()
        return loss

    def _pass(self, chosen: Chosen, action: str, key: int, rates: Array | None) -> float:
        first_step, loss, n_done = self.n_steps, 0.0, 0
        if not isinstance(chosen, Stream):
            if rates is not None:
                chosen = _core.kernels(self.dtype).shuffled(chosen, self.seed, first_step)
            return self._run_batches(self.examples, chosen, action, key, rates)
        n_rows, n_batches = len(chosen), self.count_batches(chosen)
        for examples, order in chosen.windows(None if rates is None else (self.seed, first_step)):
            # A window has whole batches, so a few more in all: it finds its rates by its place.
            start = n_done * n_batches // n_rows
            steps = np.minimum(start + np.arange(self.count_batches(order)), n_batches - 1)
            self.n_steps = first_step + start * (action != "evaluate")
            share = examples.weight_of(order) / chosen.weight
            own = None if rates is None else rates[steps]
            loss += share * self._run_batches(examples, order, action, key, own, share)
            n_done, self._table = n_done + len(order), None
            if not np.isfinite(loss):
                break
        self.n_steps = first_step + n_batches * (action != "evaluate")
        return loss

    def _run_batches(
        self,
        examples: Examples,
        order: Indices,
        action: str,
        key: int,
        rates: Array | None,
        share: float = 1.0,
    ) -> float:
        """The mean loss over rows that have this share of the weight of the whole pass."""
        rows, weights, labels = examples.rows, examples.weights, examples.labels
        n_batches = -(-len(order) // self.batch_size)
        # Batches of equal size: a short last one would take a full step on a noisy gradient.
        edges = np.arange(0, (n_batches + 1) * len(order), len(order)) // n_batches
        # A step follows its own batch's mean loss; otherwise batches add up to the mean.
        scale = n_batches if action == "adam" else share
        shares = np.empty(len(order), self.dtype)
        if weights is None:
            shares.fill(scale / len(order))
        else:
            shares[:] = (own := weights[order]) / own.sum() * scale

        rows_per_call = rows.block_rows(WORK_PER_CALL // self._step_work * self.batch_size)
        calls = [*range(0, n_batches, max(1, rows_per_call // self.batch_size)), n_batches]
        total = 0.0
        for first, last in pairwise(calls):
            span = slice(edges[first], edges[last])
            block, places = rows.take(order[span])
            loss = self._kernel.run(
                self._table_of(block),
                places,
                shares[span],
                None if labels is None else labels[order[span]],
                edges[first : last + 1],
                action,
                key,
                noisy=action != "evaluate" or labels is None,
                rates=None if rates is None else rates[first:last],
                steps_done=first if action == "evaluate" else self.n_steps,
            )
            if not math.isfinite(loss):
                return np.nan
            total += loss
            if action != "evaluate":
                self.n_steps += last - first
                weight = scale if len(calls) == 2 else float(shares[span].sum())
                self._keep_precise(loss / max(weight, 1e-30))
        return total / scale

    def _keep_precise(self, loss: float) -> None:
        objective, stack = self.objective, self.stack
        if (
            stack.precision == "auto"
            and objective.loss == "squared"
            and not objective.frozen
            and loss < _NEARLY_EXACT * stack.scaling.total_variance
        ):
            self._widen()

    def _widen(self) -> None:
        self.stack.precision = "float32"
        self._kernel = self._new_kernel()
