"""Fuse two modalities in very different units, each of which tells half of the label."""

import numpy as np

from tensorae import TensorClassifier
from tensorae.represent import fuse

rng = np.random.default_rng(0)
labels = np.arange(120) % 4
pictures = 128 + 40 * (rng.normal(size=(2, 6, 6))[labels // 2] + rng.normal(0, 0.5, (120, 6, 6)))
spectra = 1e-3 * (rng.normal(size=(2, 3, 4))[labels % 2] + rng.normal(0, 0.5, (120, 3, 4)))

X, X_test = fuse(pictures[:80], spectra[:80]), fuse(pictures[80:], spectra[80:])
model = TensorClassifier(random_state=0).fit(X, labels[:80])
print(f"Shapes {pictures.shape[1:]} and {spectra.shape[1:]} make a tensor of shape {X.shape[1:]}")
print(f"Test accuracy: {model.score(X_test, labels[80:]):.0%}")
