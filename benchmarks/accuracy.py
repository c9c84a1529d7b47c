"""Running a study's cases through `streamcl run`, each on one thread."""

import hashlib
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.harness import Measured, Request, Results, command
from benchmarks.studies import Case

KEPT = ("a_auc", "a_last", "steps", "flops", "peak_nbytes", "memory_slots", "rule_changes")


def study(cases: dict[str, Case], request: Request) -> Results:
    def measure(name: str, seed: int) -> Measured:
        return Measured(name, figures_of(finished(cases[name], seed, request)), seed)

    wanted = filter(request.wants, cases)
    runs = [(name, seed) for name in wanted for seed in request.seeds or cases[name].seeds]
    with ThreadPoolExecutor(request.jobs) as pool:
        yield from pool.map(lambda run: measure(*run), runs)


def finished(case: Case, seed: int, request: Request) -> dict[str, Any]:
    """Run or resume. Studies that share a run share its folder."""
    options = " ".join(f"{case.options} --seed {seed} --no-prequential".split())
    options += f" --device {request.device}"
    folder = request.out / f"{case.data}-{hashlib.sha256(options.encode()).hexdigest()[:10]}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "result.json").exists():
        program = command(case.data and request.data(case.data), f"{options} --resume", folder)
        with (folder / "log.txt").open("a") as log:
            subprocess.run(
                program, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, check=True
            )
    return json.loads((folder / "result.json").read_text())


def figures_of(result: dict[str, Any]) -> dict[str, Any]:
    tasks, unfrozen = result["tasks"] or {}, result["steps_by_freeze_depth"].get("0", 0)
    given_id = tasks.get("accuracy_given_id")
    figures = {
        **{name: result[name] for name in KEPT},
        **{name: tasks.get(name) for name in ("average_accuracy", "backward_transfer")},
        "given_id": given_id and statistics.mean(given_id),
        "frozen_share": 1 - unfrozen / result["steps"],
        "backbone": result["learner"]["backbone"],
    }
    return {name: value for name, value in figures.items() if value is not None}
