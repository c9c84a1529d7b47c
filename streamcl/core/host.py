"""Working in someone else's process: the caller's torch settings are set aside, then put back."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from streamcl.core.torch_private import (
    allow_cudnn_tf32,
    count_function_modes,
    cudnn_allows_tf32,
    is_any_autocast_on,
    tree_leaves,
    without_autocast,
)

_BACKENDS: Any = torch.backends
_CPU_FLAGS = _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn
_GPU_FLAGS = _BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn
_REDUCED = ("tf32", "bf16")
#: cuDNN's switches: how to read each and to set it, and what a learner needs. Its attention makes a
#: plan for every new length, which takes longer than an update.
_CUDNN: list[tuple[Callable[[], bool], Callable[[bool], None], bool]] = [
    (_BACKENDS.cuda.cudnn_sdp_enabled, _BACKENDS.cuda.enable_cudnn_sdp, False),
    *(
        (partial(getattr, _BACKENDS.cudnn, name), partial(setattr, _BACKENDS.cudnn, name), wanted)
        for name, wanted in (("deterministic", True), ("benchmark", False))
    ),
]
_FLOAT_FACTORIES = ("empty", "zeros", "ones", "eye", "rand", "randn", "linspace")
_CASTS = ("double", "half", "bfloat16")


class _Float32ByDefault(TorchFunctionMode):
    """Setting torch's default type would set it for the host's other threads too."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in _FLOAT_FACTORIES and not kwargs.get("dtype"):
            return function(*args, **kwargs | {"dtype": torch.float32})
        found, given = function(*args, **kwargs), tree_leaves((args, kwargs))
        is_default = isinstance(found, Tensor) and found.dtype == torch.get_default_dtype()
        if not is_default or name in _CASTS or any(map(_names_a_type, given)):
            return found
        if any(isinstance(value, Tensor) for value in given):  # Whole numbers were promoted.
            return found.float()
        return function(*args, **kwargs | {"dtype": torch.float32})


def _names_a_type(value: object) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float or isinstance(value, torch.dtype | np.ndarray)


class default_torch_modes(ContextDecorator):
    """Gradients on, autocast off, and the CPU and float32 as defaults, for this thread alone."""

    _undo: ExitStack | None = None

    def _recreate_cm(self) -> "default_torch_modes":
        return default_torch_modes()

    def __enter__(self) -> None:
        casts, modes = is_any_autocast_on(), count_function_modes()
        other_type = torch.get_default_dtype() != torch.float32
        no_gradients = not torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        if casts or modes or other_type or no_gradients:
            self._undo = undo = ExitStack()
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(without_autocast())
            # A device context slows every call, so it is entered only to undo another.
            if modes and torch.get_default_device().type != "cpu":
                undo.enter_context(torch.device("cpu"))
            if other_type:
                undo.enter_context(_Float32ByDefault())

    def __exit__(self, *_: object) -> None:
        if self._undo:
            self._undo.close()


class ExactArithmetic:
    """Stops torch rounding float32 operands to TF32 or bf16, and cuDNN summing in any order.

    cuDNN does both unless told not to. torch keeps these choices for the whole process, so the last
    learner to leave puts them back.
    """

    _lock, _users, _undo = threading.Lock(), 0, ExitStack()

    def __init__(self, device: torch.device) -> None:
        self.on_cpu = device.type == "cpu"

    def __enter__(self) -> None:
        flags = _CPU_FLAGS if self.on_cpu else _GPU_FLAGS
        with self._lock:
            ExactArithmetic._users += 1
            if any(flag.fp32_precision in _REDUCED for flag in flags):
                for flag in (*_CPU_FLAGS, *_GPU_FLAGS):
                    self._undo.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
                self._set_older_flags()
                for flag in flags:
                    flag.fp32_precision = "ieee"
            for read, switch, wanted in () if self.on_cpu else _CUDNN:
                if read() != wanted:
                    self._undo.callback(switch, not wanted)
                    switch(wanted)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            ExactArithmetic._users -= 1
            if not self._users:
                self._undo.close()

    def _set_older_flags(self) -> None:
        """Reading one raises while it disagrees with the newer ones, and the host may read it."""
        with suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            self._undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if not self.on_cpu and cudnn_allows_tf32():
                self._undo.callback(allow_cudnn_tf32, True)
                allow_cudnn_tf32(False)
