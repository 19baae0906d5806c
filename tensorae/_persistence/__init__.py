"""Models in files. docs/saved-models.md describes the format.

The rest of the package is imported on first use, since it imports every kind of model.
"""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator

from .._archive import FilePath, read_archive, write_archive
from .._runtime import __version__

__all__ = ["load", "save"]

_KIND = "tensorae model"


def save(model: BaseEstimator, path: FilePath) -> None:
    """Write a fitted estimator or tensorizer, or a Pipeline of them, to one file.

    A file of that name is replaced only once the new one is whole. Raises ValueError for a model
    that `load` could not bring back.
    """
    from ._models import tree_of

    write_archive(path, _KIND, {"tensorae": __version__, "model": tree_of(model)})


def load(path: FilePath) -> Any:
    """The model that `save` wrote. No code from the file is run.

    Raises ValueError for a file that is cut short, altered, foreign, or of a newer format.
    """
    from ._models import model_of

    tree = read_archive(path, _KIND)
    model = tree.get("model") if isinstance(tree, dict) else None
    return model_of(model, f"{path} is damaged, or needs a newer tensorae")
