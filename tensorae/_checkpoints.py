"""Checkpoints. A fit is a function of its seed, so it resumes by running again, and skipping.

Each costly loop has a file, named by a digest of everything that its result depends on. A file
therefore never serves other data or other arguments.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from pathlib import Path
from typing import Any

from ._archive import FilePath, Tree, digest_of, read_archive, write_archive

_KIND = "tensorae checkpoint"


class _Folder:
    def __init__(self, path: Path, every: float) -> None:
        self.path, self.every, self.n_seeds = path, every, 0

    def read(self, name: str) -> Tree:
        path = self.path / f"{name}.checkpoint"
        return read_archive(path, _KIND) if path.exists() else None

    def write(self, name: str, tree: Tree) -> None:
        write_archive(self.path / f"{name}.checkpoint", _KIND, tree)


_folder: ContextVar[_Folder | None] = ContextVar("checkpoints", default=None)


@contextmanager
def checkpoints(folder: FilePath, every: float = 300) -> Iterator[None]:
    """Let each `fit` in the block save its progress, and resume from what an earlier run saved.

    Run the same program again after a kill: the result is that of an unbroken run, also with
    ``random_state=None``. The block covers its own thread, not the workers of ``n_jobs``.

    Parameters
    ----------
    folder : path
        It is made if need be, and never emptied. Delete it once the model is saved.
    every : float
        Progress is written after the first epoch that ends this many seconds after the last write,
        and at the end of each stage.
    """
    if not (isinstance(every, Real) and every >= 0):
        raise ValueError(f"every must be a number of seconds, 0 or more; got {every!r}.")
    path = Path(folder).resolve()
    path.mkdir(parents=True, exist_ok=True)
    opened = _Folder(path, every)
    opened.write("probe", None)  # a folder that cannot be written shows now, not after hours
    (path / "probe.checkpoint").unlink(missing_ok=True)
    token = _folder.set(opened)
    try:
        yield
    finally:
        _folder.reset(token)


def as_first_drawn(seed: int) -> int:
    """For a seed from no fixed source: the one that an earlier run drew at this point."""
    if (folder := _folder.get()) is None:
        return seed
    folder.n_seeds += 1
    return int(kept(lambda: ["seed", folder.n_seeds], lambda: seed))


def kept(inputs: Callable[[], Tree], compute: Callable[[], Tree]) -> Tree:
    """The result of one costly call, from its checkpoint if there is one."""
    if (folder := _folder.get()) is None:
        return compute()
    name = digest_of(inputs())
    if (result := folder.read(name)) is None:
        folder.write(name, result := compute())
    return result


class Journal:
    """The steps of a loop that changes some state, such as the epochs of a stage.

    On resuming, the steps that were done return what they returned then, and the last of them puts
    the state back. So the loop's own variables come out as they were, and need no saving.
    """

    def __init__(
        self, inputs: Callable[[], Tree], state: Callable[[], Tree], restore: Callable[[Tree], None]
    ) -> None:
        self.folder, self.state, self.restore = _folder.get(), state, restore
        if self.folder is not None:
            self.name = digest_of(inputs())
            self.saved = self.folder.read(self.name) or {"results": []}
            self.results: list[Any] = self.saved["results"]
            self.n_done, self.n_written, self.written_at = 0, len(self.results), time.monotonic()

    def step(self, run: Callable[[], Any]) -> Any:
        if self.folder is None:
            return run()
        self.n_done += 1
        if self.n_done > len(self.results):
            self.results.append(run())
            if time.monotonic() - self.written_at >= self.folder.every:
                self.write()
        elif self.n_done == len(self.results):
            self.restore(self.saved.pop("state"))
        return self.results[self.n_done - 1]

    def write(self) -> None:
        """The state must be as the last step left it."""
        if self.folder is not None and self.n_written < len(self.results):
            self.folder.write(self.name, {"results": self.results, "state": self.state()})
            self.n_written, self.written_at = len(self.results), time.monotonic()
