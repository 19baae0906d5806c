"""Section 4 of the first paper: python bench/paper_experiments.py [TASK...] [MODEL...] [again]

Runs what is named (by default everything), prints the tables and draws the figures. Finished runs
are kept in build/first-paper.json and are not repeated, unless "again" is given.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import harness  # first: it prepares the environment

# isort: split
import numpy as np
from paper_figures import MODEL_NAMES, TASK_NAMES, Results, draw
from paper_models import MODELS
from paper_tasks import TASKS, Task
from threadpoolctl import threadpool_limits

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "build/first-paper.json"
N_SEEDS = 5

Record = dict[str, list]  # "task model" to a list over seeds


def n_runs(task: str, model: str) -> int:
    if task == "fsdd":  # not among the paper's kinds of data
        applies = model in ("linear", "defaults")
    else:  # as in the paper, the SAE takes one modality and the MDL several
        applies = model != ("sae" if task == "both" else "mdl")
    return applies * (1 if model.startswith("linear") else N_SEEDS)


def run_once(task: Task, model: str, seed: int) -> list[list[float]]:
    scores = []
    with threadpool_limits(1):
        for predictions, seconds in MODELS[model](task, seed):
            is_right = predictions == task.labels[1]
            on_new = np.nan if task.is_new is None else is_right[task.is_new].mean()
            scores.append([is_right.mean(), on_new, seconds])
    return scores


def run(record: Record, tasks: list[str], models: list[str]) -> None:
    for name in tasks:
        task = None
        for model in models:
            runs = record.get(f"{name} {model}", [])
            while len(runs) < n_runs(name, model):
                task = task or TASKS[name]()
                runs = record[f"{name} {model}"] = [*runs, run_once(task, model, len(runs))]
                print(
                    name, model, *(f"{s[0]:.3f} ({s[2]:.0f} s)" for s in runs[-1]), file=sys.stderr
                )
                RECORD.parent.mkdir(exist_ok=True)
                RECORD.with_suffix(".new").write_text(json.dumps(record))
                RECORD.with_suffix(".new").replace(RECORD)


def summary(scores: np.ndarray) -> str:
    """Mean, worst and best over seeds."""
    span = f" ({scores.min():.3f}-{scores.max():.3f})" if len(scores) > 1 else ""
    return f"{scores.mean():.3f}{span}"


def rows(results: Results, measure: int) -> Iterator[harness.Row]:
    for task, by_model in results.items():
        for model, runs in by_model.items():
            if not np.isnan(runs[..., measure]).any():
                cells = [*map(summary, runs[..., measure].T), "", "", ""][:4]
                yield [TASK_NAMES[task], MODEL_NAMES[model], *cells, f"{runs[0, -1, 2]:.1f}"]


def report(record: Record) -> None:
    results: Results = {}
    for task in TASKS:
        for model in MODELS:
            if runs := record.get(f"{task} {model}"):
                results.setdefault(task, {})[model] = np.array(runs)
    header = ["Data", "Model", "1 hidden layer", "2", "3", "4", "Seconds"]
    harness.print_table("Test accuracy: mean (worst-best)", header, rows(results, 0))
    harness.print_table("On test trees that do not occur in training", header, rows(results, 1))
    draw(results, ROOT / "docs/figures")


if __name__ == "__main__":
    words = set(sys.argv[1:])
    if unknown := words - {*TASKS, *MODELS, "again"}:
        sys.exit(f"No {', '.join(unknown)}. Choose from {', '.join([*TASKS, *MODELS])}.")
    tasks, models = ([n for n in names if n in words] or list(names) for names in (TASKS, MODELS))
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    if "again" in words:
        named = {f"{task} {model}" for task in tasks for model in models}
        record = {key: runs for key, runs in record.items() if key not in named}
    run(record, tasks, models)
    report(record)
