"""What every build of kernels.pxi exports. There is no such module at run time."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class Table:
    def __init__(self, table: Any) -> None: ...

class Metric:
    def __init__(self, shape: Sequence[int], taps: Sequence[_Array], constant: float) -> None: ...
    def apply(self, table: Table, out: _Array, n_threads: int) -> bool: ...

class Layer:
    def __init__(
        self,
        weights: _Array,
        bias: _Array,
        n_inputs: int,
        n_outputs: int,
        activation: str,
        transposed: bool,
        format: str,
    ) -> None: ...

class Network:
    def __init__(
        self,
        layers: list[Layer],
        scaling: _Array,
        multiplies_sparse: bool,
        capacity: int,
        n_threads: int,
    ) -> None: ...
    def apply(self, table: Table, out: _Array, output_scaling: _Array | None = None) -> bool: ...

class Trainer(Network):
    def __init__(
        self,
        layers: list[Layer],
        scaling: _Array,
        multiplies_sparse: bool,
        capacity: int,
        n_threads: int,
        *,
        n_frozen: int,
        regularisers: list[dict[str, float]],
        rate_factors: list[float],
        loss: str,
        metric: Metric,
        euclidean_weight: float,
        smoothing: float,
        weight_decay: float,
    ) -> None: ...
    def run(
        self,
        table: Table,
        chosen: NDArray[np.intp],
        weights: _Array,
        labels: NDArray[np.intp] | None,
        edges: NDArray[np.intp],
        action: str,
        key: int,
        noisy: bool,
        rates: _Array | None = None,
        steps_done: int = 0,
    ) -> _Array: ...

class Kernels(Protocol):
    INPUT_LIMIT: float

    def padded(self, width: int) -> int: ...
    def fill_uniform(
        self,
        weights: _Array,
        n_columns: int,
        limit: float,
        key: int,
        mirrored: bool,
        n_threads: int,
    ) -> None: ...
    def add_column_statistics(
        self, table: Table, weights: _Array, origin: _Array, statistics: _Array, n_threads: int
    ) -> None: ...

    Table: type[Table]
    Metric: type[Metric]
    Layer: type[Layer]
    Network: type[Network]
    Trainer: type[Trainer]
