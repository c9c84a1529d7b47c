"""Run one accuracy study, print its table, and store its figures in benchmarks/results."""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import RESULTS, command, percent, print_table
from studies import STUDIES

FORMAT_VERSION = 1
KEPT = ("a_auc", "a_last", "steps", "flops", "peak_nbytes", "memory_slots", "train_seconds")
GIVEN = "accuracy_given_id"
KEPT_OF_TASKS = ("average_accuracy", "backward_transfer", "accuracy_matrix", GIVEN)


def whole(options: str, seed: int) -> str:
    return " ".join(f"{options} --seed {seed} --no-prequential".split())


def finished(options: str, seed: int, data: list[Path], prefix: Path) -> dict:
    """Run or resume on one thread. Studies that share a run share its folder."""
    options = whole(options, seed)
    folder = Path(f"{prefix}-{hashlib.sha256(options.encode()).hexdigest()[:10]}")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "result.json").exists():
        with (folder / "log.txt").open("a") as log:
            program = command(data, f"{options} --resume", folder)
            subprocess.run(
                program, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, check=True
            )
    return json.loads((folder / "result.json").read_text())


def run(options: str, seed: int, data: Path | None, out: Path) -> dict:
    result = finished(options, seed, [data] if data else [], out / data_name(data))
    return {
        "options": whole(options, seed),
        "method": result["learner"]["recipe"],
        "backbone": result["learner"]["backbone"],
        "stream": result["settings"]["stream"],
        "storage": result["learner"]["settings"].get("storage"),
        "seed": seed,
        **{name: result[name] for name in KEPT},
        "rule_changes": result["rule_changes"],
        "frozen_steps": result["steps"] - result["steps_by_freeze_depth"].get("0", 0),
        **{name: (result.get("tasks") or {}).get(name) for name in KEPT_OF_TASKS},
        "stream_hash": result["stream_hash"][:16],
        "torch": result["versions"]["torch"],
        "cpu": "{cpu}, {cpu_instructions}".format(**result["hardware"]),
    }


def data_name(data: Path | None) -> str:
    return data.resolve().name if data else "fashion-mnist"


def by_case(records: list[dict]) -> dict[str, list[dict]]:
    cases: dict[str, list[dict]] = {}
    for record in records:
        cases.setdefault(record["case"], []).append(record)
    return cases


def print_study(records: list[dict]) -> None:
    cases = by_case(records)
    first_name, first = next(iter(cases.items()))
    rows = []
    for name, runs in cases.items():
        paired = [r["stream_hash"] for r in runs] == [r["stream_hash"] for r in first]
        scores, gains = [], []
        for metric in ("a_auc", "a_last"):
            scores.append(percent([r[metric] for r in runs]))
            if paired and runs is not first:
                gains.append(
                    percent([r[metric] - f[metric] for r, f in zip(runs, first, strict=True)], "+")
                )
        means = {key: sum(r[key] for r in runs) / len(runs) for key in (*KEPT, "frozen_steps")}
        rows.append(
            [
                *(name, runs[0]["backbone"], *scores, " / ".join(gains)),
                f"{means['steps']:,.0f} ({means['frozen_steps'] / means['steps']:.0%})",
                f"{means['flops'] / 1e12:.2f}",
                f"{means['peak_nbytes'] / 2**20:.2f}",
                f"{means['memory_slots']:,.0f}",
                f"{means['train_seconds']:.0f}",
            ]
        )
    header = ["Case", "Backbone", "A_AUC", "A_last", f"Less {first_name}", "Updates (frozen)"]
    print_table([*header, "TFLOPs", "MiB", "Slots", "Seconds"], rows)


def print_tasks(records: list[dict]) -> None:
    rows = []
    for name, runs in by_case(records).items():
        if runs[0].get("backward_transfer") is not None:
            given = [statistics.mean(r[GIVEN]) for r in runs if r.get(GIVEN)]
            accuracy = percent([r["average_accuracy"] for r in runs])
            transfer = percent([r["backward_transfer"] for r in runs], "+")
            rows.append([name, len(runs), accuracy, transfer, percent(given) if given else ""])
    if rows:
        header = ["Case", "Seeds", "Average accuracy", "Backward transfer", "Given the task"]
        print_table(header, rows)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("study", choices=STUDIES)
    options.add_argument("--data", type=Path, help="without it, the bundled Fashion-MNIST subset")
    options.add_argument("--out", type=Path, default=Path("runs"), help="finished runs are reused")
    options.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time")
    options.add_argument("--cases", nargs="+", help="only these; the others' figures are kept")
    options.add_argument("--seeds", nargs="+", type=int, help="likewise")
    arguments = options.parse_args()

    def record(name: str, options: str, seed: int) -> dict:
        return {"case": name} | run(options, seed, arguments.data, arguments.out)

    every = STUDIES[arguments.study]()
    cases = [(name, every[name]) for name in arguments.cases or every]
    runs = [
        (name, case.options, seed) for name, case in cases for seed in arguments.seeds or case.seeds
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        records = list(pool.map(record, *zip(*runs, strict=True)))
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{arguments.study}.{data_name(arguments.data)}.jsonl"
    if (arguments.cases or arguments.seeds) and path.exists():
        stored = map(json.loads, path.read_text().splitlines())
        newest = {(row["case"], row["seed"]): row for row in (*stored, *records)}
        records = [newest[key] for name in every for key in sorted(newest) if key[0] == name]
    lines = (json.dumps({"format_version": FORMAT_VERSION} | record) + "\n" for record in records)
    path.write_text("".join(lines))
    print_study(records)
    print_tasks(records)


if __name__ == "__main__":
    main()
