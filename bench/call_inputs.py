"""A call to time, and generated inputs of odd shapes."""

from dataclasses import dataclass
from functools import partial

import datasets
import numpy as np
import pandas as pd
import scipy.sparse as sp
from factored import smooth_bytes
from harness import Call


@dataclass
class Case:
    call: str
    input: str
    ours: Call
    peers: dict[str, Call]
    flop: float = 0  # or bytes moved, whichever bounds the job; neither for a mixed one
    n_bytes: float = 0


def label(X: object) -> str:
    kind = "sparse" if sp.issparse(X) else "DataFrame" if isinstance(X, pd.DataFrame) else X.dtype
    order = ", F" * (isinstance(X, np.ndarray) and not X.flags.c_contiguous)
    return f"{'x'.join(map(str, X.shape))} {kind}{order}"


def case(call: str, X: object, ours: Call, flop: float = 0, n_bytes: float = 0, **peers) -> Case:
    calls = {name: partial(peer, X) for name, peer in peers.items()}
    return Case(call, label(X), partial(ours, X), calls, flop, n_bytes)


def as_float32(X: object) -> np.ndarray:
    return np.ascontiguousarray(X, np.float32).reshape(len(X), -1)


table = datasets.clustered_table
SMALL, MEDIUM, TALL = np.float64(table(211, 37)), table(9001, 203), table(150_001, 23)
WIDE, FORTRAN = np.float64(table(307, 4001)), np.asfortranarray(MEDIUM, np.float64)
FRAME = pd.DataFrame(np.float64(table(5003, 61))).add_prefix("c")
IMAGES, SPARSE = smooth_bytes(2049, (21, 23, 3)), datasets.topic_counts(20_011, 1503, 40)
BYTES = IMAGES.reshape(len(IMAGES), -1)


def flat(X: np.ndarray) -> np.ndarray:
    return X.reshape(len(X), -1)
