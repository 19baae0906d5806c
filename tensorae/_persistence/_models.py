"""A whole fitted model as a tree, and back."""

from __future__ import annotations

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .._archive import Tree
from ._values import decoded, encoded

# What a tree of the wrong form can raise on its way to the checks.
_FAULTS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def tree_of(model: BaseEstimator) -> Tree:
    if not isinstance(model, BaseEstimator):
        raise ValueError(f"save takes a fitted model and then a path; got {model!r} first.")
    tree = encoded(model)
    _require_fitted(model)
    model_of(tree, "The model cannot be saved")  # found now, while the model still exists
    return tree


def model_of(tree: Tree, complaint: str) -> BaseEstimator:
    try:
        model = decoded(tree)
        if not isinstance(model, BaseEstimator):
            raise ValueError("it holds no model")
        _require_fitted(model)
    except _FAULTS as error:
        cause = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"{complaint}: {cause}") from error
    return model


def _require_fitted(model: BaseEstimator | str | None) -> None:
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            _require_fitted(step)
    elif model not in (None, "passthrough"):
        check_is_fitted(model)
