"""Blocks of tensors, gathered in memory or in a memory-mapped file."""

from __future__ import annotations

import errno
import math
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .._input import Array, Shape
from .._runtime import require_memory
from ._files import FilePath


def gather(
    blocks: Iterable[Array],
    shape: Shape,
    dtype: np.dtype,
    out: FilePath | None,
    folder: FilePath | None,
) -> Array:
    """The blocks as one array: in the file ``out``, else in a new file in the folder, if given."""
    if out is None and folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        out = Path(folder, f"tensors-{uuid.uuid4().hex[:12]}.npy")
    if out is not None:
        return _write(blocks, shape, dtype, out)
    require_memory(
        math.prod(shape) * dtype.itemsize,
        f"A result of shape {shape}",
        "Set memmap_dir to write it to disk, or ask for smaller tensors.",
    )
    result, start = np.empty(shape, dtype), 0
    for block in blocks:
        result[start : start + len(block)] = block
        start += len(block)
    return result


def _write(blocks: Iterable[Array], shape: Shape, dtype: np.dtype, out: FilePath) -> Array:
    """The file appears only once it is whole; until then, one of that name stays as it was."""
    if Path(out).suffix != ".npy" or Path(out).is_dir() or not Path(out).parent.is_dir():
        raise ValueError(f"out must name a .npy file in a folder that exists; got {out}.")
    target = Path(out).resolve()
    n_bytes, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(target.parent).free
    if n_bytes > free:
        cause = f"{n_bytes / 1e9:,.1f} GB is needed, and the disk has {free / 1e9:,.1f} GB free"
        raise OSError(errno.ENOSPC, cause, str(out))
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # Plain writes: on a full disk they raise an error, where a memory map kills the process.
        with draft.open("xb") as file:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(block.data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return np.load(target, mmap_mode="r")
