"""Adam with its schedule and stopping rule, and the paper's batch gradient descent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from .._estimator import progress
from .._input import Array, spans
from ._averaging import AveragingTrainer
from ._examples import Chosen, Examples
from ._factored import FactoredLayer
from ._layers import DenseLayer, Stack
from ._trainer import Objective, Trainer

N_PLANES = {"adam": 3, "gd": 2}

# Adam's rate rises over the first steps, holds, then falls in a line to zero.
WARM_UP_STEPS = 30
COOLING_SHARE = 0.5
# With n_epochs="auto": the most steps at the full rate, within bounds on the epochs.
AUTO_STEPS = 2000
AUTO_EPOCHS = 5, 500
FACTORED_STEPS = 200
FACTORED_EPOCHS = 2, 20
FACTORED_RATE = 0.003
STEPS_BETWEEN_CHECKS = 50
GD_AUTO_EPOCHS = 1000
# Where the end is not known, the rate falls as 1 / sqrt(1 + steps / ONLINE_STEPS), to a tenth.
ONLINE_STEPS = 300


@dataclass
class History:
    """The losses of one stage of training, one per epoch."""

    name: str
    losses: list[float] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)  # by epochs done


def adam_rates(steps: Array, n_total: int | None, n_cooling: int = 1) -> Array:
    """The share of the full rate at those steps (from 0), out of n_total if that is known."""
    if n_total is None:
        return np.minimum((steps + 1) / WARM_UP_STEPS, 1)
    warming = (steps + 1) / min(WARM_UP_STEPS, max(1, n_total / 5))
    return np.minimum(np.minimum(warming, (n_total - steps) / n_cooling), 1)


def auto_rate(layer: DenseLayer, stack: Stack) -> float:
    """The wider a layer's input, the lower its rate.

    Adam moves each weight by about the rate, so a unit moves by up to the rate times its input's
    L1 norm. The constants are those that did best on validation rows of images, sound and tables.
    """
    if isinstance(layer, FactoredLayer):  # it starts near its goal: a share of its entries' size
        return FACTORED_RATE * float(np.sqrt(np.mean(layer.factors[0] ** 2)))
    width, size = float(layer.n_inputs), 1.0
    if layer is stack.layers[0]:
        size = math.sqrt(stack.scaling.mean_square) or 1.0
        width = max(1.0, stack.scaling.l1_norm / size)
    elif layer.reads_codes and layer.activation == "relu":
        # Its inputs are never negative, so one step shifts a unit on every row, and may kill it.
        size = 5.0
    return min(0.01, 0.3 / width**0.75) / size


@dataclass(frozen=True)
class Solver:
    """An estimator's training arguments."""

    name: str
    n_epochs: int | str
    batch_size: int
    learning_rate: float | str
    n_threads: int
    verbose: bool
    threshold: float
    validation_fraction: float
    tol: float
    patience: int

    def trainer(
        self, stack: Stack, objective: Objective, examples: Examples, seed: int, n_steps: int = 0
    ) -> Trainer:
        rate = self.learning_rate
        n_epochs = AUTO_EPOCHS[0] if isinstance(self.n_epochs, str) else self.n_epochs
        on_cluster = partial(AveragingTrainer, n_epochs=n_epochs)
        return (on_cluster if examples.rows.is_on_cluster else Trainer)(
            stack,
            objective,
            examples,
            n_planes=N_PLANES[self.name],
            rate_factors=[
                auto_rate(layer, stack) if isinstance(rate, str) else rate
                for layer in objective.layers
            ],
            batch_size=self.batch_size,
            seed=seed,
            n_threads=self.n_threads,
            n_steps=n_steps,
        )

    def solve(
        self, name: str, stack: Stack, objective: Objective, examples: Examples, seed: int
    ) -> History:
        """Run one stage from a fresh solver state to its end, and free that state."""
        trainer, history = self.trainer(stack, objective, examples, seed), History(name)
        journal = trainer.start_journal(repr(replace(self, n_threads=1, verbose=False)))
        rows = trainer.examples.counted()
        if self.name == "gd":
            n_epochs = GD_AUTO_EPOCHS if isinstance(self.n_epochs, str) else self.n_epochs
            epochs = self._descend(trainer, rows, n_epochs)
        elif isinstance(self.n_epochs, str):
            epochs = self._adam_until_level(trainer, history)
        else:
            n_cooling = COOLING_SHARE * self.n_epochs * trainer.count_batches(rows)
            epochs = self._adam(trainer, rows, self.n_epochs, max(1, int(n_cooling)))

        total = None if isinstance(self.n_epochs, str) else self.n_epochs
        for loss in progress(epochs, name, total, self.verbose):
            history.losses.append(self._checked(loss))
        if history.losses and self.name == "gd":  # no epoch has seen its last update yet
            self._checked(trainer.evaluate(rows))
        journal.write()
        parameters, trainer.journal = trainer.parameters, None
        # They hold the arrays that are about to be replaced, one by one.
        del trainer, epochs, journal
        for item in parameters:
            item.set_planes(1)
        stack.forget_packed_weights()
        return history

    def one_epoch(self, trainer: Trainer, is_settled: bool) -> float:
        """One more pass, for training whose end is not known. A settled model has cooled down."""
        rows, before = trainer.examples.counted(), []
        # A copy would double the cost of a few steps, which at our own rate cannot go far wrong.
        if self.learning_rate != "auto" or trainer.count_batches(rows) > 8:
            before = [(item, item.array.copy()) for item in trainer.parameters]
        try:
            if self.name == "gd":
                (loss,) = self._descend(trainer, rows, 1)
                return self._checked(loss)
            steps = trainer.n_steps + np.arange(trainer.count_batches(rows))
            decay = np.maximum(0 if is_settled else (1 + steps / ONLINE_STEPS) ** -0.5, 0.1)
            return self._checked(trainer.adam_epoch(rows, adam_rates(steps, None) * decay))
        except BaseException:
            for item, array in before:
                item.array[...] = array
            raise
        finally:
            trainer.stack.forget_packed_weights()

    def _checked(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise ValueError(
                f"Training diverged at learning_rate={self.learning_rate!r}. Lower it, or leave "
                "learning_rate and the scaling at 'auto'."
            )
        return loss

    def _adam(
        self, trainer: Trainer, rows: Chosen, n_epochs: int, n_cooling: int
    ) -> Iterator[float]:
        n_batches = trainer.count_batches(rows)
        n_total = trainer.n_steps + n_epochs * n_batches
        for epochs in spans(n_epochs, max(1, 2**12 // n_batches)):  # short ones share the work
            steps = trainer.n_steps + np.arange((epochs.stop - epochs.start) * n_batches)
            for rates in adam_rates(steps, n_total, n_cooling).reshape(-1, n_batches):
                yield trainer.adam_epoch(rows, rates)

    def _adam_until_level(self, trainer: Trainer, history: History) -> Iterator[float]:
        """Hold the rate until the validation loss levels off, then cool down on all the rows."""
        training, validation = trainer.examples.split(self.validation_fraction, trainer.seed)
        n_batches = trainer.count_batches(training)
        between_checks = -(-STEPS_BETWEEN_CHECKS // n_batches)
        checks: list[float] = []
        n_steps, bounds = AUTO_STEPS, AUTO_EPOCHS
        if isinstance(trainer.objective.layers[0], FactoredLayer):
            n_steps, bounds = FACTORED_STEPS, FACTORED_EPOCHS
        for epoch in range(1, int(np.clip(n_steps // n_batches, *bounds)) + 1):
            steps = trainer.n_steps + np.arange(n_batches)
            yield trainer.adam_epoch(training, adam_rates(steps, None))
            if epoch % between_checks:
                continue
            if len(validation):
                history.validation_losses[epoch] = trainer.evaluate(validation)
            checks.append(history.validation_losses.get(epoch, history.losses[-1]))
            # At the full rate one check is noisy: stopping on single checks would be a lottery.
            n = max(self.patience, len(checks) // 3)
            if len(checks) >= 2 * n and sum(checks[-n:]) > (1 - self.tol) * sum(
                checks[-2 * n : -n]
            ):
                break
        rows, n_epochs = trainer.examples.counted(), -(-epoch // 2)
        yield from self._adam(trainer, rows, n_epochs, n_epochs * trainer.count_batches(rows))

    def _descend(self, trainer: Trainer, rows: Chosen, n_epochs: int) -> Iterator[float]:
        """Algorithm 1: one step per pass over all rows, while the loss is above the threshold.

        learning_rate="auto" raises the rate while the loss falls; a step that raised the loss is
        taken back, and the rate is halved.
        """
        adapts = isinstance(self.learning_rate, str)
        scaling = trainer.stack.scaling
        widest = max(layer.n_inputs for layer in trainer.objective.layers)
        rate = 0.1 / (widest * max(1, scaling.mean_square)) if adapts else float(self.learning_rate)
        accepted = np.inf
        for epoch in range(n_epochs):
            loss = trainer.find_gradient(rows)
            if adapts and epoch and not loss <= 1.02 * accepted:  # noise may raise it a little
                rate /= 2
                trainer.take_back()
            else:
                rate *= 1.1 if adapts and loss < accepted else 1
                accepted = loss
                if adapts and n_epochs > 1:
                    trainer.remember()
            yield accepted
            if accepted <= self.threshold or (adapts and 0 < epoch == n_epochs - 1):
                return  # a last adapted step would go unchecked
            for parameters in trainer.parameters:
                gradient = parameters.plane(1)
                with np.errstate(over="ignore", invalid="ignore"):  # the next loss shows it
                    gradient *= -rate
                    gradient += parameters.values
                parameters.values[...] = gradient
