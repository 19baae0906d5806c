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

from .._input import Array, Shape, spans

Order: TypeAlias = Literal["C", "F"]
ShapeLike: TypeAlias = int | Sequence[int]


def as_shape(shape: ShapeLike, name: str = "shape") -> Shape:
    """A tuple of one or more positive ints."""
    if type(shape) is int and shape > 0:
        return (shape,)
    if type(shape) is tuple and shape:
        for length in shape:
            if type(length) is not int or length < 1:
                break
        else:
            return shape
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


def _are_below(indices: Array, limit: int) -> bool:
    return int(indices.view(np.uintp).max(initial=0)) < limit  # a negative one turns huge


def _slowest_first(shape: Shape, order: Order) -> range:
    if math.prod(shape) > np.iinfo(np.intp).max:
        raise ValueError(f"A tensor of shape {shape} has too many elements to number.")
    return range(len(shape))[:: 1 if _checked(order) == "C" else -1]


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
    flat = np.zeros(np.broadcast(*parts).shape, np.intp)
    for mode in _slowest_first(shape, order):
        if not _are_below(parts[mode], shape[mode]):
            raise ValueError(
                f"index is out of range: mode {mode} runs from 0 to {shape[mode] - 1}."
            )
        flat *= shape[mode]
        flat += parts[mode]
    return flat if flat.ndim else int(flat)


def tensor_index(
    flat: ArrayLike, shape: ShapeLike, order: Order = "C"
) -> tuple[int, ...] | tuple[Array, ...]:
    """The index, one entry per mode, of a place (or an array of places) in the vector form."""
    flat, shape = _integers(flat, "flat"), as_shape(shape)
    modes, index = _slowest_first(shape, order), np.empty((len(shape), *flat.shape), np.intp)
    if not _are_below(flat, math.prod(shape)):
        raise ValueError(f"flat is out of bounds: it runs from 0 to {math.prod(shape) - 1}.")
    places, parts = flat.reshape(-1), index.reshape(len(shape), -1)
    for span in spans(flat.size, 2**14):  # which stay in cache
        rest = places[span]
        for mode in modes[:0:-1]:  # NumPy divides by one number in vectors, but not so for divmod
            whole = rest // shape[mode]
            np.subtract(rest, whole * shape[mode], out=parts[mode, span])
            rest = whole
        parts[modes[0], span] = rest
    return tuple(index if flat.ndim else index.tolist())
