"""The manual's pictures, from the rows in benchmarks/results."""

import statistics
from collections import defaultdict

from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks.harness import ROOT, stored
from benchmarks.studies import METHODS

#: Seo, Koh and Choi: ResNet-32, lossless CIFAR-10, evaluated every 100 samples.
PUBLISHED_TFLOPS, PUBLISHED_A_AUC = 293.6, 64.38
#: One seed for every line, because the class order moves A_AUC by more than most gaps.
SEED = 1
MARKERS = "osD^v<>PXph*"


def read_points() -> dict[tuple[str, str], list[tuple[float, float]]]:
    """TFLOPs and A_AUC on the Gaussian stream, by method and family of network."""
    points = defaultdict(set)
    for study in ("headline", "methods", "scaling", "ablation"):
        for row in stored(study):
            method, _, variant = row.case.partition(", ")
            family = row.figures["backbone"].partition(":")[0]
            if study == "headline":
                method, family = "default", family if variant == "raw" else "compressed"
            if row.seed == SEED and variant not in ("disjoint", "tasks", "on a GPU"):
                point = row.figures["flops"] / 1e12, 100 * row.figures["a_auc"]
                points[method, family].add(point)
    return {key: sorted(values) for key, values in points.items()}


def draw() -> None:
    draw_methods()
    draw_budgets()


def draw_budgets() -> None:
    """The default's accuracy against its budget."""
    titles = {"trec": "1,000 questions (TREC)", "signs": "300 traffic signs (GTSRB)"}
    figure = Figure(figsize=(8.5, 3.4), dpi=120, layout="constrained")
    for axes, (data, usual) in zip(
        figure.subplots(1, 2), (("trec", 16), ("signs", 4)), strict=True
    ):
        runs = defaultdict(list)
        for row in stored("adapting-budgets"):
            if row.case.startswith(data):
                runs[int(row.case.split()[1])].append(row.figures)
        passes = sorted(runs)
        for name, style in (("accuracy", "o-"), ("kernel", "--")):
            means = [100 * statistics.mean(one[name] for one in runs[n]) for n in passes]
            axes.plot(passes, means, style, label="default" if name == "accuracy" else name)
        axes.axvline(usual, color="grey", linestyle=":", label="the usual budget")
        axes.set_xscale("log", base=2)
        axes.set(title=titles[data], xlabel="Budget, in passes a sample", ylabel="Accuracy (%)")
        axes.set_xticks(passes, map(str, passes))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs/accuracy-per-budget.png")


def draw_methods() -> None:
    """A_AUC against FLOPs spent, on CIFAR-10."""
    points = read_points()
    figure = Figure(figsize=(8.5, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    colours = ["black", *colormaps["tab10"].colors, "navy"]
    styles = {
        m: {"color": c, "marker": k} for m, c, k in zip(METHODS, colours, MARKERS, strict=True)
    }
    by_mean = sorted(
        METHODS, key=lambda m: -statistics.mean(y for _, y in points[m, "compact"][:2])
    )
    line = zip(*points["default", "compressed"], strict=True)
    axes.plot(*line, label="default", linewidth=2.6, zorder=3, **styles["default"])
    for method in by_mean:
        raw = {"label": "default, raw", "linestyle": "--"} if method == "default" else {}
        line = zip(*points[method, "compact"], strict=True)
        axes.plot(*line, markersize=5, linewidth=1.1, **styles[method], **{"label": method} | raw)
    resnets = [
        (method, found[0]) for (method, family), found in points.items() if family == "resnet32"
    ]
    for method, point in resnets:
        axes.plot(*point, markerfacecolor="none", **styles[method])
    beside = {"textcoords": "offset points", "fontsize": 9}
    highest = max(point for _, point in resnets)
    axes.annotate("on ResNet-32", highest, (10, -3), **beside)
    published = PUBLISHED_TFLOPS, PUBLISHED_A_AUC
    axes.plot(*published, marker="*", markersize=14, color="crimson")
    axes.annotate("aL-SAR,\nas published", published, (0, -32), ha="center", **beside)

    axes.set(xscale="log", xlim=(0.13, 700), xlabel="TFLOPs spent on learning", ylabel="A_AUC (%)")
    axes.set_title(f"CIFAR-10, Gaussian stream, 7.64 MiB, seed {SEED}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(ROOT / "docs/accuracy-per-flop.png")
