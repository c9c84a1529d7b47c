"""What the live benchmarks share: processes on loopback, and records to send them."""

import base64
import io
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from PIL import Image


@contextmanager
def started(*command: object, **options: object) -> Iterator[subprocess.Popen]:
    """Ends it with SIGKILL."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def serve_arguments(state: Path, options: str, follows: bool = False) -> list[str]:
    return [
        "serve",
        f"--{'follow' if follows else 'state'}={state}",
        "--device=cpu",
        *options.split(),
    ]


@contextmanager
def server(
    state: Path, options: str, follows: bool = False
) -> Iterator[tuple[subprocess.Popen, httpx.Client]]:
    command = (
        sys.executable,
        "-m",
        "streamcl",
        *serve_arguments(state, f"--port 0 {options}", follows),
    )
    with started(*command, stderr=subprocess.PIPE) as process:
        url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in process.stderr)))
        with httpx.Client(base_url=url[0], timeout=60) as client:
            yield process, client


def png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
