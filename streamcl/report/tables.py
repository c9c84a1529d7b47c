"""The leaderboard, and writing it for other programs. Users' text stays text in each."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from streamcl.report.results import BASELINES, Group, Metric, Result, Unfinished, decimals, is_rival

#: The page gives differences for this many of a table's metrics, where it has no more.
MAX_DIFFERENCES = 2


@dataclass(frozen=True)
class Spread:
    """Over seeds."""

    values: Sequence[float]
    metric: Metric

    @property
    def mean(self) -> float | None:
        return self.metric.scale * statistics.mean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return self.metric.scale * statistics.stdev(self.values) if len(self.values) > 1 else None

    def text(self, sign: str = "") -> str:
        if (mean := self.mean) is None:
            return ""
        places = self.metric.decimals
        places = decimals(max(abs(mean), self.deviation or 0)) if places is None else places
        spread = "" if self.deviation is None else f" ± {self.deviation:.{places}f}"
        return f"{mean:{sign}z.{places}f}{spread}".replace("-", "−")


@dataclass(frozen=True)
class Line:
    name: str
    runs: list[Result]
    scores: dict[str, Spread]
    #: Less the leader's, on the seeds where both saw the same stream.
    differences: dict[str, Spread]

    def mean(self, key: str) -> float:
        return statistics.fmean(run[key] for run in self.runs)


def lines_of(group: Group) -> list[Line]:
    leader, lines = next(iter(group.rows.values())), []
    for name, row in group.rows.items():
        shared = [] if row is leader else [(row[s], leader[s]) for s in row if s in leader]
        pairs = [
            (one, other) for one, other in shared if one["stream_hash"] == other["stream_hash"]
        ]
        scores, differences = {}, {}
        for key, metric in group.metrics.items():
            scores[key] = Spread([run[key] for run in row.values() if run[key] is not None], metric)
            both = [(one[key], other[key]) for one, other in pairs]
            differences[key] = Spread([a - b for a, b in both if None not in (a, b)], metric)
        lines.append(Line(name, list(row.values()), scores, differences))
    return lines


def leaderboard(group: Group, difference: str = "{} less the first") -> list[list[str]]:
    """The header, then the rows, as they are shown."""
    metrics = group.metrics
    compared = list(metrics)[: 1 if len(metrics) > MAX_DIFFERENCES else None]
    header = ["Method", "Seeds", *(metric.title for metric in metrics.values())]
    header += [difference.format(metrics[key].title) for key in compared]
    header += ["TFLOPs", "Peak MiB", "Seconds"]
    seeds = len({seed for row in group.rows.values() for seed in row})
    rows = [
        [
            *(line.name, str(len(line.runs)) + f" of {seeds}" * (len(line.runs) < seeds)),
            *(spread.text() for spread in line.scores.values()),
            *(line.differences[key].text("+") for key in compared),
            "" if is_rival(line.runs[0]) else f"{line.mean('flops') / 1e12:.3g}",
            f"{line.mean('peak_nbytes') / 2**20:.2f}",
            f"{line.mean('train_seconds'):.1f}",
        ]
        for line in lines_of(group)
    ]
    for key, spread in baselines(group).items():
        rows.append([BASELINES[key], "", spread.text(), *[""] * (len(header) - 3)])
    return [header, *rows]


def baselines(group: Group) -> dict[str, Spread]:
    """By the first of its metrics. Only runs with a horizon have them."""
    runs, metric = (
        {run["settings"]["seed"]: run for run in group.runs},
        next(iter(group.metrics.values())),
    )
    found = {
        key: [run[key] for run in runs.values() if run.get(key) is not None] for key in BASELINES
    }
    return {key: Spread(values, metric) for key, values in found.items() if values}


def as_csv(groups: Sequence[Group], unfinished: Sequence[Unfinished]) -> str:
    """One table of plain numbers. An unfinished run has a row with no seeds, and its `problem`."""
    keys = dict.fromkeys(key for group in groups for key in group.metrics)
    kinds = [f"{key}{kind}" for kind in ("", "_difference") for key in keys]
    costs = ["flops", "peak_nbytes", "train_seconds"]
    beside = dict.fromkeys(key for group in groups for key in baselines(group))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    spreads = (name for kind in kinds for name in (kind, f"{kind}_sd"))
    writer.writerow(["stream", "budget", "method", "seeds", *spreads, *costs, *beside, "problem"])
    for group in groups:
        for line in lines_of(group):
            found = [table.get(key) for table in (line.scores, line.differences) for key in keys]
            pairs = ((s.mean, s.deviation) if s else (None, None) for s in found)
            figures = [x and float(f"{x:.6g}") for pair in pairs for x in pair]
            spent = [
                None if key == "flops" and is_rival(line.runs[0]) else line.mean(key)
                for key in costs
            ]
            texts = map(_no_formula, (group.stream, group.budget, line.name))
            own = baselines(group)
            spent += [own[key].mean if key in own else None for key in beside]
            writer.writerow([*texts, len(line.runs), *figures, *spent, ""])
    blanks = [""] * (2 * len(kinds) + len(costs) + len(beside))
    for run in unfinished:
        writer.writerow(["", "", _no_formula(run.name), 0, *blanks, _no_formula(str(run))])
    return text.getvalue()


def as_markdown(groups: Sequence[Group], unfinished: Sequence[Unfinished]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    parts = []
    for group in groups:
        header, *rows = ([plain(cell) for cell in row] for row in leaderboard(group))
        table = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
        parts.append(
            f"## {plain(group.title)}\n\n" + "".join(f"| {' | '.join(r)} |\n" for r in table)
        )
    if unfinished:
        parts.append("## Unfinished runs\n\n" + "".join(f"- {plain(str(r))}\n" for r in unfinished))
    return "\n".join(parts)


def printable(text: object) -> str:
    return "".join(mark if mark.isprintable() else " " for mark in str(text))


def _no_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
