"""Linear and spectral features: the Lanczos SVD and diffusion maps."""

from ._diffusion import DiffusionMap
from ._hybrid import HybridFeatures
from ._lanczos_svd import LanczosSVD
from ._svd import bidiagonalize, lanczos_svd

__all__ = ["DiffusionMap", "HybridFeatures", "LanczosSVD", "bidiagonalize", "lanczos_svd"]
