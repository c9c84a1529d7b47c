"""Exports for onnxruntime, run in a process that never imports streamcl or torch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import events, feed, make, samples, state_of
from tiny_models import save_text_model, texts

import streamcl

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_predict.py"
IMAGES = [x for x, _ in samples(3, side=16, seed=1)]


def exported_answers(learner, xs, folder):
    before = state_of(learner)
    learner.export(folder, format="onnx")
    assert state_of(learner) == before
    assert json.loads((folder / "labels.json").read_text()) == learner.classes
    lines = "\n".join(json.dumps(x.tolist() if isinstance(x, np.ndarray) else x) for x in xs)
    blocked = "import sys, runpy; sys.modules.update(streamcl=None, torch=None); del sys.argv[0]"
    program = f"{blocked}; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = sys.executable, "-c", program, EXAMPLE, folder
    printed = subprocess.run(command, input=lines, text=True, capture_output=True, check=True)
    return np.array([json.loads(line) for line in printed.stdout.splitlines()])


def own_answers(learner, xs):
    return np.array([list(learner.predict_proba_one(x).values()) for x in xs])


@pytest.mark.parametrize("method", ["default", "artihippo"])
@pytest.mark.slow
def test_images_of_any_size_and_grey_ones(method, tmp_path):
    options = {"backbone": "compact:4", "budget": None} if method == "default" else {}
    learner = feed(make(method, **options), samples(90))
    xs = [*IMAGES, IMAGES[0][:8, :8], IMAGES[1][:6, :12], IMAGES[2][:8, :8, :1]]
    found = exported_answers(learner, xs, tmp_path / "model")
    assert found == pytest.approx(own_answers(learner, xs), abs=0.02)


@pytest.mark.parametrize("limit", [8, None])
def test_texts(limit, tmp_path):
    stream = texts(40, np.random.default_rng(0))
    learner = streamcl.create(backbone=save_text_model("distilbert", tmp_path), max_tokens=limit)
    xs = [x for x, _ in stream[:4]] + [" ".join(x for x, _ in stream), "<p>red</p>"]
    xs += ["red " * 128 + "cat " * count for count in (1, 100, 3000)]
    found = exported_answers(feed(learner, stream), xs, tmp_path / "model")
    assert found == pytest.approx(own_answers(learner, xs), abs=0.02)


@pytest.mark.parametrize("options", [{}, {"method": "er"}], ids=["sparse", "hashed"])
def test_dicts_with_words_codes_and_missing_and_unknown_keys(options, tmp_path):
    rows = [
        x | {"shop": n % 60, "note": f"Is {y}, 第{n % 5}", f"n{n % 9}": n}
        for n, (x, y) in enumerate(events(200))
    ]
    learner = streamcl.create(max_features=16, **options)
    learner.learn_many(pd.DataFrame(rows).astype({"shop": "category"}), [y for _, y in events(200)])
    xs = rows[-4:] + [x for x, _ in events(2, 1)] + [{"kind": "c", "tiny": None, "other": 3}]
    found = exported_answers(learner, xs, tmp_path / "model")
    assert found == pytest.approx(own_answers(learner, xs), abs=1e-4)


def test_nested_events_with_times_and_quoted_numbers(tmp_path):
    prices = ("$1,234.50", "12,5", "007", "1,234", "-3e2", "1.234", "4915112345678", "5 €")
    xs = [
        {"at": f"2026-01-{1 + n % 28:02}T{n % 24:02}:30+02:00", "price": prices[n % 8]}
        | {"user": {"tags": ["a", f"t{n % 3}"], "place": [n % 5, n % 7]}}
        for n in range(120)
    ]
    learner = feed(streamcl.create(), [(x, n % 24 > 11) for n, x in enumerate(xs)])
    found = exported_answers(learner, xs[:8], tmp_path / "model")
    assert found == pytest.approx(own_answers(learner, xs[:8]), abs=1e-4)


def test_the_linear_path_and_the_floor(tmp_path):
    learner = feed(streamcl.create(target="number"), [({"x": n % 97}, n % 97) for n in range(400)])
    xs = [{"x": 300}, {"x": -300}, {"x": 40}, {}]
    found = exported_answers(learner, xs, tmp_path / "model")
    assert found[:, 0] == pytest.approx(learner.predict_many(xs), abs=1e-3)
    assert found[:2, 0] == pytest.approx([300, 0], rel=0.05)


def test_numbers_from_vectors(tmp_path):
    xs = np.random.default_rng(0).normal(size=(60, 2)) + [1.7e9, 0]  # noqa: RUF005
    learner = feed(streamcl.create(target="number"), [(x, x[0]) for x in xs])
    found = exported_answers(learner, xs[:3], tmp_path / "model")
    assert found[:, 0] == pytest.approx(learner.predict_many(xs[:3]), abs=1e-4, rel=0)
