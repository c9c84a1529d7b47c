"""A method of your own: replay rare classes more, with a focal loss."""

import torch

import streamcl
from streamcl.parts import Objective, Retriever


class RareFirst(Retriever):
    flops_per_slot = 4

    def __init__(self, power):
        self.power = power

    def log_weights(self, pool, store):
        return -self.power * pool.class_sizes[pool.labels].log() - pool.uses.log1p()


class Focal(Objective):
    def loss(self, logits, active, batch, store):
        losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


streamcl.register(
    "rare-first",
    base="default",
    retriever=lambda setup: RareFirst(setup.settings.power),
    objective=lambda setup: Focal(),
    settings={"power": 1.0},
)
