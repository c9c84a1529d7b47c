"""Prometheus: the figures, and the dashboard and rules against the real tools."""

import json
import pickle
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from helpers import events, free_port, make, needs, samples, small_learner, started, until
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

import streamcl
from streamcl.live.stats import RunnerStats

MONITORING = Path(__file__).parents[2] / "monitoring"
AWKWARD = 'a "b"\\\nc'


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    one = streamcl.Runner(make(freeze_depth=2), tmp_path_factory.mktemp("state"), name=AWKWARD)
    other = streamcl.Runner(small_learner(), name="other")
    one.run([*samples(50), "bad"])
    one.predict_one(samples(1)[0][0])
    other.run(events(20))
    return one, other


def test_the_metrics_are_the_ledgers(runners):
    usage, families = runners[0].learner.usage, text_string_to_metric_families(runners[0].metrics())
    found = [sample for family in families for sample in family.samples]
    assert {sample.labels["learner"] for sample in found} == {AWKWARD}
    values = {s.name[9:] + s.labels.get("reason", ""): s.value for s in found}
    assert values.items() >= {
        *{"samples_total": 50, "updates_total": usage.steps, "classes": 4}.items(),
        *{"flops_total": usage.flops, "flop_budget_total": usage.flop_budget}.items(),
        *{"state_bytes": usage.nbytes, "budget_bytes": 48 * 1024, "queue_depth": 0}.items(),
        *{"freeze_depth_sum": 2 * usage.steps, "rejected_totalinvalid": 1}.items(),
        *{"learn_seconds_count": 50, "predict_seconds_count": 1}.items(),
    }
    assert not [family for family in REGISTRY.collect() if "streamcl" in family.name]
    assert pickle.loads(pickle.dumps(runners[1].learner)).usage.samples == 20
    with pytest.raises(ValueError, match="a name= of its own"):
        streamcl.serve_metrics(runners[0], runners[0], port=0)


def test_a_sample_is_scored_before_it_is_learned():
    (runner := streamcl.Runner(small_learner())).run([([1], "a")] * 4)
    assert runner.status()["accuracy"] == 0.75


def test_only_a_rise_in_errors_is_a_drift_alarm():
    stats = RunnerStats("default")
    for right in [False] * 300 + [True] * 900:
        stats.note(right, 1, "accuracy")
    assert (stats.drift_alarms, stats.mean_score) == (0, 0.9)
    for right in [False] * 100:
        stats.note(right, 1, "accuracy")
    assert stats.drift_alarms > 0


@needs("promtool")
def test_promtool_accepts_the_output_and_every_alert_fires_in_trouble(runners):
    for command in ("check metrics", "check rules alerts.yml", "test rules alerts-test.yml"):
        done = subprocess.run(
            ["promtool", *command.split()],
            input=runners[0].metrics().encode(),
            cwd=MONITORING,
            capture_output=True,
        )
        assert done.returncode == 0, done
    for name in re.findall(r"streamcl_\w+", (MONITORING / "alerts.yml").read_text()):
        assert f"\n# TYPE {name.removesuffix('_bucket')} " in runners[0].metrics()


@needs("prometheus")
@pytest.mark.slow
def test_a_real_prometheus_scrapes_two_learners_and_fills_the_dashboard(runners, tmp_path):
    exporter, port = streamcl.serve_metrics(*runners, port=0), free_port()
    job = {"job_name": "j", "static_configs": [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (tmp_path / "config.yml").write_text(json.dumps(config))

    def query(expression):
        with suppress(httpx.TransportError):
            answer = httpx.get(
                f"http://127.0.0.1:{port}/api/v1/query", params={"query": expression}
            )
            assert answer.status_code in (200, 503), answer.text
            return answer.is_success and answer.json()["data"]["result"]

    options = f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={tmp_path}/data"
    with started("prometheus", f"--config.file={tmp_path}/config.yml", *options):
        until(lambda: query("rate(streamcl_samples_total[1m])"))
        rows = query("streamcl_samples_total")
        assert {r["metric"]["learner"]: r["value"][1] for r in rows} == {
            AWKWARD: "50",
            "other": "20",
        }
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                filled = target["expr"].replace("$learner", "other|a.*\\\\sc")
                found = query(filled.replace("$__rate_interval", "1m"))
                assert bool(found) != ("prequential_error" in filled), (
                    target
                )  # Neither has numbers.
    exporter.shutdown()
