"""Giving a value to every `auto` choice, once the input's size is known."""

from dataclasses import replace

import torch

from streamcl.learner.blueprint import Blueprint
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import LINEAR, Backbone, make_backbone
from streamcl.networks.low_rank import NothingToAdaptError
from streamcl.recipes.default import ADAPTER_DEFAULT, WATCHFUL
from streamcl.recipes.planning import Plan, choose_mlp, choose_network, pays_for_adapters, resolved
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import AUTO, Settings, StepSettings

#: With any other setting, the default on a pretrained backbone stays a closed-form head.
SHARED_WITH_ADAPTERS = frozenset(("precision", "drift"))


def resolve(
    blueprint: Blueprint, backbone: Backbone, size: Size, device: torch.device
) -> tuple[Blueprint, Backbone]:
    backbone = backbone.for_size(size)
    if blueprint.may_adapt:
        blueprint = _best_for_pretrained(blueprint, backbone, size)
    if blueprint.backbone == AUTO:
        blueprint = replace(blueprint, backbone=(name := _choose_network(blueprint, size)))
        backbone = make_backbone(name, size, blueprint.seed)
    blueprint = blueprint.with_token_limit(backbone)

    def trainable(settings: Settings) -> Backbone:
        return replace(blueprint, settings=settings).trainable(backbone)

    plan = Plan(
        blueprint.budget,
        size,
        blueprint.input_kind(backbone),
        blueprint.target_kind,
        device,
        is_named=blueprint.backbone is not None,
        module=lambda settings: trainable(settings).module,
        trace=lambda settings: replace(blueprint, settings=settings).trace(
            trainable(settings), size
        ),
    )
    settings = resolved(blueprint.settings, plan)
    if own := blueprint.method.resolve:
        settings = own(settings, plan)
    return replace(blueprint, settings=settings), backbone


def _choose_network(blueprint: Blueprint, size: Size) -> str:
    if not blueprint.features:
        return choose_network(blueprint.budget, size)
    steps = isinstance(blueprint.settings, StepSettings)
    return choose_mlp(blueprint.budget, size[0]) if steps else LINEAR


def _best_for_pretrained(blueprint: Blueprint, backbone: Backbone, size: Size) -> Blueprint:
    closed_form = replace(blueprint, may_adapt=False)
    kept = {name: getattr(blueprint.settings, name) for name in SHARED_WITH_ADAPTERS}
    settings = RECIPES[ADAPTER_DEFAULT].settings.updated(WATCHFUL | kept)
    adapting = replace(closed_form, recipe=ADAPTER_DEFAULT, settings=settings)
    try:
        trained = adapting.trainable(backbone)
        trace = adapting.trace(trained, size)
    except NothingToAdaptError:
        return closed_form
    pays = trace.blocks and pays_for_adapters(blueprint.budget, trace, trained.module)
    return adapting if pays else closed_form
