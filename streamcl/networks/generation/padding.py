"""Keeping a batch's padding out of the frozen linear layers, which are nearly all of the work."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class RealTokensOnly(TorchFunctionMode):
    """Padded positions get zeros. Attention and the adapters still see whole rows."""

    def __init__(self, real: Mapping[tuple[int, ...], Tensor], vocabulary: Tensor) -> None:
        super().__init__()
        #: By an input's rows and length, its real positions, counted along the rows.
        self.real = real
        self.vocabulary = vocabulary
        self._gathered: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and not kwargs:
            x, weight, *bias = args
            real = self.real.get(x.shape[:-1])
            if real is not None and not weight.requires_grad and weight is not self.vocabulary:
                found = function(self._gather(x, real), weight, *bias)
                whole = found.new_zeros(x.shape[:-1].numel(), len(weight))
                return whole.index_copy_(0, real, found).view(*x.shape[:-1], -1)
        return function(*args, **(kwargs or {}))

    def _gather(self, x: Tensor, real: Tensor) -> Tensor:
        """Queries, keys and values share one input."""
        if not (self._gathered and self._gathered[0] is x):
            self._gathered = x, x.flatten(0, 1).index_select(0, real)
        return self._gathered[1]
