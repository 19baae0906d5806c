"""Unsupervised feature learning on ordinary CPUs."""

from ._runtime import __version__, show_config
from .algebra import TensorMetric, flat_index, multi_dot, tensor_index, tensor_to_vec, vec_to_tensor
from .features import DiffusionMap, LanczosSVD, bidiagonalize, lanczos_svd
from .maps import SelfOrganizingMap
from .networks import TensorAutoencoder, TensorClassifier

__all__ = [
    "DiffusionMap",
    "LanczosSVD",
    "SelfOrganizingMap",
    "TensorAutoencoder",
    "TensorClassifier",
    "TensorMetric",
    "__version__",
    "bidiagonalize",
    "flat_index",
    "lanczos_svd",
    "multi_dot",
    "show_config",
    "tensor_index",
    "tensor_to_vec",
    "vec_to_tensor",
]
