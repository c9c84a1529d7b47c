"""Markdown tables from stored rows. The manual marks each table's place with a comment:

    <!-- rows: BENCHMARK | FIGURE FIGURE ... | PATTERN -->
    <!-- end -->

The optional pattern chooses cases. With a group in it, the group is what the table calls them. Rows
from a GPU are shown only where the pattern asks for them.
"""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import ON_A_GPU, ROOT, Row, stored


class Figure(NamedTuple):
    title: str
    scale: float = 1
    form: str = ",.0f"
    #: Whether the seeds' standard deviation is shown.
    spread: bool = False


def _percent(title: str, form: str = ".1f") -> Figure:
    return Figure(title, 100, form, spread=True)


FIGURES = {
    "a_auc": _percent("A_AUC"),
    "a_last": _percent("A_last"),
    "accuracy": _percent("Accuracy"),
    "confidence": _percent("Mean confidence"),
    "as_before": _percent("Answers as before"),
    "rival": _percent("Ten lines"),
    "kernel": _percent("`kernel`"),
    "in_floats": _percent("In fp32"),
    "gain": _percent("Difference", "+.1f"),
    "least_gain": _percent("Least gain on the way", "+.1f"),
    "over_kernel": Figure("FLOPs over `kernel`'s", 1, ".1f"),
    "late_over_kernel": Figure("The same in the last half", 1, ".1f"),
    "slowest": Figure("Slowest call over the mean"),
    "stored": Figure("Samples stored"),
    "balanced_accuracy": _percent("Balanced accuracy"),
    "last_label": Figure("Repeating the last label", 100, ".1f"),
    "kappa": _percent("Kappa"),
    "log_loss": Figure("Log loss", 1, ".3f"),
    "constant_loss": Figure("That of always saying the rate", 1, ".3f"),
    "over_true": Figure("Predicted over true", 1, ".2f", spread=True),
    "reached": Figure("Reached", 1, ".3f", spread=True),
    "coverage": Figure("Coverage of each third", 1, ".3f"),
    "rival_coverage": Figure("The jackknife's", 1, ".3f"),
    "over_rival": Figure("Width over the jackknife's", 1, ".2f"),
    "roc_auc": Figure("ROC AUC", 1, ".3f", spread=True),
    "random_auc": Figure("That with random labels", 1, ".3f", spread=True),
    "average_accuracy": _percent("Average accuracy"),
    "backward_transfer": _percent("Backward transfer", "+.1f"),
    "given_id": _percent("Given the task"),
    "rouge_l": _percent("ROUGE-L"),
    "untouched": _percent("Untouched"),
    "exact_match": _percent("Exact match"),
    "first_group": _percent("First group"),
    "swapped": _percent("The two classes"),
    "others": _percent("The other eight"),
    "refused_own": _percent("Own test texts refused"),
    "refused_other": _percent("Yelp's texts refused"),
    "frozen_share": Figure("That froze, %", 100),
    "mean_error": Figure("Mean absolute error", 1, ".2f", spread=True),
    "error": Figure("streamcl", 1, ",.4g"),
    "lightgbm": Figure("LightGBM", 1, ",.4g"),
    "over_lightgbm": Figure("Ratio", 1, ".2f", spread=True),
    "memory_ratio": Figure("Ratio of resident memory", 1, ".2f"),
    "last_error": Figure("Repeating the last value", 1, ".2f"),
    "calibration_error": Figure("Expected calibration error", 1, ".3f"),
    "rule_changes": Figure("Changes found"),
    "backbone": Figure("Network"),
    "steps": Figure("Updates"),
    "flops": Figure("TFLOPs", 1e-12, ".2f"),
    "search_flops": Figure("Search, TFLOPs", 1e-12, ".1f"),
    "update_flops": Figure("Billed GFLOPs an update", 1e-9, ".3f"),
    "billed_over_counted": Figure("Billed over counted", 1, ".4f"),
    "added_weights": Figure("Added weights"),
    "peak_nbytes": Figure("Peak MiB", 2**-20, ",.2f"),
    "memory_slots": Figure("Slots"),
    "decibels": Figure("Peak signal-to-noise ratio, dB", 1, ".1f"),
    "ratio": Figure("Ratio of times", 1, ".2f"),
    "two_cores": Figure("On two cores", 1, ".2f"),
    "many_ratio": Figure("The same for `learn_many`", 1, ".2f"),
    "microseconds": Figure("µs a sample", 1e6),
    "forest": _percent("The forest's"),
    "quartiles": Figure("Quartiles", 1, ".2f"),
    "milliseconds": Figure("ms", 1000, ",.3g"),
    "more_samples": Figure("At ten times the samples", 1, ".1f"),
    "more_classes": Figure("At ten times the classes", 1, ".1f"),
    "p50": Figure("p50, ms", 1000, ",.3g"),
    "p99": Figure("p99, ms", 1000, ",.3g"),
    "seconds": Figure("Seconds", 1, ",.1f"),
    "flops_per_second": Figure("GFLOP/s", 1e-9),
    "resident": Figure("Resident MiB"),
    "resident_before": Figure("Resident MiB before"),
    "device_mebibytes": Figure("GPU MiB"),
    "rate": Figure("Samples a second"),
    "share_of_rate": Figure("Over the bare loop's", 1, ".2f"),
    "statuses": Figure("Statuses"),
    "kills": Figure("Kills"),
    "acknowledged": Figure("Acknowledged"),
    "learned": Figure("Learned"),
    "calls": Figure("Calls"),
    "rollbacks": Figure("Rollbacks"),
    "promotions": Figure("Promotions"),
    "deletions": Figure("Deletions"),
    "private": Figure("Private MiB for each", 1, ".1f"),
    "on_disk": Figure("MiB on disk", 2**-20, ".1f"),
    "over_lone": Figure("An open one's p99 over a lone one's", 1, ".1f"),
    "closed": Figure("A closed one's p50 to p99, ms", 1000),
    "restart": Figure("Restart over one's", 1, ".2f"),
    "hold_zero": Figure("Intervals that hold 0"),
    "checks": Figure("Comparisons"),
    "faults": Figure("Faults"),
    "rate_ratio": Figure("Ratio of rates", 1, ".2f"),
    "over_idle": Figure("p99 over idle", 1, ".1f"),
    "answers": Figure("Replica's answers"),
    "failures": Figure("Replica's failures"),
    "as_at_snapshot": Figure("Probabilities as at the snapshot"),
    "records": Figure("Records"),
    "disk": Figure("Most MiB on disk", 2**-20, ".1f"),
    "same": Figure("Equal to an unbroken run"),
}
_PLACE = re.compile(r"(<!-- rows: ([^\n]*) -->\n).*?(<!-- end -->)", re.S)


def cell(values: Sequence[Any], figure: Figure) -> str:
    """Over seeds, the mean and the sample standard deviation."""
    if not values:
        return ""
    if isinstance(values[0], bool):
        return "Yes" if all(values) else "No"
    if isinstance(values[0], str):
        return values[0]
    if isinstance(values[0], list):
        return " to ".join(cell(ends, figure) for ends in zip(*values, strict=True))
    scaled = [figure.scale * value for value in values]
    form = ",.0f" if figure.form.endswith("g") and min(scaled) >= 100 else figure.form
    text = format(statistics.mean(scaled), form).replace("-", "−")
    if figure.spread and len(scaled) > 1:
        return f"{text} ± {statistics.stdev(scaled):{form.lstrip('+')}}"
    return text


def table(rows: Sequence[Row], names: Sequence[str] = (), pattern: str = "") -> str:
    """One line for each case, and then where the figures are from."""
    cases: dict[str, list[Row]] = {}
    for row in rows:
        if found := re.search(pattern, row.case):
            cases.setdefault(found[1] if found.groups() else row.case, []).append(row)
    shown = [row for runs in cases.values() for row in runs]
    if not shown:
        raise ValueError(f"no stored row matches {pattern!r}")
    names = names or [name for name in FIGURES if any(name in row.figures for row in shown)]
    lines = [["Case", *(FIGURES[name].title for name in names)], ["---"] * (1 + len(names))]
    for case, runs in cases.items():
        values = ([run.figures[name] for run in runs if name in run.figures] for name in names)
        lines.append([case, *map(cell, values, map(FIGURES.__getitem__, names))])
    commits, cpus = (dict.fromkeys(getattr(row, key) for row in shown) for key in ("commit", "cpu"))
    source = f"`{shown[0].benchmark}`, at {', '.join(commits)}, on {'; '.join(cpus)}"
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", f"*Benchmark {source}.*"])


def filled(page: str) -> str:
    def fill(place: re.Match[str]) -> str:
        benchmark, names, pattern = (*place[2].split(" | ", 2), "")[:3]
        rows = [r for r in stored(benchmark) if (ON_A_GPU in r.case) == (ON_A_GPU in pattern)]
        return f"{place[1]}{table(rows, names.split(), pattern)}\n{place[3]}"

    return _PLACE.sub(fill, page)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]


def update_manual() -> None:
    for path in pages():
        if (text := filled(before := path.read_text("utf-8"))) != before:
            path.write_text(text, "utf-8")
