"""The built-in networks. Each is a sequence of blocks that gives one feature vector a sample.

Checkpoints hold their weights by name, so a changed architecture needs a new name.
"""

from collections import OrderedDict

from torch import Tensor, nn

from streamcl.networks.binned import BinnedLinear
from streamcl.networks.layers import Gelu, HalvingMaxPool, MeanPool

Size = tuple[int, int]


def _conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _pooled(blocks: dict[str, nn.Module]) -> nn.Sequential:
    return nn.Sequential(OrderedDict(blocks, pool=MeanPool(), flatten=nn.Flatten()))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *_conv_norm(inputs, outputs, stride=stride),
            nn.ReLU(inplace=True),
            *_conv_norm(outputs, outputs),
        )
        # At 1 the blocks drown the shortcut, and at 0 Adam takes long to wake them.
        nn.init.constant_(self.branch.get_parameter("4.weight"), 0.25)
        projection = _conv_norm(inputs, outputs, kernel=1, stride=stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet32() -> nn.Module:
    """He et al.'s CIFAR network, with projection shortcuts: a stem and 15 residual blocks."""
    blocks: dict[str, nn.Module] = {"stem": PlainBlock(3, 16, pool=False)}
    inputs = 16
    for number, outputs in enumerate([16] * 5 + [32] * 5 + [64] * 5, start=1):
        blocks[f"block{number}"] = BasicBlock(inputs, outputs)
        inputs = outputs
    return _pooled(blocks)


class PlainBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, pool: bool) -> None:
        conv, norm = _conv_norm(inputs, outputs)
        # Pooling first leaves the norm and the activation a quarter of the work.
        pooling = [HalvingMaxPool()] if pool else []
        super().__init__(conv, *pooling, norm, nn.ReLU(inplace=True))


def small() -> nn.Module:
    """Four convolutions that pool early, at a twentieth of ResNet-32's cost."""
    return _pooled(
        {
            "block1": PlainBlock(3, 16, pool=True),
            "block2": PlainBlock(16, 32, pool=True),
            "block3": PlainBlock(32, 64, pool=True),
            "block4": PlainBlock(64, 64, pool=False),
        }
    )


class Layer(nn.Sequential):
    """One block: a plain `Sequential` would be opened up into several."""


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def compact(width: int, size: Size) -> nn.Module:
    """Six convolutions that shrink the map early. The first strides an input down to about 32."""
    down, across = (max(1, round(side / 32)) for side in size)
    stem = nn.Conv2d(3, width, (down + 2, across + 2), (down, across), padding=1, bias=False)

    def layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
        return [*_conv_norm(inputs * width, outputs * width, kernel, stride), Gelu()]

    blocks: dict[str, nn.Module] = {
        "stem": Layer(stem, HalvingMaxPool(), nn.BatchNorm2d(width), Gelu()),
        "down1": Layer(*layer(1, 2, stride=2)),
        "residual1": Residual(*layer(2, 2)),
        "down2": Layer(*layer(2, 4, stride=2)),
        "residual2": Residual(*layer(4, 4)),
        "widen": Layer(*layer(4, 8, kernel=1)),
    }
    return _pooled(blocks)


class Mlp(nn.Sequential):
    """Its own type, so that the compiled path can tell that it describes this."""


def mlp(width: int, inputs: int, bins: int = 0) -> nn.Module:
    """For vectors and feature dicts: a layer, and a residual one."""
    first = BinnedLinear(inputs, width, bins) if bins else nn.Linear(inputs, width)
    blocks: dict[str, nn.Module] = {
        "input": Layer(first, nn.LayerNorm(width), nn.GELU()),
        "residual": Residual(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()),
    }
    return Mlp(OrderedDict(blocks))


BUILT_IN = {"resnet32": resnet32, "small": small}
