"""A real chat model on chats of several turns, beside plain transformers; and `create`'s time."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers

import streamcl
from benchmarks.harness import Measured, Request, Results, command
from benchmarks.real_sets import rows_of
from streamcl.samples.answers import Answers

MODEL, ANSWER_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
SYSTEM = "You route the messages of a bank's customers. Answer with the topic alone."
_TIMED = """
import time
started = time.perf_counter()
import torch, transformers, transformers.models.t5.modeling_t5
imported, name = time.perf_counter(), "google/flan-t5-small"
{}
print(time.perf_counter() - started, time.perf_counter() - imported)
"""
_LOADING = {
    "plain": "transformers.AutoModelForSeq2SeqLM.from_pretrained(name); "
    "transformers.AutoTokenizer.from_pretrained(name)",
    "ours": "import streamcl; streamcl.create(target='text', device='cpu')",
}


def chats_of(path: Path, count: int) -> list[list[dict]]:
    """Two of Banking77's messages each, of five topics, with the topics as the answers."""
    rows, rng = rows_of(path), random.Random(1)
    topics = sorted({label for _, label in rows})[::16]
    rows = [(text, label.replace("_", " ")) for text, label in rows if label in topics]
    roles = "system", "user", "assistant", "user", "assistant"
    texts = ([SYSTEM, *rng.choice(rows), *rng.choice(rows)] for _ in range(count))
    return [[{"role": r, "content": t} for r, t in zip(roles, chat, strict=True)] for chat in texts]


def plain_answers(folder: str | Path, chats: list[list[dict]], **options: Any) -> list[str]:
    writer = transformers.pipeline("text-generation", str(folder), dtype="float32", device="cpu")
    found = (writer(chat[:-1], do_sample=False, **options)[0]["generated_text"] for chat in chats)
    return [turns[-1]["content"].strip() for turns in found]


def chats(request: Request) -> Results:
    folder = request.data("real/banking77")
    train, test = chats_of(folder / "train.csv", 60), chats_of(folder / "test.csv", 20)
    asked, settings = (
        [chat[:-1] for chat in test],
        {"answer_tokens": ANSWER_TOKENS, "precision": "fp32"},
    )
    untouched = streamcl.create(
        target="text", backbone=f"hf:{MODEL}", settings=settings, device="cpu"
    )
    own = plain_answers(MODEL, test, max_new_tokens=ANSWER_TOKENS)
    score = statistics.mean(map(Answers.score, untouched.predict_many(asked), own))
    yield Measured("Untouched, against its own answers", {"rouge_l": score})
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "data")).mkdir()
        for split, rows in (("train", train), ("test", test)):
            (data / f"{split}.json").write_text(json.dumps([{"messages": chat} for chat in rows]))
        options = f"--target text --backbone hf:{MODEL} --device cpu --eval-every 60"
        options += "".join(f" --set {key}={value}" for key, value in settings.items())
        subprocess.run(command(data, options, out := Path(name, "run")), check=True)
        result = json.loads((out / "result.json").read_text())
        yield Measured("Untouched, against the topics", {"rouge_l": result["untouched"]})
        yield Measured("After 60 chats, against the topics", {"rouge_l": result["a_last"]})
        learner = streamcl.load(out / "checkpoint.safetensors", device="cpu")
        learner.export(out / "export", format="merged")
        same = map(Answers.score, plain_answers(out / "export", test), learner.predict_many(asked))
        yield Measured(
            "Its export, against the learner's answers", {"rouge_l": statistics.mean(same)}
        )


def create_time(_: Request) -> Results:
    """Each is a new process, and the two take three turns."""
    seconds: dict[str, list] = {name: [] for name in _LOADING}
    for name in [*_LOADING] * 3:
        printed = subprocess.check_output([sys.executable, "-c", _TIMED.format(_LOADING[name])])
        seconds[name].append(list(map(float, printed.split())))
    for place, case in enumerate(("With the imports", "After importing torch and transformers")):
        plain, ours = (statistics.median(turn[place] for turn in seconds[n]) for n in _LOADING)
        yield Measured(case, {"seconds": ours, "ratio": ours / plain})
