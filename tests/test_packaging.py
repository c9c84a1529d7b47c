"""The wheel, built from the sdist, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import streamcl
from streamcl.command.cli import main

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_holds_all_of_streamcl_and_nothing_else(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build", "dist")
    shutil.copytree(ROOT, source, ignore=leftovers)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"streamcl"}

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert files(site / "streamcl") == files(source / "streamcl")
    shutil.rmtree(source)
    job = "import streamcl.command.cli as cli; assert 'site' in cli.__file__; cli.main()"
    options = "run --budget cifar10-tiny --limit 100 --eval-every 100 --out o"
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", job, *options.split()]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "o/result.json").read_text())["samples"] == 100


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("fastapi", "serve --state s", "serve"),
        ("ray", f"sweep {ROOT}/studies/quick.toml --ray", "ray"),
        ("tensorboard", "run --tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra_gives_its_command(module, command, extra, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    outcome = CliRunner().invoke(main, command)
    assert (outcome.exit_code, type(outcome.exception)) == (1, SystemExit)
    assert f"pip install '.[{extra}]'" in outcome.output


def test_a_missing_broker_client_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[kafka\]'"):
        streamcl.KafkaSource("unused", "topic")
