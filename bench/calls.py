"""Every public call beside its fastest peer, worst first: python bench/calls.py [WORD...]

Runs on one CPU and on all of them. Only calls whose names hold one of the words are timed.
"""

import json
import os
import subprocess
import sys
import time
import tracemalloc
import warnings
from collections.abc import Iterator

import harness  # first: it prepares the environment

# isort: split
import numpy as np
from harness import duration, fastest, race


def measured(words: list[str]) -> Iterator[dict]:
    import network_calls
    import table_calls

    limit = harness.float32_limit()
    for case in (case for group in table_calls.GROUPS + network_calls.GROUPS for case in group()):
        if words and not any(word in case.call for word in words):
            continue
        times, _ = race({"ours": case.ours, **case.peers}, rounds=2, seconds=0.04)
        time.sleep(0.05)  # CPython can crash if a peer's thread allocates just as tracing stops
        tracemalloc.start()
        case.ours()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        peer = fastest(times, case.peers)
        at_the_limit = max(case.flop / limit, case.n_bytes / harness.copy_limit())
        yield {
            "cells": [f"`{case.call}`", case.input],
            "ours": times["ours"],
            "peer": [peer, times[peer]],
            "peak": peak,
            "share": at_the_limit / times["ours"],
        }


def on_cpus(n: int, words: list[str]) -> list[dict]:
    """In a process of its own, so that every library sizes its pools alike."""
    cpus = sorted(os.sched_getaffinity(0))[:n]
    said = subprocess.run(
        [sys.executable, __file__, "--here", *words],
        stdout=subprocess.PIPE,
        check=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
    )
    return [{**row, "threads": n} for row in json.loads(said.stdout.splitlines()[-1])]


def ratio(row: dict) -> float:
    return row["peer"][1] / row["ours"]


def cells(row: dict) -> harness.Row:
    name, took = row["peer"]
    share = f"{row['share']:.0%}" if row["share"] else ""
    times = duration(row["ours"]), f"{duration(took)} ({name})", f"**{ratio(row):.2f}x**"
    return [*row["cells"], row["threads"], *times, f"{row['peak'] / 1e6:.1f} MB", share]


def summary(rows: list[dict]) -> Iterator[harness.Row]:
    groups = {"All": rows}
    for row in rows:
        groups.setdefault(row["cells"][0], []).append(row)
    ratios = {name: np.array(list(map(ratio, group))) for name, group in groups.items()}
    for name, own in sorted(ratios.items(), key=lambda item: np.log(item[1]).mean()):
        mean = np.exp(np.log(own).mean())
        yield [name, len(own), f"**{mean:.1f}x**", f"{own.min():.2f}x", int((own < 1).sum())]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        warnings.simplefilter("ignore")
        print(json.dumps(list(measured(sys.argv[2:]))))
    else:
        harness.tensorae.show_config()
        counts = sorted({1, len(os.sched_getaffinity(0))})
        rows = sorted((row for n in counts for row in on_cpus(n, sys.argv[1:])), key=ratio)
        header = ["Call", "Input", "Threads", "Ours", "Peer", "Ratio", "Memory", "Of the limit"]
        harness.print_table("every call", header, map(cells, rows))
        header = ["Call", "Cases", "Geometric mean", "Worst", "Cases lost"]
        harness.print_table("by call", header, summary(rows))
