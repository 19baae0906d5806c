"""Python values as trees. What JSON lacks is an object whose key "$" names its kind.

Only the kinds and classes that are named here can come out of a file.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .._archive import Tree
from .._input import check_indices
from ..algebra import TensorMetric
from ._layouts import LAYOUTS

_NAMES = {layout.kind: name for name, layout in LAYOUTS.items()}
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def encoded(value: Any) -> Tree:
    if isinstance(value, np.generic):
        value = float(value) if isinstance(value, np.floating) else value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encoded(item) for item in value]
    if isinstance(value, dict) and all(isinstance(k, str) and k.isidentifier() for k in value):
        return {key: encoded(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return np.asarray(value, np.float64 if value.itemsize > 8 else None)
    kind, parts = _taken_apart(value)
    return {"$": kind, **encoded(parts)}


def _taken_apart(value: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(value, tuple | range):
        return "tuple", {"items": list(value)}
    if isinstance(value, dict):
        return "dict", {"keys": list(value), "values": list(value.values())}
    if isinstance(value, os.PathLike):
        return "path", {"text": os.fsdecode(value)}
    if sp.issparse(value):
        table = sp.csr_array(value)
        arrays = {"data": table.data, "indices": table.indices, "indptr": table.indptr}
        return "csr", {"shape": list(table.shape), **arrays}
    if isinstance(value, np.random.Generator):
        return "Generator", {"state": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return "RandomState", {"state": value.get_state(legacy=False)}
    if type(value) is TensorMetric:
        return "TensorMetric", {name: vars(value)[name] for name in ("shape", "sigma", "n_threads")}
    if type(value) is FrozenEstimator:
        return "FrozenEstimator", {"estimator": value.estimator}
    if type(value) is Pipeline:  # its cache belongs to the machine, and holds pickles
        arguments = {name: vars(value)[name] for name in ("steps", "transform_input", "verbose")}
        return "Pipeline", arguments
    if type(value) in _NAMES:
        name = _NAMES[type(value)]
        return name, {"arguments": value.get_params(deep=False), "state": LAYOUTS[name].of(value)}
    if not isinstance(value, BaseEstimator) and hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "mM":
            return "times", {"type": array.dtype.str, "counts": array.view(np.int64)}
        if array.dtype.kind in "UO":
            kind = "strings" if array.dtype.kind == "U" else "objects"
            return kind, {"shape": list(array.shape), "items": array.ravel().tolist()}
        if array.dtype.kind in "biuf":
            return "array", {"values": array}
    raise ValueError(
        f"save cannot store a {type(value).__name__}: it takes tensorae's own estimators and "
        "tensorizers, and Pipelines of them. Use pickle or skops for anything else."
    )


def decoded(tree: Tree) -> Any:
    if isinstance(tree, list):
        return [decoded(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    parts = {key: decoded(item) for key, item in tree.items() if key != "$"}
    if "$" not in tree:
        return parts
    if tree["$"] in LAYOUTS:
        return LAYOUTS[tree["$"]].model(**parts)
    if tree["$"] not in _BUILDERS:
        raise ValueError(f"it holds a {tree['$']!r}, which this version does not know")
    return _BUILDERS[tree["$"]](**parts)


def _csr(shape: list[int], data: Any, indices: Any, indptr: Any) -> sp.csr_array:
    if indices.dtype.kind != "i" or indptr.dtype.kind != "i" or data.dtype.kind not in "biuf":
        raise ValueError("a sparse table has arrays of the wrong types")
    table = sp.csr_array((data, indices, indptr), shape=tuple(shape))
    check_indices(table)
    return table


def _listed(shape: list[int], items: list[Any], dtype: type) -> Any:
    if not all(
        item is None or isinstance(item, bool | int | float | str | tuple) for item in items
    ):
        raise ValueError("an array of labels holds something else")
    array = np.fromiter(items, object, len(items)).reshape(shape)
    return array.astype(dtype)


def _times(type: str, counts: Any) -> Any:
    if not type.startswith(("<m8", "<M8")):
        raise ValueError(f"{type!r} is not a type of times")
    return counts.astype(np.int64).view(type)


def _bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    # NumPy reads its buffers at these places without checking them.
    is_inside = 0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4
    if state["bit_generator"] not in _BIT_GENERATORS or not is_inside:
        raise ValueError("a random generator's state is not one of NumPy's own")
    generator = getattr(np.random, state["bit_generator"])(0)
    generator.state = state
    return generator


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)
    return generator


def _pipeline(steps: list[Any], transform_input: list[str] | None, verbose: bool) -> Pipeline:
    pipeline = Pipeline(steps, transform_input=transform_input, verbose=verbose)
    pipeline._validate_params()
    for name, step in steps:
        is_model = isinstance(step, BaseEstimator)
        if not (isinstance(name, str) and (is_model or step is None or step == "passthrough")):
            raise ValueError("a step of a Pipeline is not a model")
    if not steps:
        raise ValueError("a Pipeline has no steps")
    return pipeline


_BUILDERS: dict[str, Any] = {
    "tuple": lambda items: tuple(items),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "path": lambda text: Path(text),
    "array": lambda values: values,
    "strings": lambda shape, items: _listed(shape, items, str),
    "objects": lambda shape, items: _listed(shape, items, object),
    "times": _times,
    "csr": _csr,
    "Generator": lambda state: np.random.Generator(_bit_generator(state)),
    "RandomState": _random_state,
    "TensorMetric": TensorMetric,
    "FrozenEstimator": FrozenEstimator,
    "Pipeline": _pipeline,
}
