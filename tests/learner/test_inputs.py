"""Kept inputs: giving them back, refitting from them, and switching the encoder by them."""

import copy
import io
import shutil
import sys
import threading

import numpy as np
import pytest
import transformers
from helpers import engine_of, events, feed, samples, state_of, vectors
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_models import save_text_model, texts
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import streamcl
from streamcl import Budget
from streamcl.learner import choice
from streamcl.networks.text import TextReader
from streamcl.samples.records import Records

TEXTS = texts(120, np.random.default_rng(0))
GERMAN = [
    ("Ich habe meine Bestellung noch nicht bekommen", "colour"),
    ("Warum wurde mir das Geld zweimal abgebucht?", "number"),
] * 10


@pytest.fixture
def multilingual(tiny_defaults, monkeypatch, tmp_path_factory):
    name = save_text_model("llama", tmp_path_factory.mktemp("multilingual"))
    monkeypatch.setattr(choice.MULTILINGUAL_MODEL, "name", name)
    return name


def test_texts_come_back_word_for_word_with_their_targets_and_keys(tiny_defaults):
    stream = [
        ("  Red\r\n<b>green</b> \ud83d", "a", 7),
        ("blue " * 5000, "b", "k"),
        ("dog", "a", None),
    ]
    learner = streamcl.create(device="cpu")
    assert list(learner.samples()) == []
    for x, y, key in stream:
        learner.learn_one(x, y, key=key)
    assert list(learner.samples()) == list(copy.deepcopy(learner).samples()) == stream
    assert learner.neighbours("dog", 1)[0].x == "dog"
    learner.relabel(7, "b")
    for _, _, key in learner.samples():
        learner.forget(keys=["k"] if key == 7 else [])
    assert list(learner.samples()) == [(stream[0][0], "b", 7), stream[2]]


keys = st.text() | st.integers(-9, 9) | st.tuples(st.text(), st.integers(0, 9))


@given(st.dictionaries(keys, st.text(min_size=1) | st.floats(-1e9, 1e9)))
def test_a_record_comes_back_as_it_was(record):
    assert Records.unpacked(Records.source(record)) == record


def test_a_photograph_is_kept_compressed_and_without_its_metadata(tiny_defaults):
    slope = np.add.outer(np.arange(300), np.arange(400))[..., None] * [0.1, 0.2, 0.3]
    (tags := Image.Exif())[0x010E] = "taken at home"
    Image.fromarray(slope.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", exif=tags)
    learner = feed(
        streamcl.create(device="cpu"),
        [(Image.open(file), "a"), (slope[:9, :7, 0].astype(np.uint8), "b")],
    )
    (photograph, *_), (grey, *_) = learner.samples()
    assert (photograph.shape, grey.shape) == ((224, 224, 3), (9, 7, 1))
    assert np.abs(photograph - np.array(Image.open(file).resize((224, 224)), float)).mean() < 1.5
    assert len(engine_of(learner).memory.store.column("source")[0]) < photograph.nbytes / 10
    assert b"at home" not in state_of(learner)
    assert learner.predict_many([photograph, grey]) == ["a", "b"]


@pytest.mark.parametrize("seed", range(4))
def test_inputs_of_any_size_stay_within_the_cap_and_leave_little_of_it_unused(text_model, seed):
    rng, cap = np.random.default_rng(seed), 160_000
    learner = streamcl.create(
        backbone=text_model, budget=Budget(memory=cap), max_tokens=16, settings={"rank": 0}
    )
    for count in range(700):
        words = int(rng.lognormal(5.5 if 200 < count < 300 else 3, 1)) + 1
        learner.learn_one("red " * words, f"c{rng.integers(1 + count // 20)}")
        usage, store = learner.usage, engine_of(learner).memory.store
        held = sum(sys.getsizeof(source) for source in store.column("source") if source)
        assert held <= usage.nbytes_by_item["inputs"]
        assert usage.peak_nbytes <= cap
    assert held > 0.6 * usage.nbytes_by_item["inputs"]
    assert usage.stored_samples > 0.9 * usage.memory_slots > 100


def test_other_learners_give_what_they_have_or_say_that_they_have_none(text_model):
    for stream in (samples(5), vectors(5)):
        learner = feed(streamcl.create(backbone="auto", device="cpu"), stream)
        for (x, y, _), (given_x, given_y) in zip(learner.samples(), stream, strict=True):
            assert (np.array_equal(x, given_x), y) == (True, given_y)
    for learner in (
        feed(streamcl.create("kernel", backbone=text_model), TEXTS[:3]),
        feed(streamcl.create("seq-lora", backbone=text_model), TEXTS[:3]),
        feed(streamcl.create(), events(3)),
    ):
        with pytest.raises(ValueError, match="stores no inputs"):
            learner.samples()
    assert learner.neighbours(events(1)[0][0], 1)[0].x is None


def test_refit_takes_another_backbone_budget_or_settings(tiny_defaults, multilingual):
    learner = streamcl.create(device="cpu")
    learner.learn_many(*zip(*TEXTS[:60], strict=True), keys=range(60))
    before, budget = state_of(learner), Budget(updates_per_sample=1)
    others = [
        learner.refit(backbone=multilingual),
        learner.refit(budget=budget, settings={"rank": 0}),
        learner.refit(backbone="auto"),
    ]
    assert others[0].plan.startswith(f"kernel on {multilingual}")
    assert (others[1].budget, others[1].usage.flops_by_item["backward"]) == (budget, 0)
    assert others[2].plan.startswith("default on mlp")
    assert sorted(others[0].samples(), key=lambda row: row[2]) == list(learner.samples())
    assert [other.predict_one("red green red") for other in others] == ["colour"] * 3
    assert state_of(learner) == before
    with pytest.raises(ValueError, match="unknown setting"):
        learner.refit(settings={"epochs": 3})
    with pytest.raises(ValueError, match="stores no inputs"):
        feed(streamcl.create("kernel"), TEXTS[:3]).refit()


def test_a_network_from_scratch_is_refitted_on_another_or_on_a_pretrained_one(tiny_defaults):
    learner = feed(streamcl.create(backbone="compact:4"), samples(30))
    assert learner.refit(backbone="compact:8").plan.startswith("default on compact:8")
    pretrained = learner.refit(backbone=tiny_defaults[1], budget=Budget())
    assert (pretrained.plan, pretrained.usage.samples) == (
        f"kernel on {tiny_defaults[1]}, frozen",
        30,
    )
    table = feed(streamcl.create(), events(30))
    assert table.refit(backbone="mlp:8").plan.startswith("default on mlp:8")
    with pytest.raises(ValueError, match="cannot take another backbone"):
        table.refit(backbone=tiny_defaults[0])


@pytest.mark.parametrize("method", ["default", "kernel"])
@pytest.mark.parametrize("x", [GERMAN[0][0], "สวัสดีครับ", "我要退款"])
def test_a_foreign_first_text_picks_the_multilingual_encoder(multilingual, method, x):
    assert multilingual in feed(streamcl.create(method), [(x, "a")]).plan


@pytest.mark.parametrize("x", ["4532 0151 1283 0366", "a3f9c2e17b8d4f60a3f9c2e1", "😀🎉", "ok"])
def test_codes_and_signs_are_no_other_language(multilingual, x):
    assert multilingual not in feed(streamcl.create(), [(x, "a")]).plan


@pytest.mark.parametrize("fields", [None, ["body"]])
def test_later_texts_switch_the_encoder_and_nothing_is_lost(multilingual, fields):
    stream = [
        ({"body": x, "n": n}, y) if fields else (x, y)
        for n, (x, y) in enumerate(TEXTS[:60] + GERMAN)
    ]
    one, many = (streamcl.create(device="cpu", text_fields=fields, horizon=1) for _ in "ab")
    plans = []
    for key, (x, y) in enumerate(stream):
        one.learn_one(x, y, key=key)
        plans.append(multilingual in one.plan)
        one = copy.deepcopy(one) if key in (64, 66, 67) else one
    many.learn_many(*zip(*stream, strict=True), keys=range(80))
    assert plans.index(True) == 66  # Seven of 67 are a tenth.
    assert state_of(one) == state_of(many)
    assert [(x, y) for x, y, _ in one.samples()] == stream
    assert one.usage.flops <= one.usage.flop_budget
    assert one.neighbours(stream[5][0], 1)[0].similarity == pytest.approx(1, abs=0.02)


def test_it_switches_back_but_never_from_a_named_backbone(multilingual, tiny_defaults):
    assert tiny_defaults[0] in feed(streamcl.create(), GERMAN[:1] + TEXTS[:60]).plan
    assert tiny_defaults[0] in feed(streamcl.create(backbone=tiny_defaults[0]), GERMAN).plan


def test_a_switch_keeps_to_both_budgets(multilingual, tiny_defaults, caplog):
    capped = feed(streamcl.create(budget=Budget(memory="200MB")), TEXTS[:3] + GERMAN)
    assert tiny_defaults[0] in capped.plan
    assert sum("cannot pay" in line for line in caplog.messages) == 1
    learner = feed(streamcl.create(budget=Budget("2G")), TEXTS[:3] + GERMAN)
    assert multilingual in learner.plan
    assert learner.usage.flops <= learner.usage.flop_budget == 23 * 2e9


def test_a_failed_download_is_logged_and_tried_again_later(multilingual, monkeypatch, caplog):
    learner = feed(streamcl.create(), TEXTS[:3])
    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoConfig, "from_pretrained", lambda *_, **__: open("/no/hub"))  # noqa: SIM115
        feed(learner, GERMAN)
    assert sum("goes on with" in line for line in caplog.messages) == 1
    assert (multilingual in learner.plan, learner.usage.samples) == (False, 23)
    assert multilingual in feed(learner, GERMAN * 5).plan


def test_a_download_blocks_no_prediction_and_a_replay_switches_alike(
    multilingual, monkeypatch, tmp_path
):
    begun, may_end, usual = (
        threading.Event(),
        threading.Event(),
        transformers.AutoConfig.from_pretrained,
    )

    def slow(name, **options):
        if name in multilingual:
            begun.set(), may_end.wait(60)
        return usual(name, **options)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", slow)
    stream = TEXTS[:10] + GERMAN
    with streamcl.Runner(
        streamcl.create(device="cpu"), tmp_path / "a", checkpoint_seconds=600
    ) as runner:
        for x, y in stream:
            runner.submit(x, y)
        assert begun.wait(60)
        assert (runner.predict_one("red green"), runner.status()["samples"]) == ("colour", 12)
        may_end.set()
        runner.flush()
        shutil.copytree(tmp_path / "a", tmp_path / "b")
    with streamcl.Runner(state=tmp_path / "b") as replayed:
        assert multilingual in replayed.status()["plan"]
    assert state_of(replayed.learner) == state_of(runner.learner)


def test_what_the_vocabulary_lacks_is_spelled_out():
    words = ["[UNK]", "good", "pile", "of", "poo", "rocket", "x", "##x", *"god"]
    tokenizer = Tokenizer(models.WordPiece({w: n for n, w in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    reader = TextReader(tokenizer.to_str(), 128, unknown=0)

    def read(text):
        return " ".join(words[id] for id in reader.read(text)[0].ravel() if id >= 0)

    assert (read("Good🚀 💩"), read("good")) == ("good rocket pile of poo", "good")
    assert read("x" * 101) == " ".join("x" * 101)
