"""Training on a cluster: copies of the network learn from different blocks, and are averaged."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._input import Array, Indices, Rows, mixed_groups
from .._input._dask import DaskRows, merged, shared
from ._examples import Chosen, Examples, Stream
from ._layers import Stack, parameters_of
from ._trainer import Objective, Trainer

# Averaged copies learn less than one that takes all their steps, so a short job gets few of them:
# sqrt(its steps / this), down to a power of two.
_STEPS_FOR_A_COPY = 500
_MOST_STEPS_APART = 128


@dataclass(frozen=True)
class _Round:
    """What every task of one round of steps has in common."""

    stack: Stack
    objective: Objective
    settings: dict[str, Any]
    left_out: Indices
    weight: float  # of all the rows
    action: str
    key: int
    rates: Array | None

    def __call__(
        self, rows: Rows, weights: Array | None, labels: Indices | None, turn: int, n_turns: int
    ) -> tuple[Any, ...]:
        """Train a copy on every n_turns-th row. The results come times those rows' share."""
        stack, objective = copy.deepcopy((self.stack, self.objective))
        examples, first_row = Examples(rows, weights, labels), rows.first_row or 0
        chosen = examples.counted_among(np.arange(turn, rows.n_rows, n_turns))
        chosen = chosen[~np.isin(chosen + first_row, self.left_out)]
        if not len(chosen):
            return 0.0, 0.0, 0, (0.0,) * len(parameters_of(objective.layers))
        # Each copy gets an order and noise of its own.
        salt = (first_row + turn) * 0x9E3779B1 % 2**31
        settings = {**self.settings, "n_threads": 1, "seed": self.key ^ salt}
        trainer = Trainer(stack, objective, examples, **settings)
        share = examples.weight_of(chosen) / self.weight
        n_steps, rates = trainer.count_batches(chosen), self.rates
        rates = None if rates is None else rates[np.arange(n_steps) * len(rates) // n_steps]
        loss = trainer._pass(chosen, self.action, trainer.seed, rates)
        arrays = tuple(share * parameters.array for parameters in trainer.parameters)
        return share, share * loss, stack.precision != self.stack.precision, arrays


class AveragingTrainer(Trainer):
    """Each round, a few blocks train a copy each, and the copies' weights and moments are averaged.

    How many depends on the data and the epochs alone, so every cluster gives the same bits.
    """

    def __init__(
        self, stack: Stack, objective: Objective, examples: Examples, n_epochs: int, **settings: Any
    ) -> None:
        rows = examples.rows
        assert isinstance(rows, DaskRows)
        batch_size, rng = settings["batch_size"], np.random.default_rng(settings["seed"])
        most = math.sqrt(n_epochs * rows.n_rows / batch_size / _STEPS_FOR_A_COPY)
        n_copies = 2 ** int(math.log2(max(1, most)))
        if len(rows.lazy_blocks) > 1 and rows.n_bytes <= rows.room:
            # Sorted data has unlike blocks, and a copy would forget all but its last. Small blocks
            # would make for short rounds.
            size = min(_MOST_STEPS_APART * batch_size, -(-rows.n_rows // n_copies))
            rows, reordered = rows.dealt(size, rng)
            examples = Examples(rows, reordered(examples.weights), reordered(examples.labels))
        self.n_copies = min(n_copies, len(rows.lazy_blocks))
        # Two copies with half batches take as many steps as one process, and no more noise.
        self.batch_share = 1 / min(self.n_copies, 2)
        settings["batch_size"] = math.ceil(batch_size * self.batch_share)
        super().__init__(stack, objective, examples, **settings)
        self.rows, self.settings = rows, settings

    def count_batches(self, chosen: Chosen) -> int:
        """Of one copy."""
        return -(-len(chosen) // (self.batch_size * self.n_copies))

    def _pass(self, chosen: Chosen, action: str, key: int, rates: Array | None) -> float:
        assert isinstance(chosen, Stream)
        if not chosen.examples.rows.is_on_cluster:  # the validation rows
            return super()._pass(chosen, action, key, rates)
        sizes, first_step = np.diff(self.rows.starts), self.n_steps
        if rates is None:
            turns = [(block, 0, 1) for block in range(len(sizes))]
            loss = self._round(chosen, turns, action, key, None)
        else:
            counts = (-(-sizes // (_MOST_STEPS_APART * self.batch_size))).tolist()
            turns = [(block, i, n) for block, n in enumerate(counts) for i in range(n)]
            rng = np.random.default_rng([self.seed, first_step])
            rounds, loss = mixed_groups(len(turns), -(-len(turns) // self.n_copies), rng), 0.0
            for number, members in enumerate(rounds):
                start, stop = (len(rates) * n // len(rounds) for n in (number, number + 1))
                # The copies' batches add up to a larger one, which bears a higher rate.
                own = rates[start : max(stop, start + 1)] * math.sqrt(
                    len(members) * self.batch_share
                )
                self.n_steps = first_step + start
                loss += self._round(chosen, [turns[i] for i in members], action, key, own)
        self.n_steps = first_step + self.count_batches(chosen) * (action != "evaluate")
        return loss

    def _round(
        self,
        chosen: Stream,
        turns: list[tuple[int, int, int]],
        action: str,
        key: int,
        rates: Array | None,
    ) -> float:
        """Set the parameters to the copies' mean; returns these rows' part of the mean loss."""
        objective, rows = self.objective, self.rows
        stack = Stack(objective.frozen + objective.layers, self.stack.scaling, self.stack.precision)
        settings = {**self.settings, "n_steps": self.n_steps}
        job = _Round(stack, objective, settings, chosen.left_out, chosen.weight, action, key, rates)
        once = shared(job)
        weights, labels = rows.pieces(self.examples.weights), rows.pieces(self.examples.labels)
        share, loss, has_widened, arrays = merged(
            [rows.call(once, i, weights[i], labels[i], *turn) for i, *turn in turns]
        )
        if share and np.isfinite(loss) and action != "evaluate":
            for parameters, array in zip(self.parameters, arrays, strict=True):
                if action == "gradient":
                    parameters.array[:, 1] = array[:, 1]
                else:
                    np.divide(array, share, out=parameters.array)
        if has_widened:
            self._widen()
        return float(loss)
