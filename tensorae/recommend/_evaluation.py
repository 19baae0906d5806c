"""Hold-out evaluation: hide some of each row's tags, and see how many come back."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._input import Indices


def hide_tags(
    table: sp.csr_array, share: float, rng: np.random.Generator
) -> tuple[sp.csr_array, sp.csr_array]:
    """The shown and the hidden tags of the rows with two or more. Each keeps one, and hides one."""
    table = table[np.diff(table.indptr) >= 2]
    if not table.shape[0]:
        raise ValueError("No row of X has two tags, so none can be hidden.")
    counts = np.diff(table.indptr)
    owners = np.repeat(np.arange(len(counts)), counts)
    turns = np.argsort(np.lexsort((rng.random(table.nnz), owners))) - table.indptr[owners]
    is_hidden = turns < np.clip((counts * share).astype(np.intp), 1, counts - 1)[owners]
    shown, hidden = (
        sp.csr_array((table.data[part], (owners[part], table.indices[part])), table.shape)
        for part in (~is_hidden, is_hidden)
    )
    return shown, hidden


def ranking_quality(ids: Indices, hidden: sp.csr_array) -> dict[str, float]:
    """Mean recall and NDCG. Both reach 1 when every place, or every hidden tag, is a hit."""
    n_rows, k = ids.shape
    rows = np.repeat(np.arange(n_rows), k)
    is_hit = (hidden[rows, np.maximum(ids, 0).ravel()].reshape(ids.shape) > 0) & (ids >= 0)
    most_hits, gains = np.minimum(k, np.diff(hidden.indptr)), 1 / np.log2(np.arange(k) + 2)
    return {
        "recall": float(np.mean(is_hit.sum(axis=1) / most_hits)),
        "ndcg": float(np.mean(is_hit @ gains / np.cumsum(gains)[most_hits - 1])),
    }
