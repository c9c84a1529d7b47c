"""Giving a value to every `auto` choice, once the input's size is known."""

from dataclasses import replace

import torch

from streamcl.learner.config import LearnerConfig
from streamcl.learner.picking import SHARED_SETTINGS, log
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import LINEAR, Backbone, make_backbone
from streamcl.networks.low_rank import NothingToAdaptError
from streamcl.recipes.default import ADAPTER_CHANGES, ADAPTER_DEFAULT
from streamcl.recipes.planning import Plan, choose_mlp, choose_network, pays_for_adapters, resolved
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import AUTO, Settings, StepSettings

#: Adapters were measured to pay on images that are much smaller than a backbone was trained on.
MAX_ADAPTED_SIDE = 128


def resolve(
    config: LearnerConfig, backbone: Backbone, size: Size, device: torch.device
) -> tuple[LearnerConfig, Backbone]:
    backbone = backbone.for_size(size)
    if config.may_adapt:
        config = _best_for_pretrained(config, backbone, size)
    if config.backbone == AUTO:
        config = replace(config, backbone=(name := _choose_network(config, size)))
        backbone = make_backbone(name, size, config.seed)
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
    return replace(config, settings=settings), backbone


def _choose_network(config: LearnerConfig, size: Size) -> str:
    if not config.features:
        return choose_network(config.budget, size)
    steps = isinstance(config.settings, StepSettings)
    return choose_mlp(config.budget, size[0]) if steps else LINEAR


def _best_for_pretrained(config: LearnerConfig, backbone: Backbone, size: Size) -> LearnerConfig:
    closed_form = replace(config, may_adapt=False)
    if not config.input_kind(backbone).augments or max(size) > MAX_ADAPTED_SIDE:
        return closed_form
    kept = {name: getattr(config.settings, name) for name in SHARED_SETTINGS}
    settings = RECIPES[ADAPTER_DEFAULT].settings.updated(ADAPTER_CHANGES | kept)
    adapting = replace(closed_form, recipe=ADAPTER_DEFAULT, settings=settings)
    try:
        trained = adapting.trainable(backbone)
        trace = adapting.trace(trained, size)
    except NothingToAdaptError:
        log.warning("streamcl keeps this backbone frozen, since it has no attention to adapt.")
        return closed_form
    pays = trace.blocks and pays_for_adapters(config.budget, trace, trained.module)
    return adapting if pays else closed_form
