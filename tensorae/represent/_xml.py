"""XML files as markup matrix x content vector."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils._param_validation import Interval

from .._estimator import AUTO, WHOLE
from .._input import Array
from ..features import lanczos_svd
from ._documents import read_document
from ._files import File, FilePath, spread
from ._tensorizer import SHARED_CONSTRAINTS, Tensorizer

_N_RELATIONS = 2  # "is the parent of" and "comes just before"
_DOCUMENTS_IN_FIT = 20_000
_MAX_WORDS = 30_000
_DEFAULT_CONTENT = 48
_DEFAULT_ELEMENTS = 2**14
_MOST_DEFAULT_TAGS = 32


class XMLTensorizer(Tensorizer):
    """XML files as the first paper's 3-order tensor: markup matrix x content vector.

    The matrix has a row and a column for each tag. For tags i and j:

    - ``[i, j, 0]`` is log(1 + the number of j elements whose parent is an i). The root counts as
      its own parent.
    - ``[i, j, 1]`` is log(1 + the number of j elements that come just after an i in the document).
    - ``[i, j, 2:]`` is for the words in the text and attributes of those children: the sum of their
      ``word_vectors_``, each times 1 + log(its count). The root's cell holds the sum over all
      cells, and all are scaled so that this has length 1.

    So a document of any size has a tensor, and nothing is cut off. Tags that `fit` did not see
    share the last row and column, and words that it did not see are left out.

    Parameters
    ----------
    n_tags : "auto" or int
        The matrix's side. If there are more tags, rarer ones share rows. "auto" gives each a row,
        up to a side of 32 and about 16,000 elements in all.
    n_content : "auto" or int
        Length of the vector for words. "auto" is 48, or less if the training files have fewer
        words or documents, and 0 if they have no text.
    memmap_dir : path, optional
        Write each result to a new .npy file in this folder, and return it memory-mapped.
    n_threads : int, optional
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    sample_shape_ : tuple
        (n_tags, n_tags, 2 + n_content).
    dtype_ : str
        "float32".
    tags_ : dict
        Each tag's row, with namespaces written as "{uri}name".
    vocabulary_ : dict
        Each word's row in ``word_vectors_``.
    word_vectors_ : array of shape (n_words, n_content)
        Latent semantic analysis: each word's inverse document frequency times its part in the
        leading singular vectors of the training files' tf-idf table. Few words get an axis each.
    """

    _kind, _library, _extra = "XML", "lxml.etree", "xml"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SHARED_CONSTRAINTS,
        "n_tags": [AUTO, Interval(Integral, 2, None, closed="left")],
        "n_content": [AUTO, WHOLE],
    }

    def __init__(
        self,
        n_tags: int | str = "auto",
        n_content: int | str = "auto",
        *,
        memmap_dir: FilePath | None = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_tags = n_tags
        self.n_content = n_content
        self.memmap_dir = memmap_dir
        self.n_threads = n_threads
        self.verbose = verbose

    def _fit(self, files: list[File]) -> None:
        documents = self._workers().results(_tags_and_words, spread(files, _DOCUMENTS_IN_FIT))
        tags, words = zip(*documents, strict=True)
        self._learn_words(words)
        length = _N_RELATIONS + self.word_vectors_.shape[1]
        frequencies = Counter(chain.from_iterable(tags))
        side = self.n_tags
        if isinstance(side, str):
            room = max(2, math.isqrt(_DEFAULT_ELEMENTS // length))
            side = min(len(frequencies) + 1, _MOST_DEFAULT_TAGS, room)
        self.tags_ = _share_rows(frequencies, side - 1)
        self.sample_shape_, self.dtype_ = (int(side), int(side), length), "float32"

    def _learn_words(self, documents: tuple[Counter[str], ...]) -> None:
        frequencies = Counter(chain.from_iterable(documents))
        known = _commonest_first(frequencies)[:_MAX_WORDS]
        self.vocabulary_ = {word: row for row, word in enumerate(known)}
        length = _DEFAULT_CONTENT if isinstance(self.n_content, str) else self.n_content
        idf = np.log((1 + len(documents)) / np.array([frequencies[word] for word in known]))
        if len(known) <= length or not length:
            axes = np.eye(len(known), min(len(known), length))
        else:
            counter = DictVectorizer(sort=False).fit([dict.fromkeys(self.vocabulary_, 1)])
            table = counter.transform(documents)
            table.sort_indices()  # so that sums do not depend on the order of attributes
            table.data = (1 + np.log(table.data)) * idf[table.indices]
            rank = min(length, len(documents))
            _, strengths, Vt = lanczos_svd(normalize(table), rank, random_state=0)
            axes = Vt[strengths > 1e-6 * strengths[0]].T
        if not isinstance(self.n_content, str):
            axes = np.pad(axes, [(0, 0), (0, length - axes.shape[1])])
        self.word_vectors_ = np.ascontiguousarray(idf[:, None] * axes, np.float32)

    def _reader(self) -> Callable[[str], Array]:
        return self._read

    def _read(self, path: str) -> Array:
        document = read_document(path)
        side, _, length = self.sample_shape_
        rows = np.array([self.tags_.get(tag, side - 1) for tag in document.tags])
        cells = rows[document.parents] * side + rows
        tensor = np.zeros((side * side, length), np.float32)
        tensor[:, 0] = np.bincount(cells, minlength=side * side)
        tensor[:, 1] = np.bincount(rows[:-1] * side + rows[1:], minlength=side * side)
        np.log1p(tensor[:, :_N_RELATIONS], out=tensor[:, :_N_RELATIONS])
        if document.words and length > _N_RELATIONS:
            self._add_content(tensor[:, _N_RELATIONS:], document.words, cells)
        return tensor.reshape(self.sample_shape_)

    def _add_content(self, content: Array, words: dict[int, list[str]], cells: Array) -> None:
        """Fill in the vector of each cell, given each element's cell and words."""
        texts: dict[int, list[str]] = {}
        for cell, found in zip(cells[list(words)].tolist(), words.values(), strict=True):
            texts.setdefault(cell, []).extend(found)
        for cell, text in texts.items():
            counts: Counter[Any] = Counter(map(self.vocabulary_.get, text))
            counts.pop(None, None)
            rows = sorted(counts)
            weights = 1 + np.log([counts[row] for row in rows], dtype=np.float32)
            content[cell] = weights @ self.word_vectors_.take(rows, axis=0)
        filled = sorted({*texts, cells[0]})
        whole = content[cells[0]] = content[filled].sum(axis=0)
        # Words that the singular vectors miss leave only rounding, which must not be blown up.
        content[filled] /= max(math.sqrt(whole @ whole), 1e-3)


def _tags_and_words(path: str) -> tuple[set[str], Counter[str]]:
    document = read_document(path)
    return set(document.tags), Counter(chain.from_iterable(document.words.values()))


def _commonest_first(frequencies: Counter[str]) -> list[str]:
    return sorted(sorted(frequencies), key=frequencies.__getitem__, reverse=True)


def _share_rows(frequencies: Counter[str], n_rows: int) -> dict[str, int]:
    """Each tag in turn takes the row that the fewest documents use so far.

    Tags that share a row still differ in their neighbours, so this keeps far more than one row for
    all the rarer tags would.
    """
    loads, rows = np.zeros(n_rows, np.int64), {}
    for tag in _commonest_first(frequencies):
        rows[tag] = int(loads.argmin())
        loads[rows[tag]] += frequencies[tag]
    return rows
