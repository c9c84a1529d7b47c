"""Small data and networks that the tests share."""

import io
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import streamcl
from streamcl.budget.spec import as_budget
from streamcl.core.shape import Shape
from streamcl.experiment.rival import Rival
from streamcl.learner.choice import recipe_for
from streamcl.learner.public import session_of
from streamcl.memory.codecs import Raw
from streamcl.memory.store import Store
from streamcl.recipes.settings import Problem
from streamcl.samples.kind import INPUTS
from streamcl.samples.registry import INPUT_KINDS, TARGET_KINDS
from streamcl.testing.subjects import feed, state_of  # noqa: F401
from streamcl.testing.toys import image_of, network_for, samples, tiny_network, tiny_vit  # noqa: F401

CLOSED_FORM = ("ncm", "slda", "ridge", "kernel")
WRITERS = ("default", "al-sar", "seq-lora", "inc-lora", "o-lora", "lb-cl", "tree-lora", "tree-sar")
ADAPTERS = ("seq-lora", "inc-lora", "o-lora", "lb-cl", "tree-lora", "tree-sar")
_ADAPTING = {"layers": "all", "rank": 2, "segment_samples": 30, "learning_rate": 0.003}
#: So that a few hundred samples cross boundaries, and use every kind of state.
SHORT_STREAM_SETTINGS = {
    "icarl": {"segment_samples": 30},
    "gdumb": {"learning_rate": 0.01},
    "finetune": {"learning_rate": 0.003},
    "der++": {"learning_rate": 0.003},
    "mir": {"candidates": 12, "learning_rate": 0.003},
    "ridge": {"random_features": 24},
    "artihippo": {
        **{"rank": 2, "learning_rate": 0.003, "segment_samples": 70, "batch_size": 8},
        **{"buffer": 24, "validation_samples": 6, "search_samples": 30},
    },
    **dict.fromkeys(ADAPTERS[:2], _ADAPTING),
    **dict.fromkeys(ADAPTERS[2:], _ADAPTING | {"kept_segments": 3}),
}


def in_tiers(methods, quick=("default", "gdumb", "icarl", "slda", "kernel", "lb-cl", "artihippo")):
    """One method for each schedule runs in the quick tier, and the others in the slow one."""
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in methods]


def backbone_for(method, name):
    """The named network or, for a method that adapts one, one with layers to adapt."""
    return network_for(method) if method in (*ADAPTERS, "artihippo") else name


def make(method="al-sar", **options):
    defaults = {
        "backbone": network_for(method),
        "budget": streamcl.Budget(updates_per_sample=0.3, memory="48KiB"),
        "seed": 1,
        "device": "cpu",
        "settings": SHORT_STREAM_SETTINGS.get(method),
    }
    return streamcl.create(method, **defaults | options)


def unread_settings(config):
    """It raises for an unknown method, preset or setting, and downloads nothing."""
    if config.is_rival:
        Rival(config, "features")
        return set()
    recipe = recipe_for(config.method, config.backbone, config.target)[1]
    problem = Problem(INPUT_KINDS, TARGET_KINDS[config.target], as_budget(config.budget))
    settings = recipe.settings.updated(config.method_settings)
    return settings.without_effect(problem).keys() & config.method_settings.keys()


def engine_of(learner):
    return session_of(learner).state.engine


def empty_store(capacity, classes, part=None):
    columns = getattr(part, "columns", {}), getattr(part, "class_columns", ())
    store = Store({INPUTS: Raw(torch.uint8)}, torch.device("cpu"), *columns)
    for table in filter(None, (store, part)):
        table.grow(classes)
    store.reallocate(capacity, Shape(1, 2, 1), np.arange(0))
    return store


def draw(retriever, store, count, rng):
    slots, labels = retriever.draw(store, count, rng)
    assert labels.tolist() == store.labels[slots.numpy()].tolist()
    retriever.count_uses(store, slots.numpy())
    return slots.numpy()


def encoded(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def write_folders(root, stream):
    for number, (pixels, label) in enumerate(stream):
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / f"{number:04}.png").write_bytes(encoded(pixels))
    return root


def write_parquet(path, images, class_names=None, **columns):
    table = pa.table({"img": [{"bytes": encoded(x), "path": None} for x in images], **columns})
    if class_names:
        features = {column: {"names": class_names, "_type": "ClassLabel"} for column in columns}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)
    return path


def events(count, seed=0):
    """Dicts whose label needs both a tiny number and a category, beside a huge useless one."""
    rng = np.random.default_rng(seed)
    rows = zip(rng.normal(size=count), rng.normal(size=count), rng.random(count), strict=True)
    return [
        (
            {"tiny": 1e-4 * tiny, "huge": 1e6 + 1e4 * huge, "kind": "ab"[int(kind > 0.5)]},
            "high" if tiny > 0 and kind > 0.5 else "low",
        )
        for tiny, huge, kind in ([float(value) for value in row] for row in rows)
    ]


def vectors(count):
    """Three classes in turn, each around its own axis."""
    rng = np.random.default_rng(0)
    centres = (3 * np.eye(3)[number % 3] for number in range(count))
    return [((rng.normal(size=3) + centre).tolist(), f"c{centre.argmax()}") for centre in centres]


def small_learner(**options):
    budget = streamcl.Budget("100k", "256KiB")
    return streamcl.create(**{"budget": budget, "seed": 1, "device": "cpu"} | options)


def until(condition, seconds=120):
    """Wait for another thread or process. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def files_holding(folder, *marks):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.name for path in paths if any(map(path.read_bytes().__contains__, marks))}


@contextmanager
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    quiet = "--disable-background-networking --disable-component-update --disable-sync"
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    for flag in f"--headless --disable-gpu {quiet}".split() + as_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def from_hub(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    return f"hf:{name}"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
