"""A tree of JSON values and arrays, in one safetensors file that is whole or not there at all."""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from ._input import Array

FilePath: TypeAlias = str | os.PathLike[str]
Tree: TypeAlias = Any  # None, a bool, number, string or array; or a list, or a dict by string

FORMAT_VERSION = 2
_MANIFEST = "manifest"
_DIGEST = "xxh3_128"


def _flattened(tree: Tree) -> dict[str, Array]:
    """The arrays, named by their places, and the rest as JSON that refers to them."""
    arrays: dict[str, Array] = {}

    def without_arrays(value: Tree, place: str) -> Any:
        if isinstance(value, np.ndarray):
            # safetensors writes an array's memory as it lies, whatever its strides.
            arrays[place] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
            return {"$array": place}
        if isinstance(value, dict):
            return {key: without_arrays(item, f"{place}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [without_arrays(item, f"{place}/{i}") for i, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps(without_arrays(tree, ""), separators=(",", ":"))
    return {**arrays, _MANIFEST: np.frombuffer(text.encode(), np.uint8)}


def _digest(arrays: dict[str, Array], name: str = _DIGEST) -> str:
    digest = hashlib.sha256() if name == "sha256" else xxhash.xxh3_128()
    for place, array in sorted(arrays.items()):
        digest.update(json.dumps([place, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_of(tree: Tree) -> str:
    return _digest(_flattened(tree))


def write_archive(path: FilePath, kind: str, tree: Tree) -> None:
    """Until the new file is on the disk in full, one of that name stays as it was."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays, target = _flattened(tree), Path(path).resolve()
    metadata = {"format": kind, "version": str(FORMAT_VERSION), _DIGEST: _digest(arrays)}
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        save_file(arrays, draft, metadata)
        _flush(draft)
        draft.chmod(mode)
        draft.replace(target)
    except (SafetensorError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise OSError(f"Could not write {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)
    _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_archive(path: FilePath, kind: str) -> Tree:
    """The tree as it was written. Anything else is a ValueError."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # for Python's own errors: a missing file, a folder, no permission
    try:
        with safe_open(os.fspath(path), "np") as file:
            metadata = file.metadata() or {}
            _check_format(path, kind, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: an odd dtype
        raise ValueError(
            f"{path} is cut short, damaged, or not a {kind} file ({error}). Copy or save it again."
        ) from None
    digest = "sha256" if metadata["version"] == "1" else _DIGEST
    if metadata.get(digest) != _digest(arrays, digest):
        raise ValueError(
            f"{path} is damaged: it changed after it was saved. Copy or save it again."
        )

    def with_arrays(item: dict[str, Any]) -> Any:
        return (
            np.require(arrays.pop(item["$array"]), None, ["A", "W"]) if "$array" in item else item
        )

    try:
        return json.loads(arrays[_MANIFEST].tobytes(), object_hook=with_arrays)
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its manifest is unreadable ({error!r}).") from None


def _check_format(path: FilePath, kind: str, metadata: dict[str, str]) -> None:
    if metadata.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file: it holds other arrays.")
    if (version := metadata.get("version", "none")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this tensorae reads up to version "
            f"{FORMAT_VERSION}. Upgrade to a newer tensorae."
        )
