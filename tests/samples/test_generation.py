"""Learning to write, on tiny models. transformers and peft are the oracles."""

import json
import shutil
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import WRITERS, engine_of, feed, in_tiers, samples, state_of
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget, Prompt
from streamcl.networks.trace import copied
from streamcl.samples.answers import Answers, exact_match
from streamcl.samples.prompts import REAL
from streamcl.testing.language_models import WORDS, lessons, tiny_language_model
from streamcl.testing.subjects import GenerativeSubject

pytestmark = pytest.mark.usefixtures("fp32")
ARCHITECTURES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "llama": transformers.AutoModelForCausalLM,
    "idefics3": transformers.AutoModelForImageTextToText,
}
IMAGES = [image for image, _ in samples(40, side=16)]


def writer(architecture="llama", method="al-sar", budget=None, **settings):
    return GenerativeSubject(method, settings, architecture=architecture).make(budget)


def stream_for(architecture, count=20):
    if architecture != "idefics3":
        return lessons(count)
    return [(Prompt(x, IMAGES[n : n + n % 3]), y) for n, (x, y) in enumerate(lessons(count))]


def original(architecture):
    return ARCHITECTURES[architecture].from_pretrained(tiny_language_model(architecture)[3:]).eval()


def plain_inputs(architecture, x):
    """As a user of transformers would make them."""
    folder = tiny_language_model(architecture)[3:]
    if architecture == "idefics3":
        size = {"longest_edge": 16}
        processor = transformers.AutoProcessor.from_pretrained(
            folder, do_image_splitting=False, size=size, max_image_size=size, image_seq_len=4
        )
        content = [{"type": "image"}] * len(x.images) + [{"type": "text", "text": x.text}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return dict(processor(text=text, images=list(x.images) or None, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if architecture == "llama":
        turns = [{"role": "user", "content": x}]
        x = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return {"input_ids": tokenizer(x, return_tensors="pt").input_ids}


def plain_answer(model, architecture, x):
    inputs = plain_inputs(architecture, x)
    ids = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=1)[0]
    ids = ids if architecture == "t5" else ids[inputs["input_ids"].shape[1] :]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_language_model(architecture)[3:])
    return tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("method", in_tiers(WRITERS, quick=["default"]))
def test_the_contract(method):
    streamcl.check_method(method, target="text")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_is_the_models_own_on_the_answers_tokens_alone(architecture):
    stream = stream_for(architecture, 4)
    learner = feed(writer(architecture, "seq-lora", Budget(updates_per_sample=1e-3)), stream)
    engine, model, losses = engine_of(learner), original(architecture), []
    batch = engine.inputs.collated(engine.memory.newest().fields)
    found = learner._session.state.target.loss(
        engine.network.features(batch, True), None, batch, "none"
    )
    for x, y in stream:
        inputs, labels = (
            plain_inputs(architecture, x),
            torch.tensor([[8 + WORDS.index(word) for word in y.split()] + [1]]),
        )
        if architecture != "t5":
            inputs["input_ids"] = torch.cat([inputs["input_ids"], labels[:, :-1]], 1)
            inputs.pop("attention_mask", None)
        logits = model(**inputs, **{"labels": labels} if architecture == "t5" else {}).logits
        losses.append(cross_entropy(logits[0, -labels.numel() :], labels[0], reduction="none"))
    torch.testing.assert_close(found, torch.cat(losses), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "method"), [("t5", "o-lora"), ("llama", "default"), ("idefics3", "lb-cl")]
)
def test_it_writes_what_transformers_does_and_then_what_peft_does(architecture, method, tmp_path):
    learner, stream = (
        writer(architecture, method, Budget(updates_per_sample=1)),
        stream_for(architecture, 24),
    )
    prompts, model = [x for x, _ in stream[:6]], original(architecture)
    if architecture == "t5":  # So small a one learns only the simplest lesson.
        stream = [(x, "one two") for x, _ in stream]
    untouched = learner.predict_many(prompts)
    assert untouched == [plain_answer(model, architecture, x) for x in prompts]
    feed(learner, stream).export(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert (
        learner.predict_many(prompts)
        == [plain_answer(model, architecture, x) for x in prompts]
        != untouched
    )
    assert json.loads((tmp_path / "adapter/streamcl.json").read_text())["target"] == "text"
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", device="cpu")
    assert state_of(feed(resumed, stream[:5])) == state_of(feed(learner, stream[:5]))


@pytest.mark.parametrize("settings", [{}, {"recompute": True}, {"base_precision": "bf16"}], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_the_passes_are_billed_as_torch_counts_them(architecture, settings):
    learner = writer(architecture, "al", Budget(updates_per_sample=0.5), **settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        usage = feed(learner, stream_for(architecture)).usage
    billed = usage.flops_by_item["forward"] + usage.flops_by_item["backward"]
    assert usage.steps > 3
    trace = engine_of(learner).network.trace
    assert (trace.backward_by_depth[0] > 1.5 * trace.forward_flops) == ("recompute" in settings)
    assert 1 <= billed / counter.get_total_flops() < 1.005


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_large_model_is_priced_alike_and_never_copied(architecture, monkeypatch):
    def trace():
        return engine_of(writer(architecture, recompute=True)).network.trace

    def on_meta(module, device, shares):
        assert device == "meta"
        return copied(module, device, shares)

    expected = trace()
    monkeypatch.setattr("streamcl.networks.lengths.MAX_REAL_WEIGHTS", 0)
    monkeypatch.setattr("streamcl.networks.lengths.copied", on_meta)
    assert trace() == expected


def test_a_model_that_parts_the_weights_that_its_configuration_ties_resumes(tmp_path):
    shutil.copytree(tiny_language_model("t5")[3:], tmp_path / "model")
    weights = load_file(path := tmp_path / "model/model.safetensors")
    save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0)}, path)
    learner = streamcl.create(target="text", backbone=f"hf:{tmp_path / 'model'}", max_tokens=8)
    feed(learner, lessons(6)).save(tmp_path / "saved")
    assert b"lm_head.weight" in (state := state_of(learner))
    assert state_of(streamcl.load(tmp_path / "saved")) == state


def test_recomputing_costs_flops_and_bf16_saves_bytes_and_neither_changes_the_lesson():
    def usage(**settings):
        learner, prompts, answers = GenerativeSubject("inc-lora", settings).taught()
        assert learner.predict_many(prompts) == answers
        return learner.usage

    plain, recomputed = (
        usage(layers="attention,mlp.down_proj"),
        usage(layers="attention,mlp.down_proj", recompute=True),
    )
    assert recomputed.flops / recomputed.steps > 1.25 * plain.flops / plain.steps
    halved = usage(layers="attention,mlp.down_proj", base_precision="bf16")
    assert halved.nbytes_by_item["weights"] < 0.75 * plain.nbytes_by_item["weights"]


def test_a_replayed_batch_is_of_like_length_and_no_length_is_favoured():
    stream = [("red " * length, "one") for length in (1, 3, 5, 7) for _ in range(4)]
    engine = engine_of(
        feed(writer(method="balanced-er", budget=Budget(updates_per_sample=1e-3)), stream)
    )
    drawn = [
        engine.inputs.lengths(engine.schedule.train_step._draw()[0].fields).unique().item()
        for _ in range(400)
    ]
    assert all(70 < count < 130 for count in np.unique(drawn, return_counts=True)[1])


def test_the_memory_balances_on_tasks_or_else_on_instructions():
    for task in (lambda first: first, lambda first: None):
        learner = writer(budget=Budget(updates_per_sample=1e-3))
        for first in ["red"] * 9 + ["blue"] * 3:
            learner.learn_one(
                f"{first}\n{np.random.default_rng(learner.usage.samples).choice(WORDS)}",
                "one",
                task=task(first),
            )
        assert engine_of(learner).memory.store.class_sizes[:3].tolist() == [9, 3, 0]
    assert learner.classes == []


@given(st.lists(st.sampled_from([*WORDS, "</s>", "<bot>"]), min_size=1, max_size=30))
def test_a_prompt_keeps_its_ends_and_its_template_and_gains_no_special_token(words):
    ids, cut = _reader().prompt([("user", " ".join(["cat", *words, "dog"]))], 0)
    ids = ids[ids != -1].tolist()
    assert (ids[:2], ids[-3:]) == ([3, 8 + WORDS.index("cat")], [8 + WORDS.index("dog"), 1, 4])
    assert not {1, 4} & {*ids[:-2]}
    assert len(ids) <= 11
    assert cut or len(words) <= 6


@cache
def _reader():
    return writer()._session.state.backbone.reader


def test_cuts_are_counted_and_bad_input_changes_nothing():
    learner = feed(writer(), [("red " * 9, "one"), ("red " * 8, "one " * 3)])
    assert learner.usage.cut_texts == 1
    before = state_of(learner)
    for x, y, cause in [
        ("red", 3, "must be a string"),
        ("red", " ", "answer is empty"),
        ("red", "one " * 4, "has 5 tokens, and the setting answer_tokens is 4"),
        ("red", "one " * 10**6, "4,000,000 characters"),
        ("", "one", "prompt is empty"),
        (IMAGES[0], "one", "a prompt is a string"),
        (Prompt("red", IMAGES[:1]), "one", "takes no images"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            learner.learn_many(["red", x], ["one", y])
    with pytest.raises(TypeError, match="no probabilities"):
        learner.predict_proba_one("red")
    assert state_of(learner) == before


def test_the_tower_runs_once_a_sample_within_its_allowance():
    learner, calls = writer("idefics3", budget=Budget("1M")), []
    engine_of(learner).network.backbone.model.model.connector.register_forward_hook(
        lambda *_: calls.append(1)
    )
    for count, image in enumerate(IMAGES[:10], start=1):
        learner.learn_one(Prompt("red", [image]), "one")
        assert learner.usage.flops <= learner.usage.flop_budget == count * 10**6
    assert (len(calls), learner.usage.steps > 3) == (10, True)
    with pytest.raises(ValueError, match="max_images is 2"):
        learner.learn_one(Prompt("red", IMAGES[:3]), "one")
    with pytest.raises(streamcl.BudgetError, match="this sample's images take"):
        writer("idefics3", budget=Budget("10k")).learn_one(Prompt("red", IMAGES[:1]), "one")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "slda"}, "slda cannot generate text. Choose from: default, al-sar"),
        ({"backbone": "resnet32"}, "need a model such as hf:"),
        ({"target": "texts"}, "Did you mean 'text'"),
        ({"image_size": 32}, "takes no images"),
        ({"max_tokens": 8000}, "it takes 2048 tokens"),
    ],
)
def test_what_cannot_write_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        streamcl.create(**{"target": "text", "backbone": tiny_language_model("llama")} | options)


def test_scores_by_hand():
    # The longest common run is "the cat on mat": 4 of 6 and of 5 words, once stemmed.
    assert Answers.score("The cats sat on the mat.", "the cat is on mat") == pytest.approx(8 / 11)
    assert (Answers.score("猫", "猫"), Answers.score("犬", "猫"), Answers.score("", "a")) == (
        1,
        0,
        0,
    )
    assert (exact_match(" A  Bus.", "a bus"), exact_match("a bus!", "a bus")) == (True, False)


@pytest.mark.parametrize("architecture", ["t5", "llama"])
def test_padding_that_skips_the_frozen_layers_changes_no_logit_and_costs_less(architecture):
    learner = feed(GenerativeSubject("seq-lora", {}, architecture=architecture).make(), lessons(4))
    engine = engine_of(learner)
    batch = engine.inputs.collated(engine.memory.newest().fields)
    sides = batch["encoded"].numel(), batch["inputs"].numel() - batch["encoded"].numel()
    padded = batch | dict(zip(REAL, map(torch.arange, sides), strict=True))
    torch.testing.assert_close(*(engine.network.features(b, False) for b in (batch, padded)))
    lean, whole = (engine.inputs.priced(engine.network.trace, b) for b in (batch, padded))
    assert lean.forward_flops < 0.95 * whole.forward_flops
