"""Timing contenders in turns, so that drift in the machine's speed hits them alike.

Each has a process of its own: they share no allocator, and each has its own peak memory.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

#: Does one unit of work for each item that it yields, which is that unit's FLOPs.
Work = Iterator[float]
THREADS = 2


@dataclass(frozen=True)
class Contender:
    start: Callable[[], Work]
    units_per_turn: int
    warm_up_units: int


@dataclass
class Timing:
    #: For each turn, each unit's seconds.
    turns: list[list[float]] = field(default_factory=list)
    flops: float = 0
    resident_mebibytes: float = 0
    peak_mebibytes: float = 0
    peak_device_mebibytes: float = 0

    @property
    def seconds(self) -> np.ndarray:
        return np.concatenate(self.turns)

    def over(self, other: "Timing") -> np.ndarray:
        """For each turn, the mean unit's time over the other's."""
        return np.mean(self.turns, 1) / np.mean(other.turns, 1)


def take_turns(contenders: dict[str, Contender], turns: int) -> dict[str, Timing]:
    timings = {name: Timing() for name in contenders}
    with ExitStack() as stack:
        pools = (ProcessPoolExecutor(1, get_context("spawn")) for _ in contenders)
        workers = dict(zip(contenders, map(stack.enter_context, pools), strict=True))
        for started in [workers[name].submit(_start, one) for name, one in contenders.items()]:
            started.result()
        for turn in range(turns):
            for name in _there_and_back(contenders, turn):
                units = contenders[name].units_per_turn
                seconds, flops = workers[name].submit(_turn, units).result()
                timings[name].turns.append(seconds)
                timings[name].flops += flops
        for name, timing in timings.items():
            sizes = workers[name].submit(_mebibytes).result()
            timing.resident_mebibytes, timing.peak_mebibytes, timing.peak_device_mebibytes = sizes
    return timings


def _there_and_back(names: Iterable[str], turn: int) -> list[str]:
    return list(names)[:: -1 if turn % 2 else 1]


_work: Work


def _start(contender: Contender) -> None:
    global _work
    torch.set_num_threads(THREADS)
    _work = contender.start()
    for _ in range(contender.warm_up_units):
        next(_work)


def _turn(units: int) -> tuple[list[float], float]:
    time.sleep(0.02)  # The last contender's threads spin for a while before they sleep.
    seconds, flops, on_gpu = [], 0.0, torch.cuda.is_initialized()
    for _ in range(units):
        started = time.perf_counter()
        flops += next(_work)
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds, flops


def _mebibytes() -> tuple[float, float, float]:
    """Resident now, resident at the peak, and the GPU's peak. For Linux."""
    status = dict(re.findall(r"(Vm\w+):\s+(\d+)", Path("/proc/self/status").read_text()))
    device = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    return int(status["VmRSS"]) / 2**10, int(status["VmHWM"]) / 2**10, device / 2**20
