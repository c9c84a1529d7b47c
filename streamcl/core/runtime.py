"""The device: its precision, its memory and its random numbers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

PRECISIONS = ("auto", "fp32", "bf16")
CPU = torch.device("cpu")


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ValueError(f"unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N")
    if kind == "cpu":
        return CPU
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise ValueError(f"device {name!r} is not available: torch sees {count} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is ten times slower than fp32, so only the instructions themselves count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def uses_bf16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and has_native_bf16(device))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Never waits for the device. On a CPU the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> np.ndarray:
    """A host read: it waits for all the work queued on the device."""
    return tensor.cpu().numpy()


@cache
def keep_freed_memory() -> None:
    """Stop glibc handing activations back to the kernel, to fault them in again a step later.

    Freeing one large block raises its mmap and trim thresholds to that size and twice it: see
    mallopt(3). The block is never touched, and other allocators are unaffected.
    """
    np.empty(31 * 2**20, np.uint8)


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Put back torch's global generators after a block."""
    return torch.random.fork_rng([device.index] if device.type == "cuda" else [])


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's global generators for a block, then put back the caller's states.

    Weight initialisers, dropout and RandAugment accept no private generator.
    """
    with forked_rng(device):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
