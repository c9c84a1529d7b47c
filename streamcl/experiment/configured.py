"""The learner that a command's options describe."""

from dataclasses import replace

import torch

from streamcl.budget.spec import Budget, as_budget, overridden
from streamcl.experiment.config import RunConfig
from streamcl.learner.choice import backbone_for, recipe_for
from streamcl.learner.factory import create
from streamcl.learner.public import Learner, session_of
from streamcl.recipes.catalog import ADAPTIVE


def learner_for(
    config: RunConfig, kind: str, device: str | torch.device, small_from_scratch: bool = True
) -> Learner:
    """`kind` is what it will be given: "images", "texts", "features" or "prompts"."""
    backbone = config.backbone
    if not (backbone or config.defaults.reads_prompts or config.text_fields):
        backbone = backbone_for(kind, config.method, config.method_settings)
    usual = recipe_for(config.method, backbone, config.target)[1].budget
    learner = create(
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
    state = (session := session_of(learner)).state
    method_picks = state.config.recipe in ("default", ADAPTIVE)
    chosen = replace(state.config, small_from_scratch=small_from_scratch and method_picks)
    session.state = replace(state, config=chosen)
    return learner


def budget_for(config: RunConfig, usual: Budget | None) -> Budget:
    overrides = config.flops_per_sample, config.updates_per_sample, config.memory
    return overridden(as_budget(usual if config.budget is None else config.budget), *overrides)
