"""The report's figures. Each function draws one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, product, takewhile
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from streamcl.report.results import SCORES, Group, Result, by, is_error, is_rival
from streamcl.report.tables import lines_of, printable

#: More lines than this cannot be told apart, so a figure shows the leaders.
MAX_LINES = 12
WIDE, NARROW = 9.0, 4.5
Styles = Mapping[str, dict[str, Any]]


def styles_for(groups: Sequence[Group]) -> Styles:
    """A method looks the same in every figure."""
    names = dict.fromkeys(name for group in groups for name in group.rows)
    looks = cycle(product((("-", "o"), ("--", "s"), (":", "^")), range(10)))
    return {
        name: {"color": f"C{colour}", "linestyle": dashes, "marker": marker, "markersize": 4.5}
        for name, ((dashes, marker), colour) in zip(names, looks, strict=False)
    }


def curves(group: Group, styles: Styles) -> Figure:
    figure, (axes,) = _figure(WIDE, 3.4)
    drawn, first = {}, group.runs[0]
    key = "mean_error" if is_error(first) else "accuracy"
    for name, row in _leaders(group).items():
        samples, values = _aligned([_points(run, key) for run in row.values()])
        mean, spread = values.mean(0), values.std(0, ddof=min(1, len(values) - 1))
        every = max(1, len(samples) // 20)
        (drawn[name],) = axes.plot(samples, mean, **styles[name], markevery=every)
        axes.fill_between(
            samples, mean - spread, mean + spread, fc=styles[name]["color"], alpha=0.12
        )
    score, groups = SCORES.get(first.get("score", ""), SCORES["accuracy"])
    score = f"{score} on the {groups.lower()} so far"
    if first["settings"].get("horizon"):
        score = next(iter(group.metrics.values())).title
        line = axes.plot(*_points(first, "last_label"), color="grey", linestyle=":")
        drawn["Repeating the last"] = line[0]
    axes.set(
        xlabel="Samples seen", ylabel=score, xlim=0, ylim=(0, None if is_error(first) else 1.02)
    )
    if not is_error(first):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(figure, drawn)


def freezing(group: Group, styles: Styles) -> Figure | None:
    figure, drawn = None, {}
    for name, row in _leaders(group).items():
        runs = [run for run in row.values() if not run["flops_by_item"].get("solves")]
        if any(run["curve"][-1].get("frozen_blocks") for run in runs):
            figure = figure or _figure(WIDE, 2.4)[0]
            samples, values = _aligned([_mean_depths(run) for run in runs])
            (drawn[name],) = figure.axes[0].plot(samples, values.mean(0), **styles[name])
    if not figure:
        return None
    figure.axes[0].set(xlabel="Samples seen", ylabel="Blocks frozen an update", xlim=0, ylim=0)
    return _with_legend(figure, drawn)


def spending(group: Group, key: str, unit: str) -> Figure:
    """`key` names an itemised table of the results."""
    rows = {
        name: row for name, row in _leaders(group).items() if not any(map(is_rival, row.values()))
    }
    figure, (axes,) = _figure(WIDE, max(2.0, 0.9 + 0.27 * len(rows)))
    items = dict.fromkeys(item for run in group.runs for item in run[key])
    starts, drawn = np.zeros(len(rows)), {}
    colours = [colormaps["tab20"](n) for n in (*range(0, 20, 2), *range(1, 20, 2))]
    for item, colour in zip(items, cycle(colours)):
        means = [np.mean([run[key].get(item, 0) for run in row.values()]) for row in rows.values()]
        if any(means):
            drawn[item.replace("_", " ")] = axes.barh(
                range(len(rows)), means, left=starts, fc=colour
            )
            starts += means
    axes.set_yticks(range(len(rows)), _apart(rows))
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.locator_params("x", nbins=4)  # More labels with a unit would overlap.
    axes.xaxis.set_major_formatter(EngFormatter(unit))
    return _with_legend(figure, drawn, columns=1 + len(drawn) // 8)


def frontier(groups: Sequence[Group], styles: Styles) -> Figure:
    """One stream at all its budgets."""
    figure, both = _figure(WIDE, 3.2, 2)
    named = by(lambda line: line.name, (line for group in groups for line in lines_of(group)))
    sign = 1 if is_error(groups[0].runs[0]) else -1
    best = sorted(named, key=lambda n: min(sign * x.mean("a_auc") for x in named[n]))[:MAX_LINES]
    drawn = {}
    costs = {"flops": "FLOPs spent", "train_seconds": "Seconds of learning"}
    for axes, (key, title) in zip(both, costs.items(), strict=True):
        for name in best:
            points = sorted((x.mean(key), x.mean("a_auc")) for x in named[name])
            if points[0][0] or not is_rival(named[name][0].runs[0]):  # A rival's FLOPs are unknown.
                (drawn[name],) = axes.plot(*zip(*points, strict=True), **styles[name])
        low, high = axes.dataLim.intervalx if axes.lines else (1, 1)
        axes.set(xscale="log", xlabel=title, xlim=(low / 2.3 or None, high * 2.3 or None))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,)))
        axes.xaxis.set_major_formatter(EngFormatter() if key == "flops" else "{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        if sign < 0:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    both[0].set_ylabel(next(iter(groups[0].metrics.values())).title)
    return _with_legend(figure, drawn)


def schedule(result: Result) -> Figure:
    found = result["insights"]["schedule"]
    counts, labels = np.array(found["counts"]), found["labels"]
    figure, (axes,) = _figure(WIDE, 1.0 + 0.17 * max(5, len(labels)))
    extent = 0, result["curve"][-1]["samples"], len(labels) - 0.5, -0.5
    image = axes.imshow(counts, "Blues", aspect="auto", extent=extent, interpolation="none", vmin=0)
    axes.set_yticks(range(len(labels)), _apart(labels))
    axes.set_xlabel("Samples seen")
    axes.grid(False)
    figure.colorbar(image, label="Arrivals")
    return figure


def by_layer(values: Mapping[str, float], title: str) -> Figure:
    figure, (axes,) = _figure(NARROW, 1.0 + 0.16 * max(6, len(values)))
    axes.barh(range(len(values)), list(values.values()))
    axes.set_yticks(range(len(values)), [_short(name[::-1], 32)[::-1] for name in values], size=7.5)
    axes.set(xlabel=title, ylim=(len(values) - 0.4, -0.6))
    axes.locator_params("x", nbins=4)
    axes.grid(False, axis="y")
    return figure


def similarity(found: Mapping[str, Any]) -> Figure:
    matrix, labels = np.array(found["matrix"]), _apart(found["labels"], 16)
    figure, (axes,) = _figure(NARROW, 3.7)
    reach, size = np.abs(matrix).max() or 1, 8 if len(labels) < 16 else 5.5
    image = axes.imshow(matrix, "RdBu_r", vmin=-reach, vmax=reach, interpolation="none")
    axes.set_xticks(range(len(labels)), labels, rotation=90, size=size)
    axes.set_yticks(range(len(labels)), labels, size=size)
    axes.grid(False)
    figure.colorbar(image, label="Mean cosine of gradients", shrink=0.8)
    return figure


def _figure(width: float, height: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False, sharey=True)[0])


def _with_legend(figure: Figure, drawn: Mapping[str, Any], columns: int = 1) -> Figure:
    # Older matplotlib leaves out a label that starts with an underscore.
    labels = [f" {name}" for name in _apart(drawn, 36)]
    figure.legend(drawn.values(), labels, loc="outside right upper", frameon=False, ncols=columns)
    return figure


def _leaders(group: Group) -> dict[str, dict[int, Result]]:
    return dict(list(group.rows.items())[:MAX_LINES])


def _points(run: Result, key: str) -> np.ndarray:
    return np.array([[point["samples"], point.get(key, 0)] for point in run["curve"]], float).T


def _mean_depths(run: Result) -> np.ndarray:
    """Over the updates since the evaluation before."""
    (samples, frozen), (_, steps) = _points(run, "frozen_blocks"), _points(run, "steps")
    return np.array([samples, np.diff(frozen, prepend=0) / np.diff(steps, prepend=0).clip(1)])


def _aligned(series: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    samples = series[0][0]
    return samples, np.array([np.interp(samples, *points) for points in series])


def _apart(names: Iterable[object], maximum: int = 28) -> list[str]:
    """Shortened. Those that would then look alike show where they differ."""
    texts = list(map(printable, names))
    found = [_short(text, maximum) for text in texts]
    for places in by(found.__getitem__, range(len(found))).values():
        columns = zip(*(texts[place] for place in places), strict=False)
        start = len(list(takewhile(lambda marks: len(set(marks)) == 1, columns)))
        for place in places if places[1:] else ():
            word = re.search(r"\w{0,12}$", texts[place][:start])
            rest = texts[place][word.start() if word else start :]
            found[place] = _short(f"{texts[place][: maximum // 6]}…{rest}", maximum)
    return [f"{text} ({n + 1})" if found.count(text) > 1 else text for n, text in enumerate(found)]


def _short(text: object, maximum: int = 28) -> str:
    text = printable(text)
    return text if len(text) <= maximum else f"{text[: maximum - 1]}…"
