"""The learner that a command's options describe."""

import torch

from streamcl.budget.spec import Budget, as_budget, overridden
from streamcl.experiment.config import RunConfig
from streamcl.learner.factory import create, recipe_for
from streamcl.learner.picking import TEXT_MODEL, kept_settings
from streamcl.learner.public import Learner
from streamcl.recipes.registry import RECIPES, methods
from streamcl.recipes.settings import AUTO


def learner_for(config: RunConfig, kind: str, device: str | torch.device) -> Learner:
    """`kind` is what it will be given: "images", "texts", "features" or "prompts"."""
    backbone = config.backbone or _usual_backbone(config, kind)
    usual = recipe_for(config.method, backbone, config.target)[1].budget
    return create(
        config.method,
        backbone=backbone,
        budget=budget_for(config, usual),
        image_size=config.image_size,
        freeze_depth=config.freeze_depth,
        seed=config.seed,
        device=device,
        settings=config.method_settings,
        max_tokens=config.max_tokens,
        max_features=config.max_features,
        target=config.target,
        horizon=None if config.defaults.reads_lists else config.horizon,
        text_fields=config.text_names or None,
    )


def _usual_backbone(config: RunConfig, kind: str) -> str | None:
    """None leaves it to the method, or to the first sample."""
    if config.defaults.reads_prompts or config.text_fields:
        return None
    picks = config.method in methods() and RECIPES[config.method].when_picked
    if kind == "texts" and not (
        picks and {*config.method_settings} <= kept_settings(config.method)
    ):
        return TEXT_MODEL.name
    return AUTO if kind == "features" else None


def budget_for(config: RunConfig, usual: Budget | None) -> Budget:
    overrides = config.flops_per_sample, config.updates_per_sample, config.memory
    return overridden(as_budget(usual if config.budget is None else config.budget), *overrides)
