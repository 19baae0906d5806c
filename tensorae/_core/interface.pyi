"""What every build of kernels.pxi exports. There is no such module at run time."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class Table:
    has_rising_indices: bool
    longest_row: int
    def __init__(self, table: Any) -> None: ...

class Metric:
    def __init__(self, shape: Sequence[int], taps: Sequence[_Array], constant: float) -> None: ...
    def apply(self, table: Table, out: _Array, n_threads: int) -> bool: ...

class MetricRoot:
    def __init__(self, shape: Sequence[int], bands: Sequence[_Array], constant: float) -> None: ...
    def apply(self, table: Table, origins: Table | None, out: _Array, n_threads: int) -> bool: ...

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
        factor_shapes: Sequence[tuple[int, int]] = (),
        expands: bool = False,
    ) -> None: ...

class Network:
    def __init__(
        self,
        layers: list[Layer],
        scaling: _Array | None,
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
    ) -> float: ...

class SparseMatrix:
    def __init__(self, starts: _Array, indices: _Array, values: _Array, n_columns: int) -> None: ...

class Operator:
    def __init__(
        self,
        matrix: Table | SparseMatrix | _Array,
        n_columns: int,
        n_threads: int,
        scaling: _Array | None = None,
        is_gram: bool = False,
    ) -> None: ...
    def apply(
        self, x: _Array | None, u: _Array | None, y: _Array | None, adds_to_u: bool = False
    ) -> None: ...

class Basis(Operator):
    def admit(self, row: int, n_near: int, noise: float) -> tuple[float, float, bool]: ...

class Gaussians:
    def __init__(
        self, centres: Table, scaling: _Array, holds_bytes: bool, format: str, n_threads: int
    ) -> None: ...
    def apply(
        self,
        rows: _Array,
        holds_bytes: bool,
        sharpness: float,
        out: _Array,
        n_centres: int,
        n_threads: int,
    ) -> None: ...

class DenseIndex:
    def __init__(
        self,
        points: _Array,
        n_columns: int,
        starts: _Array,
        centres: _Array,
        kind: str,
        format: str,
        n_threads: int,
        measured: _Array | None = None,
        measured_columns: int = 0,
    ) -> None: ...
    def search(
        self,
        queries: Table,
        k: int,
        factor: float,
        unit: float,
        homes: _Array | None,
        reach: float,
        needs_distances: bool,
        n_threads: int,
        sketches: Table | None = None,
    ) -> tuple[_Array, _Array] | None: ...

class SparseIndex:
    def __init__(self, points: Table, by_column: SparseMatrix, factor: float) -> None: ...
    def search(self, queries: Table, k: int, n_threads: int) -> tuple[_Array, _Array] | None: ...

class Ranker:
    def __init__(
        self,
        by_tag: SparseMatrix,
        tags: SparseMatrix,
        log_bias: _Array,
        n_neighbours: int,
        sharpness: float,
        floor: float,
        prior_power: float,
    ) -> None: ...
    def rank(
        self, queries: Table, priors: _Array | None, scores: _Array, ids: _Array, n_threads: int
    ) -> None: ...

class Patches:
    def __init__(
        self, runs: _Array, run_length: int, scaling: _Array, contrast_floor: float
    ) -> None: ...
    def draw(
        self, table: Table, samples: _Array, corners: _Array, out: _Array, n_threads: int
    ) -> bool: ...

class FilterBank:
    def __init__(
        self,
        patches: Patches,
        layer: Layer,
        negative_bias: _Array,
        n_filters: int,
        corners: _Array,
        starts: _Array,
        cells: SparseMatrix,
        takes_root: bool,
        n_threads: int,
    ) -> None: ...
    def apply(self, table: Table, out: _Array, n_threads: int) -> bool: ...

class Kernels(Hashable, Protocol):
    INPUT_LIMIT: float
    SKETCH_ALLOWANCE: float

    def address_of(self, array: _Array) -> int: ...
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
    def column_sums(
        self, table: Table, weights: _Array | None, origin: _Array, n_threads: int
    ) -> _Array: ...
    def merged_column_sums(self, some: _Array, more: _Array) -> _Array: ...
    def summarise_columns(
        self, s: _Array, origin: _Array, weight: float, adds_zeros: bool
    ) -> tuple[float, bool]: ...
    def add_group_sums(
        self,
        table: Table,
        groups: _Array,
        weights: _Array | None,
        n_groups: int,
        has_gaps: bool,
        totals: _Array,
        n_threads: int,
    ) -> None: ...
    def are_usable_rows(self, table: Table, scaling: _Array, n_threads: int) -> bool: ...
    def are_whole_numbers(
        self, table: Table, scaling: _Array, tolerance: float, n_threads: int
    ) -> bool: ...
    def fingerprint_rows(self, table: Table, out: _Array, n_threads: int) -> None: ...
    def multiply_into(
        self,
        left: SparseMatrix | _Array,
        right: _Array,
        out: _Array,
        n_columns: int,
        n_threads: int,
        scale: float = 1,
        shift: float = 0,
        carry: float = 0,
        turns_right: bool = False,
    ) -> None: ...
    def copy_rows(
        self,
        table: Table,
        scaling: _Array | float,
        out: _Array,
        n_threads: int,
        by_row: bool = False,
        chosen: _Array | None = None,
    ) -> None: ...
    def limit_rows(
        self,
        table: Table,
        scaling: _Array,
        means: _Array,
        factor: float,
        out: _Array,
        n_threads: int,
    ) -> None: ...
    def fill_gaps(
        self, table: Table, stand_ins: _Array, chosen: _Array, out: _Array, n_threads: int
    ) -> None: ...
    def all_distances(
        self,
        some: _Array,
        others: _Array | None,
        n_columns: int,
        out: _Array,
        takes_root: bool,
        n_threads: int,
    ) -> bool: ...
    def add_gram(
        self,
        left: Table,
        right: Table | None,
        scaling: _Array | None,
        total: _Array,
        n_threads: int,
        holds_bytes: bool = False,
        format: str = "full",
    ) -> None: ...
    def number_distinct(self, hashes: _Array) -> tuple[_Array, _Array]: ...
    def find_pieces(self, links: SparseMatrix, n_own: int) -> tuple[int, _Array]: ...
    def column_gaps(
        self, some: _Array, others: _Array, factors: _Array, n_threads: int
    ) -> _Array: ...
    def balance_links(
        self, links: SparseMatrix, copies: _Array, alpha: float, n_threads: int
    ) -> tuple[_Array, _Array, _Array]: ...
    def step_from(
        self,
        distances: _Array,
        ids: _Array,
        widths: _Array,
        node_widths: _Array,
        pulls: _Array,
        samples: _Array,
        embedding: _Array,
        eigenvalues: _Array,
        n_threads: int,
    ) -> _Array: ...
    def normalise_points(self, points: _Array, mean: _Array) -> float: ...
    def weigh_counts(self, table: Table, idf: _Array, out: _Array, n_threads: int) -> None: ...
    def link_neighbours(
        self, distances: _Array, ids: _Array, widths: _Array, n_threads: int
    ) -> tuple[_Array, _Array, _Array]: ...
    def move_prototypes(
        self,
        down: _Array,
        along: _Array,
        radius: float,
        sums: _Array,
        masses: _Array,
        lowest: _Array,
        highest: _Array,
        old: _Array,
        moved: _Array,
        n_threads: int,
    ) -> None: ...
    def agglomerate(
        self, between: _Array, weights: _Array, linkage: str, tree: _Array, n_threads: int
    ) -> None: ...
    def order_leaves(self, tree: _Array) -> tuple[_Array, _Array, _Array]: ...
    def shuffled(self, numbers: _Array, seed: int, step: int, window: int = 0) -> _Array: ...
    def add_scatter(
        self,
        table: Table,
        factor: float,
        centres: _Array,
        parents: _Array,
        finest: _Array,
        weights: _Array,
        totals: _Array,
        n_threads: int,
    ) -> None: ...
    def davies_bouldin_curve(
        self, scatter: _Array, gaps: _Array, parents: _Array
    ) -> list[float]: ...
    def judge_splits(
        self, squares: _Array, shares: _Array, edges: _Array, sharpness: float
    ) -> tuple[list[float], list[float]]: ...
    def use_bfloat16_gemm(self, address: int) -> None: ...
    def add_sparse_gram(self, table: Table, total: _Array, n_threads: int) -> None: ...

    SparseMatrix: type[SparseMatrix]
    Operator: type[Operator]
    Basis: type[Basis]
    Gaussians: type[Gaussians]
    DenseIndex: type[DenseIndex]
    SparseIndex: type[SparseIndex]
    Patches: type[Patches]
    FilterBank: type[FilterBank]
    Ranker: type[Ranker]
    Table: type[Table]
    Metric: type[Metric]
    MetricRoot: type[MetricRoot]
    Layer: type[Layer]
    Network: type[Network]
    Trainer: type[Trainer]
