"""Working in someone else's process: the caller's torch settings are set aside, then put back."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_REDUCED = ("tf32", "bf16")


@contextmanager
def own_modes() -> Iterator[None]:
    """Gradients on, autocast off and the CPU as the default device, for this thread alone."""
    # A device context slows every call, so it is entered only to undo another.
    elsewhere = torch._C._len_torch_function_stack() and torch.get_default_device().type != "cpu"
    with (
        torch.inference_mode(False),
        torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else nullcontext(),
        torch.device("cpu") if elsewhere else nullcontext(),
    ):
        yield


class ExactFloat32:
    """Stops torch rounding float32 operands to TF32 or bf16, as cuDNN does unless told not to.

    torch keeps this choice for the whole process, so the last learner to leave puts it back.
    """

    _lock, _users, _undo = threading.Lock(), 0, ExitStack()

    def __init__(self, device: torch.device) -> None:
        self.on_cpu = device.type == "cpu"

    def __enter__(self) -> None:
        backends: Any = torch.backends
        for_cpu = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
        for_gpu = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
        flags = for_cpu if self.on_cpu else for_gpu
        with self._lock:
            ExactFloat32._users += 1
            if any(flag.fp32_precision in _REDUCED for flag in flags):
                for flag in (*for_cpu, *for_gpu):
                    self._undo.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
                self._set_older_flags()
                for flag in flags:
                    flag.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            ExactFloat32._users -= 1
            if not self._users:
                self._undo.close()

    def _set_older_flags(self) -> None:
        """Reading one raises while it disagrees with the newer ones, and the host may read it."""
        with suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            self._undo.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if not self.on_cpu and torch._C._get_cudnn_allow_tf32():
                self._undo.callback(torch._C._set_cudnn_allow_tf32, True)
                torch._C._set_cudnn_allow_tf32(False)
