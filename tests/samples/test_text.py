"""Learning from strings, on tiny models saved in the hub's layout."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from helpers import ADAPTERS, engine_of, feed, samples, state_of
from tiny_models import TEXT_CONFIGS, save_text_model, texts
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.command.cli import main
from streamcl.samples.kind import INPUTS

STREAM = texts(60, np.random.default_rng(0))
PROBES = {"red blue red": "colour", "two one": "number", "dog fox cat dog": "animal"}
pytestmark = pytest.mark.usefixtures("fp32")


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    return {kind: save_text_model(kind, tmp_path_factory.mktemp(kind)) for kind in TEXT_CONFIGS}


def reading(method, backbone, rate=0.25, **options):
    options = {"max_tokens": 16, "device": "cpu"} | options
    return streamcl.create(
        method, backbone=backbone, budget=Budget(updates_per_sample=rate), **options
    )


@pytest.mark.parametrize("method", ["tree-sar", "al-sar", "slda"])
@pytest.mark.parametrize("kind", TEXT_CONFIGS)
@pytest.mark.slow
def test_it_learns_and_is_billed_by_the_padded_length(kind, method, backbones):
    rate, settings = (1, None) if method == "slda" else (0.2, {"learning_rate": 0.005})
    learner = reading(method, backbones[kind], rate, settings=settings)
    stream = texts(10, np.random.default_rng(1), longest=13)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, STREAM[:10] + stream).usage
    passes = usage.flops_by_item["forward"] + usage.flops_by_item["backward"]
    assert counter.get_total_flops() <= usage.flops <= usage.flop_budget
    assert counter.get_total_flops() == pytest.approx(passes, rel=0.03)
    assert feed(learner, STREAM * 2).predict_many(list(PROBES)) == list(PROBES.values())


@pytest.mark.parametrize("method", ["lb-cl", "mir", "icarl", "der++", "gdumb"])
def test_work_beside_the_step_is_billed_too(method, backbones):
    settings = {"segment_samples": 10} if method in ("lb-cl", "icarl") else None
    learner = reading(method, backbones["distilbert"], settings=settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, STREAM[:30]).usage
    assert 0.8 * usage.flops < counter.get_total_flops() <= usage.flops


def test_it_resumes_exactly_without_its_source(tmp_path):
    learner = feed(reading("tree-sar", save_text_model("t5", tmp_path / "model")), STREAM[:20])
    learner.learn_one("red " * 17, "colour")
    learner.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "model")
    resumed = streamcl.load(tmp_path / "saved", device="cpu")
    assert state_of(feed(resumed, STREAM[20:])) == state_of(feed(learner, STREAM[20:]))
    assert resumed.usage.cut_texts == 1


@pytest.mark.parametrize("kind", TEXT_CONFIGS)
def test_padding_changes_no_feature(kind, backbones):
    network = (state := engine_of(feed(reading("seq-lora", backbones[kind]), STREAM))).network
    batch = state.memory.latest(4).fields[INPUTS]
    together = network.features({INPUTS: batch}, False).detach()
    for row, features in zip(batch.split(1), together, strict=True):
        alone = network.features(network.inputs.collated({INPUTS: row}), False)[0].detach()
        np.testing.assert_allclose(alone, features, atol=1e-5)


def test_long_texts_are_cut_and_counted_and_bad_ones_change_nothing(backbones):
    learner = feed(reading("tree-sar", backbones["llama"]), STREAM)
    learner.learn_many(["cat " * 16, "cat " * 17, "cat " * 10**6, "cat \ud83d"], ["animal"] * 4)
    assert learner.predict_proba_one("one " * 16 + "cat") == learner.predict_proba_one("one " * 16)
    usage, before = learner.usage, state_of(learner)
    assert usage.cut_texts == 2
    assert usage.nbytes_by_item["samples"] == usage.memory_slots * 16 * 4
    for bad, error, cause in [(" \n", ValueError, "empty"), (samples(1)[0][0], TypeError, "str")]:
        with pytest.raises(error, match=cause):
            learner.learn_many(["cat " * 17, bad], ["new", "new"])
    with pytest.raises(TypeError, match="single text"):
        learner.predict_many("cat")
    with pytest.raises(TypeError, match="must hold several texts"):
        learner.predict_many({"title": "cat", "body": "dog"})
    assert state_of(learner) == before


def test_sizes_of_the_wrong_kind_are_refused(backbones):
    with pytest.raises(ValueError, match="give max_tokens and not image_size"):
        streamcl.create(backbone=backbones["distilbert"], image_size=32)
    with pytest.raises(ValueError, match="max_tokens must be from 8 to 512"):
        streamcl.create("ncm", backbone=backbones["distilbert"], max_tokens=513)
    with pytest.raises(ValueError, match=r"max_tokens must be from 8 to 8,?192"):
        streamcl.create(backbone=backbones["distilbert"], max_tokens=8193)
    with pytest.raises(ValueError, match="max_tokens is for text backbones"):
        streamcl.create(backbone="small", max_tokens=32)


def test_a_run_follows_the_task_column_where_tasks_share_labels(backbones, tmp_path):
    def write(name, tasks):
        rows = [{"task": t, "text": x, "label": y} for t, pairs in tasks.items() for x, y in pairs]
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    write("train.jsonl", {"a": STREAM[:20], "b": [*STREAM[20:], ("red " * 9, "colour")]})
    # Task a's test labels are wrong on purpose, so its column cannot be b's.
    write("test.jsonl", {"a": [("red blue", "animal")], "b": PROBES.items()})
    options = "--method inc-lora --stream tasks --task-order B,a --max-tokens 8 --eval-every 61"
    paths = ["--data", tmp_path, "--backbone", backbones["distilbert"], "--out", tmp_path / "out"]
    outcome = CliRunner().invoke(main, ["run", *options.split(), *map(str, paths)])
    assert outcome.exit_code == 0, outcome.output
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    tasks = result["tasks"]
    assert (tasks["names"], tasks["ends"]) == (["b", "a"], [41, 61])
    assert (tasks["accuracy_matrix"], tasks["average_accuracy"]) == ([[1, 0], [1, 0]], 0.5)
    assert (result["cut_texts"], result["segments"]) == (1, {"source": "task-ids", "count": 2})

    outcome = CliRunner().invoke(main, ["run", "--data", str(tmp_path), "--backbone", "small"])
    assert "holds texts, which default on small" in outcome.output


@pytest.mark.gpu
@pytest.mark.parametrize("method", [*ADAPTERS, "al-sar"])
def test_on_cuda_it_learns_text(method, backbones):
    learner = feed(reading(method, backbones["t5"], device="cuda"), STREAM * 3)
    assert learner.predict_many(list(PROBES)) == list(PROBES.values())
