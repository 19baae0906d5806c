"""Reading files in parallel, a batch to a worker, with results in order."""

from __future__ import annotations

import gc
import math
import mmap
import multiprocessing
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from tqdm.auto import tqdm

from .. import _core
from .._input import Array, Shape
from .._runtime import require_memory, serial_blas, worker_threads
from ._files import File

T = TypeVar("T")
Job = Callable[[int], Any]  # from a batch's number to its result

# A batch ends at the first of these, so that Ctrl-C waits for little and all workers get a share.
_BATCH_FILES = 128
_BATCH_FILE_BYTES = 2**20
_BATCH_TENSOR_BYTES = 2**22
_BATCHES_PER_WORKER = 16

# Threads queue for the GIL on small files and on XML. Processes do not, but take about 40 ms to
# start and end, so they are for jobs of this many bytes, counting the cost of opening each file.
_BYTES_WORTH_A_FORK = 2**22
_OPENING_IN_BYTES = 20_000

_inherited_job: Job


@dataclass(frozen=True)
class Workers:
    n_workers: int
    kind: str  # "an image", for messages
    verbose: bool = False

    def results(self, read: Callable[[str], T], files: list[File]) -> Generator[T, None, None]:
        """``read(path)`` for each file."""
        batches = self._batches(files, _BATCH_FILES)

        def job(number: int) -> list[T]:
            return [self._naming_failure(read, file.path) for file in batches[number]]

        with closing(self._run(job, batches)) as results:
            for batch in results:
                yield from batch

    def tensors(
        self,
        read: Callable[[str], T],
        store: Callable[[Iterable[T], Array], None],
        files: list[File],
        shape: Shape,
        dtype: np.dtype,
    ) -> Generator[Array, None, None]:
        """Blocks that ``store`` fills from each file's ``read``. Each lasts until the next.

        Blocks pass through a ring of shared memory, since a pipe costs more than a small file does.
        """
        sample_bytes = math.prod(shape) * dtype.itemsize
        batches = self._batches(files, min(_BATCH_FILES, _BATCH_TENSOR_BYTES // sample_bytes))
        n_slots, longest = min(self._n_in_flight, len(batches)), max(map(len, batches))
        n_bytes = n_slots * longest * sample_bytes
        require_memory(2 * n_bytes, f"Reading tensors of shape {shape}", "Ask for smaller ones.")
        ring = np.frombuffer(mmap.mmap(-1, n_bytes), dtype).reshape(n_slots, longest, *shape)

        def block(number: int) -> Array:
            return ring[number % n_slots, : len(batches[number])]

        def job(number: int) -> None:
            store(
                (self._naming_failure(read, file.path) for file in batches[number]), block(number)
            )

        with closing(self._run(job, batches)) as done:
            for number, _ in enumerate(done):
                yield block(number)

    @property
    def _n_in_flight(self) -> int:
        return 3 * self.n_workers

    def _batches(self, files: list[File], at_most: int) -> list[list[File]]:
        at_most = min(at_most, len(files) // (_BATCHES_PER_WORKER * self.n_workers))
        batches, n_bytes = [[files[0]]], files[0].n_bytes
        for file in files[1:]:
            if len(batches[-1]) >= at_most or n_bytes >= _BATCH_FILE_BYTES:
                batches.append([])
                n_bytes = 0
            batches[-1].append(file)
            n_bytes += file.n_bytes
        return batches

    def _naming_failure(self, read: Callable[[str], T], path: str) -> T:
        try:
            return read(path)
        except MemoryError as error:
            raise MemoryError(f"Memory ran out while reading {path}.") from error
        except Exception as error:  # on a damaged file, decoders raise errors of every type
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise ValueError(f"Cannot read {path} as {self.kind}: {cause}.") from error

    def _run(self, job: Job, batches: list[list[File]]) -> Generator[Any, None, None]:
        """Each batch's result. Batch k + _n_in_flight starts only once result k has been used."""
        n_files, n_workers = sum(map(len, batches)), min(self.n_workers, len(batches))
        with ExitStack() as stack:
            stack.enter_context(serial_blas())
            results = map(job, range(len(batches)))
            if n_workers > 1:
                submit = _start_pool(stack, job, n_workers, batches)
                results = _in_order(submit, len(batches), self._n_in_flight)  # type: ignore[assignment]
            bar = stack.enter_context(tqdm(total=n_files, unit="file")) if self.verbose else None
            for batch in batches:
                try:
                    yield next(results)
                except BrokenExecutor as error:
                    raise ValueError(
                        f"A decoder crashed or ran out of memory, at or soon after {batch[0].path}."
                    ) from error
                if bar is not None:
                    bar.update(len(batch))


def _in_order(
    submit: Callable[[int], Future], n_jobs: int, n_in_flight: int
) -> Generator[Any, None, None]:
    pending: deque[Future] = deque()
    for number in range(n_jobs):
        if len(pending) == n_in_flight:
            yield pending.popleft().result()
        pending.append(submit(number))
    while pending:
        yield pending.popleft().result()


def _start_pool(
    stack: ExitStack, job: Job, n_workers: int, batches: list[list[File]]
) -> Callable[[int], Future]:
    """A function that starts the job on a batch. The pool ends with the stack."""
    n_bytes = sum(file.n_bytes + _OPENING_IN_BYTES for batch in batches for file in batch)
    if n_bytes < _BYTES_WORTH_A_FORK or not _may_fork():
        threads = worker_threads(n_workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        return lambda number: threads.submit(job, number)
    processes = ProcessPoolExecutor(n_workers, multiprocessing.get_context("fork"), _adopt, (job,))
    stack.callback(processes.shutdown, cancel_futures=True)
    # A child must not collect its parent's garbage: a finaliser could delete a temporary file, or
    # wait for ever for a thread that was not copied, as those of PyAV's frames do.
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    if not was_frozen:
        stack.callback(gc.unfreeze)
    with warnings.catch_warnings():  # Python 3.12 warns of any thread, even an idle one of OpenMP
        warnings.filterwarnings("ignore", ".*fork")
        processes.submit(int)  # the first call forks all the workers
    return lambda number: processes.submit(_run_inherited, number)


def _may_fork() -> bool:
    """Not while another thread could hold a decoder's lock: the child would wait for it for ever.

    Daemon threads, such as a notebook's or a progress bar's, are taken not to decode.
    """
    awaited = [thread for thread in threading.enumerate() if not thread.daemon]
    return (
        sys.platform == "linux"
        and awaited == [threading.current_thread()]
        and not multiprocessing.current_process().daemon
    )


def _adopt(job: Job) -> None:
    global _inherited_job
    _inherited_job = job
    _core.unbind()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends its workers
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next batch for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    signal.raise_signal(signal.SIGKILL)


def _run_inherited(number: int) -> Any:
    return _inherited_job(number)
