"""Tensor auto-encoders, their one trainer, and the classifier on top of them."""

from ._autoencoder import TensorAutoencoder
from ._classifier import TensorClassifier
from ._patches import PatchAutoencoder

__all__ = ["PatchAutoencoder", "TensorAutoencoder", "TensorClassifier"]
