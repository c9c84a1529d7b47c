"""A backbone and a head, from a batch's fields to logits."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from streamcl.core.rng import RngScope
from streamcl.networks.folding import Folded
from streamcl.networks.heads import GrowingHead
from streamcl.networks.int8.encoders import quantising
from streamcl.networks.trace import Trace
from streamcl.samples.kind import Fields, InputKind


class Network(nn.Module):
    def __init__(
        self, backbone: nn.Module, head: GrowingHead, trace: Trace, inputs: InputKind, bf16: bool
    ) -> None:
        super().__init__()
        self.device = inputs.device
        self.inputs = inputs
        self.trace = trace
        self.bf16 = bf16
        #: Whether one sample alone is answered in fp32 all the same, since that is quicker.
        self.answers_in_fp32 = False
        #: Whether its frozen weights are held once more, in int8, for all but training.
        self.quantises = False
        inputs.adopt(trace)
        if trace.reenters:
            backbone.register_forward_pre_hook(_tracked)
        self.rng_scope = RngScope(self.device, borrows="backward" in trace.draws)
        self.backbone = backbone
        self.head = head.to(self.device)
        for name, buffer in inputs.buffers.items():
            self.register_buffer(name, buffer)
        self._always_in_eval = [layer for layer in self.modules() if not layer.training]
        self._foldable = [
            (backbone.get_submodule(conv), backbone.get_submodule(norm))
            for conv, norm in trace.foldable
        ]

    @property
    def keeps_running_statistics(self) -> bool:
        """Whether a training pass may change a buffer."""
        training = (layer for layer in self.modules() if layer not in self._always_in_eval)
        return any(True for layer in training for _ in layer.buffers(recurse=False))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def forward(self, fields: Fields, training: bool = True) -> Tensor:
        return self.head(self.features(fields, training))

    def features(self, fields: Fields, training: bool, alone: bool = False) -> Tensor:
        """In fp32, whatever the precision of the pass."""
        with self.running(training, alone):
            return self.inputs.features(self.backbone, fields).float()

    def set_training(self, training: bool) -> None:
        if training != self.training:
            self.train(training)
            for layer in self._always_in_eval:
                layer.training = False

    @contextmanager
    def running(self, training: bool, alone: bool = False) -> Iterator[None]:
        self.set_training(training)
        if self.quantises and not training:
            with quantising():
                yield
            return
        draws = ("training" if training else "evaluation") in self.trace.draws
        bf16 = self.bf16 and not (alone and self.answers_in_fp32)
        if not (draws or bf16):
            yield
            return
        # Outside training the draws are always the same, so that predicting changes no state.
        source = RngScope(self.device).seed(0) if draws and not training else self.rng_scope
        # Cast weights must not be cached, or a CUDA graph could replay stale ones.
        autocast = partial(torch.autocast, self.device.type, torch.bfloat16, cache_enabled=False)
        with source.own(draws), autocast() if bf16 else nullcontext():
            yield

    def folded(self) -> Folded | None:
        """Still to be refreshed. None where nothing folds."""
        dtype = torch.bfloat16 if self.bf16 and not self.answers_in_fp32 else torch.float32
        return Folded(self._foldable, dtype) if self._foldable else None


def _tracked(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A reentrant checkpoint whose input wants no gradient gives its weights none."""
    return inputs[0].detach().requires_grad_().clone() if torch.is_grad_enabled() else inputs[0]
