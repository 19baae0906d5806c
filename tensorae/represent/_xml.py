"""XML files as markup matrix x content vector."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils._param_validation import Interval

from .._estimator import AUTO, WHOLE
from .._input import Array
from ..features import lanczos_svd
from ._documents import Document, read_document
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

    def _reader(self) -> Callable[[str], Document]:
        return read_document

    def _store(self, results: Iterable[Document], block: Array) -> None:
        """A whole block at a time, since one document is too little work for a call to NumPy."""
        documents, (side, _, length) = list(results), self.sample_shape_
        sizes = [len(document.tags) for document in documents]
        roots = np.cumsum(sizes) - sizes  # elements are numbered through the block, as are cells
        rows = _looked_up((document.tags for document in documents), self.tags_, side - 1)
        parents = np.fromiter(chain.from_iterable(d.parents for d in documents), np.intp)
        in_first_row = np.arange(len(block)).repeat(sizes) * side**2 + rows
        cells = in_first_row + side * rows[parents + roots.repeat(sizes)]
        sequels = np.delete(in_first_row + side * np.roll(rows, 1), roots)

        block.fill(0)
        vectors = block.reshape(-1, length)
        for relation, places in enumerate([cells, sequels]):
            filled, counts = np.unique(places, return_counts=True)
            vectors[filled, relation] = np.log1p(counts)
        if length > _N_RELATIONS and self.vocabulary_:
            texts = {
                root + element: words
                for root, document in zip(roots.tolist(), documents, strict=True)
                for element, words in document.words.items()
            }
            filled, content = self._content(list(texts.values()), cells[list(texts)], cells[roots])
            vectors[filled, _N_RELATIONS:] = content

    def _content(self, texts: list[list[str]], cells: Array, roots: Array) -> tuple[Array, Array]:
        """Given the cells of the texts and of the roots: the cells that get a vector, and it."""
        filled, n_words = np.union1d(cells, roots), len(self.vocabulary_)
        words = _looked_up(texts, self.vocabulary_, -1)
        owners = filled.searchsorted(cells).repeat([len(text) for text in texts])
        pairs, counts = np.unique((owners * n_words + words)[words >= 0], return_counts=True)
        weights = 1 + np.log(counts, dtype=np.float32)
        table = sp.csr_array((weights, np.divmod(pairs, n_words)), shape=(len(filled), n_words))
        content = table @ self.word_vectors_

        documents = filled // self.sample_shape_[0] ** 2
        wholes = np.add.reduceat(content, documents.searchsorted(np.arange(len(roots))))
        content[filled.searchsorted(roots)] = wholes
        # Words that the singular vectors miss leave only rounding, which must not be blown up.
        lengths = np.maximum(np.linalg.norm(wholes, axis=1, keepdims=True), 1e-3)
        return filled, content / lengths[documents]


def _looked_up(lists: Iterable[list[str]], numbers: dict[str, int], unknown: int) -> Array:
    return np.fromiter(map(numbers.get, chain.from_iterable(lists), repeat(unknown)), np.intp)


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
