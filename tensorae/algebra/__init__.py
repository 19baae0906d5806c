"""Tensor algebra: index maps, the multi-dot product and the tensor distance."""

from ._indexing import flat_index, tensor_index, tensor_to_vec, vec_to_tensor
from ._metric import TensorMetric
from ._multi_dot import multi_dot

__all__ = [
    "TensorMetric",
    "flat_index",
    "multi_dot",
    "tensor_index",
    "tensor_to_vec",
    "vec_to_tensor",
]
