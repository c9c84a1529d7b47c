"""Chats keep their roles, answers are spelled as given, and scores go by words in any script."""

import csv
import json

import pytest
import torch
import transformers
from helpers import engine_of, feed
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from starlette.testclient import TestClient
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import streamcl
from benchmarks.tiny_families import CHAT, save_family
from streamcl.data.splits import open_splits
from streamcl.live.records import Record
from streamcl.live.wire import decode_message, to_json
from streamcl.networks.chat_template import describe_form
from streamcl.networks.prompt_tokens import PromptReader
from streamcl.samples.answers import Answers
from streamcl.server.app import make_app
from streamcl.server.opening import opened
from streamcl.testing.language_models import tiny_language_model

pytestmark = pytest.mark.usefixtures("fp32")
TURNS = ("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Cat?")
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
WHOLE = [*MESSAGES, {"role": "assistant", "content": "Yes"}]
SHARED = {"system": "system", "user": "human", "assistant": "gpt"}
CALL = {"name": "add", "arguments": {"a": 4}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]}
THOUGHT = "<think>\n\n</think>\n\n"
TURN = "<|turn|>{{ m.role[0] }}\n%s{{ m.content }}</s>"
LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
LOOP += "{%% if add_generation_prompt %%}<|turn|>a\n%s{%% endif %%}"
#: One writes an empty thought before its last answer. The other opens a thought in its prompt.
THINKERS = {
    THOUGHT: LOOP
    % (
        TURN % f"{{{{ '{THOUGHT}' if loop.last and m.role == 'assistant' }}}}",
        f"{{{{ '{THOUGHT}' if enable_thinking is false }}}}",
    ),
    "": LOOP % (TURN % "", "{{ '<think>\n' }}"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_family("llama", folder := tmp_path_factory.mktemp("llama"))
    return folder


def writer(folder, **options):
    settings = {"answer_tokens": 6, "batch_size": 2, "learning_rate": 0.01}
    budget = streamcl.Budget(updates_per_sample=2)
    return streamcl.create(
        target="text", backbone=f"hf:{folder}", settings=settings, budget=budget, **options
    )


def seen_by(learner, x):
    reader = engine_of(learner).inputs.reader
    ids, cut = reader.prompt(streamcl.Prompt.of(x).turns, 0)
    return reader.tokenizer.decode(ids[ids >= 0].tolist(), skip_special_tokens=False), cut


def templated(folder, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.jsonl", {"messages": WHOLE}),
        ("a.jsonl", {"Messages": [*WHOLE, {"Role": "User", "Content": "Thanks"}]}),
        (
            "a.json",
            {"conversations": [{"from": SHARED[m["role"]], "value": m["content"]} for m in WHOLE]},
        ),
        (
            "a.json",
            {
                "system": "Be brief.",
                "history": [["Hi", "Hello"]],
                "instruction": "Cat?",
                "input": "",
                "output": "Yes",
            },
        ),
        ("a.jsonl", {"system": "Be brief.", "messages": WHOLE[1:]}),
        ("a.jsonl", {"prompt": MESSAGES, "completion": WHOLE[-1:]}),
        (
            "a.jsonl",
            {
                "messages": [
                    m | {"content": [{"type": "text", "text": m["content"]}]} for m in WHOLE
                ]
            },
        ),
        ("a.csv", {"messages": WHOLE}),
        (
            "a.csv",
            {
                "system_prompt": "Be brief.",
                "history": '[["Hi", "Hello"]]',
                "question": "Cat?",
                "response": "Yes",
            },
        ),
    ],
)
def test_every_usual_layout_gives_the_same_turns(name, row, tmp_path):
    with (path := tmp_path / name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([row, row.values(), row.values()])
        else:
            file.write(
                json.dumps([row] * 2, indent=2) if name == "a.json" else f"{json.dumps(row)}\n" * 2
            )
    data = open_splits(path, generative=True).train
    assert (data.sample(0).turns, data.target(0)) == (TURNS, "Yes")


def test_a_long_chat_loses_its_oldest_exchanges_and_then_its_middles(llama):
    learner, old = writer(llama, max_tokens=64), MESSAGES[1:3] * 40
    assert seen_by(learner, MESSAGES) == (templated(llama, MESSAGES), False)
    kept = [MESSAGES[0], *old[:6], MESSAGES[-1]]
    assert seen_by(learner, [MESSAGES[0], *old, MESSAGES[-1]]) == (templated(llama, kept), True)
    text, cut = seen_by(learner, [{"role": "system", "content": f"A{'.' * 500}Z"}, *MESSAGES[1:]])
    assert cut
    assert text.replace(".", "") == templated(
        llama, [{"role": "system", "content": "A Z"}, MESSAGES[-1]]
    )


@pytest.mark.parametrize(
    ("template", "x", "cause"),
    [
        (CHAT, WHOLE, "end with the assistant's turn"),
        (CHAT, [{"role": "user", "content": None}], "must have a role"),
        (CHAT, [{"role": "assistant", "tool_calls": [1]}, MESSAGES[1]], "must have a name"),
        (CHAT, [MESSAGES[1], CALLING, {"role": "tool", "content": "9"}], "no form for tools"),
        (
            CHAT.replace("in messages", "in messages if turn.role != 'system'"),
            MESSAGES,
            "leaves out a turn of the system",
        ),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}" + CHAT,
            MESSAGES,
            "refuses the turns: No system",
        ),
    ],
)
def test_a_chat_that_cannot_be_passed_on_is_refused(template, x, cause, tmp_path):
    save_family("llama", tmp_path, template=template)
    with pytest.raises(ValueError, match=cause):
        writer(tmp_path, max_tokens=64).learn_one(x, "Yes")


@pytest.mark.parametrize("thought", THINKERS)
def test_an_answer_is_taught_outside_any_thought(thought, tmp_path):
    save_family("qwen3", tmp_path, template=THINKERS[thought])
    learner = feed(writer(tmp_path, max_tokens=48), [(MESSAGES, "mice")] * 25)
    for x in ("Hi", MESSAGES):
        assert seen_by(learner, x)[0].endswith(f"<|turn|>a\n{thought}")
    assert learner.predict_one(MESSAGES) == "mice"


def test_the_server_and_its_journal_keep_the_turns(llama, tmp_path):
    record = Record.checked(MESSAGES, "Yes")
    again = Record.unpacked(record.packed()), decode_message(json.dumps(to_json(record)).encode())
    assert [one.x.turns for one in again] == [TURNS] * 2
    options = {"target": "text", "backbone": f"hf:{llama}", "max_tokens": 64}
    with opened(tmp_path, options, "cpu", 10, {}) as (runner, intake):
        client = TestClient(make_app(intake, None))
        assert client.post("/learn", json={"x": MESSAGES, "y": "Yes"}).json()["accepted"] == 1
        runner.flush()
        assert client.post("/predict", json={"x": MESSAGES}).json()["label"] == runner.predict_one(
            MESSAGES
        )
    ids = engine_of(runner.learner).memory.store.fields["inputs"][0].ravel()
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    assert tokenizer.decode(ids[ids >= 0]) == templated(llama, MESSAGES)


def test_a_model_with_no_template_gets_the_turns_as_one_text(tmp_path):
    save_family("gpt2", tmp_path, template=None)
    text = "System: Be brief.\nUser: Hi\nAssistant: Hello\nUser: Cat?\n"
    assert seen_by(writer(tmp_path), MESSAGES) == (text, False)


@pytest.mark.parametrize("answer", ["{red < one}", "红色", "red\ncat", "Red"])
def test_an_answer_that_cannot_be_spelled_is_refused_whole(answer):
    learner = streamcl.create(target="text", backbone=tiny_language_model("t5"), max_tokens=8)
    with pytest.raises(ValueError, match=r"cannot spell the answer.*SmolLM2"):
        learner.learn_many(["red", "blue"], ["one  two", answer])
    assert learner.usage.samples == 0


def test_an_answers_first_token_is_that_of_the_whole_text():
    inner = Tokenizer(
        models.BPE({t: n for n, t in enumerate(["</s>", "▁", "a", "\n", "▁a"])}, [("▁", "a")])
    )
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=inner, eos_token="</s>")
    form = describe_form(tokenizer, transformers.LlamaConfig(), 0)
    reader = PromptReader({"tokenizer": inner.to_str(), "form": form}, 8, 3, 0)
    assert reader.answer("a a").ravel().tolist() == [2, 4, 0]


def test_a_towers_large_outputs_are_stored_finite():
    learner = streamcl.create(target="text", backbone=tiny_language_model("idefics3"), max_tokens=8)
    inputs = engine_of(learner).inputs
    inputs.model.look = lambda pixels: torch.full((1, 4, 16), 1e6, dtype=torch.bfloat16)
    learner.learn_one(streamcl.Prompt("red", [torch.zeros(3, 16, 16)]), "one")
    assert engine_of(learner).memory.store.fields["seen"][0].max() == 65_504


@pytest.mark.parametrize(
    ("answer", "truth", "score"),
    [
        ("bán cá", "bàn cờ", 0),
        ("ba\u0301n CÁ", "bán cá", 1),
        ("я люблю этот город", "я люблю этот дом", 0.75),
        ("我爱北京", "我爱上海", 0.5),
        ("किताब है", "कातिब है", 0.5),
        ("?!", "?!", 1),
        ("!", "?!", 0),
    ],
)
def test_rouge_goes_by_words_in_any_script(answer, truth, score):
    assert Answers.score(answer, truth) == pytest.approx(score)


WORDS = st.lists(st.sampled_from("Running runs a_b it's 3.5 CATS cat -".split()), max_size=6).map(
    " ".join
)


@given(WORDS, WORDS)
def test_english_scores_are_the_librarys(answer, truth):
    usual = RougeScorer(["rougeL"], use_stemmer=True).score(f"{truth} x", answer)["rougeL"]
    assert Answers.score(answer, f"{truth} x") == pytest.approx(usual.fmeasure)


def test_calls_of_tools_go_through_the_models_own_template(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    template = "{{ tools | tojson if tools }}" + LOOP % (TURN % calls, "")
    save_family("llama", tmp_path / "model", template=template)
    tools, answered = [{"name": "add"}], {"role": "tool", "content": "9"}
    # OpenAI's form has the arguments as a string.
    theirs = CALLING | {"tool_calls": [{"id": "x", "function": CALL | {"arguments": '{"a": 4}'}}]}
    rows = [[MESSAGES[1], theirs, answered, WHOLE[-1]], [MESSAGES[1], theirs]]
    lines = (json.dumps({"messages": row, "tools": tools}) + "\n" for row in rows)
    (path := tmp_path / "chats.jsonl").write_text("".join(lines))
    data = open_splits(path, generative=True, tested=False).train
    options = {"max_tokens": 200, "settings": {"answer_tokens": 60}}
    learner = streamcl.create(target="text", backbone=f"hf:{tmp_path / 'model'}", **options)
    learner.learn_many(map(data.sample, (0, 1)), data.answers)
    learner.learn_one("Hi", theirs)
    wanted = transformers.AutoTokenizer.from_pretrained(tmp_path / "model").apply_chat_template(
        [MESSAGES[1], CALLING | {"content": ""}, answered],
        tools,
        tokenize=False,
        add_generation_prompt=True,
    )
    assert seen_by(learner, data.sample(0)) == (wanted, False)
    reader, stored = engine_of(learner).inputs.reader, engine_of(learner).memory.store.filled()
    learned = [reader.text(ids[ids >= 0].tolist()) for ids in stored["answer"]]
    assert learned == ["Yes", json.dumps(CALL), json.dumps(CALL)]


def test_a_written_answer_is_corrected_by_relabel(llama):
    learner = writer(llama, max_tokens=32)
    learner.learn_many(["Cat?"] * 2, ["No"] * 2, keys=[1, 1])
    assert learner.relabel(1, "Yes") == 2
    reader, stored = engine_of(learner).inputs.reader, engine_of(learner).memory.store.filled()
    assert [reader.text(ids[ids >= 0].tolist()) for ids in stored["answer"]] == ["Yes"] * 2
