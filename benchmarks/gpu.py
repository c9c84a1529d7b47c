"""All that needs a GPU, in under ten minutes: correctness first, and then times.

It needs no network and no data. Each stage is a process with a limit on its time, and its outcome
is appended to a file at once. `--device cpu` rehearses it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import streamcl
from benchmarks.graph_cases import CASES
from benchmarks.tiny_families import save_family

ROOT = Path(__file__).parents[1]
TIMED_SECONDS = 4


def error_of(name: str, device: str, graphs: bool) -> float:
    """Over the second half of the stream, each sample before it is learned."""
    case, errors = CASES[name], []
    learner = case.learner(device, cuda_graphs=graphs)
    for x, y in case.stream():
        found = learner.predict_one(x)
        errors.append(abs((found or 0) - y) if case.target == "number" else str(found) != str(y))
        learner.learn_one(x, y)
    return float(np.mean(errors[len(errors) // 2 :]))


def graphs(device: str) -> Iterator[dict]:
    warnings.filterwarnings("error", "CUDA graphs")
    for name in CASES:
        graphed, eager = (error_of(name, device, choice) for choice in (True, False))
        yield {"case": name, "error": graphed, "eager": eager, "ok": graphed <= 1.2 * eager + 0.05}


def threads(device: str) -> Iterator[dict]:
    """The host's other threads may draw random numbers during a capture."""
    over, failures = threading.Event(), []

    def draw() -> None:
        while not over.wait(0.001):
            try:
                torch.randn(8, device=device)
            except RuntimeError as error:
                failures.append(str(error))

    (thread := threading.Thread(target=draw, daemon=True)).start()
    error_of(next(iter(CASES)), device, True)
    over.set()
    thread.join()
    yield {"case": "draws during captures", "failures": failures[:1], "ok": not failures}


def writer(family: str, folder: str, device: str, **sizes: int) -> streamcl.Learner:
    save_family(family, Path(folder), **sizes)
    options = {"budget": streamcl.Budget(updates_per_sample=1), "max_tokens": 128, "seed": 1}
    settings = {"learning_rate": 0.01, "answer_tokens": 8}
    return streamcl.create(
        target="text", backbone=f"hf:{folder}", settings=settings, device=device, **options
    )


def writers(device: str) -> Iterator[dict]:
    for family in ("llama", "t5", "mixtral"):
        with tempfile.TemporaryDirectory() as folder:
            learner = writer(family, folder, device)
            learner.learn_many(["a cat"] * 80, ["mice"] * 80)
            answer = learner.predict_one("a cat")
            yield {"case": family, "answer": answer, "ok": answer == "mice"}


def milliseconds_an_update(learner: streamcl.Learner, samples: Iterator[tuple]) -> float:
    """After the first ten. Each update waits for the device."""
    while learner.usage.steps < 10:
        learner.learn_one(*next(samples))
    started, steps = time.perf_counter(), learner.usage.steps
    while time.perf_counter() - started < TIMED_SECONDS:
        learner.learn_one(*next(samples))
    return 1000 * (time.perf_counter() - started) / max(1, learner.usage.steps - steps)


def image_times(device: str) -> Iterator[dict]:
    rng, budget = np.random.default_rng(0), streamcl.Budget(updates_per_sample=1)
    samples = iter(lambda: [rng.integers(0, 256, (32, 32, 3), np.uint8), int(rng.integers(10))], 0)
    for method, backbone in (("default", "compact:16"), ("al-sar", "resnet32")):
        for choice in (True, False):
            options = {"backbone": backbone, "budget": budget, "settings": {"cuda_graphs": choice}}
            found = milliseconds_an_update(
                streamcl.create(method, device=device, **options), samples
            )
            yield {"case": f"{method}, cuda_graphs={choice}", "milliseconds": found}


def text_times(device: str) -> Iterator[dict]:
    """Each batch has its own length, and cuDNN's attention makes a plan for each."""
    rng = np.random.default_rng(0)
    samples = iter(lambda: ("a" * rng.integers(8, 128), "mice"), 0)
    with tempfile.TemporaryDirectory() as folder:
        learner = writer("llama", folder, device, hidden_size=256, head_dim=64, num_hidden_layers=6)
        yield {"case": "a small Llama", "milliseconds": milliseconds_an_update(learner, samples)}


#: Each with its limit in seconds, and its environment.
STAGES = [
    ("graphs", 100, {}),
    ("threads", 40, {}),
    ("writers", 70, {}),
    ("tests", 200, {}),
    ("image_times", 70, {}),
    ("text_times", 45, {}),
    ("text_times", 45, {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}),
]


def note(out: Path, row: dict) -> None:
    with out.open("a", encoding="utf-8") as file:
        print(line := json.dumps(row), file=file)
    print(line, flush=True)


def run_stage(stage: str, seconds: int, more: dict[str, str], device: str, out: Path) -> bool:
    command = ["-m", "benchmarks.gpu", f"--stage={stage}", f"--device={device}", f"--out={out}"]
    if stage == "tests":  # Other files import packages that a bare machine lacks.
        files = [p for p in ROOT.glob("tests/*/**/test_*.py") if "mark.gpu" in p.read_text("utf-8")]
        command = ["-m", "pytest", "-q", "-m", "gpu", *map(str, files)]
    started = time.perf_counter()
    try:
        status = subprocess.call([sys.executable, *command], env=os.environ | more, timeout=seconds)
    except subprocess.TimeoutExpired:
        status = "out of time"
    note(out, {"stage": stage, **more, "status": status, "seconds": time.perf_counter() - started})
    return status == 0


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--device", default="cuda")
    options.add_argument("--out", type=Path, default=Path("runs/gpu.jsonl"))
    options.add_argument("--stage", choices=[name for name, *_ in STAGES if name != "tests"])
    given = options.parse_args()
    if given.device != "cpu" and not torch.cuda.is_available():
        options.error("torch sees no GPU")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    if given.stage:
        passed = True
        for row in globals()[given.stage](given.device):
            note(given.out, {"stage": given.stage} | row)
            passed &= row.get("ok", True)
        return not passed
    name = "cpu" if given.device == "cpu" else torch.cuda.get_device_name(given.device)
    note(given.out, {"format_version": 1, "device": name, "torch": torch.__version__})
    return [run_stage(*stage, given.device, given.out) for stage in STAGES].count(False)


if __name__ == "__main__":
    sys.exit(main())
