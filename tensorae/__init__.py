"""Unsupervised feature learning on ordinary CPUs."""

from ._runtime import __version__, show_config
from .algebra import TensorMetric, flat_index, multi_dot, tensor_index, tensor_to_vec, vec_to_tensor
from .networks import TensorAutoencoder, TensorClassifier

__all__ = [
    "TensorAutoencoder",
    "TensorClassifier",
    "TensorMetric",
    "__version__",
    "flat_index",
    "multi_dot",
    "show_config",
    "tensor_index",
    "tensor_to_vec",
    "vec_to_tensor",
]
