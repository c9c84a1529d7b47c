"""Every method on a device that is not the CPU, with nothing in the library patched."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from device import NAME, waits_during
from helpers import (
    CLOSED_FORM,
    SHORT_STREAM_SETTINGS,
    WRITERS,
    engine_of,
    events,
    feed,
    make,
    samples,
    state_of,
)
from tiny_models import hard_images, hard_texts, save_text_model, texts, tiny_encoder
from torch import nn

import streamcl
from streamcl.learner.choice import MULTILINGUAL_MODEL
from streamcl.testing.contract import CHECKS
from streamcl.testing.language_models import lessons
from streamcl.testing.subjects import GenerativeSubject, Subject

METHODS = streamcl.methods()
UNWATCHED = {"watching": False, "keeps_features": False}


@pytest.fixture(scope="module")
def text_backbone(tmp_path_factory):
    return save_text_model("distilbert", tmp_path_factory.mktemp("model"))


def test_the_whole_contract_by_its_public_name():
    streamcl.check_method("seq-lora", device=NAME)


@pytest.mark.usefixtures("own_methods")
def test_a_users_parts_read_the_losses_in_the_one_wait():
    runpy.run_path(Path(__file__).parents[2] / "examples" / "by_loss.py")
    settings = {"watching": 0.0, "drift": False, "storage": "raw"}
    learner = feed(make("by-loss", device=NAME, settings=settings), samples(100))
    before, found = learner.usage.steps, waits_during(lambda: feed(learner, samples(30)))
    assert found == ["download"] * (learner.usage.steps - before)
    assert np.isfinite(engine_of(learner).memory.store.losses).sum() > 50


@pytest.mark.parametrize("method", METHODS)
def test_the_contract(method, monkeypatch):
    """A long lesson is slow here, so it must learn just what the CPU does, which passes it."""
    length = 140 if method == "artihippo" else 60  # It catches up with its budget slowly.
    here, on_cpu = (Subject(method, {"precision": "fp32"}, name, length) for name in (NAME, "cpu"))
    for check in CHECKS[1:]:
        check(here)
    if NAME == "cuda":  # It draws dropout's masks itself, and so other ones than the host does.
        monkeypatch.setattr(nn.Dropout, "forward", nn.Identity.forward)
    learners = [feed(subject.make(), subject.stream[:40]) for subject in (here, on_cpu)]
    answers = [learner.predict_proba_one(here.stream[0][0]) for learner in learners]
    assert answers[0] == pytest.approx(answers[1], abs=0.01)
    assert learners[0].usage == learners[1].usage


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.parametrize("method", ["default", "al-sar", "icarl", "seq-lora", "tree-sar"])
def test_large_batches_repeat_too(method):
    """Beyond 16 rows, CUDA's `index_add_` sums in no fixed order."""
    settings = SHORT_STREAM_SETTINGS.get(method, {}) | {"batch_size": 128}
    options = {"settings": settings, "budget": streamcl.Budget(updates_per_sample=0.2)}
    one, two = (feed(make(method, device=NAME, **options), samples(70)) for _ in "ab")
    assert state_of(one) == state_of(two)


@pytest.mark.parametrize("method", WRITERS)
def test_the_contract_for_written_answers(method):
    subject = GenerativeSubject(method, {}, NAME, 24)
    for check in CHECKS if method == "default" else CHECKS[1:]:
        check(subject)


@pytest.mark.parametrize("architecture", ["t5", "idefics3"])
def test_other_writers_answer_as_on_the_cpu(architecture):
    stream = lessons(12)
    if architecture == "idefics3":
        stream = [
            (streamcl.Prompt(x, [image]), y)
            for (x, y), (image, _) in zip(stream, samples(12), strict=True)
        ]
    subjects = (
        GenerativeSubject("al-sar", {"precision": "fp32"}, name, 0, architecture)
        for name in (NAME, "cpu")
    )
    here, on_cpu = (feed(subject.make(), stream) for subject in subjects)
    assert here.usage == on_cpu.usage
    assert here.predict_many(x for x, _ in stream) == on_cpu.predict_many(x for x, _ in stream)


@pytest.mark.parametrize("method", METHODS)
def test_an_update_makes_the_host_wait_at_most_once(method):
    settings = dict(SHORT_STREAM_SETTINGS.get(method, {}))
    if "segment_samples" in settings:  # A boundary is no part of an update, and may wait.
        settings["segment_samples"] = 1000
    if method == "default":  # Watching reads too, and so does compressing a full memory.
        settings |= {"watching": 0.0, "drift": False, "storage": "raw"}
    if method in CLOSED_FORM:  # So does keeping features, which the kernel head must.
        settings |= {"watching": False, "drift": False} if method == "kernel" else UNWATCHED
    learner = feed(make(method, device=NAME, settings=settings), samples(100))
    before = learner.usage.steps
    found = waits_during(lambda: feed(learner, samples(30)))
    steps = learner.usage.steps - before
    assert steps > 5
    each = {"kernel": 3}.get(method, method not in CLOSED_FORM)  # It takes no updates.
    assert found == ["download"] * each * steps


@pytest.mark.parametrize(
    ("kind", "method"),
    [("dicts", method) for method in METHODS if method != "artihippo"]
    + [("texts", method) for method in ("default", "al-sar", "mir", "slda", "lb-cl", "tree-lora")],
)
def test_it_learns_predicts_and_resumes_on(kind, method, text_backbone, tmp_path):
    options = {"backbone": "linear" if method in CLOSED_FORM else "mlp:8", "max_features": 16}
    stream = events(44)
    if kind == "texts":
        options = {"backbone": text_backbone, "max_tokens": 8}
        stream = texts(44, np.random.default_rng(0))
    rate = 1 if method in CLOSED_FORM else 0.2
    options["budget"] = streamcl.Budget(updates_per_sample=rate, memory="1MiB")
    learner = feed(make(method, device=NAME, **options), stream[:33])
    learner.save(tmp_path / "saved")
    resumed, on_cpu = (streamcl.load(tmp_path / "saved", device=name) for name in (NAME, "cpu"))
    answer = learner.predict_proba_one(stream[0][0])
    assert answer == pytest.approx(on_cpu.predict_proba_one(stream[0][0]), abs=0.03)
    before, state = learner.usage.steps, state_of(feed(learner, stream[33:]))
    assert learner.usage.steps > before > 0
    assert state_of(feed(resumed, stream[33:])) == state


def test_long_texts_are_read_in_windows_as_on_the_cpu(text_backbone):
    stream = texts(20, np.random.default_rng(0), longest=400)
    options = {"backbone": text_backbone, "settings": {"precision": "fp32"}}
    found, on_cpu = (
        feed(streamcl.create(device=name, **options), stream[:12]).predict_proba_many(
            x for x, _ in stream[12:]
        )
        for name in (NAME, "cpu")
    )
    assert found == [pytest.approx(row, abs=0.01) for row in on_cpu]


@pytest.mark.parametrize("method", ["default", "slda", "lb-cl", "artihippo"])
def test_a_whole_run(method):
    options = {"backbone": "timm:test_vit", "image_size": 16, "stream": "tasks", "tasks": 2}
    options |= {"updates_per_sample": 1 if method == "slda" else "1/8", "eval_every": 30}
    if method == "artihippo":
        options |= {"settings": SHORT_STREAM_SETTINGS[method], "updates_per_sample": "1/2"}
    options["settings"] = options.get("settings", {}) | {"precision": "fp32"}
    result, on_cpu = (
        streamcl.evaluate(samples(60), method=method, device=name, **options)
        for name in (NAME, "cpu")
    )
    assert result["hardware"]["device"] == f"{NAME}:0"
    assert result["steps"] == on_cpu["steps"] > 0
    assert (result["flops"], result["curve"]) == (on_cpu["flops"], on_cpu["curve"])


@pytest.mark.parametrize("method", ["default", "tree-sar"])
def test_bf16_and_randaugment(method):
    settings = SHORT_STREAM_SETTINGS.get(method, {}) | {
        "precision": "bf16",
        "augment": "randaugment",
    }
    one, two = (feed(make(method, device=NAME, settings=settings), samples(30)) for _ in "ab")
    assert one.usage.steps > 5
    assert state_of(one) == state_of(two)


@pytest.mark.parametrize("method", ["default", "slda", "der++"])
def test_corrections_and_a_compressed_memory_give_what_they_do_on_the_cpu(method):
    def corrected(device):
        storage = {} if method == "slda" else {"storage": "compressed"}
        budget = streamcl.Budget(updates_per_sample=1 if method == "slda" else 0.05, memory="96KiB")
        learner = make(
            method, device=device, budget=budget, settings={"precision": "fp32"} | storage
        )
        for key, (x, y) in enumerate(stream):
            learner.learn_one(x, y, key=key)
        counts = learner.relabel(149, "new"), learner.forget(keys=[148], label="c1")
        learner.rename("c2", "c0")
        feed(learner, stream[:20])
        return counts, learner.usage, learner.neighbours(stream[149][0], 1)[0].label

    stream = samples(150, side=8 if method == "slda" else 16)
    assert corrected(NAME) == corrected("cpu")


@pytest.mark.parametrize("target", ["class", "number"])
def test_a_seed_draws_the_same_batches_of_features_as_on_the_cpu(target):
    def uses(device):
        budget = streamcl.Budget(updates_per_sample=0.05)
        learner = streamcl.create(
            target=target, device=device, backbone="mlp:8", budget=budget, settings={"watching": 0}
        )
        stream = [(x, y if target == "class" else x["tiny"]) for x, y in events(600)]
        return engine_of(feed(learner, stream)).memory.store.column("uses").tolist()

    assert uses(NAME) == (on_cpu := uses("cpu"))
    assert sum(on_cpu) > 900


def test_numbers_and_drift():
    budget, rng = streamcl.Budget(updates_per_sample=0.25), np.random.default_rng(0)
    numbers = streamcl.create(target="number", device=NAME, backbone="mlp:8", budget=budget)
    feed(numbers, [(x, 100 + 10 * x[0]) for x in rng.normal(size=(200, 2))])
    assert numbers.predict_one([1, 0]) == pytest.approx(110, abs=3)
    flipping = streamcl.create(device=NAME, backbone="mlp:8", budget=budget)
    feed(flipping, [(x, (x[0] > 0) == (n < 300)) for n, x in enumerate(rng.normal(size=(420, 2)))])
    assert flipping.usage.rule_changes == 1


@pytest.mark.parametrize(
    "options", [{}, {"target": "number"}, {"method": "slda", "backbone": "linear"}], ids=str
)
def test_quick_readers_and_a_vocabulary_answer_as_on_the_cpu(options):
    stream = [
        (x | {"note": f"{y} case {n % 7}"}, x["tiny"] if "target" in options else y)
        for n, (x, y) in enumerate(events(90))
    ]

    def taught(device):
        learner = streamcl.create(device=device, horizon=3, max_features=16, **options)
        for key, (x, y) in enumerate(stream):
            learner.learn_one(x, y, key=key)
        assert learner.forget(keys=[80]) == 1
        ask = learner.predict_one if "target" in options else learner.predict_proba_one
        return learner.usage, ask(stream[0][0])

    (usage, answer), on_cpu = taught(NAME), taught("cpu")
    assert usage.flops_by_item["quick_readers"] > 0
    assert (usage, answer) == (
        on_cpu[0],
        pytest.approx(on_cpu[1], rel=0.02, abs=1e-6 if "target" in options else 0.01),
    )


@pytest.mark.usefixtures("tiny_defaults")
@pytest.mark.parametrize("kind", ["texts", "photographs", "records"])
def test_the_pretrained_defaults_answer_as_on_the_cpu(kind):
    stream = texts(40, np.random.default_rng(0))
    options = {"settings": {"precision": "fp32"}}
    if kind == "photographs":
        stream = samples(40, side=72)
    elif kind == "records":
        stream = [({"note": x, "size": len(x)}, y) for x, y in stream]
        options["text_fields"] = ["note"]
    here, on_cpu = (feed(streamcl.create(device=name, **options), stream) for name in (NAME, "cpu"))
    assert here.plan.startswith("kernel on hf:")
    assert here.usage == on_cpu.usage
    asked = [x for x, _ in stream[:8]]
    expected = [pytest.approx(row, abs=0.01) for row in on_cpu.predict_proba_many(asked)]
    assert here.predict_proba_many(asked) == expected
    assert list(map(here.predict_proba_one, asked)) == expected


@pytest.mark.parametrize("kind", ["texts", "records", "labels", "number"])
def test_an_adapted_encoder_takes_over_resumes_and_forgets(kind, tmp_path):
    targets = {"labels": lambda y: [y], "number": lambda y: float(y == "odd")}
    stream = [
        ({"body": x, "size": len(x)} if kind == "records" else x, targets.get(kind, str)(y))
        for x, y in hard_texts(700, 0)
    ]
    learner = streamcl.create(
        backbone=tiny_encoder(tmp_path),
        budget=streamcl.Budget(updates_per_sample=0.5),
        device=NAME,
        settings={"adapter_rate": 0.01, "rank": 2},
        target=kind if kind in targets else "class",
        text_fields=["body"] if kind == "records" else None,
    )
    for count in range(20, 660, 20):  # When it takes over depends on the device's rounding.
        learner.learn_many(
            *zip(*stream[count - 20 : count], strict=True), keys=range(count - 20, count)
        )
        if ", adapted" in learner.plan:
            break
    assert ", adapted" in learner.plan
    assert learner.neighbours(stream[5][0], 1)[0].x == stream[5][0]
    resumed = pickle.loads(pickle.dumps(learner))
    for one in (learner, resumed):
        feed(one, stream[count:][:40]).forget(keys=range(count - 10))
        assert "owed" not in feed(one, stream[:25]).plan
    assert state_of(resumed) == state_of(learner)


@pytest.mark.filterwarnings("error:CUDA graphs")
@pytest.mark.usefixtures("tiny_defaults")
def test_adapters_on_images_are_trained_and_tried_as_on_the_cpu():
    options = {"settings": {"precision": "fp32", "rank": 2}}
    here, on_cpu = (
        feed(streamcl.create(device=n, **options), hard_images(70)) for n in (NAME, "cpu")
    )
    assert here.usage == on_cpu.usage
    assert here.usage.flops_by_item["trials"] > 0


@pytest.mark.usefixtures("tiny_defaults")
def test_the_encoder_of_texts_is_switched(monkeypatch, tmp_path):
    monkeypatch.setattr(MULTILINGUAL_MODEL, "name", name := save_text_model("llama", tmp_path))
    german = [("Ich habe meine Bestellung noch nicht bekommen", "colour")] * 4
    learner = feed(streamcl.create(device=NAME), texts(20, np.random.default_rng(0)) + german)
    assert (name in learner.plan, learner.predict_one("one two three")) == (True, "number")


def test_images_with_a_horizon_resume_exactly(tmp_path):
    options = {"backbone": "compact:4", "budget": streamcl.Budget("400k", "200KiB"), "horizon": 7}
    learner, stream = streamcl.create(device=NAME, **options), samples(100, classes=20)
    feed(learner, stream[:77]).save(tmp_path / "saved")
    resumed = feed(streamcl.load(tmp_path / "saved", device=NAME), stream[77:])
    assert state_of(resumed) == state_of(feed(learner, stream[77:]))


def test_a_copy_stays_on_the_device():
    learner = feed(make("default", device=NAME), samples(20))
    other = pickle.loads(pickle.dumps(learner))
    assert engine_of(other).network.device.type == NAME
    assert state_of(feed(other, samples(8))) == state_of(feed(learner, samples(8)))
