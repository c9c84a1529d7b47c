"""O-LoRA (Wang et al., 2023). docs/methods/adapters.md lists departures."""

from collections.abc import Collection, Sequence

import torch
from numpy.random import Generator

from streamcl.engine.components import Parts
from streamcl.engine.interfaces import Gradients
from streamcl.recipes.lora.adapter import Incremental, Site, Trial, sites_of
from streamcl.recipes.lora.recipes import KeepingSettings, adapter_recipe, adapting
from streamcl.recipes.recipe import ModelSpec


class Orthogonal(Incremental):
    """Penalises `penalty` × Σ|A_old·Aᵀ|, over the newest `kept` segments' A."""

    def __init__(self, sites: Sequence[Site], rng: Generator, kept: int, penalty: float) -> None:
        super().__init__(sites, rng)
        self.kept = kept
        self.penalty = penalty
        for site in sites:
            site.reserve("old_down", kept, *site.pair.down.weight.shape)

    @torch.no_grad()
    def steer(self, gradients: Gradients) -> None:
        for site in self.live(gradients):
            old = site.table("old_down").flatten(0, 1)
            overlaps = site.pair.down.weight @ old.T
            gradients[site.down_name].add_(overlaps.sign_() @ old, alpha=self.penalty)

    def flops(self, names: Collection[str]) -> int:
        return sum((4 * self.rank + 2) * s.table("old_down").numel() for s in self.live(names))

    @torch.no_grad()
    def renew(self, samples: int, rng: Generator, trial: Trial) -> None:
        for site in self.sites:
            site.table("old_down")[int(self.closed) % self.kept] = site.pair.down.weight
        super().renew(samples, rng, trial)


def o_lora(model: ModelSpec, settings: KeepingSettings) -> Parts:
    adapter = Orthogonal(sites_of(model), model.rng, int(settings.kept_segments), settings.penalty)
    return adapting(model, settings, adapter)


RECIPES = {"o-lora": adapter_recipe(o_lora, KeepingSettings())}
