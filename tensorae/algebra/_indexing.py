"""Between a tensor and its vector form.

``order="C"`` runs the last index fastest, as Definition 1 of the paper does; ``"F"`` runs the
first fastest, as its section 2.2 does. Indices count from 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._input import Array, Shape

Order: TypeAlias = Literal["C", "F"]
ShapeLike: TypeAlias = int | Sequence[int]


def as_shape(shape: ShapeLike, name: str = "shape") -> Shape:
    """A tuple of one or more positive ints."""
    lengths: tuple[Any, ...] = tuple(shape) if np.iterable(shape) else (shape,)
    if not lengths or not all(isinstance(n, Integral) and int(n) > 0 for n in lengths):
        raise ValueError(f"{name} must be a positive int or a tuple of them; got {shape!r}.")
    return tuple(map(int, lengths))


def _checked(order: Order) -> Order:
    if order not in ("C", "F"):
        raise ValueError(
            f"order must be 'C' (last index fastest) or 'F' (first index fastest); got {order!r}."
        )
    return order


def _integers(values: ArrayLike, name: str) -> Array:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers; got dtype {array.dtype}.")
    return array.astype(np.intp, copy=False)


def tensor_to_vec(X: ArrayLike, order: Order = "C") -> Array:
    """The vector form of one tensor; a view where NumPy can give one."""
    return np.asarray(X).ravel(_checked(order))


def vec_to_tensor(x: ArrayLike, shape: ShapeLike, order: Order = "C") -> Array:
    """The tensor whose vector form is x; a view where NumPy can give one."""
    x, shape = np.asarray(x), as_shape(shape)
    if x.shape != (math.prod(shape),):
        raise ValueError(
            f"A tensor of shape {shape} needs a vector of {math.prod(shape)} elements; "
            f"x has shape {x.shape}."
        )
    return x.reshape(shape, order=_checked(order))


def flat_index(index: ArrayLike, shape: ShapeLike, order: Order = "C") -> int | Array:
    """Where the element ``X[index]`` lies in the vector form.

    ``index`` has one int per mode, or one array of ints per mode.
    """
    shape = as_shape(shape)
    parts = [_integers(i, "index") for i in (index if np.iterable(index) else [index])]
    if len(parts) != len(shape):
        raise ValueError(f"index needs one entry per mode of shape {shape}; got {len(parts)}.")
    try:
        flat = np.ravel_multi_index(tuple(parts), shape, order=_checked(order))
    except ValueError:
        for mode, (part, n) in enumerate(zip(parts, shape, strict=True)):
            if ((part < 0) | (part >= n)).any():
                raise ValueError(
                    f"index is out of range: mode {mode} runs from 0 to {n - 1}."
                ) from None
        raise
    return np.asarray(flat) if np.ndim(flat) else int(flat)


def tensor_index(
    flat: ArrayLike, shape: ShapeLike, order: Order = "C"
) -> tuple[int, ...] | tuple[Array, ...]:
    """The index, one entry per mode, of a place (or an array of places) in the vector form."""
    flat = _integers(flat, "flat")
    index = np.unravel_index(flat, as_shape(shape), order=_checked(order))
    return index if flat.ndim else tuple(map(int, index))
