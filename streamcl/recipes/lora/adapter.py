"""What every way of training adapters has, and the two plain ways."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.engine.interfaces import GradientTransform
from streamcl.networks.low_rank import AdaptedLinear, LowRank, NothingToAdaptError
from streamcl.recipes.recipe import ModelSpec

#: Runs the seed samples. For each site: its input, and the gradient of each sample's own loss at
#: its output. Both are samples × positions × width.
Trial = Callable[[], list[tuple[Tensor, Tensor]]]


@dataclass(frozen=True)
class Site:
    """An adapted layer that the backbone really runs."""

    #: Its name in the backbone.
    name: str
    layer: AdaptedLinear
    #: Its output positions for one sample; None where samples cannot be told apart in it.
    positions: int | None

    @property
    def pair(self) -> LowRank:
        return self.layer.adapter

    @property
    def down_name(self) -> str:
        return f"backbone.{self.name}.adapter.down.weight"

    @property
    def up_name(self) -> str:
        return f"backbone.{self.name}.adapter.up.weight"

    def reserve(self, name: str, *shape: int) -> None:
        """A table of zeros, which is then saved and counted with the network."""
        self.pair.register_buffer(name, self.layer.weight.new_zeros(shape))

    def table(self, name: str) -> Tensor:
        return self.pair.get_buffer(name)


def sites_of(model: ModelSpec) -> list[Site]:
    trained = (name for block in model.trace.blocks for name in block.parameters)
    layers = dict(model.backbone.named_modules())
    return [
        Site(name, layer, model.trace.probeable.get(f"{name}.adapter.down"))
        for name in dict.fromkeys(weight.rpartition(".adapter.")[0] for weight in trained)
        if isinstance(layer := layers[name], AdaptedLinear)
    ]


class Adapter(GradientTransform):
    """On its own, SeqLoRA: one pair for each layer, trained through every segment."""

    item = "adapters"
    #: Whether a boundary merges the pairs and starts new ones.
    restarts: ClassVar[bool] = False
    #: How many of a new segment's samples `renew` tries out.
    seed_samples = 0

    def __init__(self, sites: Sequence[Site], rng: Generator) -> None:
        if not sites:
            raise NothingToAdaptError(
                "the backbone never calls the layers that the setting layers matches, though it "
                "may read their weights; choose others"
            )
        #: In the order of the blocks, so the live ones are always the last.
        self.sites = list(sites)
        self.rank = sites[0].pair.down.out_features
        for site in sites:
            site.pair.restart(rng)

    def live(self, names: Collection[str]) -> list[Site]:
        """The sites that are not frozen in this update."""
        return [site for site in self.sites if site.down_name in names]

    def renew(self, samples: int, rng: Generator, trial: Trial) -> None:
        """Close a segment of `samples` samples, and open the next."""

    def renewal_flops(self) -> int:
        """The cost of the next `renew`, without its trial."""
        return 0


class Incremental(Adapter):
    """IncLoRA: a new pair for each segment. The old one is merged, so a step never grows."""

    arrays: ClassVar[tuple[str, ...]] = ("closed",)
    restarts = True

    def __init__(self, sites: Sequence[Site], rng: Generator) -> None:
        super().__init__(sites, rng)
        self.closed = np.zeros((), np.int64)
        for site in sites:
            site.reserve("merged", *site.layer.weight.shape)

    @torch.no_grad()
    def renew(self, samples: int, rng: Generator, trial: Trial) -> None:
        for site in self.sites:
            update = torch.mm(*site.pair.factors())
            site.layer.weight += update
            site.pair.merged += update
            site.pair.restart(rng)
        self.closed += 1

    def renewal_flops(self) -> int:
        return sum((2 * self.rank + 2) * site.layer.weight.numel() for site in self.sites)
