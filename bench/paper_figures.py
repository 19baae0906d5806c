"""The first paper's figures 4 to 8, drawn from our results."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

# By task and model: an array over seeds, depths and (accuracy, accuracy on new samples, seconds).
Results = dict[str, dict[str, np.ndarray]]

TASK_NAMES = {
    "stl10": "STL-10",
    "lips": "AVLetters, lips",
    "audio": "AVLetters, audio",
    "both": "AVLetters, both",
    "inex": "INEX 2005",
    "reuters": "Reuters",
    "fsdd": "Spoken digits",
}
MODEL_NAMES = {
    "sae": "SAE",
    "mdl": "MDL",
    "tdl": "TDL as printed",
    "tdl-adam": "TDL with Adam",
    "linear-small": "Linear, small input",
    "linear": "Linear, full input",
    "defaults": "Our defaults",
}
COLOURS = dict(zip(MODEL_NAMES, ["C0", "C9", "C3", "C1", "0.7", "0.3", "C2"], strict=True))


def draw(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in ("accuracy", accuracy_by_depth(results)), ("time", times(results)):
        axes = figure.axes
        keys = {
            label: key
            for ax in axes
            for key, label in zip(*ax.get_legend_handles_labels(), strict=True)
        }
        labels = [label for label in MODEL_NAMES.values() if label in keys]
        figure.legend(
            map(keys.get, labels), labels, loc="outside lower center", ncols=4, frameon=False
        )
        figure.savefig(folder / f"first-paper-{name}.png", dpi=80)


def accuracy_by_depth(results: Results) -> Figure:
    """The mean over seeds, in a band from the worst to the best."""
    figure = Figure((10, 6.4), layout="constrained")
    tasks = [task for task in results if task != "fsdd"]
    for task, ax in zip(tasks, figure.subplots(2, 3).flat, strict=False):
        for model, runs in results[task].items():
            has_depth = runs.shape[1] > 1
            scores = 100 * np.broadcast_to(runs[..., 0], (len(runs), 4))
            style = "o-" if has_depth else "--"
            ax.plot(range(1, 5), scores.mean(0), style, c=COLOURS[model], label=MODEL_NAMES[model])
            ax.fill_between(
                range(1, 5), scores.min(0), scores.max(0), fc=COLOURS[model], alpha=0.15
            )
        ax.set(title=TASK_NAMES[task], xlabel="Hidden layers", xticks=range(1, 5))
        ax.set(ylabel="Test accuracy, %")
    return figure


def times(results: Results) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    ax = figure.subplots()
    for place, by_model in enumerate(results.values()):
        models = [model for model in by_model if not model.startswith("linear")]
        for k, model in enumerate(models):
            x, seconds = place + 0.2 * (k - (len(models) - 1) / 2), by_model[model][0, -1, 2]
            ax.bar(x, seconds, 0.18, color=COLOURS[model], label=MODEL_NAMES[model])
    ax.set_xticks(range(len(results)), [TASK_NAMES[task] for task in results])
    ax.set(
        ylabel="CPU seconds, one thread", title="Training time (the paper's models: four layers)"
    )
    return figure
