"""Written answers in files, runs, sweeps, the report, the runner and the server."""

import base64
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from helpers import encoded, feed, samples, state_of

import streamcl
from streamcl.command.cli import main
from streamcl.core.chat import as_one_text
from streamcl.data.splits import open_splits
from streamcl.experiment.config import RunConfig
from streamcl.experiment.run import Run
from streamcl.learner.checkpoint import read_checkpoint
from streamcl.samples.answers import Answers
from streamcl.server.app import make_app
from streamcl.server.opening import opened
from streamcl.testing.language_models import lessons, tiny_language_model

SETTINGS = {"rank": 2, "answer_tokens": 4, "batch_size": 4, "learning_rate": 0.02}
ROWS = [
    {"prompt": f"{task}\n{x} <b>", "target": answer, "task": task}
    for task, answer in (("cat", "one two"), ("dog", "three"))
    for x, _ in lessons(20)
]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, rows, **dialect):
    with path.open("w", newline="") as file:
        file.write("My lessons\n\n")
        csv.writer(file, **dialect).writerows(
            [map(str.title, rows[0]), *(row.values() for row in rows)]
        )
    return path


def as_chat(row):
    turns = zip(
        ("system", "user", "assistant"), (*row["prompt"].split("\n"), row["target"]), strict=True
    )
    return {
        "messages": [{"role": role, "content": text} for role, text in turns],
        "task": row["task"],
    }


def contents(path):
    data = open_splits(path, generative=True).train
    texts = (as_one_text(streamcl.Prompt.of(data.sample(n)).turns) for n in range(len(data)))
    return [(text, data.target(n), data.label(n)) for n, text in enumerate(texts)]


def invoke(*arguments):
    outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


def test_every_format_gives_the_same_samples(tmp_path):
    clean, chats = contents(write_jsonl(tmp_path / "a.jsonl", ROWS)), list(map(as_chat, ROWS))
    assert set(clean) <= {tuple(row.values()) for row in ROWS}
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "b.parquet")
    pq.write_table(pa.Table.from_pylist(chats), tmp_path / "c.parquet")
    write_csv(tmp_path / "d.csv", ROWS, delimiter=";")
    write_csv(
        tmp_path / "e.csv", [chat | {"messages": json.dumps(chat["messages"])} for chat in chats]
    )
    write_jsonl(tmp_path / "f.jsonl", chats)
    for path in tmp_path.iterdir():
        assert contents(path) == clean, path.name


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"prompt": "a", "reply": "b"},
            "line 2 .* no column 'target'; give --label-column one of: prompt, reply",
        ),
        ({"prompt": "a", "target": None}, "no text as its answer"),
        ({"messages": [{"role": "user", "content": "a"}]}, "then the assistant's answer"),
        ({"messages": ["a", "b"]}, "must have a role"),
    ],
)
def test_a_bad_row_is_named(row, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        contents(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "target": 1}, row]))


def test_a_run_scores_each_task_and_the_report_shows_answers_as_text(precision, tmp_path):
    """At the usual gain of 16 and a rate of 0.02, this toy diverges in either precision."""
    data, out = write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "out"
    stable = SETTINGS | {"rank": 8, "alpha": 16, "learning_rate": 0.005}
    options = [f"--set={name}={value}" for name, value in stable.items()]
    options += (
        f"--target text --stream tasks --eval-every 18 --updates-per-sample 4 --out {out}".split()
    )
    assert "ROUGE-L" in invoke(
        "run", "--data", data, "--backbone", tiny_language_model("llama"), *options
    )
    result = json.loads((out / "result.json").read_text())
    learner, test = (
        streamcl.load(out / "checkpoint.safetensors"),
        open_splits(data, seed=1, generative=True).test,
    )
    scores = [Answers.score(learner.predict_one(test.sample(n)), test.target(n)) for n in range(4)]
    assert result["a_last"] == pytest.approx(sum(scores) / 4)
    assert result["a_last"] > 0.7 > 0.2 > result["untouched"]  # One answer for both tasks gets 0.5.
    assert (result["score"], result["curve"][0]["classes"], result["prequential"]) == (
        "rouge_l",
        1,
        None,
    )
    matrix, untouched = (
        result["tasks"]["accuracy_matrix"],
        result["per_class_accuracy"][1]["untouched"],
    )
    assert result["tasks"]["forward_transfer"] == pytest.approx(matrix[0][1] - untouched)
    example = result["examples"][0]
    assert example["generated"] == learner.predict_one(example["prompt"])
    invoke("report", out)
    page = (out / "report.html").read_text()
    assert " &lt;b&gt;</td><td>one two</td>" in page


def test_a_stopped_run_resumes_to_the_same_answers(tmp_path):
    data = str(write_jsonl(tmp_path / "a.jsonl", ROWS))
    config = RunConfig(
        data,
        target="text",
        backbone=tiny_language_model("t5"),
        method_settings=SETTINGS,
        eval_every=18,
    )
    runs = [Run(config, "cpu")]
    while runs[0].position < 20:
        runs[0].advance()
    runs[0].save(tmp_path / "saved")
    runs.append(Run(config, "cpu", read_checkpoint(tmp_path / "saved")))
    for run in runs:
        while not run.finished:
            run.advance()
    assert runs[0].evaluator.summary() == runs[1].evaluator.summary()
    assert runs[0].prequential == runs[1].prequential


def test_a_sweep_prices_its_runs(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    (study := tmp_path / "study.toml").write_text(
        f'data = "a.jsonl"\ntarget = "Text"\nbackbone = "{tiny_language_model("t5")}"\n'
        'seeds = [1]\nmethods = ["default", "o-lora"]\nflops_per_sample = "1M"'
    )
    assert "72 MFLOPs" in invoke("sweep", study, "--dry-run")


def test_the_runner_and_the_server_learn_prompts_with_images(precision, tmp_path):
    images = [image for image, _ in samples(6)]
    stream = [(streamcl.Prompt("red", [image]), "one two" + " " * 300) for image in images]
    options = {"target": "text", "backbone": tiny_language_model("idefics3"), "seed": 1}
    bare = streamcl.create(**options, settings=SETTINGS, device="cpu")
    untouched, expected = bare.predict_one(stream[0][0]), state_of(feed(bare, stream))
    with streamcl.Runner(streamcl.create(**options, settings=SETTINGS, device="cpu")) as runner:
        for x, y in stream:
            runner.submit(x, y)
    assert state_of(runner.learner) == expected

    bodies = [
        {"x": "red", "images": [base64.b64encode(encoded(image)).decode()]} for image in images
    ]
    given = options | {"method_settings": SETTINGS}
    with (
        opened(tmp_path, given, "cpu", 1, {}) as (runner, intake),
        TestClient(make_app(intake, None)) as client,
    ):
        assert client.post("/predict", json=bodies[0] | {"id": 0}).json()["label"] == untouched
        assert client.post("/learn", json={"x": "red", "y": 5}).status_code == 422
    with (
        opened(tmp_path, {}, "cpu", 1, {}) as (runner, intake),
        TestClient(make_app(intake, None)) as client,
    ):
        records = [{"id": 0}, *bodies[1:]]
        assert (
            client.post("/learn", json=[r | {"y": stream[0][1]} for r in records]).json()[
                "accepted"
            ]
            == 6
        )
    keyed = streamcl.create(**options, settings=SETTINGS, device="cpu")
    keyed.learn_many(*zip(*stream, strict=True), keys=[0, *[None] * 5])
    assert state_of(runner.learner) == state_of(keyed)
