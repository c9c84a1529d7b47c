"""Finished runs, sorted into the groups within which a comparison is fair."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from streamcl.budget.spec import Budget
from streamcl.core.errors import InvalidValueError
from streamcl.experiment.config import FAILED, LOG, RESULT, RIVER

#: The newest format of `result.json` that this reads.
FORMAT_VERSION = 1
#: Allowances this close count as equal.
BUDGET_TOLERANCE = 0.02
_NEEDED = ("a_auc", "a_last", "curve", "settings", "learner", "flops_by_item", "stream_hash")
#: With the options that matter to each stream.
_STREAM_OPTIONS = {"gaussian": ["sigma"], "blurry": ["tasks", "blur"], "as-is": ["time_column"]}
_DATA_OPTIONS = (
    "label_column",
    "columns",
    "text_fields",
    "holdout",
    "validation",
    "limit",
    "task_order",
    "horizon",
)
Result = dict[str, Any]
Item = TypeVar("Item")


class Metric(NamedTuple):
    title: str
    scale: float = 100
    #: None for as many as give four digits.
    decimals: int | None = 1


class Unfinished(NamedTuple):
    """A run that failed, was stopped or never started."""

    name: str
    cause: str
    log: str

    def __str__(self) -> str:
        return f"{self.name} is left out: {self.cause.rstrip('.')}. Its log is {self.log}."


ON_TEST = {"a_auc": Metric("A_AUC"), "a_last": Metric("A_last")}
OF_LISTS = {"a_auc": Metric("A_AUC"), "a_last": Metric("Micro-F1"), "macro_f1": Metric("Macro-F1")}
#: By a result's score on test samples: its name, and what it is taken over.
SCORES = {
    "accuracy": ("Accuracy", "Classes"),
    "micro_f1": ("Micro-F1", "Labels"),
    "rouge_l": ("ROUGE-L", "Tasks"),
}
#: Those of a run with a horizon. The first of each is what its table is ranked by.
OF_CLASSES = {
    "accuracy": Metric("Accuracy"),
    "balanced_accuracy": Metric("Balanced accuracy"),
    "log_loss": Metric("Log loss", 1, 3),
    "kappa": Metric("Kappa-temporal"),
}
OF_NUMBERS = {"mean_absolute_error": Metric("Mean absolute error", 1, None)}
#: What a method with a horizon has to beat, by its key among the prequential scores.
BASELINES = {
    "last_label_accuracy": "Repeating the last label",
    "commonest_class_accuracy": "The commonest class",
    "last_label_f1": "Repeating the last labels",
    "last_value_error": "Repeating the last value",
}


@dataclass(frozen=True)
class Group:
    """Runs on one stream at one budget."""

    stream: str
    budget: str
    #: Each method's runs by seed, the best first.
    rows: dict[str, dict[int, Result]]

    @property
    def title(self) -> str:
        return f"{self.stream}; {self.budget}"

    @property
    def metrics(self) -> dict[str, Metric]:
        run = self.runs[0]
        if not run["settings"].get("horizon"):
            return OF_LISTS if "macro_f1" in run else ON_TEST
        if "sample_f1" in run:
            return {"sample_f1": Metric("Mean F1 of a sample")}
        return OF_NUMBERS if is_error(run) else OF_CLASSES

    @property
    def runs(self) -> list[Result]:
        return [run for row in self.rows.values() for run in row.values()]


def decimals(number: float) -> int:
    return (
        max(0, 3 - math.floor(math.log10(abs(number)))) if math.isfinite(number) and number else 0
    )


def unfinished_runs(folder: Path) -> list[Unfinished]:
    found = []
    for log in sorted(folder.rglob(LOG)):
        if not log.with_name(RESULT).exists():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = "it did not finish" if last else "it never started"
            cause = f"it failed with {last.removeprefix(FAILED):.300}" if FAILED in last else cause
            found.append(Unfinished(log.parent.name, cause, str(log.relative_to(folder))))
    return found


def read_results(folder: Path, warnings: list[str]) -> list[Result]:
    results = []
    for path in sorted(folder.rglob(RESULT)):
        try:
            result = json.loads(path.read_bytes())
            if result["format_version"] > FORMAT_VERSION:
                raise InvalidValueError("it is from a newer release")
            for key in _NEEDED:
                result[key]
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            warnings.append(f"{path.relative_to(folder)} is left out: {cause}.")
        else:
            scores = result["prequential"] if result["settings"].get("horizon") else {}
            results.append(result | scores | {"folder": str(path.parent.relative_to(folder))})
    if not results:
        raise InvalidValueError(
            " ".join([f"{folder} holds no {RESULT} of a finished run.", *warnings])
        )
    _name_the_data(results)
    return results


def _name_the_data(results: list[Result]) -> None:
    """A data set is known by its content, and called by as much of its path as tells it apart."""

    def paths(result: Result) -> tuple[str, ...]:
        data = result["settings"]["data"] or "Fashion-MNIST subset"
        return (data,) if isinstance(data, str) else tuple(data)

    def name(runs: list[Result], parts: int) -> str:
        return " + ".join(PurePath(*PurePath(p).parts[-parts:]).as_posix() for p in paths(runs[0]))

    # A result from an earlier release has only its path.
    hashes = {paths(run): run["data_hash"] for run in results if "data_hash" in run}
    sets = by(lambda run: run.get("data_hash") or hashes.get(paths(run), paths(run)), results)
    for content, runs in sets.items():
        others = [other for other in sets.values() if other is not runs]
        apart = (n for n in range(1, 9) if all(name(runs, n) != name(o, n) for o in others))
        parts = next(apart, 0)
        for run in runs:
            run["data_name"] = name(runs, parts) if parts else f"{name(runs, 1)} ({content!s:.6})"


def grouped(results: Iterable[Result], warnings: list[str]) -> list[Group]:
    groups = []
    for stream, on_stream in sorted(by(stream_of, results).items()):
        budgets = by(budget_of, on_stream)
        for budget in sorted(
            budgets, key=lambda name: max(run["flop_budget"] for run in budgets[name])
        ):
            groups.append(Group(stream, budget, _rows(budgets[budget], warnings)))
    return groups


def unfairness(groups: Sequence[Group]) -> Iterable[str]:
    for what, names in (
        ("budgets", {g.budget for g in groups}),
        ("streams", {g.stream for g in groups}),
    ):
        if len(names) > 1:
            yield (
                f"The runs had unequal {what}, {len(names)} in all. Each table holds one, so "
                "compare methods only within a table."
            )
    for group in groups:
        for key, what in (("flop_budget", "FLOPs"), ("byte_budget", "bytes")):
            allowed = [run[key] or 0 for run in group.runs if not is_rival(run)]
            if allowed and max(allowed) > (1 + BUDGET_TOLERANCE) * min(allowed):
                yield (
                    f"{group.title}: the budgets are unequal, from {min(allowed):,} to "
                    f"{max(allowed):,} {what}. Give flops_per_sample and memory as amounts."
                )
        seeds = by(lambda run: run["settings"]["seed"], group.runs)
        if any(len({run["stream_hash"] for run in runs}) > 1 for runs in seeds.values()):
            yield f"{group.title}: runs with one seed had unequal streams, and are not paired."
        if any(len(row) < len(seeds) for row in group.rows.values()):
            yield (
                f"{group.title}: the methods ran on different seeds. Each is ranked on the seeds "
                "that it shares with the others, so compare the differences, and not the means."
            )
    machines = (
        [run["hardware"][key] for key in ("cpu", "gpu", "threads")]
        for g in groups
        for run in g.runs
    )
    if len(set(map(tuple, machines))) > 1:
        yield "The runs had unequal hardware or threads, so their seconds are not comparable."


def by(key: Callable[[Item], Any], items: Iterable[Item]) -> dict[Any, list[Item]]:
    found: dict[Any, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def stream_of(result: Result) -> str:
    settings = result["settings"]
    options = [*_STREAM_OPTIONS.get(settings["stream"], ["tasks"]), *_DATA_OPTIONS]
    options += ["imbalance"] * (settings["imbalance"] != 1)
    told = (f"{key.replace('_', ' ')} {settings[key]}" for key in options if settings.get(key))
    scored = ["scored by ROUGE-L"] if settings.get("target") == "text" else []
    scored += ["lists of labels"] * (settings.get("target") == "labels")
    scored += ["numbers"] * is_error(result)
    return ", ".join([result["data_name"], f"{settings['stream']} stream", *told, *scored])


def is_rival(result: Mapping[str, Any]) -> bool:
    return result["settings"]["method"].startswith(RIVER)


def is_error(result: Result) -> bool:
    """Whether a lower score is the better."""
    return result.get("score") == "mean_error"


def budget_of(result: Result) -> str:
    return str(Budget(**result["learner"]["budget"]))


def name_of(result: Result) -> str:
    return result["settings"].get("name") or result["settings"]["method"]


def choices_of(result: Result) -> dict[str, Any]:
    """The options that may differ between two rows of one name."""
    settings = result["settings"]
    keys = ("backbone", "image_size", "max_tokens", "max_features", "freeze_depth", "eval_every")
    return {key: settings.get(key) for key in keys} | settings["method_settings"]


def _rows(results: list[Result], warnings: list[str]) -> dict[str, dict[int, Result]]:
    rows: dict[str, dict[int, Result]] = {}
    for name, runs in by(name_of, results).items():
        choices = [choices_of(run) for run in runs]
        keys = dict.fromkeys(key for chosen in choices for key in chosen)
        varying = [key for key in keys if len({repr(chosen.get(key)) for chosen in choices}) > 1]
        for run, chosen in zip(runs, choices, strict=True):
            told = ", ".join(f"{k}={chosen[k]}" for k in varying if chosen.get(k) is not None)
            row = rows.setdefault(f"{name} ({told})" if told else name, {})
            if (first := row.setdefault(run["settings"]["seed"], run)) is not run:
                warnings.append(f"{run['folder']} is left out: it repeats {first['folder']}.")
    return {name: dict(sorted(rows[name].items())) for name in _ranked(rows, is_error(results[0]))}


def _ranked(rows: dict[str, dict[int, Result]], is_lower_better: bool) -> list[str]:
    """One that lacks a seed goes below every method that is as good on the seeds of both."""

    def score(name: str, seeds: Collection[int]) -> float:
        mean = sum(rows[name][seed]["a_auc"] for seed in seeds) / len(seeds)
        return -mean if is_lower_better else mean

    def is_as_good(one: str, other: str) -> bool:
        shared = rows[one].keys() & rows[other].keys()
        return score(one, shared or rows[one]) >= score(other, shared or rows[other])

    ranked: list[str] = []
    for name in sorted(rows, key=lambda name: -len(rows[name])):
        above = [place for place, other in enumerate(ranked, start=1) if is_as_good(other, name)]
        ranked.insert(max(above, default=0), name)
    return ranked
