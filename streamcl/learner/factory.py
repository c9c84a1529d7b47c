"""Making a learner: new, or from a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from streamcl.budget.ledger import Ledger
from streamcl.budget.spec import Budget, BudgetLike, as_budget
from streamcl.core.devices import CPU, asked_for
from streamcl.core.errors import CheckpointError, check_integer
from streamcl.core.host import default_torch_modes
from streamcl.core.shape import Shape
from streamcl.core.state import State
from streamcl.engine.byte_budget import Footprint
from streamcl.engine.loop import Engine
from streamcl.learner.choice import TEXT_MODEL, left_open, pretrained, recipe_for
from streamcl.learner.config import LearnerConfig
from streamcl.learner.public import Learner
from streamcl.learner.session import Session
from streamcl.learner.shared_files import read_whole
from streamcl.learner.state import LearnerState, refuse_unused, restore
from streamcl.recipes.catalog import ADAPTIVE
from streamcl.recipes.settings import AUTO, Settings
from streamcl.samples.columns import MIN_COLUMNS
from streamcl.samples.images import MAX_INPUT_SIDE
from streamcl.samples.records import as_text_fields
from streamcl.samples.values import MAX_FEATURES


@default_torch_modes()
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
    target: str = "class",
    horizon: int | None = None,
    text_fields: Sequence[str] | None = None,
) -> Learner:
    """Make a learner.

    Args:
        method: one of `methods()`.
        backbone: "auto", "compact:WIDTH", "small", "resnet32", "timm:NAME", "hf:NAME", for
            vectors and dicts "mlp:WIDTH" or "linear", or a module that gives features, which is
            copied. Without one, `default` takes a pretrained model for a text or an image,
            and otherwise "auto", which trains from scratch. Other methods have their own.
        budget: a `Budget`, a preset's name or a TOML file's path. The default is the method's.
        image_size: the side of the network's input. Without it, `default` takes a pretrained
            backbone's own, and otherwise the first image sets the size.
        freeze_depth: freeze this many blocks in every update, whatever the method would choose.
        seed: fixes every random choice. Global generators are neither read nor changed.
        device: "auto", "cpu", "cuda", "cuda:N", or another accelerator that torch has
            registered. "auto" takes a CUDA GPU, except for the built-in networks for features.
        settings: changes to the method's settings, such as `{"augment": "none"}`. One that
            nothing would read is refused.
        max_tokens: for a text backbone, where longer texts are cut. The default is 2,048 for the
            kernel head, and otherwise 128.
        max_features: for feature dicts, the network's inputs. Without it, the dicts set the
            number. `default` learns the keys beyond them too, and other methods hash them.
        target: "class"; "labels", for a list of them; "number"; or "text", for a language model
            that writes its answers.
        horizon: how far ahead of its labels it is asked. With 1, each question is about the
            stream's next sample; with 50, 49 more are asked about before a label comes. It then
            also reads the recent past. With None, a question may be about any time.
        text_fields: the keys of a dict whose texts go through the text backbone. They are learned
            beside its other fields.
    """
    fields = () if text_fields is None else as_text_fields(text_fields)
    recipe, usual = recipe_for(method, backbone, target, settings, fields, max_tokens)
    source = usual.backbone if backbone is None else backbone
    if image_size is not None:
        image_size = check_integer("image_size", image_size, 1, MAX_INPUT_SIDE)
    if freeze_depth is not None:
        freeze_depth = check_integer("freeze_depth", freeze_depth, 0)
    if max_features is not None:
        max_features = check_integer("max_features", max_features, MIN_COLUMNS, MAX_FEATURES)
    config = LearnerConfig(
        recipe=recipe,
        backbone=source if isinstance(source, str) else None,
        budget=usual.budget if budget is None else as_budget(budget),
        image_size=image_size,
        freeze_depth=freeze_depth,
        seed=check_integer("seed", seed, 0, 2**63 - 1),
        settings=usual.settings.updated({} if settings is None else settings),
        max_tokens=max_tokens,
        max_features=max_features,
        target=target,
        text_fields=fields,
    )
    if horizon is not None:
        config = config.with_horizon(horizon)
    arguments = {"freeze_depth": freeze_depth, "max_features": max_features}
    given = [name for name, value in arguments.items() if value is not None]
    given += _asked_for(settings or {}, usual.settings)
    config = left_open(config, backbone is not None, given)
    return Learner(Session(_begin(config, source, asked_for(device), tuple(given))))


def _asked_for(changes: Mapping[str, Any], usual: Settings) -> list[str]:
    """Another learner's whole `settings` may be given. Its defaults then ask for nothing."""
    defaults = vars(usual) if changes.keys() == vars(usual).keys() else {}
    return [name for name, value in changes.items() if defaults.get(name) != value]


def _begin(
    config: LearnerConfig, source: object, device: torch.device | None, given: tuple[str, ...]
) -> LearnerState:
    """Built as far as it can be with no sample, so that it refuses all that it can."""
    refuse_unused(config, given)  # before any download
    side = config.image_size
    if config.picks and (config.text_fields or config.max_tokens is not None):
        config, backbone = pretrained(config, TEXT_MODEL, "texts")
    else:
        backbone = config.make_backbone(source, (side, side) if side else None)
    size, unbuilt = config.input_size(backbone), LearnerState(config, backbone, device, given=given)
    refuse_unused(config, given, unbuilt.kinds, backbone)
    is_open = (
        config.max_features or config.text_fields or (config.picks and not config.method.sparse)
    )
    # With no choice made, a trial network for images could refuse nothing.
    is_usual = config.picks or (config.recipe == "default" and config.backbone == AUTO and not size)
    is_open = is_open or (is_usual and not given and config.budget == Budget())
    if is_open or not (likely_size := size or backbone.native_size):
        config.trainable(backbone)  # It refuses a backbone with no layer to adapt.
        Ledger(config.budget).require(backbone.nbytes_by_item(), "the backbone's weights alone")
        return unbuilt
    # A table may yet come, which should not have cost the process a CUDA context.
    is_trial = config.backbone == AUTO and not size
    state = replace(unbuilt, named_device=CPU if is_trial else device).with_engine(likely_size)
    assert state.engine
    _refuse_if_no_image_fits(state.engine)
    if config.picks or not size:
        return unbuilt
    refuse_unused(state.config, given, state.kinds, state.backbone)
    return state


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    backbone: nn.Module | None = None,
) -> Learner:
    """Load a checkpoint. No code is stored, so your own `backbone` must be passed again."""
    if "learner" not in (saved := read_whole(path)):
        raise CheckpointError(f"{path} holds a rival's run, and no learner")
    return Learner(Session(restore(saved["learner"], asked_for(device), backbone)))


@default_torch_modes()
def for_a_pool(state: LearnerState) -> LearnerState:
    """Of a learner with no sample yet. A merged adapter would take half an encoder's bytes."""
    state = replace(state, config=replace(state.config, may_merge=False))
    if state.engine and state.config.adapting:
        return state.with_engine(state.engine.inputs.shape[:2])
    return state


def restore_into(session: Session, saved: State) -> list[str]:
    """Take the saved learner. Returns the present one's arguments that the saved one lacks."""
    given, module, names = (
        session.state.config,
        session.state.backbone.module,
        session.state.given,
    )
    kept = LearnerConfig.from_data(saved["config"])
    own = module if given.backbone is None and kept.backbone is None else None
    session.state = restore(saved, session.state.named_device, own)
    if given.horizon and kept.takes_a_horizon:
        session.set_horizon(given.horizon)
    is_open = given.picks or given.recipe == ADAPTIVE
    same = {
        "method": given.recipe in (kept.recipe, ADAPTIVE) or given.picks,
        "backbone": given.backbone in (AUTO, kept.backbone) or (given.switches and kept.switches),
        "budget": given.budget == kept.budget,
        "image_size": given.image_size == kept.image_size or (is_open and not given.image_size),
        "text_fields": given.text_fields == kept.text_fields,
        "seed": given.seed == kept.seed,
        "target": given.target == kept.target,
    }
    if given.recipe == kept.recipe:
        ours, theirs = vars(given.settings), vars(kept.settings)
        same |= {name: ours[name] in (AUTO, theirs[name]) for name in names if name in ours}
    return [name for name in same if not same[name]]


def _refuse_if_no_image_fits(engine: Engine) -> None:
    """Images smaller than the input take fewer bytes, so the first one gets the last word."""
    shape, byte_budget = engine.inputs.shape, engine.byte_budget
    smallest = Shape(1, 1, 1) if engine.inputs.fixed_shapes else shape
    if not engine.ledger.fits(byte_budget.min_nbytes(Footprint(1, 0, smallest))):
        byte_budget.check_room(Footprint(1, 0, shape))
