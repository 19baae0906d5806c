"""Habits that all estimators share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from ._checkpoints import as_first_drawn
from ._input import Array

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
T = TypeVar("T")
Estimator = TypeVar("Estimator", bound=BaseEstimator)

# For scikit-learn's _parameter_constraints.
AUTO = StrOptions({"auto"})
COUNT = Interval(Integral, 1, None, closed="left")
WHOLE = Interval(Integral, 0, None, closed="left")
NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
SHARE = Interval(Real, 0, 1, closed="left")
SEED_AND_THREADS = {
    "random_state": ["random_state", np.random.Generator],
    "n_threads": [Integral, None],
}


class Derived:
    """Objects made from a fitted model for this machine's kernels. Copies start empty."""

    def __init__(self) -> None:
        self._objects: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Derived, ()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._objects:
            self._objects[key] = make()
        return self._objects[key]


def progress(losses: Iterable[float], name: str, total: int | None, shown: bool) -> Iterator[float]:
    """Pass on each epoch's loss, under a progress bar if one is asked for."""
    if not shown:
        yield from losses
        return
    with tqdm(desc=name, total=total, unit="epoch") as bar:
        for loss in losses:
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            bar.update()
            yield loss


def read_only(view: Array) -> Array:
    """For a view of fitted state: writing to it would leave the derived objects stale."""
    view.flags.writeable = False
    return view


def at_most(name: str, asked: int | None, default: int, limit: int, reason: str) -> int:
    """A default shrinks to the limit; an explicit value beyond it is an error."""
    if asked is not None and asked > limit:
        raise ValueError(f"{name}={asked} is too large: {reason}, so it can be at most {limit}.")
    return min(default, limit) if asked is None else int(asked)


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


def new_part(template: Estimator, seed: int, n_threads: int | None, verbose: bool) -> Estimator:
    """A clone, with a composite's settings where it has none of its own."""
    part = clone(template)
    settings = {"random_state": seed, "n_threads": n_threads}
    for name, value in part.get_params().items():  # also those of a pipeline's steps
        own = name.rpartition("__")[2]
        if (own in settings and value is None) or (own == "verbose" and verbose):
            part.set_params(**{name: settings.get(own, verbose)})
    return part


class Model(BaseEstimator):
    """Spares a small fit what scikit-learn would find out anew each time."""

    @classmethod
    @cache
    def _param_names(cls) -> list[str]:
        return super()._get_param_names()

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return list(cls._param_names())

    def _validate_params(self) -> None:
        kind: Any = type(self)
        for name in kind._parameter_constraints:
            if (value := getattr(self, name, ...)) is not ...:  # a subclass may lack it
                (_check_constant if type(value) in _CONSTANTS else _check)(kind, name, value)


def _check(kind: type[Model], name: str, value: Any) -> None:
    validate_parameter_constraints(kind._parameter_constraints, {name: value}, kind.__name__)


_CONSTANTS = {bool, int, float, str, type(None)}
_check_constant = lru_cache(4096, typed=True)(_check)


class Composite(Model):
    """An estimator with fitted parts, which follow a change of its thread count."""

    def set_params(self: Estimator, **params: Any) -> Estimator:
        BaseEstimator.set_params(self, **params)
        for name, part in vars(self).items():
            if "n_threads" in params and name.endswith("_") and hasattr(part, "n_threads"):
                part.set_params(n_threads=params["n_threads"])
        return self


def require_fitted(estimator: BaseEstimator) -> None:
    """check_is_fitted, without its cost on a fitted estimator: that would double a one-row call."""
    if not hasattr(estimator, "sample_shape_"):
        check_is_fitted(estimator, "sample_shape_")


class _Reseeded(threading.local):
    """Seeding a RandomState is twenty times as fast as making one."""

    def __init__(self) -> None:
        self.state = np.random.RandomState(0)


_reseeded = _Reseeded()


def draw_seed(random_state: Seed) -> int:
    """One 32-bit seed, from which everything random in a fit follows."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    if isinstance(random_state, int):
        _reseeded.state.seed(random_state)
        random_state = _reseeded.state
    seed = int(check_random_state(random_state).randint(2**32, dtype=np.int64))
    return as_first_drawn(seed) if random_state is None else seed
