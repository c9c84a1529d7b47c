"""Runners' figures for Prometheus. Nothing is registered globally, or kept in a learner."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, core, generate_latest, start_http_server
from prometheus_client.registry import Collector

from streamcl.core.errors import InvalidValueError
from streamcl.live.monitor import LATENCIES
from streamcl.live.writer import Writer

#: By key of `Runner.status`: the metric's name, and its help.
_COUNTERS = {
    "samples": ("samples", "Samples learned."),
    "steps": ("updates", "Optimizer steps."),
    "flops": ("flops", "FLOPs spent on learning."),
    "flop_budget": ("flop_budget", "FLOPs allowed so far."),
    "unfunded": ("unfunded_samples", "Samples stored with no FLOPs, to keep to the clock."),
    "unlabelled": ("unlabelled_samples", "Samples given up before a label came."),
    "drift_alarms": ("drift_alarms", "Rises in the error rate, as found by ADWIN."),
    "rule_changes": ("rule_changes", "Changes of rule that the learner has followed."),
    "skipped_steps": ("skipped_updates", "Updates left out, because they were not finite."),
    "lost_letters": ("lost_letters", "Dead letters that could not be written."),
    "missed": ("missed_records", "Records that the broker dropped before they were learned."),
    "gaps": ("source_gaps", "Times that the broker no longer held the next record."),
    "checkpoint_failures": ("checkpoint_failures", "Checkpoints that could not be written."),
}
_GAUGES = {
    "running": ("running", "Whether the writer is at work."),
    "nbytes": ("state_bytes", "Bytes of learner state that the budget counts."),
    "byte_budget": ("budget_bytes", "The cap on those bytes."),
    "classes": ("classes", "Classes seen."),
    "accuracy": ("prequential_accuracy", "Test-then-train accuracy over the last 1000 samples."),
    "mean_error": ("prequential_error", "The same for numbers: the mean absolute error."),
    "scored": ("scored_samples", "How many of the last 1000 samples that figure rests on."),
    "queued": ("queue_depth", "Records that wait for the writer."),
    "queue_size": ("queue_capacity", "The depth at which the queue is full."),
    "pending": ("pending_records", "Samples and labels that wait for their other half."),
    "checkpoint_age": ("checkpoint_age_seconds", "Time since the checkpoint was up to date."),
}
_LEARNER = ["learner"]


class Watched(Protocol):
    """A runner."""

    name: str
    _writer: Writer

    def status(self) -> dict[str, Any]: ...


class _Runners(Collector):
    def __init__(self, runners: Sequence[Watched]) -> None:
        self.runners = {runner.name: runner for runner in runners}
        if len(self.runners) < len(runners):
            raise InvalidValueError("each runner needs a name= of its own")

    def collect(self) -> Iterator[core.Metric]:
        statuses = {name: runner.status() for name, runner in self.runners.items()}
        yield from _plain(core.CounterMetricFamily, _COUNTERS, statuses)
        yield from _plain(core.GaugeMetricFamily, _GAUGES, statuses)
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
        for name, runner in self.runners.items():
            (own,) = runner._writer.monitor.latency[activity].collect()
            for sample in own.samples:
                if not sample.name.endswith("_created"):
                    family.add_sample(sample.name, {"learner": name, **sample.labels}, sample.value)
        return family


def _plain(
    kind: Any, metrics: dict[str, tuple[str, str]], statuses: dict[str, dict[str, Any]]
) -> Iterator[core.Metric]:
    for key, (metric, help_text) in metrics.items():
        family = kind(f"streamcl_{metric}", help_text, labels=_LEARNER)
        for name, status in statuses.items():
            if status[key] is not None:
                family.add_metric([name], status[key])
        yield family


def _registry(runners: Sequence[Watched]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Runners(runners))
    return registry


def exposition(runners: Sequence[Watched]) -> str:
    return generate_latest(_registry(runners)).decode()


def serve_metrics(*runners: Watched, port: int, host: str = "127.0.0.1") -> WSGIServer:
    """Answer scrapes in a daemon thread, with no authentication. The result has `shutdown()`."""
    return start_http_server(port, host, _registry(runners))[0]
