"""Unsupervised feature learning on ordinary CPUs."""

from ._checkpoints import checkpoints
from ._persistence import load, save
from ._runtime import __version__, show_config
from .algebra import TensorMetric, flat_index, multi_dot, tensor_index, tensor_to_vec, vec_to_tensor
from .features import DiffusionMap, HybridFeatures, LanczosSVD, bidiagonalize, lanczos_svd
from .maps import SelfOrganizingMap, TwoLevelClustering, describe_clusters
from .networks import PatchAutoencoder, TensorAutoencoder, TensorClassifier
from .recommend import TagRecommender

__all__ = [
    "DiffusionMap",
    "HybridFeatures",
    "LanczosSVD",
    "PatchAutoencoder",
    "SelfOrganizingMap",
    "TagRecommender",
    "TensorAutoencoder",
    "TensorClassifier",
    "TensorMetric",
    "TwoLevelClustering",
    "__version__",
    "bidiagonalize",
    "checkpoints",
    "describe_clusters",
    "flat_index",
    "lanczos_svd",
    "load",
    "multi_dot",
    "save",
    "show_config",
    "tensor_index",
    "tensor_to_vec",
    "vec_to_tensor",
]
