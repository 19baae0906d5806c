"""The labelled sets that come as archives of files, each with a labels.csv."""

import atexit
import csv
import shutil
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import datasets
import numpy as np


def scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tensorae-bench-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@cache
def labelled_files(name: str) -> tuple[list[str], np.ndarray, list[str], np.ndarray]:
    """Training paths, their labels, test paths and theirs."""
    folder = scratch_folder()
    with tarfile.open(datasets.data_file("avletters").with_name(f"{name}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    with (folder / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))

    def part(split: str) -> tuple[list[str], np.ndarray]:
        chosen = [row for row in rows if row["split"] == split]
        return [str(folder / row["file"]) for row in chosen], np.array([r["label"] for r in chosen])

    return (*part("train"), *part("test"))
