"""What a user passes, turned into blocks of flat rows plus a sample shape."""

from ._arrays import check_indices, real_array, refuse_non_finite
from ._dask import is_dask
from ._per_row import per_row, portable
from ._rows import (
    BLOCK_ELEMENTS,
    ELEMENTS_PER_CALL,
    Array,
    Block,
    Indices,
    JoinedRows,
    Rows,
    Samples,
    Shape,
    drawn_rows,
    mixed_groups,
    read_ahead,
    result_type,
    spans,
    with_values,
)
from ._samples import as_rows, column_names, read_samples, read_training_samples, read_weights

__all__ = [
    "BLOCK_ELEMENTS",
    "ELEMENTS_PER_CALL",
    "Array",
    "Block",
    "Indices",
    "JoinedRows",
    "Rows",
    "Samples",
    "Shape",
    "as_rows",
    "check_indices",
    "column_names",
    "drawn_rows",
    "is_dask",
    "mixed_groups",
    "per_row",
    "portable",
    "read_ahead",
    "read_samples",
    "read_training_samples",
    "read_weights",
    "real_array",
    "refuse_non_finite",
    "result_type",
    "spans",
    "with_values",
]
