"""Files, clusters and many cores: python bench/scale.py [file] [dask] [threads] [import]"""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import harness  # first: it prepares the environment

# isort: split
import datasets
import numpy as np
from file_sets import scratch_folder
from harness import duration

import tensorae as ta

FILE_BYTES = 10**10


def in_new_process(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def anonymous_bytes() -> int:
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_epoch(path: Path, mode: str | None) -> tuple[float, int]:
    """Its time, and the most anonymous memory that the process held meanwhile."""
    X, readings, ended = np.load(path, mmap_mode=mode), [], threading.Event()

    def watch() -> None:
        while not ended.wait(0.05):
            readings.append(anonymous_bytes())

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    ta.TensorAutoencoder([32], n_epochs=1, random_state=0).fit(X)
    ended.set()
    return time.perf_counter() - start, max(readings)


def file_rows() -> Iterator[harness.Row]:
    images, path = datasets.labelled("cifar10")[0], scratch_folder() / "images.npy"
    shape = (FILE_BYTES // images.nbytes + 1, *images.shape)
    X = np.lib.format.open_memmap(path, "w+", np.uint8, (shape[0] * shape[1], *shape[2:]))
    X.reshape(shape)[...] = images
    X.flush()
    del X
    with path.open() as file:  # so that the first pass comes from the disk
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for name, mode in ("memory-mapped", "r"), ("in memory", None):
        took, peak = in_new_process(one_epoch, path, mode)
        yield [name, duration(took), f"{peak / 1e9:.2f} GB"]


def dask_rows() -> Iterator[harness.Row]:
    import dask.array as da
    from distributed import Client, LocalCluster

    X, times = datasets.clustered_table(1_000_000, 50), []
    da.from_array(X, (125_000, -1)).to_zarr(path := str(scratch_folder() / "table.zarr"))
    for n_workers in 1, 2:
        settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
        cluster = LocalCluster(n_workers=n_workers, threads_per_worker=1, **settings)
        with cluster, Client(cluster):
            blocks = da.from_zarr(path)
            ta.SelfOrganizingMap((2, 2), n_epochs=0).fit(blocks)  # the workers import tensorae
            fit = partial(ta.SelfOrganizingMap((30, 30), n_epochs=8, random_state=0).fit, blocks)
            times.append(harness.best_time(fit, 0)[0])
            yield [n_workers, duration(times[-1]), f"**{times[0] / times[-1]:.2f}x**"]


def main_jobs() -> Iterator[tuple[str, Callable[[int], object]]]:
    images, labels = (part[:5000] for part in datasets.labelled("cifar10")[:2])
    table, counts = datasets.clustered_table(200_000, 34), datasets.topic_counts()
    patches = ta.PatchAutoencoder(random_state=0).fit(images)

    def fit(model: object, *data: object) -> Callable[[int], object]:
        return lambda n: model.set_params(random_state=0, n_threads=n).fit(*data)

    yield (
        "`TensorAutoencoder.fit`, 5000 images",
        fit(ta.TensorAutoencoder([1200], n_epochs=1), images),
    )
    yield (
        "`PatchAutoencoder.transform`, the same",
        lambda n: patches.set_params(n_threads=n).transform(images),
    )
    yield (
        "`TensorClassifier.fit`, 3000 of them",
        fit(ta.TensorClassifier(), images[:3000], labels[:3000]),
    )
    yield (
        "`SelfOrganizingMap.fit`, 200000x34",
        fit(ta.SelfOrganizingMap((30, 30), n_epochs=10), table),
    )
    yield "`DiffusionMap.fit`, 60000x34", fit(ta.DiffusionMap(16), table[:60_000])
    yield "`LanczosSVD.fit`, 54000x800 sparse", fit(ta.LanczosSVD(50), counts)
    yield "`HybridFeatures.fit`, the same", fit(ta.HybridFeatures(), counts)
    yield "`TagRecommender.fit`, the same", fit(ta.TagRecommender(), counts)


def clocks(counts: list[int]) -> dict[str, list[tuple[float, float]]]:
    """For each job and thread count, the seconds on the wall and those of all CPUs."""

    def timed(job: Callable[[int], object], n: int) -> tuple[float, float]:
        time.sleep(0.2)
        wall, cpu = time.perf_counter(), time.process_time()
        job(n)
        return time.perf_counter() - wall, time.process_time() - cpu

    return {
        name: [min(timed(job, n) for _ in range(2)) for n in counts] for name, job in main_jobs()
    }


def threads() -> None:
    """Where idle threads sleep, the CPU time on two threads tells how long one worked alone."""
    most = len(os.sched_getaffinity(0))
    counts = sorted({most, *(2**k for k in range(most.bit_length()))})
    spinning = in_new_process(clocks, counts)
    os.environ["OMP_WAIT_POLICY"] = "passive"
    sleeping = in_new_process(clocks, [2])
    del os.environ["OMP_WAIT_POLICY"]

    def row(name: str) -> harness.Row:
        (alone, _), *others = spinning[name]
        ((wall, cpu),) = sleeping[name]
        speed_ups = (f"{alone / took:.2f}x" for took, _ in others)
        return [name, duration(alone), *speed_ups, f"{(2 * wall - cpu) / cpu:.1%}"]

    header = ["Job", "1 thread", *map(str, counts[1:]), "Serial share, at most"]
    harness.print_table("threads", header, map(row, spinning))


def import_rows() -> Iterator[harness.Row]:
    program = (
        "import time, scipy.linalg, scipy.sparse.linalg, scipy.spatial, sklearn.base\n"
        "start = time.perf_counter(); import tensorae; print(time.perf_counter() - start)"
    )
    times = (float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))
    yield ["`import tensorae`, after SciPy and scikit-learn", duration(min(times))]


if __name__ == "__main__":
    table = harness.print_table
    harness.main(
        {
            "file": lambda: table(
                "10 GB", ["Samples", "One epoch", "Anonymous memory"], file_rows()
            ),
            "dask": lambda: table("dask", ["Workers", "Fit", "Speed-up"], dask_rows()),
            "threads": threads,
            "import": lambda: table("import", ["Statement", "Time"], import_rows()),
        }
    )
