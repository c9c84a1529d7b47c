"""Making a learner: new, or from a checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from streamcl.backbones.catalog import is_pretrained, make_backbone
from streamcl.blueprint import MAX_INPUT_SIDE, UNCHOSEN, Blueprint
from streamcl.budget.ledger import Ledger
from streamcl.budget.spec import BudgetLike, as_budget
from streamcl.checkpoint import read_checkpoint
from streamcl.core.errors import CheckpointError, check_choice, check_integer
from streamcl.core.features import MAX_FEATURES
from streamcl.core.images import Shape
from streamcl.core.part import State
from streamcl.core.runtime import pick_device
from streamcl.engine.columns import LEAST_COLUMNS
from streamcl.engine.state import Demand, LearnerState
from streamcl.learner import Learner, become
from streamcl.planning import AUTO
from streamcl.recipes import PRETRAINED_DEFAULT, RECIPES, methods


@torch.inference_mode(False)
def create(
    method: str = "default",
    *,
    backbone: str | nn.Module | None = None,
    budget: BudgetLike = None,
    image_size: int | None = None,
    freeze_depth: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    settings: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    max_features: int | None = None,
) -> Learner:
    """Make a learner.

    Args:
        method: one of `methods()`.
        backbone: "auto", "compact:WIDTH", "small", "resnet32", "timm:NAME", "hf:NAME", for
            vectors and dicts "mlp:WIDTH" or "linear", or a module that gives features, which is
            copied. The default is the method's own.
        budget: a `Budget`, a preset's name or a TOML file's path. The default is the method's.
        image_size: the side of the network's input. Without it, the first image sets the size.
        freeze_depth: freeze this many blocks in every update, whatever the method would choose.
        seed: fixes every random choice. Global generators are neither read nor changed.
        device: "auto" (CUDA where there is one), "cpu", "cuda" or "cuda:N".
        settings: changes to the method's settings, such as `{"augment": "none"}`.
        max_tokens: for a text backbone, where longer texts are cut. The default is 128.
        max_features: for feature dicts, the network's inputs. Keys beyond them share inputs.
            Without it, the first dict sets the number.
    """
    recipe = recipe_name(method, backbone)
    source = RECIPES[recipe].backbone if backbone is None else backbone
    if image_size is not None:
        image_size = check_integer("image_size", image_size, 1, MAX_INPUT_SIDE)
    if freeze_depth is not None:
        freeze_depth = check_integer("freeze_depth", freeze_depth, 0)
    if max_features is not None:
        max_features = check_integer("max_features", max_features, LEAST_COLUMNS, MAX_FEATURES)
    blueprint = Blueprint(
        recipe=recipe,
        backbone=source if isinstance(source, str) else None,
        budget=RECIPES[recipe].budget if budget is None else as_budget(budget),
        image_size=image_size,
        freeze_depth=freeze_depth,
        seed=check_integer("seed", seed, 0, 2**63 - 1),
        settings=RECIPES[recipe].settings.updated({} if settings is None else settings),
        max_features=max_features,
    )
    # A budget in updates would mean thirty times the FLOPs, and slda's own settings ask for it.
    if recipe != method and blueprint.budget.flops_per_sample:
        blueprint = replace(blueprint, may_adapt=set(settings or ()) <= {"precision"})
    target = pick_device(device)
    size = (image_size, image_size) if image_size else None
    made = UNCHOSEN
    if source != AUTO:
        made = make_backbone(source, size, blueprint.seed, max_tokens=max_tokens)
    if made.reader:
        if size:
            raise ValueError(f"{source} takes text, so give max_tokens and not image_size")
        size = made.native_size
    elif max_tokens is not None:
        raise ValueError("max_tokens is for text backbones, and this one takes none")
    takes_features = made.takes_features or max_features is not None
    if takes_features and (size or not blueprint.may_take_features(made)):
        raise ValueError(
            "a learner of vectors or dicts has no image_size, and its backbone is auto, mlp:WIDTH, "
            "linear or your own module"
        )

    if (likely_size := size or made.native_size) and not takes_features:
        fitted, sized = blueprint.fitted(made, likely_size)
        state = fitted.build(sized, likely_size, target)
        _refuse_if_no_image_fits(state)
        if size:
            return Learner(fitted, sized, target, state)
    else:
        blueprint.trainable(made)  # It refuses a backbone with no layer to adapt.
        Ledger(blueprint.budget).require(made.nbytes_by_item(), "the backbone's weights alone")
    return Learner(blueprint, made, target, None)


def recipe_name(method: str, backbone: object) -> str:
    check_choice("method", method, methods())
    return PRETRAINED_DEFAULT if method == "default" and is_pretrained(backbone) else method


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    backbone: nn.Module | None = None,
) -> Learner:
    """Load a checkpoint. No code is stored, so your own `backbone` must be passed again."""
    return restore(read_checkpoint(path)["learner"], device, backbone)


@torch.inference_mode(False)
def restore(saved: State, device: str | torch.device, module: nn.Module | None = None) -> Learner:
    if (recipe := saved["blueprint"]["recipe"]) not in methods():
        raise CheckpointError(f"this learner's method is {recipe!r}; load its plugin first")
    blueprint = Blueprint.from_data(saved["blueprint"])
    source = blueprint.backbone or module
    if source is None:
        raise CheckpointError("this learner was made with your own module; pass it as backbone=")
    if module is not None and module != source:
        raise CheckpointError(f"this learner's backbone is {source!r}; leave out backbone=")
    target = pick_device(device)
    size = tuple(saved["input_size"]) if "state" in saved else None
    made = UNCHOSEN
    if source != AUTO:
        description, tokens = saved.get("description"), blueprint.max_tokens
        made = make_backbone(source, size, blueprint.seed, False, description, tokens)
    state = blueprint.build(made, size, target) if size else None
    try:
        if state:
            state.load_state_dict(saved["state"])
        else:
            made.module.load_state_dict(saved["backbone"])
    except (KeyError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"the backbone is not the one that was saved: {error}") from error
    return Learner(blueprint, made, target, state)


def restore_into(learner: Learner, saved: State) -> list[str]:
    """Make `learner` the saved one. Returns those of its arguments that the saved one lacks."""
    given, module = learner._blueprint, learner._backbone.module
    kept = Blueprint.from_data(saved["blueprint"])
    own = module if given.backbone is None and kept.backbone is None else None
    become(learner, restore(saved, learner._device, own))
    same = {
        "method": given.recipe == kept.recipe or given.may_adapt,
        "backbone": given.backbone in (AUTO, kept.backbone),
        "budget": given.budget == kept.budget,
        "image_size": given.image_size == kept.image_size,
        "seed": given.seed == kept.seed,
    }
    if given.recipe == kept.recipe:
        usual, theirs = vars(RECIPES[given.recipe].settings), vars(kept.settings)
        same |= {n: value in (usual[n], theirs[n]) for n, value in vars(given.settings).items()}
    return [name for name in same if not same[name]]


def _refuse_if_no_image_fits(state: LearnerState) -> None:
    """Images smaller than the input take fewer bytes, so the first one gets the last word."""
    shape = state.network.input_shape
    smallest = Shape(1, 1, 1) if state.network.fixed_shapes else shape
    if not state.ledger.fits(state.least_nbytes(Demand(1, 0, smallest))):
        state.check_room(Demand(1, 0, shape))
