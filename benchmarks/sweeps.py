"""The sweep and the report: a killed worker here and on Ray, two workers, many images, many runs.

It needs Linux, and the `ray` extra.
"""

import copy
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Measured, Request, Results
from benchmarks.live_common import started

STUDY = """
methods = ["default", "al-sar", "er", "finetune"]
streams = ["gaussian", "disjoint"]
seeds = [1, 2, 3]
flops_per_sample = "20M"
memory = "2MiB"
limit = 1200
eval_every = 400
"""
STREAMCL = [sys.executable, "-m", "streamcl"]


def sweep(root: Path, name: str, options: str, kill: bool = False) -> float:
    (study := root / "study.toml").write_text(STUDY)
    out, began = root / name, time.perf_counter()
    command = *STREAMCL, "sweep", study, f"--out={out}", "--device=cpu", *options.split()
    with started(*command, stdout=subprocess.DEVNULL) as process:
        if kill:  # the worker of the twelfth run, a second into it
            while len(logs := sorted(out.rglob("log.txt"), key=os.path.getmtime)) < 12:
                time.sleep(0.05)
            time.sleep(1)
            os.kill(int(logs[-1].read_text().split()[-1]), signal.SIGKILL)
        assert process.wait() == 0
    return time.perf_counter() - began


def results(out: Path) -> dict:
    found = {path.parent.name: json.loads(path.read_text()) for path in out.rglob("result.json")}
    return {n: {k: v for k, v in run.items() if "seconds" not in k} for n, run in found.items()}


def sweep_kills(request: Request) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        yield from kills(Path(folder))


def sweep_scale(request: Request) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        yield from [*images(Path(folder)), report(Path(folder))]


def kills(root: Path) -> Results:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    seconds = {"One worker": sweep(root, "One worker", "--workers 1")}
    local, ray = "Two workers, one killed", "Two Ray nodes, a worker killed"
    seconds[local] = sweep(root, local, "--workers 2", kill=True)
    cluster = Cluster()
    try:
        for _ in range(2):  # The first is the head.
            cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        seconds[ray] = sweep(root, ray, f"--ray {cluster.address}", kill=True)
    finally:
        cluster.shutdown()
    for name in seconds:
        logs = [path.read_text().splitlines() for path in (root / name).rglob("log.txt")]
        same = results(root / name) == results(root / "One worker")
        counts = {"runs": len(logs), "starts": sum(map(len, logs))}
        yield Measured(name, counts | {"seconds": seconds[name], "same": same})


def images(root: Path) -> Results:
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000):
        for number in range(count):
            (folder := root / str(count) / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(128, size=(32, 32, 3), dtype=np.uint8) + 12 * (number % 10)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            (folder / f"{number}.jpg").write_bytes(file.getvalue())
        options = f"run --device cpu --flops-per-sample 4M --memory 8MiB --out {root}/run{count}"
        command, began = (
            [*STREAMCL, *options.split(), f"--data={folder.parent}"],
            time.perf_counter(),
        )
        with started(*command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        figures = {"seconds": time.perf_counter() - began, "resident": usage.ru_maxrss / 1024}
        yield Measured(f"A run on a folder of {count:,} images", figures)


def report(root: Path) -> Measured:
    """Copies of real results, renamed to 10 methods × 2 streams × 5 budgets × 5 seeds."""
    real, out = {}, root / "many"
    options = "--limit 1000 --flops-per-sample 20M --memory 2MiB --freeze-depth 1 --device cpu"
    for stream in ("gaussian", "disjoint"):
        command = f"run --method al-sar --stream {stream} {options} --out {root}/{stream}"
        subprocess.run([*STREAMCL, *command.split()], check=True, stdout=subprocess.DEVNULL)
        real[stream] = json.loads((root / stream / "result.json").read_text())
    for number, (stream, method, budget, seed) in enumerate(np.ndindex(2, 10, 5, 5)):
        run = copy.deepcopy(list(real.values())[stream])
        run["settings"] |= {"name": f"method {method}", "seed": seed}
        run["learner"]["budget"]["flops_per_sample"] <<= budget
        run |= {key: run[key] << budget for key in ("flops", "flop_budget")}
        (out / str(number)).mkdir(parents=True)
        (out / str(number) / "result.json").write_text(json.dumps(run))
    began = time.perf_counter()
    subprocess.run([*STREAMCL, "report", out], check=True, capture_output=True)
    return Measured("The report on 500 runs", {"seconds": time.perf_counter() - began})
