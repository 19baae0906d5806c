"""Habits that all estimators share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


@contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """Check the arguments, then undo the block's assignments if it fails or is interrupted."""
    estimator._validate_params()
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise


def require_fitted(estimator: BaseEstimator) -> None:
    """check_is_fitted, without its cost on a fitted estimator: that would double a one-row call."""
    if not hasattr(estimator, "sample_shape_"):
        check_is_fitted(estimator, "sample_shape_")


def draw_seed(random_state: Seed) -> int:
    """One 32-bit seed, from which everything random in a fit follows."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    return int(check_random_state(random_state).randint(2**32, dtype=np.int64))
