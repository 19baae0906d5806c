"""The kinds of fitted state, each with the checks that it must pass on the way in.

A length is a number or a name. The first field to meet a name sets it, and the rest must agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator

from .._estimator import Derived
from .._input import Array, as_rows

Length: TypeAlias = int | str
Sizes: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Field:
    read: Callable[[Any, Sizes], Any]
    write: Callable[[Any], Any] = lambda value: value


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def agree(sizes: Sizes, length: Length, found: Any) -> None:
    wanted = sizes.setdefault(length, found) if isinstance(length, str) else length
    require(found == wanted, f"has the size {found} where {wanted} is needed")


def _check_shape(array: Any, lengths: tuple[Length, ...], sizes: Sizes) -> None:
    require(len(array.shape) == len(lengths), f"has shape {array.shape}, not {len(lengths)} modes")
    for length, found in zip(lengths, array.shape, strict=True):
        require(found or length == "?", "is empty")
        if length != "?":
            agree(sizes, length, found)


def floats(*lengths: Length, dtype: str = "float64", above: float = -math.inf) -> Field:
    """An array of finite numbers. "?" is any length, 0 too; any other dtype names a shared one."""

    def read(array: Array, sizes: Sizes) -> Array:
        require(isinstance(array, np.ndarray) and array.dtype.char in "fd", "must hold floats")
        wanted = dtype if dtype.startswith("float") else sizes.setdefault(dtype, array.dtype)
        require(array.dtype == wanted, f"must hold {wanted}")
        _check_shape(array, lengths, sizes)
        require(above < array.min(initial=math.inf), "holds NaN, or a number that is too low")
        require(array.max(initial=0) < math.inf, "holds infinity")
        return array

    return Field(read)


def array(*lengths: Length, kinds: str = "biufUOmM") -> Field:
    """An array of labels, or of figures that are only reported."""

    def read(array: Array, sizes: Sizes) -> Array:
        require(isinstance(array, np.ndarray) and array.dtype.kind in kinds, "has the wrong type")
        _check_shape(array, lengths, sizes)
        return array

    return Field(read)


def indices(*lengths: Length, below: str | None = None) -> Field:
    def read(numbers: Array, sizes: Sizes) -> Array:
        array(*lengths, kinds="i").read(numbers, sizes)
        limit = math.inf if below is None else sizes[below]
        is_inside = numbers.min(initial=0) >= 0 and numbers.max(initial=-1) < limit
        require(is_inside, "holds a number that is out of range")
        return numbers.astype(np.intp, copy=False)

    return Field(read)


def table(n_rows: Length, n_columns: Length) -> Field:
    """A sparse table of finite floats."""

    def read(value: sp.csr_array, sizes: Sizes) -> sp.csr_array:
        require(sp.issparse(value) and np.isfinite(value.data).all(), "must be sparse and finite")
        _check_shape(value, (n_rows, n_columns), sizes)
        return as_rows(value).data

    return Field(read)


def scalar(kind: Any, is_valid: Callable[[Any], Any] = lambda value: True) -> Field:
    def read(value: Any, sizes: Sizes) -> Any:
        require(isinstance(value, kind) and is_valid(value), f"cannot be {value!r:.60}")
        return value

    return Field(read)


def number(lowest: float = 0, highest: float = 1e308) -> Field:
    return scalar(int | float, lambda value: lowest <= value <= highest)


def whole(lowest: int = 0, highest: int = 2**62) -> Field:
    return scalar(int, lambda value: type(value) is int and lowest <= value <= highest)


def one_of(*options: str) -> Field:
    return scalar(str, options.__contains__)


FLAG = scalar(bool)
LOSS = scalar(int | float)


def named(name: str, field: Field) -> Field:
    """Its value becomes, or must equal, the size of that name."""

    def read(value: Any, sizes: Sizes) -> Any:
        value = field.read(value, sizes)
        agree(sizes, name, value)
        return value

    return Field(read, field.write)


def shape(size: str | None = None) -> Field:
    """A tuple of lengths, whose product may have a name."""

    def read(lengths: list[int], sizes: Sizes) -> tuple[int, ...]:
        require(0 < len(listed(whole(1)).read(lengths, sizes)) < 64, "has no modes, or too many")
        if size is not None:
            agree(sizes, size, math.prod(lengths))
        return tuple(lengths)

    return Field(read, list)


def optional(field: Field) -> Field:
    return Field(
        lambda value, sizes: None if value is None else field.read(value, sizes),
        lambda value: None if value is None else field.write(value),
    )


def listed(field: Field) -> Field:
    def read(items: list[Any], sizes: Sizes) -> list[Any]:
        require(isinstance(items, list), "must be a list")
        return [field.read(item, sizes) for item in items]

    return Field(read, lambda items: [field.write(item) for item in items])


def mapping(keys: Field, values: Field) -> Field:
    def read(items: dict[Any, Any], sizes: Sizes) -> dict[Any, Any]:
        return {keys.read(key, sizes): values.read(item, sizes) for key, item in items.items()}

    return Field(read, lambda items: {key: values.write(item) for key, item in items.items()})


def fitted(*kinds: type, reads: str | None = None) -> Field:
    """A part that is a model itself, and has passed its own checks. It reads that named shape."""

    def read(model: BaseEstimator, sizes: Sizes) -> BaseEstimator:
        require(isinstance(model, kinds) and hasattr(model, "sample_shape_"), "must be fitted")
        if reads is not None:
            agree(sizes, reads, model.sample_shape_)
        return model

    return Field(read)


def read_all(fields: Mapping[str, Field], stored: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Each field's value. In a file, a name has no underscores at its ends."""
    names = {name.strip("_") for name in fields}
    require(isinstance(stored, dict), "must hold named fields")
    require(names == set(stored), f"lacks or should not have {sorted(names ^ set(stored))}")
    values = {}
    for name, field in fields.items():
        try:
            values[name] = field.read(stored[name.strip("_")], sizes)
        except ValueError as error:
            raise ValueError(f"{name.strip('_')} {error}") from None
    return values


def record(build: Callable[..., Any], **fields: Field) -> Field:
    """An object with those attributes, which ``build`` takes by name."""
    return Field(
        lambda stored, sizes: build(**read_all(fields, stored, sizes)),
        lambda item: {k.strip("_"): field.write(getattr(item, k)) for k, field in fields.items()},
    )


SAMPLES = {"sample_shape_": named("sample", shape("elements"))}
# What scikit-learn's conventions add to some models.
_CONVENTIONS = {
    "n_features_in_": whole(1),
    "feature_names_in_": array("?", kinds="O"),
    "_sklearn_output_config": mapping(one_of("transform"), scalar(str)),
}


@dataclass(frozen=True)
class Layout:
    """How a class is stored: its fitted attributes, and a function that checks and derives more."""

    kind: type[BaseEstimator]
    fields: Mapping[str, Field]
    finish: Callable[[Any], None] = lambda model: None

    def of(self, model: BaseEstimator) -> dict[str, Any]:
        fields = {k: field for k, field in _CONVENTIONS.items() if k in vars(model)}
        if hasattr(model, "sample_shape_"):
            fields.update(self.fields)
        return record(dict, **fields).write(model)

    def model(self, arguments: dict[str, Any], state: dict[str, Any]) -> BaseEstimator:
        model, is_fitted = self.kind(**arguments), "sample_shape" in state
        fields = {k: field for k, field in _CONVENTIONS.items() if k.strip("_") in state}
        try:
            model._validate_params()
            vars(model).update(
                read_all({**fields, **(self.fields if is_fitted else {})}, state, {})
            )
            if is_fitted:
                width = model.sample_shape_[0]
                require(getattr(model, "n_features_in_", width) == width, "has two widths")
                require(len(getattr(model, "feature_names_in_", range(width))) == width, "misnamed")
                self.finish(model)
        except ValueError as error:
            raise ValueError(f"{self.kind.__name__}: {error}") from None
        return model


def with_derived(model: BaseEstimator) -> None:
    model._derived = Derived()
