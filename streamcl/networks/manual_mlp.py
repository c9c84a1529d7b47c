"""The built-in `mlp` and its head, forward and backward by hand, for a CPU.

At these sizes the time is all dispatch, and autograd and modules would take most of it. Every
matrix product of an update is still torch's, so that its counters see them.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu
from torch.nn.functional import linear as linear_layer

from streamcl.networks.heads import GrowingHead

_GELU_BACKWARD = torch.ops.aten.gelu_backward.default
_NORM_BACKWARD = torch.ops.aten.native_layer_norm_backward.default
_ALL = (True, True, True)


class ManualMlp:
    """It holds views of the weights, so it follows every step that is taken in place."""

    def __init__(self, backbone: Any, head: GrowingHead) -> None:
        self.head = head
        self.weights = [weight.detach() for weight in (*backbone.parameters(), *head.parameters())]
        self.arrays = [weight.numpy() for weight in self.weights]
        self.layers = self.weights[:4], self.weights[4:8]
        self.shape, self.eps = self.weights[1].shape, backbone.get_submodule("input.1").eps

    def forward(self, inputs: np.ndarray) -> tuple[np.ndarray, Any]:
        """The real classes' outputs, and what `backward` needs."""
        x, kept = torch.from_numpy(inputs), []
        for weight, bias, gain, shift in self.layers:
            linear = linear_layer(x, weight, bias)
            normed, *moments = torch.native_layer_norm(linear, self.shape, gain, shift, self.eps)
            kept.append((x, linear, normed, moments))
            active = gelu(normed.T).T  # A contiguous one goes to oneDNN, which is slow to start.
            x = active.add_(x) if len(kept) > 1 else active
        outputs = linear_layer(x, *self.weights[8:])
        return outputs.numpy()[:, : self.head.classes], (kept, x)

    def backward(self, saved: Any, at_outputs: np.ndarray) -> list[Tensor]:
        """A gradient for each weight, in the order of the backbone's and then the head's."""
        (kept, features), padded = saved, np.zeros((len(at_outputs), len(self.weights[9])), "f4")
        padded[:, : self.head.classes] = at_outputs
        above = torch.from_numpy(padded)
        found, gradient = [above.T.mm(features), above.sum(0)], above.mm(self.weights[8])
        for (weight, _, gain, shift), (x, linear, normed, moments) in zip(
            self.layers[::-1], kept[::-1], strict=True
        ):
            at_norm = _GELU_BACKWARD(gradient.T, normed.T).T
            inner, *own = _NORM_BACKWARD(at_norm, linear, self.shape, *moments, gain, shift, _ALL)
            found[:0] = inner.T.mm(x), inner.sum(0), *own
            if len(found) < len(self.weights):
                gradient = torch.addmm(gradient, inner, weight)
        return found

    def outputs_of_one(self, inputs: np.ndarray) -> np.ndarray:
        """`forward` for one row, in numpy, whose calls are quicker and heed no torch setting."""
        x, arrays, share_below = inputs[0], self.arrays, _normal_share()
        for weight, bias, gain, shift in (arrays[:4], arrays[4:8]):
            linear = weight.dot(x)
            linear += bias
            linear -= np.add.reduce(linear) / len(linear)
            linear *= (float(linear.dot(linear)) / len(linear) + self.eps) ** -0.5
            linear *= gain
            linear += shift
            linear *= share_below(linear)
            x = linear if weight is arrays[0] else linear + x
        return (arrays[8].dot(x) + arrays[9])[None, : self.head.classes]


@cache
def _normal_share() -> Any:
    from scipy.special import ndtr

    return ndtr
