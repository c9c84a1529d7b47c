"""The grown network: tasks by blocks, coloured by operation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

CAPTION = "The grown network."
COLOURS = {"reuse": "#9ecae9", "adapt": "#ffbf66", "new": "#e4727a", "skip": "#e3e3e3"}
#: Past this many tasks the rows grow thinner, and the page no longer.
_FULL_ROWS = 200


def summary(tasks: Sequence[Mapping[str, Any]]) -> str:
    counts = Counter(operation for task in tasks for operation in task["operations"])
    operations = ", ".join(f"{name} {count}" for name, count in counts.items())
    return (
        f"{operations}; {sum(t['added_weights'] for t in tasks):,} weights added, beside the heads"
    )


def figure(tasks: Sequence[Mapping[str, Any]]) -> Figure:
    plain_flops = tasks[0]["flops"] + tasks[0]["flops_saved"]
    blocks = len(tasks[0]["operations"])
    size = 4.5 + 0.45 * blocks, 1.6 + 0.36 * min(len(tasks), _FULL_ROWS)
    drawn = Figure(figsize=size, dpi=130, layout="constrained")
    axes = drawn.subplots()
    columns = {"Weights\nadded": blocks + 2.2, "FLOPs\nsaved": blocks + 4.0}
    for row, task in enumerate(tasks):
        for block, operation in enumerate(task["operations"]):
            corner = block + 0.5, row - 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fc=COLOURS[operation], ec="white", lw=2))
            if (source := task["sources"][block]) is not None:
                axes.text(block + 1, row, str(source + 1), ha="center", va="center", size=9)
        figures = f"{task['added_weights']:,}", f"{task['flops_saved'] / plain_flops:+.1%}"
        for place, text in zip(columns.values(), figures, strict=True):
            axes.text(place, row, text, ha="right", va="center")
    for title, place in columns.items():
        axes.text(place, -0.55, title, ha="right", va="bottom")

    names = [
        f"{number}. {'segment' if task['task'] is None else str(task['task'])[:24]}"
        for number, task in enumerate(tasks, start=1)
    ]
    axes.set_yticks(range(len(tasks)), names, parse_math=False)
    axes.set_xticks(range(1, blocks + 1))
    axes.set(xlim=(0.5, blocks + 4.1), ylim=(len(tasks) - 0.5, -0.5))
    axes.set_title("Block", loc="left", size=10)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    drawn.legend(
        handles=[Patch(color=colour, label=name.title()) for name, colour in COLOURS.items()],
        title="A number names the task whose expert is used; none means the pretrained layer",
        title_fontsize=9,
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    return drawn
