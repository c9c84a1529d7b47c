"""A run's score over the stream."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from streamcl.report.results import SCORES


def plot_accuracy(result: Mapping[str, Any], path: Path) -> None:
    """On the test samples, above the number of classes it was measured on."""
    curve = result["curve"]
    samples = [point["samples"] for point in curve]
    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))

    accuracies = [point["accuracy"] for point in curve]
    generative = result["score"] == "rouge_l"
    score, groups = SCORES[result["score"]]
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
    top.set_title(_title(result), parse_math=False)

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


def plot_prequential(result: Mapping[str, Any], path: Path) -> None:
    """In each stretch of the stream, beside the baseline that repeats the last label."""
    curve, key, found = result["curve"], result["score"], result["prequential"]
    figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    axes, edges = figure.subplots(), [0, *(point["samples"] for point in curve)]
    if key == "accuracy":
        score, figures = "Accuracy", ("accuracy", "last_label_accuracy")
        if "sample_f1" in found:
            score, figures = "Mean F1 of a sample", ("sample_f1", "last_label_f1")
        own, last = f"{found[figures[0]]:.1%}", f"Repeating the last label, {found[figures[1]]:.1%}"
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(0, 1.02)
    else:
        score, own = "Mean absolute error", f"{found['mean_absolute_error']:,.4g}"
        last = f"Repeating the last value, {found['last_value_error']:,.4g}"
    lines = {key: (f"{score} overall, {own}", "C0"), "last_label": (last, "grey")}
    for name, (label, colour) in lines.items():
        values = [point[name] for point in curve]
        axes.stairs(values, edges, baseline=None, label=label, color=colour, linewidth=1.8)
    axes.set(
        xlim=(0, edges[-1]),
        xlabel="Samples seen",
        ylabel=f"{score} at a horizon of {found['horizon']:,}",
    )
    axes.set_ylim(bottom=0)
    axes.set_title(_title(result), parse_math=False)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, format="png")


def _title(result: Mapping[str, Any]) -> str:
    settings, learner = result["settings"], result["learner"]
    data = settings["data"] or "Fashion-MNIST subset"
    data = Path(data).name if isinstance(data, str) else f"{len(data)} data sets"
    model = " on ".join(filter(None, (learner["recipe"], learner["backbone"])))
    return f"{model}: {data}, {settings['stream']} stream, seed {settings['seed']}"
