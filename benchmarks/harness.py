"""What a benchmark is asked, what it gives back, and the one form in which that is stored."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
FORMAT_VERSION = 2
TEST_SEEDS = (1, 2, 3)
#: Ends the name of a case that was measured with `--device cuda`.
ON_A_GPU = ", on a GPU"


@dataclass(frozen=True)
class Request:
    #: The folder that holds the data sets.
    root: Path | None = None
    #: Only these; empty for all.
    cases: Sequence[str] = ()
    seeds: Sequence[int] = ()
    jobs: int = 1
    device: str = "cpu"
    #: Where runs are kept, so that a stopped benchmark goes on.
    out: Path = Path("runs")

    def data(self, name: str) -> Path:
        if not (self.root and (self.root / name).exists()):
            raise SystemExit(f"give --data a folder that holds {name}")
        return self.root / name

    def wants(self, case: str) -> bool:
        return not self.cases or case in self.cases


class Measured(NamedTuple):
    case: str
    figures: dict[str, Any]
    seed: int | None = None


#: A benchmark is a function from a `Request` to these. Its docstring says what it measures.
Results = Iterator[Measured]


@dataclass(frozen=True)
class Row:
    benchmark: str
    case: str
    seed: int | None
    #: With a "+" where the package had changes that were not committed.
    commit: str
    cpu: str
    figures: dict[str, Any]
    format_version: int = field(default=FORMAT_VERSION)


def stored(benchmark: str) -> list[Row]:
    path = RESULTS / f"{benchmark}.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [Row(**json.loads(line)) for line in lines]


def store(row: Row) -> None:
    """In place of any row of the same case and seed."""
    rows = {(one.case, one.seed): one for one in (*stored(row.benchmark), row)}
    lines = (json.dumps(asdict(one), ensure_ascii=False) + "\n" for one in rows.values())
    (RESULTS / f"{row.benchmark}.jsonl").write_text("".join(lines), "utf-8")


def commit() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    return git("rev-parse", "--short=7", "HEAD") + "+" * bool(git("status", "-s", "streamcl"))


def machine(device: str) -> str:
    # Imported late: a child process would inherit this one's peak resident memory.
    import torch

    from streamcl.experiment.result import hardware

    found = hardware(torch.device(device))
    names = found["gpu"], found["cpu"], found["cpu_instructions"], "bf16" * found["native_bf16"]
    return ", ".join(filter(None, names))


def command(data: Path | None, options: str, out: Path) -> list[str]:
    source = [f"--data={data}"] if data else []
    return [sys.executable, "-m", "streamcl", "run", *source, f"--out={out}", *options.split()]
