"""ER-ACE (Caccia et al., 2022): arrivals compete only with each other's classes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.engine.components import Parts
from streamcl.engine.interfaces import Objective
from streamcl.memory.episodic import Batch
from streamcl.memory.store import Store
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.replay import er
from streamcl.recipes.settings import ReplaySettings


class Asymmetric(Objective):
    def loss(self, logits: Tensor, active: Tensor, batch: Batch, store: Store) -> Tensor:
        split, targets = batch.stream_rows, batch.targets
        absent = torch.ones_like(active).index_fill_(0, targets[:split], False)
        arrivals = cross_entropy(logits[:split].masked_fill(absent, -torch.inf), targets[:split])
        return arrivals + cross_entropy(logits[split:], targets[split:])


def er_ace(model: ModelSpec, settings: ReplaySettings) -> Parts:
    return replace(er(model, settings), objective=Asymmetric())


RECIPES = {"er-ace": Recipe(er_ace, ReplaySettings(admission="reservoir"))}
