"""The kernel head reads a long text in windows, and passes over its markup."""

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, from_hub, state_of
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import TEXT_CONFIGS, save_text_model, texts
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.networks.markup import skip_markup
from streamcl.networks.tokens import PADDING
from streamcl.networks.windows import Windows

OPENING = "and the of " * 50


def fingerprint(ids):
    """It depends on each token and on its place."""
    values = (ids + 1.0) * torch.arange(1, ids.shape[1] + 1)
    return torch.stack([values.sum(1), values.sqrt().sum(1)], 1)


@given(st.integers(0, 3), st.integers(0, 2), st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_windows_are_those_of_slicing_each_text_by_hand(lead, tail, lengths):
    windows, before, after = Windows(9, lead, tail), [90, 91, 92][:lead], [98, 99][:tail]
    ids, expected = torch.full((len(lengths), lead + max(lengths) + tail), PADDING), []
    for row, length in zip(ids, lengths, strict=True):
        own, step = list(range(length)), 9 - lead - tail
        row[: lead + length + tail] = torch.tensor(before + own + after)
        parts = [own[start : start + step] for start in range(0, length, step)]
        found = [len(p) ** 0.5 * fingerprint(torch.tensor([before + p + after]))[0] for p in parts]
        expected.append(sum(found) / sum(len(part) ** 0.5 for part in parts))
        last = max(2, lead + len(parts[-1]) + tail)
        assert windows.lengths(lead + length + tail) == (len(parts) - 1, last)
    torch.testing.assert_close(windows.pooled(fingerprint, ids), torch.stack(expected))


def test_each_window_gets_the_special_tokens_and_the_prompt():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "<": 1, ">": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert Windows.of(tokenizer, 9) == (9, 0, 0)
    tokenizer.post_processor = processors.TemplateProcessing("< $A >", None, [("<", 1), (">", 2)])
    assert Windows.of(tokenizer, 9) == (9, 1, 1)
    tokenizer.normalizer = normalizers.Prepend("query: ")
    assert Windows.of(tokenizer, 9) == (9, 3, 1)


@pytest.mark.parametrize("family", TEXT_CONFIGS)
def test_what_follows_a_long_opening_is_learned_billed_and_resumed(family, tmp_path, precision):
    stream = [(f"{OPENING}{x} {x}", y) for x, y in texts(60, np.random.default_rng(0))]
    backbone, frozen = save_text_model(family, tmp_path), {"rank": 0}
    adapting = feed(streamcl.create(backbone=backbone, device="cpu"), stream[:30])
    assert adapting.usage.flops_by_item["backward"] > 0
    learner = streamcl.create(backbone=backbone, device="cpu", settings=frozen)
    feed(learner, stream[:20]).save(tmp_path / "saved")
    feed(learner, stream[20:40])
    assert state_of(feed(streamcl.load(tmp_path / "saved", device="cpu"), stream[20:40])) == (
        state_of(learner)
    )
    xs, ys = zip(*stream[40:], ("red blue", "colour"), strict=True)
    assert np.mean(np.array(learner.predict_many(xs)) == ys) > 0.8
    assert learner.usage.cut_texts == 0

    before, engine = learner.usage.flops_by_item["forward"], engine_of(learner)
    learner.learn_one(text := f"{OPENING * 2} red", "colour")
    ids = torch.from_numpy(engine.inputs.of_words(text)[None, :301, 0, 0]).long()
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        engine.network.backbone(ids)
    billed = learner.usage.flops_by_item["forward"] - before
    assert billed == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_a_records_texts_are_read_whole_in_any_batch(text_model):
    stream = [({"body": OPENING + x, "n": 1}, y) for x, y in texts(40, np.random.default_rng(0))]
    settings = {"precision": "fp32"}
    learner = streamcl.create(backbone=text_model, text_fields=["body"], settings=settings)
    xs = [x for x, _ in stream[30:]] + [{"body": "red"}, {"n": 2}, {"body": OPENING * 3}]
    together = feed(learner, stream[:30]).predict_proba_many(xs)
    assert together == [pytest.approx(learner.predict_proba_one(x), abs=0.01) for x in xs]
    assert learner.predict_many(xs[:10]) == [y for _, y in stream[30:]]


def test_the_limit_is_the_one_given_or_as_many_windows_as_the_budget_pays_for(text_model):
    def limit(**options):
        learner = feed(streamcl.create(backbone=text_model, **options), [("red " * 3000, "a")] * 2)
        assert (learner.usage.cut_texts, learner.usage.steps) == (2, 2)
        return engine_of(learner).inputs.reach

    assert limit() == (2048, 128)
    assert limit(max_tokens=300) == (300, 300)
    assert limit(max_tokens=1000) == (1000, 128)
    assert limit(method="ridge") == (128, 128)
    assert limit(budget=streamcl.Budget("4M")) == (128, 128)
    assert 128 < limit(budget=streamcl.Budget("16M")).whole < 2048


@pytest.mark.parametrize(
    ("text", "read"),
    [
        (
            '<DIV class="a">My card</DIV><br/>\n<p>is&nbsp;lost &amp; gone</p>',
            "My card is lost & gone",
        ),
        ("<!doctype html><html>\n<style><!-- a > b {} --></style><!-- x -->Hi<o:p></o:p>", "Hi"),
        ("<td>\n <b>Late</b> <script src='x'>go()</script>parcel", "Late parcel"),
        *(
            (same, same)
            for same in (
                "How do I centre a <div> in a <table>?",
                "if a<b and c>d, use List<String> or </s>",
                "Ann <ann@example.org> wrote <script> tags",
                '<event level="error"/>',
            )
        ),
    ],
)
def test_html_is_passed_over_and_other_brackets_stay(text, read):
    skip_markup(tokenizer := Tokenizer(models.WordLevel({"?": 0}, "?")))
    assert " ".join(tokenizer.normalizer.normalize_str(text).split()) == read


@pytest.mark.slow
def test_the_real_encoder_finds_a_request_behind_markup_or_an_opening():
    learner = streamcl.create(backbone=from_hub("sentence-transformers/all-MiniLM-L6-v2"))
    feed(learner, [("My card has not come", "delivery"), ("I was charged twice", "billing")])
    asked, cell = "Why did you take my money again?", '<td style="color: red; margin: 0"></td>'
    assert learner.predict_proba_one(f"{cell * 400}<p>{asked}</p>") == (
        learner.predict_proba_one(asked)
    )
    opening = "This message is confidential, and is meant only for the person named. " * 10
    learner = streamcl.create(backbone=from_hub("sentence-transformers/all-MiniLM-L6-v2"))
    feed(learner, [(opening + "My card has not come", "a"), (opening + "I was charged twice", "b")])
    assert learner.predict_many([opening + asked, opening + "Where is my new card?"]) == ["b", "a"]
