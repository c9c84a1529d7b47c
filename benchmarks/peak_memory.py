"""Peak resident memory of an al-sar run, above that of the bare imports. For Linux."""

import os
import subprocess
import sys

from benchmarks.harness import Measured, Request, Results, command

AL_SAR = "--method al-sar --backbone resnet32 --budget cifar10-small --eval-every 2500"
IMPORTS = "import numpy, torch"


def peak_mebibytes(program: list[str]) -> float:
    process = subprocess.Popen(program)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{program} failed")
    return usage.ru_maxrss / 1024


def peak_memory(request: Request) -> Results:
    bare = peak_mebibytes([sys.executable, "-c", IMPORTS])
    options = f"{AL_SAR} --seed 1 --overwrite"
    whole = peak_mebibytes(command(request.data("cifar10"), options, request.out / "peak-memory"))
    yield Measured("Importing numpy and torch", {"resident": bare})
    yield Measured("The run", {"resident": whole})
