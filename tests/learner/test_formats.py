"""Stored files from earlier releases. The fixtures are never regenerated."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import (
    engine_of,
    events,
    feed,
    network_for,
    samples,
    state_of,
    tiny_network,
    tiny_vit,
    vectors,
)
from tiny_models import hard_texts, texts

import streamcl
from streamcl.command.cli import main
from streamcl.learner.checkpoint import read_checkpoint, write_checkpoint
from streamcl.live.source import Source
from streamcl.networks.builtin import BUILT_IN
from streamcl.server.opening import opened
from streamcl.testing.contract import tensor_nbytes

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGE = samples(1)[0][0]
STREAMS = {
    "images": samples(20),
    "text": texts(20, np.random.default_rng(0)),
    "events": events(20),
    "vectors": vectors(20),
    "amounts": [(x, 1e4 * x["tiny"]) for x, _ in events(20)],
}
STREAMS["records"] = [({"body": x, "size": len(x)}, [y]) for x, y in STREAMS["text"]]
COUNTS = ("samples", "steps", "flops", "flop_budget", "byte_budget")
#: Between precisions, as docs/guides/checkpoints.md states it.
TOLERANCE = 0.02


def opened_fixture(name):
    """The learner, what its release said of it, and a stream that it takes."""
    path = FIXTURES / f"{name}.safetensors"
    expected = json.loads(path.with_suffix(".json").read_text())
    module = (
        tiny_vit(*expected["vit"], mlp_ratio=2) if "vit" in expected else network_for(name[:-3])
    )
    is_named = read_checkpoint(path)["learner"]["config"]["backbone"]
    usual = {"text": "text", "features": "events"}.get(name[:-3], "images")
    learner = streamcl.load(path, backbone=None if is_named else module, device="cpu")
    return learner, module, expected, STREAMS[expected.get("stream", usual)]


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.json")))
def test_a_stored_learner_opens_whole_in_either_precision_and_goes_on(name, precision):
    learner, _, expected, stream = opened_fixture(name)
    usage, before = learner.usage, expected["usage"]
    assert {key: getattr(usage, key) for key in COUNTS} == {key: before[key] for key in COUNTS}
    assert tensor_nbytes(learner) <= usage.nbytes + sum(usage.exempt_nbytes_by_item.values())
    assert usage.nbytes <= usage.byte_budget
    # Only float32 features, which now take twice the bytes, may have had to give up slots.
    is_widened = name in ("features-v3", "full-features-v4", "resaved-features-v5")
    kept = (
        min(before["stored_samples"], usage.memory_slots)
        if is_widened
        else before["stored_samples"]
    )
    assert usage.stored_samples == kept
    assert usage.memory_slots >= (0.4 if is_widened else 1) * before["memory_slots"]

    asked = IMAGE if stream is STREAMS["images"] else stream[0][0]
    same = precision == "fp32" and not expected.get("bf16")
    if "answer" in expected:
        assert learner.predict_one(asked) == pytest.approx(expected["answer"], abs=1e-5)
    else:
        assert learner.classes == list(expected["probabilities"])
        wanted = pytest.approx(expected["probabilities"], abs=1e-5 if same else TOLERANCE)
        assert learner.predict_proba_one(asked) == wanted
    usage = feed(learner, stream).usage
    assert usage.steps > before["steps"]
    assert usage.peak_nbytes <= usage.byte_budget


@pytest.mark.parametrize(
    "name", ["made-in-bf16-v5", "fix-after-v5", "recall-v5", "full-features-v4", "ncm-features-v4"]
)
def test_a_migrated_learner_resumes_exactly_from_todays_format(name, fp32, tmp_path):
    learner, module, expected, stream = opened_fixture(name)
    learner.save(tmp_path / "again")
    again = streamcl.load(tmp_path / "again", backbone=module if "vit" in expected else None)
    assert state_of(feed(again, stream)) == state_of(feed(learner, stream))
    assert not {"resting", "fix_after", "cache_bytes", "recall"} & set(learner.settings)
    assert "cache" not in learner.usage.nbytes_by_item


@pytest.mark.parametrize("name", ["dinov2-of-5.0.0-v5", "vit-of-5.0.0-v5"])
def test_a_learner_from_an_older_transformers_goes_on_as_it_did_there(name, fp32):
    learner, _, expected, stream = opened_fixture(name)
    found = feed(learner, stream).predict_proba_one(IMAGE)
    assert found == pytest.approx(expected["after_20_more"], abs=2e-3)


def test_weights_meet_at_their_names_on_the_hub_or_the_error_names_both_releases(tmp_path):
    learner = opened_fixture("vit-of-5.0.0-v5")[0]
    learner.save(path := tmp_path / "saved")
    saved = read_checkpoint(path)["learner"]

    def renamed(node):
        pairs = node.items() if isinstance(node, dict) else None
        return (
            {k.replace("layernorm_after", "ln2"): renamed(v) for k, v in pairs} if pairs else node
        )

    saved = renamed(saved)
    write_checkpoint(path, {"learner": saved})
    assert state_of(streamcl.load(path, device="cpu")) == state_of(learner)
    write_checkpoint(path, {"learner": saved | {"library": {"version": "5.99", "hub_names": {}}}})
    with pytest.raises(ValueError, match=r"saved with transformers 5\.99, and 5\..*install"):
        streamcl.load(path)


def test_a_learner_whose_segments_ended_on_drift_goes_on_by_length():
    learner, _, _, stream = opened_fixture("drift-segments-v5")
    closed = int(engine_of(learner).parts.segments.closed)
    assert learner.settings["segments"] == "length"
    assert engine_of(feed(learner, stream)).parts.segments.closed == closed + 1


def test_an_adapted_learner_has_its_inputs_and_still_owes_its_forgetting():
    learner = opened_fixture("adapted-v9")[0]
    assert learner.plan.endswith("adapted, and forgetting is owed")
    assert [(x, y) for x, y, _ in learner.samples()][:3] == hard_texts(300, 0)[:3]


def test_a_balanced_reservoir_goes_on_as_a_balanced_memory():
    assert opened_fixture("balanced-reservoir-v5")[0].settings["admission"] == "balanced"


def test_widened_features_keep_their_values_and_the_sums_their_meaning(fp32):
    saved = read_checkpoint(FIXTURES / "full-features-v4.safetensors")["learner"]["state"]
    old = {row.double().numpy().tobytes() for row in saved["tables"]["store"]["inputs"]}
    store = engine_of(opened_fixture("full-features-v4")[0]).memory.store
    assert {row.numpy().tobytes() for row in store.fields["inputs"][: store.size]} <= old

    learner, _, _, stream = opened_fixture("ncm-features-v4")
    rows = np.array([x for x, _ in vectors(60) + stream])
    units, labels = rows / np.linalg.norm(rows, axis=1, keepdims=True), np.r_[:60, :20] % 3
    sums = [units[labels == label].sum(0) for label in range(3)]
    assert engine_of(feed(learner, stream)).schedule.form.sums[:3].numpy() == pytest.approx(
        np.array(sums), abs=1e-4
    )


def test_a_learner_that_outgrows_its_cap_on_loading_still_opens(tmp_path):
    saved = read_checkpoint(FIXTURES / "ncm-features-v4.safetensors")
    saved["learner"]["state"]["ledger"]["byte_cap"] = 2396  # all that version 4 held
    write_checkpoint(tmp_path / "tight", saved)
    with pytest.warns(UserWarning, match="no longer fits its cap"):
        learner = streamcl.load(tmp_path / "tight")
    usage = feed(learner, vectors(5)).usage
    assert (usage.samples, usage.nbytes) == (65, usage.byte_budget)


def test_a_learner_stored_before_its_first_sample_still_chooses_and_refuses_nothing():
    learner = feed(streamcl.load(FIXTURES / "unbuilt-v5.safetensors"), events(3))
    chosen = {name: learner.settings[name] for name in ("augment", "learning_rate", "watching")}
    assert chosen == {"augment": "none", "learning_rate": 0.01, "watching": 0.1}


def test_a_stored_writer_opens_whole_without_its_models_folder(precision):
    learner = streamcl.load(FIXTURES / "writer-v4.safetensors", device="cpu")
    assert learner.predict_many(["red cat", "blue dog"]) == ["one two", "three"]
    steps = learner.usage.steps
    assert feed(learner, [(streamcl.Prompt("red", [IMAGE]), "fox")] * 5).usage.steps > steps


def test_a_version_1_learner_keeps_a_mean_gradient_for_every_class():
    learner = streamcl.load(FIXTURES / "learner-v1.safetensors", backbone=tiny_network())
    assert learner.settings["similarity_groups"] == 0


def test_a_pickled_river_model_opens():
    model = pickle.loads((FIXTURES / "river-v5.pickle").read_bytes())
    assert model.predict_proba_one(events(20)[0][0])["high"] == pytest.approx(0.987754, abs=1e-5)
    assert (model.learner.usage.samples, model.clone().learner.usage.samples) == (60, 0)


@pytest.mark.parametrize("version", [1, 5])
def test_a_stored_run_resumes(version, tmp_path):
    """That of version 5 has `resting`, and a setting with no effect."""
    path = shutil.copy(
        FIXTURES / f"run-v{version}.safetensors", tmp_path / "checkpoint.safetensors"
    )
    curve = read_checkpoint(path)["run"]["evaluator"]["curve"]
    outcome = CliRunner().invoke(main, ["run", "--resume", "--out", str(tmp_path)])
    assert outcome.exit_code == 0, outcome.output
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["samples"], result["curve"][:1]) == (60, curve)
    assert "resting" not in result["settings"]["method_settings"]


def test_a_journal_with_no_checkpoint_is_learned_whatever_its_options(tmp_path):
    """They have `resting`, and two settings with no effect on its features."""
    state = shutil.copytree(FIXTURES / "state-v2-unsaved", tmp_path / "state")
    with opened(state, {}, "cpu", 10, {}) as (runner, _):
        status = runner.status()
    assert (status["samples"], status["flop_budget"]) == (12, 1_200_000)


def test_a_runners_folder_opens_with_its_journal_and_its_snapshot(tmp_path):
    state = shutil.copytree(FIXTURES / "state-v3", tmp_path / "state")
    with streamcl.Runner(state=state) as runner:
        assert (runner.status()["samples"], runner.status()["pending"]) == (32, 1)
        assert runner.forget(keys=[3, 25]) == 2
        runner.rollback(runner.snapshots()[0]["name"])
    assert (runner.learner.usage.samples, runner.learner.usage.stored_samples) == (20, 19)


def test_a_result_has_every_key_of_version_1():
    result = streamcl.evaluate([(np.array([n % 2, 1.0]), n % 2) for n in range(40)])
    inner = {f"{k}.{key}" for k in result if isinstance(result[k], dict) for key in result[k]}
    assert set((FIXTURES / "results/keys-v1.txt").read_text().split()) <= {*result, *inner}


@pytest.mark.parametrize(
    ("name", "digest"), [("resnet32", "83aaeb9fe8db"), ("small", "09eac546c05f")]
)
def test_built_in_networks_keep_their_weights_names_and_shapes(name, digest):
    layout = [(key, list(tensor.shape)) for key, tensor in BUILT_IN[name]().state_dict().items()]
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:12] == digest


def test_a_run_that_read_its_table_in_lower_case_resumes_so(tmp_path):
    shutil.copy(FIXTURES / "run-v7.safetensors", tmp_path / "checkpoint.safetensors")
    rows = (f"{x['tiny']},{x['kind'].upper()},{y}\n" for x, y in events(200))
    (data := tmp_path / "events.csv").write_text("Tiny,Kind,label\n" + "".join(rows))
    outcome = CliRunner().invoke(main, ["run", "--resume", f"--out={tmp_path}", f"--data={data}"])
    assert outcome.exit_code == 0, outcome.output
    learner = streamcl.load(tmp_path / "checkpoint.safetensors")
    assert engine_of(learner).inputs.columns.taken == 3  # one number and two categories


def test_a_folder_keeps_its_account_of_a_merge(tmp_path):
    """It has ten samples of a and of b, a snapshot of their merge, and a rollback to before it."""
    with streamcl.Runner(state=shutil.copytree(FIXTURES / "merged-v8", tmp_path / "a")) as runner:
        runner.forget(label="a")
        runner.rollback(runner.snapshots()[1]["name"])
    assert (runner.learner.classes, runner.learner.usage.stored_samples) == (["b"], 10)


def test_a_stored_table_answers_as_it_did_and_goes_on_with_bins_and_a_line():
    learner, stream = streamcl.load(FIXTURES / "amounts-v7.safetensors"), STREAMS["amounts"]
    assert learner.predict_one(stream[0][0]) == pytest.approx(5.152701, abs=1e-5)
    usage = learner.usage
    assert (usage.stored_samples, usage.memory_slots, usage.flops) == (120, 203_372, 1_850_874)
    assert tensor_nbytes(learner) <= usage.nbytes <= usage.byte_budget
    feed(learner, [(x, y + 5) for x, y in stream] * 10)
    assert engine_of(learner).inputs.bins.used == 64
    far = [stream[0][0] | {"tiny": tiny} for tiny in (2e-3, -2e-3)]
    assert learner.predict_many(far) == pytest.approx([25, 0], rel=0.1)


def test_a_journal_keeps_its_times_and_lists(tmp_path):
    with streamcl.Runner(state=shutil.copytree(FIXTURES / "state-v4", tmp_path / "a")) as runner:
        runner.flush()
    columns = engine_of(runner.learner).inputs.columns
    assert (runner.learner.usage.samples, columns.taken) == (4, 5)  # A time's four, and a tag.


def test_a_stored_learner_keeps_its_evidence(fp32):
    learner = opened_fixture("weights-v11")[0]
    assert learner.threshold("high", recall=0.9) == pytest.approx(0.570947, abs=1e-5)


def test_a_pool_opens_with_its_encoder_its_candidate_its_journal_and_its_positions(tmp_path):
    """The journal has five weighted rows, and one that got the default label."""
    with streamcl.Pool(shutil.copytree(FIXTURES / "pool-v1", tmp_path / "a"), device="cpu") as pool:
        pool["rows"].flush()
        assert list(pool) == ["Texts/1", "rows"]
        assert pool["Texts/1"].predict_proba_one("red")["odd"] == pytest.approx(1.9685e-4, rel=0.01)
        assert (pool["rows"].status()["samples"], pool["rows"].candidate()["samples"]) == (46, 6)
        source = Mock(Source, **{"read.return_value": iter(())})
        pool.run(source)
    source.read.assert_called_once_with({"tickets/0": 7})
