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
from ._rows import Array, Rows, Samples, filled
from ._samples import as_rows, check_column_names

Method = TypeVar("Method", bound=Callable[..., Any])
Model = TypeVar("Model", bound=BaseEstimator)


def portable(model: Model) -> Model:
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
    """A method with all of its arguments but the rows. It always gives a tuple of arrays."""

    model: BaseEstimator
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, rows: Rows) -> tuple[Array, ...]:
        method = unwrap(getattr(type(self.model), self.name))
        results = method(self.model, rows, *self.args, **self.kwargs)
        return results if isinstance(results, tuple) else (results,)


def per_row(method: Method) -> Method:
    """For ``method(self, X, ...)`` that gives one array, or several, with a row for each sample.

    A file is then passed to it part by part, as Rows, and a Dask array lazily, block by block. A
    block may have no rows.
    """

    @wraps(method)
    def extended(self: BaseEstimator, X: Samples, *args: Any, **kwargs: Any) -> Any:
        is_array = isinstance(X, np.ndarray)
        if not (is_mapped(X) if is_array else is_dask(X) or is_stored(X)):
            return method(self, X, *args, **kwargs)
        check_column_names(self, X)
        if is_dask(X):
            results = lazily(_Call(portable(self), method.__name__, args, kwargs), X)
        else:
            results = filled(as_rows(X), _Call(self, method.__name__, args, kwargs))
        return results if len(results) > 1 else results[0]

    return cast(Method, extended)
