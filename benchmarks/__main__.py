"""Run benchmarks, store their rows in benchmarks/results, and write the manual's tables."""

import argparse
import os
from pathlib import Path

from benchmarks.catalog import NAMES, benchmark
from benchmarks.harness import ON_A_GPU, Request, Row, commit, machine, store, stored
from benchmarks.tables import table, update_manual


def main() -> None:
    options = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    options.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"with none, only the tables and the picture are written. {', '.join(NAMES)}",
    )
    options.add_argument("--data", type=Path, help="holds cifar10, cifar100-small, text4 and so on")
    options.add_argument("--show", action="store_true", help="print the stored rows, and stop")
    options.add_argument("--cases", nargs="+", default=(), help="only these; other rows are kept")
    options.add_argument("--seeds", nargs="+", type=int, default=(), help="likewise")
    options.add_argument("--jobs", type=int, default=os.cpu_count(), help="a study's runs at once")
    options.add_argument(
        "--device", default="cpu", choices=("cpu", "cuda"), help="for gpu, speed and the studies"
    )
    options.add_argument("--out", type=Path, default=Path("runs"), help="holds studies' runs")
    given = options.parse_args()
    if unknown := set(given.names) - set(NAMES):
        options.error(f"there is no benchmark {', '.join(unknown)}; --help lists them")
    if given.show:
        print(*(table(stored(name)) for name in given.names or NAMES), sep="\n\n")
        return
    at = commit()
    request = Request(
        given.data, given.cases, given.seeds, given.jobs, given.device, given.out / at
    )
    for name in given.names:
        rows = []
        for case, figures, seed in benchmark(name)(request):
            case = case if given.device == "cpu" else case + ON_A_GPU
            store(row := Row(name, case, seed, at, machine(given.device), figures))
            rows.append(row)
        print(table(rows) if rows else f"{name} has no such case", end="\n\n", flush=True)
    update_manual()
    if not given.names:
        from benchmarks.picture import draw

        draw()


if __name__ == "__main__":
    main()
