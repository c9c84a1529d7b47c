"""The table printed at the end of a run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.table import Table

from streamcl.budget.units import format_flops, format_nbytes
from streamcl.recipes.catalog import pictured
from streamcl.report.results import decimals, is_rival

Result = Mapping[str, Any]


def summary_table(result: Result) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    scores = prequential_rows if result["settings"]["horizon"] else _accuracy_rows
    costs = _rival_rows if is_rival(result) else _usage_rows
    for row in (*scores(result), *costs(result), _time_row(result)):
        table.add_row(*row)
    return table


def describe_freezing(steps_by_depth: Mapping[str, int]) -> str:
    frozen = {int(depth): steps for depth, steps in steps_by_depth.items() if int(depth)}
    if not frozen:
        return "none froze a block"
    count = sum(frozen.values())
    mean = sum(depth * steps for depth, steps in frozen.items()) / count
    share = count / sum(steps_by_depth.values())
    return f"{share:.1%} froze blocks: {mean:.1f} on average, {max(frozen)} at most"


def prequential_rows(result: Result) -> Iterator[tuple[str, str]]:
    found = result["prequential"]
    if "mean_absolute_error" in found:
        own, last = found["mean_absolute_error"], found["last_value_error"]
        yield (
            "Mean absolute error",
            f"{own:,.{decimals(own)}f} (last value: {last:,.{decimals(last)}f})",
        )
        return
    if "sample_f1" in found:
        last = _percent(found["last_label_f1"])
        yield "Mean F1 of a sample", f"{_percent(found['sample_f1'])} (last labels: {last})"
        return
    yield "Accuracy", _beside_baselines(found)
    yield "Balanced accuracy", _percent(found["balanced_accuracy"])
    yield from _ranking_rows(found)
    yield "Log loss", "undefined" if found["log_loss"] is None else f"{found['log_loss']:.3f}"
    yield "Kappa-temporal", _percent(found["kappa"])


def _ranking_rows(found: Result) -> Iterator[tuple[str, str]]:
    if found.get("roc_auc") is not None:
        yield "ROC AUC", f"{found['roc_auc']:.3f}"
        yield "Average precision", f"{found['average_precision']:.3f}, of the rarer class"


def _beside_baselines(found: Result) -> str:
    baselines = {"last label": "last_label_accuracy", "commonest class": "commonest_class_accuracy"}
    told = (f"{name}: {_percent(found[key])}" for name, key in baselines.items() if key in found)
    return f"{_percent(found['accuracy'])} ({'; '.join(told)})"


def _rival_rows(result: Result) -> Iterator[tuple[str, str]]:
    yield "Bytes", f"{format_nbytes(result['peak_nbytes'])} at the end, by River's count"


def _time_row(result: Result) -> tuple[str, str]:
    seconds = result["train_seconds"], result["evaluation_seconds"]
    return "Time", "{:.1f} s learning, {:.1f} s evaluating".format(*seconds)


def _accuracy_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result["score"] == "micro_f1":
        yield "Micro-F1", f"{_percent(result['a_last'])} (A_AUC {_percent(result['a_auc'])})"
        yield "Macro-F1", _percent(result["macro_f1"])
        return
    if result["oracle_task_ids"]:
        yield "Oracle", "the learner was given task ids while learning"
    if generative := result["score"] != "accuracy":
        untouched, exact = _percent(result["untouched"]), _percent(result["exact_match"])
        yield "Score", f"ROUGE-L; the untouched model scores {untouched}"
    yield "A_AUC", _percent(result["a_auc"])
    yield "A_last", _percent(result["a_last"])
    yield from _ranking_rows(result)
    if generative:
        yield "Exact match", exact
    if prequential := result["prequential"]:
        yield "Prequential", _beside_baselines(prequential)
    if section := result["tasks"]:
        if all(section["names"]):
            final = zip(section["names"], section["accuracy_matrix"][-1], strict=True)
            yield "Tasks", ", ".join(f"{name} {_percent(accuracy)}" for name, accuracy in final)
        yield "Task average", _percent(section["average_accuracy"])
        if given := section["accuracy_given_id"]:
            yield "Given the id", _mean_and_each(given)
        if routed := section["routing_accuracy"]:
            yield "Routed right", _mean_and_each(routed)
        keys = ("forgetting", "backward_transfer", "forward_transfer")
        names = {key: key.replace("_", " ") for key in keys}
    elif generative:
        rows = result["per_class_accuracy"]
        yield "Tasks", ", ".join(f"{row['label']} {_percent(row['accuracy'])}" for row in rows)
        return
    else:
        section, names = result["knowledge"], {"klr": "KLR", "kgr": "KGR"}
    figures = ", ".join(f"{name} {_percent(section[key])}" for key, name in names.items())
    yield "Retention", figures + (f" ({section['undefined']})" if section["undefined"] else "")


def _usage_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result["flops_by_item"]["solves"]:
        yield "Embedded", f"{result['steps']:,} of {result['samples']:,} samples"
    else:
        freezing = describe_freezing(result["steps_by_freeze_depth"])
        yield "Updates", f"{result['steps']:,}; {freezing}"
    if segments := result["segments"]:
        yield "Segments", f"{segments['count']:,}, by {segments['source']}"
    for key, picture in pictured(result):
        yield key.title(), picture.summary(result[key])
    if (unreadable := result["unreadable"])["causes"]:
        left_out = "{train:,} training and {test:,} test images were left out".format(**unreadable)
        yield "Unreadable", f"{left_out}. The first: {unreadable['causes'][0]}"
    if cut := result["cut_texts"]:
        limit = f"{result['learner']['input_size'][0]} tokens"
        limit = "max_tokens" if result["settings"]["text_fields"] else limit
        limit = limit if result["score"] != "rouge_l" else "max_tokens"
        yield "Cut", f"{cut:,} texts were longer than {limit}"
    yield "Compute", f"{format_flops(result['flops'])} of {format_flops(result['flop_budget'])}"
    yield "", _items(result["flops_by_item"], format_flops)
    yield "", f"not billed: predictions {format_flops(result['prediction_flops'])}"
    cap = f"of {format_nbytes(result['byte_budget'])}" if result["byte_budget"] else "with no cap"
    slots = f"; {result['stored_samples']:,} of {result['memory_slots']:,} slots filled"
    peak = f"peak {format_nbytes(result['peak_nbytes'])} {cap}"
    yield "Bytes", peak + (slots if result["memory_slots"] else "")
    yield "", _items(result["nbytes_by_item"], format_nbytes)
    if exempt := result["exempt_nbytes_by_item"]:
        yield "", f"exempt: {_items(exempt, format_nbytes)}"


def _items(amounts: Mapping[str, int], formatted: Callable[[int], str]) -> str:
    return ", ".join(f"{item} {formatted(amount)}" for item, amount in amounts.items() if amount)


def _mean_and_each(fractions: list[float]) -> str:
    return f"{_percent(sum(fractions) / len(fractions))} ({', '.join(map(_percent, fractions))})"


def _percent(fraction: float | None) -> str:
    return "undefined" if fraction is None else f"{fraction:.1%}"
