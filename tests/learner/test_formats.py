"""Stored files from earlier releases. The fixtures are never regenerated."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from helpers import events, feed, network_for, samples, tiny_network
from tiny_models import texts

import streamcl
from streamcl.command.cli import main
from streamcl.learner.checkpoint import read_checkpoint
from streamcl.networks.builtin import BUILT_IN

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGE = samples(1)[0][0]


def assert_holds(whole, saved, path=""):
    """Later releases may add entries, but every stored value must come back."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            if value != {}:
                assert_holds(whole[key], value, f"{path}/{key}")
    elif isinstance(saved, torch.Tensor):
        torch.testing.assert_close(whole, saved, rtol=0, atol=0, equal_nan=True, msg=path)
    else:
        assert whole == saved, path


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.json")))
def test_a_stored_learner_opens_whole_and_goes_on(name, tmp_path):
    path = FIXTURES / f"{name}.safetensors"
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    saved = read_checkpoint(path)
    module = None if saved["learner"]["blueprint"]["backbone"] else network_for(name[:-3])
    learner = streamcl.load(path, backbone=module, device="cpu")
    learner.save(tmp_path / "again")
    assert_holds(read_checkpoint(tmp_path / "again"), saved)
    assert_holds(json.loads(json.dumps(asdict(learner.usage))), expected["usage"])
    stream = texts(20, np.random.default_rng(0)) if name.startswith("text") else samples(20)
    stream = events(20) if name.startswith("features") else stream
    asked = stream[0][0] if name.startswith(("text", "features")) else IMAGE
    probabilities = learner.predict_proba_one(asked)
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-5)
    assert feed(learner, stream).usage.steps > expected["usage"]["steps"]


def test_a_stored_writer_opens_whole_without_its_models_folder(tmp_path):
    learner = streamcl.load(path := FIXTURES / "writer-v4.safetensors", device="cpu")
    learner.save(tmp_path / "again")
    assert_holds(read_checkpoint(tmp_path / "again"), read_checkpoint(path))
    assert learner.predict_many(["red cat", "blue dog"]) == ["one two", "three"]
    steps = learner.usage.steps
    assert feed(learner, [(streamcl.Prompt("red", [IMAGE]), "fox")] * 5).usage.steps > steps


def test_a_version_1_learner_keeps_a_mean_gradient_for_every_class():
    learner = streamcl.load(FIXTURES / "learner-v1.safetensors", backbone=tiny_network())
    assert learner.settings["similarity_groups"] == 0


def test_a_version_1_run_resumes(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes((FIXTURES / "run-v1.safetensors").read_bytes())
    curve = read_checkpoint(path)["run"]["evaluator"]["curve"]
    outcome = CliRunner().invoke(main, ["run", "--resume", "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["samples"], result["curve"][:1]) == (60, curve)


@pytest.mark.parametrize(
    ("name", "digest"), [("resnet32", "83aaeb9fe8db"), ("small", "09eac546c05f")]
)
def test_built_in_networks_keep_their_weights_names_and_shapes(name, digest):
    layout = [(key, list(tensor.shape)) for key, tensor in BUILT_IN[name]().state_dict().items()]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:12] == digest
