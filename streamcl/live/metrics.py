"""Runners' figures for Prometheus. Nothing is registered globally, or kept in a learner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, core
from prometheus_client.registry import Collector

from streamcl.core.errors import InvalidValueError
from streamcl.live.answerer import Answerer
from streamcl.live.stats import LATENCIES

#: By key of `Runner.status`: the metric's name, and its help.
_COUNTERS = {
    "samples": ("samples", "Samples learned, with those that a rollback undid."),
    "steps": ("updates", "Optimizer steps."),
    "flops": ("flops", "FLOPs spent on learning."),
    "flop_budget": ("flop_budget", "FLOPs allowed so far."),
    "unfunded": ("unfunded_samples", "Samples stored with no FLOPs, to keep to the clock."),
    "unlabelled": ("unlabelled_samples", "Samples given up before a label came."),
    "defaulted": ("defaulted_samples", "Samples that got the default label."),
    "drift_alarms": ("drift_alarms", "Rises in the error rate, as found by ADWIN."),
    "rule_changes": ("rule_changes", "Changes of rule that the learner has followed."),
    "skipped_steps": ("skipped_updates", "Updates left out, because they were not finite."),
    "unknown_questions": ("unknown_questions", "Questions with no key that the learner knows."),
    "lost_letters": ("lost_letters", "Dead letters that could not be written."),
    "missed": ("missed_records", "Records that the broker dropped before they were learned."),
    "gaps": ("source_gaps", "Times that the broker no longer held the next record."),
    "checkpoint_failures": ("checkpoint_failures", "Checkpoints that could not be written."),
}
_GAUGES = {
    "running": ("running", "Whether the writer is at work."),
    "connected": ("source_connected", "Whether the broker answers."),
    "samples": ("learned_samples", "Samples in the learner, which a rollback lowers."),
    "nbytes": ("state_bytes", "Bytes of learner state that the budget counts."),
    "byte_budget": ("budget_bytes", "The cap on those bytes."),
    "missing_columns": ("missing_columns", "Known columns that have stopped coming."),
    "classes": ("classes", "Classes seen."),
    "accuracy": ("prequential_accuracy", "Test-then-train accuracy over the last 1000 samples."),
    "mean_error": ("prequential_error", "The same for numbers: the mean absolute error."),
    "roc_auc": ("prequential_roc_auc", "For two classes: the recent area under the ROC curve."),
    "average_precision": ("prequential_average_precision", "The same for the rarer one."),
    "warnings": ("warnings", "Warnings in the status, such as of a single class."),
    "scored": ("scored_samples", "How many of the last 1000 samples that figure rests on."),
    "queued": ("queue_depth", "Records that wait for the writer."),
    "queue_size": ("queue_capacity", "The depth at which the queue is full."),
    "pending": ("pending_records", "Samples and labels that wait for each other."),
    "horizon": ("horizon_samples", "How far ahead of its label the last sample was asked about."),
    "checkpoint_age": ("checkpoint_age_seconds", "Time since the checkpoint was up to date."),
    "owner_running": ("owner_running", "For a replica: whether anything holds its folder."),
    "alarm": ("alarm", "Whether some classes have suddenly gone wrong."),
    "staleness": (
        "staleness_seconds",
        "Time since a replica was known to hold all that was learned.",
    ),
}
_OF_POOL = {
    "learners": "Named learners.",
    "open": "Those in memory.",
    "failed": "Those of them whose learning has stopped.",
    "queued": "Records that wait in all their queues.",
}
_LEARNER = ["learner"]


class _Runners(Collector):
    def __init__(self, writers: Sequence[Answerer], pool: Mapping[str, int]) -> None:
        self.pool = pool
        self.writers = {writer.stats.name: writer for writer in writers}
        if len(self.writers) < len(writers):
            raise InvalidValueError("each runner needs a name= of its own")

    def collect(self) -> Iterator[core.Metric]:
        statuses = {name: writer.status() for name, writer in self.writers.items()}
        for status in statuses.values():
            status["alarm"] = bool(status.get("alarm"))
        for key, text in _OF_POOL.items():
            yield core.GaugeMetricFamily(f"streamcl_named_{key}", text, self.pool.get(key))
        yield from _plain(core.GaugeMetricFamily, _GAUGES, statuses)
        for status in statuses.values():
            status |= {key: status[key] + lost for key, lost in status["undone"].items()}
        yield from _plain(core.CounterMetricFamily, _COUNTERS, statuses)
        depth = core.SummaryMetricFamily(
            "streamcl_freeze_depth", "Blocks frozen in an update.", labels=_LEARNER
        )
        rejected = core.CounterMetricFamily(
            "streamcl_rejected", "Records or requests refused.", labels=[*_LEARNER, "reason"]
        )
        for name, status in statuses.items():
            depth.add_metric([name], status["steps"], status["frozen_blocks"])
            for reason, count in status["rejected"].items():
                rejected.add_metric([name, reason], count)
        yield from (depth, rejected, *map(self._histogram, LATENCIES))

    def _histogram(self, activity: str) -> core.Metric:
        family = core.Metric(f"streamcl_{activity}_seconds", LATENCIES[activity], "histogram")
        for writer in self.writers.values():
            (own,) = writer.stats.histograms[activity].collect()
            family.samples += [one for one in own.samples if not one.name.endswith("_created")]
        return family


def _plain(
    kind: Any, metrics: dict[str, tuple[str, str]], statuses: dict[str, dict[str, Any]]
) -> Iterator[core.Metric]:
    for key, (metric, help_text) in metrics.items():
        family = kind(f"streamcl_{metric}", help_text, labels=_LEARNER)
        for name, status in statuses.items():
            if (value := status.get(key)) is not None:
                family.add_metric([name], len(value) if isinstance(value, list) else value)
        yield family


def registry_of(
    writers: Sequence[Answerer], pool: Mapping[str, int] | None = None
) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Runners(writers, pool or {}))
    return registry
