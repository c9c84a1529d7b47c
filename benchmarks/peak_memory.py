"""Peak resident memory of an al-sar run, above that of the bare imports. For Linux."""

import os
import subprocess
import sys
from pathlib import Path

from common import command, parser, print_table

AL_SAR = "--method al-sar --backbone resnet32 --budget cifar10-small --eval-every 2500"
IMPORTS = "import numpy, torch"


def peak_mebibytes(program: list[str]) -> float:
    process = subprocess.Popen(program)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{program} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--out", type=Path, default=Path("runs/peak-memory"))
    arguments = options.parse_args()
    bare = peak_mebibytes([sys.executable, "-c", IMPORTS])
    whole = peak_mebibytes(
        command([arguments.data], f"{AL_SAR} --seed 1 --overwrite", arguments.out)
    )
    rows = [
        [f"`{IMPORTS}`", round(bare)],
        ["The run", round(whole)],
        ["Above", round(whole - bare)],
    ]
    print_table(["Process", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
