"""The device: choosing it, its precision, and moving arrays to it and back."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.host import default_torch_modes
from streamcl.core.torch_private import cpu_has_bf16, without_dispatch_modes

PRECISIONS = ("auto", "fp32", "bf16")
CPU = torch.device("cpu")


def asked_for(name: str | torch.device) -> torch.device | None:
    """None for "auto", which stays open until the learner knows its network."""
    return None if name == "auto" else pick_device(name)


def unpickled_device(name: str) -> torch.device | None:
    """Unpickling takes no argument by which to name another device, so it must not refuse."""
    try:
        return asked_for(name)
    except InvalidValueError as error:
        warnings.warn(f'this learner takes the device "auto": {error}', stacklevel=3)
        return None


def best_device() -> torch.device:
    """torch also calls a GPU available that its build has no kernels for."""
    try:
        return pick_device("cuda") if torch.cuda.is_available() else CPU
    except InvalidValueError as error:
        warnings.warn(f"streamcl runs on the CPU: {error}", stacklevel=2)
        return CPU


def pick_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(str(name))
        backend = torch.get_device_module(device)
    except RuntimeError as error:
        raise InvalidValueError(
            f"unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, or another "
            "accelerator that torch has registered"
        ) from error
    if device.type == "cpu":
        return CPU
    count = backend.device_count() if backend.is_available() else 0
    if (device.index or 0) >= count:
        raise InvalidValueError(f"device {name!r} is not available: torch sees {count} of its kind")
    if device.index is None:
        device = torch.device(device.type, getattr(backend, "current_device", int)())
    probe(device)
    return device


@cache
def probe(device: torch.device) -> None:
    """Refuse a device now, by what it lacks, and not in the middle of a stream."""

    def train(weight: Tensor) -> None:
        nn.functional.conv2d(weight, weight.requires_grad_()).sum().backward()
        torch.optim.Adam([weight], fused=True).step()

    needs: dict[str, Callable[[], object]] = {
        "copies from pinned memory": lambda: download(upload(np.ones(2, np.uint8), device)),
        "float64": lambda: download(torch.linalg.cholesky_ex(upload(np.eye(2), device)).L),
        "convolutions and fused Adam": lambda: train(torch.ones(2, 2, 3, 3, device=device)),
    }
    for need, attempt in needs.items():
        try:
            with (
                default_torch_modes(),
                without_dispatch_modes(),
            ):  # A counter around us sees no work.
                attempt()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InvalidValueError(
                f"device {device} cannot be used, since it fails at {need}: {cause}"
            ) from error


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is ten times slower than fp32, so only the instructions themselves count."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        return cpu_has_bf16()
    return getattr(torch.get_device_module(device), "is_bf16_supported", bool)()


def uses_bf16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and has_native_bf16(device))


def move(module: nn.Module, device: torch.device) -> None:
    """On most devices `to` makes new parameters, and so would part those that are tied."""
    first: dict[int, str] = {}
    weights = module.named_parameters(remove_duplicate=False)
    twins = {name: first.setdefault(id(weight), name) for name, weight in list(weights)}
    module.to(device)
    for name, twin in twins.items():
        if name != twin:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, module.get_parameter(twin))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Never waits for the device. On a CPU the tensor shares the array's memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> np.ndarray:
    """A host read: it waits for all the work queued on the device."""
    return tensor.cpu().numpy()


def download_all(*tensors: Tensor | None) -> list[np.ndarray]:
    """In one wait, each flattened. None gives an empty array."""
    flat = [tensor.detach().reshape(-1) for tensor in tensors if tensor is not None]
    if all(tensor.is_cpu for tensor in flat):
        found = (tensor.numpy() for tensor in flat)
    else:  # float64 holds slots and counts exactly.
        joined = download(torch.cat([tensor.double() for tensor in flat]))
        found = (part for part in np.split(joined, np.cumsum(list(map(len, flat)))))
    return [np.zeros(0) if tensor is None else next(found) for tensor in tensors]


def add_rows_(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """`index_add_`, in a fixed order. A GPU's own adds to one row in whatever order they come."""
    if table.is_cpu:
        return table.index_add_(0, rows, values)
    return table.index_put_((rows,), values, accumulate=True)


@cache
def keep_freed_memory() -> None:
    """Stop glibc handing activations back to the kernel, to fault them in again a step later.

    Freeing one large block raises its mmap and trim thresholds to that size and twice it: see
    mallopt(3). The block is never touched, and other allocators are unaffected.
    """
    np.empty(31 * 2**20, np.uint8)
