"""What the benchmarks share: arguments, running `streamcl run`, and printing tables."""

import argparse
import statistics
import sys
from pathlib import Path

RESULTS = Path(__file__).with_name("results")


def parser(description: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--data", type=Path, required=True, help="CIFAR-10, as Parquet or folders"
    )
    return arguments


def command(data: list[Path], options: str, out: Path) -> list[str]:
    source = [f"--data={path}" for path in data]
    return [sys.executable, "-m", "streamcl", "run", *source, f"--out={out}", *options.split()]


def percent(fractions: list[float], sign: str = "") -> str:
    """The mean and, for several values, the sample standard deviation."""
    spread = f" ± {100 * statistics.stdev(fractions):.1f}" if len(fractions) > 1 else ""
    return f"{100 * statistics.mean(fractions):{sign}.1f}{spread}"


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def print_hardware(device: str = "cpu") -> None:
    # Imported late: a child process would inherit this one's peak resident memory.
    import torch

    from streamcl.experiment.result import hardware

    print(f"torch {torch.__version__}, {hardware(torch.device(device))}\n")
