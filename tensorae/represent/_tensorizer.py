"""What all transformers from files to tensors share."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from .._estimator import all_or_nothing, require_fitted
from .._input import Array, Shape
from .._runtime import thread_count
from ._files import File, FilePath, Paths, as_files, spread
from ._output import gather
from ._workers import Workers

T = TypeVar("T")
Self = TypeVar("Self", bound="Tensorizer")

MEMMAP_CONSTRAINT = {"memmap_dir": [str, os.PathLike, None]}
SHARED_CONSTRAINTS = {**MEMMAP_CONSTRAINT, "n_threads": [Integral, None], "verbose": ["verbose"]}

_HEADERS_IN_FIT = 64


class PathTransformer(TransformerMixin, BaseEstimator, ABC):
    """Turns each sample's paths into a tensor of shape ``sample_shape_`` and type ``dtype_``."""

    sample_shape_: Shape
    dtype_: str
    memmap_dir: FilePath | None

    @abstractmethod
    def fit(self, X: Paths, y: object = None) -> PathTransformer: ...

    @abstractmethod
    def _blocks(self, X: Paths) -> tuple[int, Generator[Array, None, None]]:
        """Check the paths. Return their count, and their tensors, yet to be read, in blocks."""

    def transform(self, X: Paths, out: FilePath | None = None) -> Array:
        """Tensors of shape (n_samples, *sample_shape_).

        With ``out``, the path of a .npy file, they are written there and returned as a read-only
        memory map. A file of that name is replaced only if every sample was read.
        """
        require_fitted(self)
        n_samples, blocks = self._blocks(X)
        with closing(blocks):
            shape = (n_samples, *self.sample_shape_)
            return gather(blocks, shape, np.dtype(self.dtype_), out, self.memmap_dir)

    def fit_transform(self, X: Paths, y: object = None, out: FilePath | None = None) -> Array:
        """`fit`, then `transform`."""
        X = list(X) if isinstance(X, Iterator) else X  # such as Path.glob's, which runs only once
        return self.fit(X).transform(X, out)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.transformer_tags.preserves_dtype = []
        return tags


class Tensorizer(PathTransformer):
    """Reads one file per sample, of one kind, in parallel."""

    _kind: ClassVar[str]  # "an image", for messages
    _library: ClassVar[str]
    _extra: ClassVar[str]
    _parameter_constraints: ClassVar[dict[str, Any]]
    n_threads: int | None
    verbose: bool

    @abstractmethod
    def _fit(self, files: list[File]) -> None:
        """Set ``sample_shape_``, ``dtype_`` and whatever else `_reader` needs."""

    @abstractmethod
    def _reader(self) -> Callable[[str], Any]:
        """The function that reads a path for `_store`. Its errors give the cause, not the file."""

    def _store(self, results: Iterable[Any], block: Array) -> None:
        """Fill a block of samples from what was read: by default, their finished tensors."""
        for place, tensor in enumerate(results):
            block[place] = tensor

    def fit(self: Self, X: Paths, y: object = None) -> Self:
        """Settle the tensors' shape, and whatever else is learned, from a list of paths."""
        with all_or_nothing(self), self._decoding():
            self._fit(as_files(X))
        return self

    def _blocks(self, X: Paths) -> tuple[int, Generator[Array, None, None]]:
        self._validate_params()
        files = as_files(X)

        def blocks() -> Generator[Array, None, None]:
            with self._decoding():
                shape, dtype = self.sample_shape_, np.dtype(self.dtype_)
                yield from self._workers().tensors(self._reader(), self._store, files, shape, dtype)

        return len(files), blocks()

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Surrounds all use of the decoding library."""
        try:
            importlib.import_module(self._library)
        except ImportError as error:
            raise ImportError(
                f"{type(self).__name__} needs {self._library.partition('.')[0]}. Install it with: "
                f'pip install "tensorae[{self._extra}]"'
            ) from error
        yield

    def _workers(self) -> Workers:
        return Workers(thread_count(self.n_threads), self._kind, self.verbose)

    def _survey(self, read_header: Callable[[str], T], files: list[File]) -> list[T]:
        """The headers of enough files to tell what is typical."""
        return list(Workers(1, self._kind).results(read_header, spread(files, _HEADERS_IN_FIT)))
