"""The paths that a user passes, checked before any is decoded."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

FilePath: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Iterable[Any]  # of paths, or of rows that hold one path each


class File(NamedTuple):
    path: str
    n_bytes: int


class MissingFileError(FileNotFoundError, ValueError):
    """Caught both as Python's error for a missing file and as this library's for bad input."""


def path_table(X: Paths, n_columns: int) -> np.ndarray:
    """X as objects of shape (n_samples, n_columns)."""
    if isinstance(X, str | bytes | os.PathLike) or not np.iterable(X):
        raise ValueError(
            f"X must be a list of paths; got {X!r}. For a folder, pass "
            "sorted(Path(folder).glob('*.png')) or the like."
        )
    table = np.asarray(X if hasattr(X, "shape") else list(X), dtype=object)
    if not table.size:
        raise ValueError("X is empty: it holds no paths.")
    if table.ndim == 1:
        table = table[:, None]
    if table.shape[1:] != (n_columns,):
        raise ValueError(
            f"X must hold {n_columns} path(s) per sample; got an array of shape {table.shape}."
        )
    return table


def as_files(X: Paths) -> list[File]:
    return [_checked(path, place) for place, path in enumerate(path_table(X, 1)[:, 0])]


def _checked(path: Any, place: int) -> File:
    try:
        path = os.fsdecode(path)
        status = os.stat(path)
    except TypeError:
        raise ValueError(f"Sample {place} of X is not a path: {path!r:.80}.") from None
    except FileNotFoundError:
        raise MissingFileError(f"Cannot read {path}: there is no such file.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {path:.300}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"Cannot read {path}: it is a folder, pipe or device, not a file.")
    if not status.st_size:
        raise ValueError(f"Cannot read {path}: the file is empty.")
    return File(path, status.st_size)


def spread(files: list[File], at_most: int) -> list[File]:
    """Files evenly spaced through the list, from its first to its last."""
    places = np.linspace(0, len(files) - 1, min(at_most, len(files)))
    return [files[place] for place in places.round().astype(int)]
