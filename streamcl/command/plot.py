"""Accuracy over the stream, above the number of classes it was measured on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def plot_accuracy(result: Mapping[str, Any], path: Path) -> None:
    curve, settings = result["curve"], result["settings"]
    samples = [point["samples"] for point in curve]
    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))

    accuracies = [point["accuracy"] for point in curve]
    generative = result["score"] != "accuracy"
    score, groups = ("ROUGE-L", "Tasks") if generative else ("Accuracy", "Classes")
    label = f"{score} on the test samples (A_last {result['a_last']:.1%})"
    top.plot(samples, accuracies, marker="o" if len(curve) <= 50 else "", markersize=4, label=label)
    top.axhline(result["a_auc"], color="C1", linestyle="--", label=f"A_AUC {result['a_auc']:.1%}")
    if generative:
        top.axhline(result["untouched"], color="C3", linestyle="-.", label="Untouched, all tasks")
    for number, end in enumerate(result["tasks"]["ends"][:-1] if result["tasks"] else []):
        top.axvline(end, color="grey", linestyle=":", label=None if number else "Task boundary")
    top.set(ylim=(0, 1.02), ylabel=f"{score} on the {groups.lower()} seen so far")
    top.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2 if generative else 3, frameon=False)
    data = settings["data"] or "Fashion-MNIST subset"
    data = Path(data).name if isinstance(data, str) else f"{len(data)} data sets"
    top.set_title(
        f"{result['learner']['recipe']} on {result['learner']['backbone']}: {data}, "
        f"{settings['stream']} stream, seed {settings['seed']}",
        parse_math=False,
    )

    classes = [point["classes"] for point in curve]
    bottom.plot(samples, classes, color="C2", marker=".")
    bottom.set(xlim=(0, result["samples"] * 1.02), ylim=(0, max(classes) * 1.15))
    bottom.set(xlabel="Samples seen", ylabel=groups)
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    bottom.xaxis.set_major_formatter("{x:,.0f}")
    bottom.yaxis.set_major_locator(MaxNLocator(3, integer=True, steps=[1, 2, 5, 10]))
    for axes in (top, bottom):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, format="png")
