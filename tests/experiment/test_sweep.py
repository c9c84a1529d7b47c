"""`streamcl sweep`."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from helpers import events, unread_settings

from streamcl.command.cli import main
from streamcl.experiment.config import RunConfig, checked_options
from streamcl.experiment.opening import for_tuning, open_data
from streamcl.experiment.sweep.cluster import RayPool
from streamcl.experiment.sweep.job import Job, execute_on_node
from streamcl.experiment.sweep.study import read_study

pytestmark = pytest.mark.usefixtures("own_methods")
STUDY = """
data = "events.jsonl"
plugins = ["faults.py"]
methods = ["er", "dies once", "fails"]
streams = ["as-is"]
budgets = [{ flops_per_sample = "1M", memory = "1MiB" }]
seeds = [1, 2]
eval_every = 50

[method.er]
grid = { learning_rate = [1e-9, 0.01] }
"""
FAULTS = """
import os, pathlib, signal, streamcl, streamcl.experiment.driving
from streamcl.parts import Objective

here = pathlib.Path(__file__).parent

class Faulty(Objective):
    calls = 0

    def __init__(self, fault):
        self.fault = fault

    def loss(self, *arguments):
        self.calls += 1
        if self.fault == "fail" and not (here / "mended").exists():
            raise RuntimeError("out of luck")
        if self.fault == "die" and self.calls > 5 and (here / "armed").exists():
            streamcl.experiment.driving.SAVE_EVERY_SECONDS = 0
            if self.calls > 12:
                (here / "armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(*arguments)

streamcl.register("dies once", objective=lambda setup: Faulty("die"))
streamcl.register("fails", objective=lambda setup: Faulty("fail"))
"""


@pytest.fixture
def study(tmp_path):
    lines = (json.dumps({"x": x, "y": y}) for x, y in events(200))
    (tmp_path / "events.jsonl").write_text("\n".join(lines))
    (tmp_path / "faults.py").write_text(FAULTS)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


def sweep(study, options="", status=0, out="out"):
    arguments = ["sweep", str(study), f"--out={study.parent / out}", *options.split()]
    outcome = CliRunner().invoke(main, [*arguments, "--device=cpu"], catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome.output


def results(out):
    found = {path.parent.name: json.loads(path.read_text()) for path in out.rglob("result.json")}
    return {n: {k: v for k, v in r.items() if "seconds" not in k} for n, r in found.items()}


def starts(out):
    return sorted(path.read_text().count(" started on ") for path in out.rglob("log.txt"))


@pytest.mark.slow
def test_a_study_survives_a_killed_worker_and_a_failure_here_and_on_ray(study):
    folder, out = study.parent, study.parent / "out"
    (folder / "armed").touch()
    output = sweep(study, "--workers 1", status=1)
    assert output.count("FAILED. RuntimeError: out of luck") == 2
    assert "Chose er, as-is, 1M 1MiB, learning_rate=0.01" in output
    assert starts(out) == [1] * 9 + [2]
    told = CliRunner().invoke(main, ["report", str(out)]).output
    assert told.count("is left out: it failed with RuntimeError: out of luck") == 2

    (folder / "mended").touch()
    assert "10 runs, of which 8 are finished" in sweep(study, "--workers 2")
    assert "10 are finished" in sweep(study)
    assert starts(out) == [1] * 7 + [2] * 3
    assert not list(out.rglob("*.safetensors"))

    # Without seed 1's kill and with another, so each run is also compared with an unbroken one.
    study.write_text(STUDY.replace("[1, 2]", "[2, 1]"))
    (folder / "armed").touch()
    sweep(study, "--ray --workers 1", out="ray")
    assert starts(folder / "ray") == [1] * 9 + [2]
    assert results(folder / "ray") == results(out)


def test_a_dry_run_lists_the_flops_and_writes_nothing(study):
    lines = sweep(study, "--dry-run").splitlines()
    assert lines[0].split()[:4] == ["tune", "162", "MFLOPs", "er,"]
    assert lines[2].split()[:3] == ["run", "180", "MFLOPs"]
    assert "The other 10 may spend 1.764 GFLOPs" in lines[-1]
    # The two plugins share one control.
    assert [line.split()[3] for line in lines[-3:-1]] == ["default,"] * 2
    assert not (study.parent / "out").exists()


def test_tuning_never_sees_held_out_test_samples(study):
    parsed = read_study(study)
    (trial,), runs = parsed.trials(parsed.cells[0], {}), parsed.runs(parsed.cells[0], {})
    tuning = for_tuning(open_data(trial), trial)
    for run in runs:
        assert not set(open_data(run).test.rows) & {*tuning.train.rows, *tuning.test.rows}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (STUDY, "# to do", "it is empty"),
        ("seeds", "sedes", "Did you mean 'seeds'"),
        ('"fails"]', '"al-sra"]', "Did you mean 'al-sar'"),
        ("as-is", "gausian", "Did you mean 'gaussian'"),
        ("memory", "memroy", "Did you mean 'memory'"),
        ("learning_rate", "learning_rat", "Did you mean 'learning_rate'"),
        ("[method.er]", "[method.err]", "Did you mean 'er'"),
        ("grid", "grids", "Did you mean 'grid'"),
        ('{ flops_per_sample = "1M", memory = "1MiB" }', '"cifar10-tin"', "mean 'cifar10-tiny'"),
        ("0.01]", "-1]", "learning_rate must be greater than 0"),
        ("1MiB", "1KiB", "too small"),
        ("events.jsonl", "event.jsonl", "does not exist"),
        ("[1, 2]", "[1, 1]", "seeds lists a value twice"),
        ("[1, 2]", "[101]", "must differ"),
        ("[1, 2]", "[1, 2", "line 8"),
        ("= 50", '= "50"', "eval_every must be a valid integer"),
        ("[1, 2]", str(list(range(200, 40_000))), "at most 100,000 runs"),
        ("data", "format_version = 2\ndata", "format_version"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_before_any_work(study, old, new, cause):
    study.write_text(STUDY.replace(old, new))
    assert cause in sweep(study, status=1)
    assert not (study.parent / "out").exists()


def test_other_spellings_give_the_same_study(study):
    clean = read_study(study)
    varied = STUDY.replace('streams = ["as-is"]', 'Stream = "As-Is"').replace("_per_", "-per-")
    study.write_bytes(("\ufeff" + varied.replace("\n", "\r\n")).encode())
    assert read_study(study) == clean


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "studies").glob("*.toml")))
def test_a_shipped_study_gives_only_settings_that_its_methods_read(path):
    for cell in read_study(path).cells:
        for config in map(cell.with_settings, cell.candidates or [{}]):
            assert unread_settings(config) == set()


def test_a_node_that_does_not_share_the_folder_keeps_nothing_and_sends_its_log(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(node := tmp_path / "node"))
    monkeypatch.chdir(tmp_path)
    node.mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "rows.csv").write_text("a,label\n" + "".join(f"{n},{n % 2}\n" for n in range(40)))
    out = tmp_path / "file/out"  # No folder can be made there.
    good, bad = (
        execute_on_node(
            Job(RunConfig(data=name), out / "run", "cpu", 1, False, ()), out / ".a", tmp_path
        )
        for name in ("rows.csv", "none.csv")
    )
    assert good["samples"] > 0
    assert "Traceback" in bad
    assert list(node.iterdir()) == []


def test_a_models_folder_may_be_given_beside_the_study(tmp_path):
    (tmp_path / "mine").mkdir()
    assert checked_options({"backbone": "hf:mine"}, tmp_path)["backbone"] == f"hf:{tmp_path}/mine"


@pytest.mark.parametrize(("gpus", "calls", "device"), [(0, 0, "cpu"), (0.5, 1, "auto")])
def test_on_ray_a_gpu_gets_a_new_worker_and_none_is_taken_unasked(
    gpus, calls, device, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", ray := mock.MagicMock())
    monkeypatch.setattr("streamcl.experiment.sweep.cluster.SCALING_SECONDS", 0.05)
    ray.nodes.return_value, ray.wait.return_value = [], ([], [])
    with mock.patch.dict("os.environ"):
        pool = RayPool("auto", None, 1, gpus, tmp_path)
    with pytest.raises(ValueError, match="no node of the cluster has a run's 1 cores"):
        list(pool.outcomes([Job(RunConfig(), tmp_path, "auto", 1, False, ())]))
    assert ray.remote.call_args.kwargs["max_calls"] == calls
    assert ray.remote()().remote.call_args.args[0].device == device
