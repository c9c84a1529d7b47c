"""The backbone that a learner's first sample picks, where the user named none."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from streamcl.budget.spec import Budget
from streamcl.core.errors import DownloadError, InvalidValueError
from streamcl.learner.config import LearnerConfig
from streamcl.networks.catalog import Backbone
from streamcl.recipes.default import PRETRAINED_DEFAULT
from streamcl.recipes.registry import RECIPES
from streamcl.samples.kind import InputKind

#: With any other setting, the user has asked for the network that `default` trains from scratch.
SHARED_SETTINGS = frozenset(("precision", "drift", "prior"))
#: A photograph has more pixels than the first, and no side shorter than the second.
SMALL_PIXELS, MIN_SIDE = 64 * 64, 28
#: The sides that a photograph is reduced to, as far as the budget pays.
PHOTO_SIDES = (224, 168, 112)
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


def kept_settings(method: str) -> set[str]:
    """Those that leave `default`, or a user's method on it, free to pick."""
    return {*vars(RECIPES[method].settings)} - {
        *vars(RECIPES["default"].settings)
    } | SHARED_SETTINGS


def may_pick(config: LearnerConfig) -> bool:
    """For `default`: whether any first sample could get a pretrained backbone."""
    side = config.image_size
    return not side or (
        side**2 > SMALL_PIXELS and IMAGE_MODEL.is_affordable(config.budget, _tokens(side))
    )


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
        kept = {name: getattr(config.settings, name) for name in kept_settings(config.recipe)}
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


def _from_scratch(config: LearnerConfig, model: Model, inputs: str) -> tuple[LearnerConfig, None]:
    log.warning(
        "streamcl learns %s from scratch, since a budget of %s cannot pay for %s.",
        *(inputs, config.budget, model.name),
    )
    return config, None


def _tokens(side: int) -> int:
    return (side // 14) ** 2 + 1
