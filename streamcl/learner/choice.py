"""What `default` stands for. It is settled in steps, as more is known.

`recipe_for` and `left_open` go by the arguments, `picked` by the first sample, and
`adapting_if_it_pays` by the backbone's price.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamcl.budget.spec import Budget
from streamcl.core.errors import DownloadError, InvalidValueError, check_choice
from streamcl.learner.config import LearnerConfig
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone, is_pretrained
from streamcl.networks.low_rank import NothingToAdaptError
from streamcl.recipes.default import ADAPTER_CHANGES
from streamcl.recipes.generation import for_generation
from streamcl.recipes.planning import pays_for_adapters
from streamcl.recipes.recipe import Recipe
from streamcl.recipes.registry import RECIPES, methods
from streamcl.recipes.settings import AUTO
from streamcl.samples.kind import InputKind
from streamcl.samples.registry import TARGET_KINDS

#: On a pretrained backbone: on a short budget, and on one that pays for updates.
PRETRAINED_DEFAULT, ADAPTER_DEFAULT = "kernel", "tree-sar"
#: Adapters were measured to pay on images that are much smaller than a backbone was trained on.
MAX_ADAPTED_SIDE = 128
#: Only the kernel head on texts has it.
TEXT_SETTING = "label_names"
#: With any other setting, the user has asked for the network that `default` trains from scratch.
SHARED_SETTINGS = frozenset(("precision", "drift", "prior"))
#: A photograph has more pixels than the first, and no side shorter than the second.
SMALL_PIXELS, MIN_SIDE = 64 * 64, 28
#: The sides that a photograph is reduced to, as far as the budget pays.
PHOTO_SIDES = (224, 168, 112)
#: In a server, a first image with a longer side than this gets the first of those.
MAX_SERVED_SIDE = 256
#: A text is expected to have this many tokens.
USUAL_TOKENS = 32

log = logging.getLogger("streamcl")


@dataclass
class Model:
    """What must be known of it before it is downloaded."""

    name: str
    layers: int
    width: int
    megabytes: int

    def is_affordable(self, budget: Budget, tokens: int) -> bool:
        """The margins are for the head, and for a memory of a thousand samples."""
        flops = 1.1 * self.layers * tokens * self.width * (24 * self.width + 4 * tokens)
        has_room = not isinstance(budget.memory, int) or budget.memory >= (self.megabytes + 8) * 1e6
        return has_room and flops <= (budget.flops_per_sample or flops)


TEXT_MODEL = Model("hf:sentence-transformers/all-MiniLM-L6-v2", 6, 384, 91)
IMAGE_MODEL = Model("hf:facebook/dinov2-small", 12, 384, 88)


def recipe_for(
    method: str,
    backbone: object,
    target: str,
    settings: object = None,
    text_fields: Collection[str] = (),
    max_tokens: int | None = None,
) -> tuple[str, Recipe]:
    """What a method stands for, with the defaults that it then takes."""
    check_choice("method", method, methods())
    check_choice("target", target, TARGET_KINDS)
    names_the_head = isinstance(settings, Mapping) and TEXT_SETTING in settings
    is_of_texts = backbone is None and (text_fields or max_tokens is not None or names_the_head)
    if TARGET_KINDS[target].generative:
        name, recipe = for_generation(method)
    else:
        is_frozen = method == "default" and (is_of_texts or is_pretrained(backbone))
        recipe = RECIPES[name := PRETRAINED_DEFAULT if is_frozen else method]
    if text_fields and name != PRETRAINED_DEFAULT:
        raise InvalidValueError(
            f"text_fields needs the method default or {PRETRAINED_DEFAULT}, a backbone of texts or "
            "none, and a target other than text"
        )
    return name, recipe


def left_open(
    config: LearnerConfig,
    method: str,
    has_backbone: bool,
    given: Collection[str],
    settings: Mapping[str, Any],
) -> LearnerConfig:
    """With the later steps that may still change it. `given` names what the user chose."""
    if config.recipe == PRETRAINED_DEFAULT:
        # A budget in updates would mean thirty times the FLOPs.
        is_free = method != config.recipe and {*settings} <= SHARED_SETTINGS
        may_adapt = bool(is_free and config.budget.flops_per_sample)
        return replace(config, may_adapt=may_adapt, picks=config.backbone == AUTO)
    side = config.image_size
    fits = not side or (
        side**2 > SMALL_PIXELS and IMAGE_MODEL.is_affordable(config.budget, _tokens(side))
    )
    return replace(config, picks=fits and not has_backbone and _may_pick(config.recipe, given))


def backbone_for(kind: str, method: str, settings: Collection[str]) -> str | None:
    """For a command, which knows its kind of data. None leaves it to the first sample."""
    if kind == "texts" and not (method in methods() and _may_pick(method, settings)):
        return TEXT_MODEL.name
    return AUTO if kind == "features" else None


def served_side(x: object) -> int | None:
    """The image size of a server that was given none, by its first input."""
    is_large = isinstance(x, np.ndarray) and x.ndim == 3 and max(x.shape) > MAX_SERVED_SIDE
    return PHOTO_SIDES[0] if is_large else None


def picked(
    config: LearnerConfig, kind: type[InputKind], first: np.ndarray
) -> tuple[LearnerConfig, Backbone | None]:
    """With no backbone, it trains from scratch."""
    config, insists = replace(config, picks=False), config.recipe == PRETRAINED_DEFAULT
    if kind.name == "texts":
        if insists or TEXT_MODEL.is_affordable(config.budget, USUAL_TOKENS):
            return pretrained(config, TEXT_MODEL, "texts")
        return _from_scratch(config, TEXT_MODEL, "texts")
    if kind.name != "images":
        return config, None
    height, width = (min(side, config.image_size or side) for side in first.shape[:2])
    if not insists and (height * width <= SMALL_PIXELS or min(height, width) < MIN_SIDE):
        return config, None
    for side in (sides := [config.image_size] if config.image_size else PHOTO_SIDES):
        if IMAGE_MODEL.is_affordable(config.budget, _tokens(side)) or (
            insists and side == sides[-1]
        ):
            return pretrained(replace(config, image_size=side), IMAGE_MODEL, "images")
    return _from_scratch(config, IMAGE_MODEL, "images")


def pretrained(config: LearnerConfig, model: Model, inputs: str) -> tuple[LearnerConfig, Backbone]:
    if recipe := config.method.when_picked:
        kept = {name: getattr(config.settings, name) for name in _kept_settings(config.recipe)}
        config = replace(config, recipe=recipe, settings=RECIPES[recipe].settings.updated(kept))
    config = replace(config, backbone=model.name, picks=False)
    log.warning(
        "streamcl learns %s on %s, a download of %d MB unless it is in Hugging Face's cache.",
        *(inputs, model.name, model.megabytes),
    )
    try:
        return config, config.make_backbone(model.name, None)
    except InvalidValueError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        cause = str(error.__cause__).strip().partition("\n")[0]
        scratch = "without text_fields" if config.text_fields else 'with backbone="auto"'
        raise DownloadError(
            f"cannot download {model.name}: {cause} Connect to the network, or copy the model to a "
            f'folder and give backbone="hf:FOLDER", or train from scratch {scratch}'
        ) from error


def adapting_if_it_pays(config: LearnerConfig, backbone: Backbone, size: Size) -> LearnerConfig:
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


def _may_pick(method: str, given: Collection[str]) -> bool:
    return bool(RECIPES[method].when_picked) and {*given} <= _kept_settings(method)


def _kept_settings(method: str) -> set[str]:
    """Those that leave `default`, or a user's method on it, free to pick."""
    own = vars(RECIPES[method].settings).keys() - vars(RECIPES["default"].settings).keys()
    return {*own, *SHARED_SETTINGS}


def _from_scratch(config: LearnerConfig, model: Model, inputs: str) -> tuple[LearnerConfig, None]:
    log.warning(
        "streamcl learns %s from scratch, since a budget of %s cannot pay for %s.",
        *(inputs, config.budget, model.name),
    )
    return config, None


def _tokens(side: int) -> int:
    return (side // 14) ** 2 + 1
