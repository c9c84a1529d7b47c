"""Giving a value to every `auto` choice, once the input's size is known."""

from dataclasses import replace

import torch

from streamcl.learner.adapting import planned
from streamcl.learner.choice import for_kind
from streamcl.learner.config import LearnerConfig
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import LINEAR, Backbone, make_backbone
from streamcl.recipes.planning import (
    Plan,
    choose_bins,
    choose_mlp,
    choose_network,
    mlp_width,
    resolved,
)
from streamcl.recipes.settings import AUTO, Settings, StepSettings


def resolve(
    config: LearnerConfig, backbone: Backbone, size: Size, device: torch.device
) -> tuple[LearnerConfig, Backbone]:
    backbone = backbone.for_size(size)
    config = for_kind(config, config.input_kind(backbone))
    if config.backbone == AUTO:
        config = replace(config, backbone=(name := _choose_network(config, size)))
        backbone = make_backbone(name, size, config.seed)
    if config.bins:
        width = mlp_width(config.backbone)
        config = replace(
            config, bins=width and choose_bins(config.budget, width, size[0], config.bins)
        )
        backbone = config.make_backbone(config.backbone, size) if width else backbone
    config = config.with_token_limit(backbone)

    def trainable(settings: Settings) -> Backbone:
        return replace(config, settings=settings).trainable(backbone)

    plan = Plan(
        config.budget,
        size,
        config.input_kind(backbone),
        config.target_kind,
        device,
        is_named=config.backbone is not None,
        module=lambda settings: trainable(settings).module,
        trace=lambda settings: replace(config, settings=settings).trace(trainable(settings), size),
    )
    settings = resolved(config.settings, plan)
    if own := config.method.resolve:
        settings = own(settings, plan)
    config = replace(config, settings=settings)
    adapting = planned(config, backbone, size) if config.method.keeps_inputs else None
    return replace(config, adapting=adapting), backbone


def _choose_network(config: LearnerConfig, size: Size) -> str:
    if not config.features:
        return choose_network(config.budget, size)
    steps = isinstance(config.settings, StepSettings)
    return choose_mlp(config.budget, size[0]) if steps else LINEAR
