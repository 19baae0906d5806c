"""Hidden layers and a softmax layer, trained as a whole under noise that validation rows choose."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_softmax

from .._input import Indices
from ..algebra import TensorMetric
from ._examples import Examples
from ._layers import DenseLayer, Parameters, Stack
from ._solvers import Solver
from ._trainer import Objective, Regularisers

_VALIDATION_SHARE = 0.15
_VALIDATION_ROWS = 50, 3000  # with fewer, the choice would be a lottery


@dataclass(frozen=True)
class Masking:
    """The shares of the input, and of the hidden units, that are masked."""

    noise: float
    dropout: float


@dataclass(frozen=True)
class FineTuning:
    solver: Solver
    n_classes: int
    smoothing: float
    weight_decay: float
    seed: int

    def run(
        self, hidden: Stack, examples: Examples, options: list[Masking]
    ) -> tuple[Stack, Masking, list[float]]:
        """The trained stack, the option that it used, and its losses.

        Each option gets half of the epochs without the validation rows. The best goes on with them.
        """
        solver, held = self.solver, self._validation_rows(examples)
        if len(options) == 1 or not len(held) or solver.name == "gd" or int(solver.n_epochs) < 2:
            stack = self._with_softmax(hidden)
            return stack, options[0], self._train(solver, stack, examples, options[0], 0)

        weights = np.ones(examples.rows.n_rows) if examples.weights is None else examples.weights
        training = replace(examples, weights=weights.copy())
        training.weights[held] = 0  # type: ignore[index]
        validation = examples.of(examples.rows.subset(held), held)
        first_half = replace(solver, n_epochs=int(solver.n_epochs) // 2)

        def tried(option: Masking) -> tuple[Stack, Masking, list[float]]:
            stack = self._with_softmax(hidden)
            return stack, option, self._train(first_half, stack, training, option, 0)

        stack, best, losses = min(map(tried, options), key=lambda t: self._loss(t[0], validation))
        second_half = replace(solver, n_epochs=int(solver.n_epochs) - len(losses))
        return stack, best, losses + self._train(second_half, stack, examples, best, 2)

    def _validation_rows(self, examples: Examples) -> Indices:
        n_counted, (fewest, most) = len(examples.counted()), _VALIDATION_ROWS
        n_held = min(int(_VALIDATION_SHARE * n_counted), most, 2**25 // examples.rows.n_columns)
        return examples.drawn(n_held if n_held >= fewest else 0, self.seed)

    def _with_softmax(self, hidden: Stack) -> Stack:
        layers = copy.deepcopy(hidden.layers)
        for layer in layers:  # drop any solver state that partial_fit left
            layer.weights.set_planes(1)
            layer.bias.set_planes(1)
        n_codes, dtype = layers[-1].n_outputs, layers[-1].dtype
        weights, bias = (Parameters(n, self.n_classes, dtype) for n in (n_codes, 1))
        return Stack(
            [*layers, DenseLayer(weights, bias, "linear")], hidden.scaling, hidden.precision
        )

    def _train(
        self, solver: Solver, stack: Stack, examples: Examples, masking: Masking, stage: int
    ) -> list[float]:
        shares = [masking.noise] + [masking.dropout] * (len(stack.layers) - 1)
        objective = Objective(
            stack.layers,
            [Regularisers(masking=share) for share in shares],
            "softmax",
            TensorMetric(self.n_classes, 0),
            smoothing=self.smoothing,
            weight_decay=self.weight_decay,
        )
        return solver.solve("classifier", stack, objective, examples, self.seed + stage).losses

    def _loss(self, stack: Stack, examples: Examples) -> float:
        rows = examples.rows
        logits = np.empty((rows.n_rows, self.n_classes), stack.layers[-1].dtype)
        stack.apply(rows, slice(None), logits, self.solver.n_threads)
        losses = -log_softmax(logits, axis=1)[np.arange(rows.n_rows), examples.labels]
        return float(np.average(losses, weights=examples.weights))
