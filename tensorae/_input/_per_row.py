"""Methods that treat each row by itself, extended to samples that are not in memory."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import unwrap
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator

from ._dask import is_dask, lazily
from ._files import is_mapped, is_stored
from ._rows import Rows, Samples
from ._samples import as_rows, check_column_names

Method = TypeVar("Method", bound=Callable[..., Any])
Estimator = TypeVar("Estimator", bound=BaseEstimator)


def portable(model: Estimator) -> Estimator:
    """A copy for other processes, without the attributes that its ``_not_portable`` names.

    It shares nothing with the model, so that training on does not change a lazy result.
    """
    light, unwanted = copy.copy(model), getattr(model, "_not_portable", ())
    nested = {name: part for name, part in vars(model).items() if isinstance(part, BaseEstimator)}
    rest = {k: value for k, value in vars(model).items() if k not in nested and k not in unwanted}
    vars(light).clear()
    vars(light).update(copy.deepcopy(rest), **{k: portable(part) for k, part in nested.items()})
    return light


@dataclass(frozen=True)
class _Call:
    """A method with all of its arguments but the rows."""

    model: BaseEstimator
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, rows: Rows) -> Any:
        method = unwrap(getattr(type(self.model), self.name))
        return method(self.model, rows, *self.args, **self.kwargs)


def _is_elsewhere(X: Samples) -> bool:
    if isinstance(X, np.ndarray):
        return is_mapped(X)
    return X.is_streamed if isinstance(X, Rows) else is_dask(X) or is_stored(X)


def per_row(method: Method) -> Method:
    """For ``method(self, X, ...)`` that gives one array, or several, with a row for each sample.

    A file is then passed to it part by part, as Rows, and a Dask array lazily, block by block. A
    block may have no rows.
    """

    @wraps(method)
    def extended(self: BaseEstimator, X: Samples, *args: Any, **kwargs: Any) -> Any:
        if not _is_elsewhere(X):
            return method(self, X, *args, **kwargs)
        check_column_names(self, X)
        if is_dask(X):
            return lazily(_Call(portable(self), method.__name__, args, kwargs), X)
        rows = as_rows(X)
        model = portable(self) if rows.is_in_blocks else self
        return rows.gather(_Call(model, method.__name__, args, kwargs))

    return cast(Method, extended)
