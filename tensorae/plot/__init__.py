"""Figures of fitted models, in matplotlib.

A function that draws one panel takes ``ax=`` and returns the axes; the others return a figure.
Names are drawn as they are typed, never as mathematics.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("Figures need matplotlib: pip install 'tensorae[plot]'") from error

from ._curves import diffusion_scatter, loss_curve, singular_values
from ._hierarchy import dendrogram, k_curve
from ._maps import cluster_map, component_planes, hits, umatrix
from ._tensors import filters, reconstructions

__all__ = [
    "cluster_map",
    "component_planes",
    "dendrogram",
    "diffusion_scatter",
    "filters",
    "hits",
    "k_curve",
    "loss_curve",
    "reconstructions",
    "singular_values",
    "umatrix",
]
