"""What `default` stands for. It is settled in steps, as more is known.

`recipe_for` and `left_open` go by the arguments, `picked` by the first sample, and
`text_model_for` by the texts that follow.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamcl.budget.spec import DEFAULT_UPDATES_PER_SAMPLE, Budget
from streamcl.core.errors import DownloadError, InvalidValueError, check_choice
from streamcl.learner.config import LearnerConfig
from streamcl.networks.catalog import Backbone, is_pretrained
from streamcl.networks.languages import is_foreign
from streamcl.recipes.catalog import ADAPTIVE
from streamcl.recipes.generation import for_generation
from streamcl.recipes.recipe import Recipe
from streamcl.recipes.registry import RECIPES, methods
from streamcl.recipes.settings import AUTO
from streamcl.samples.features import is_embedding
from streamcl.samples.kind import InputKind, KeptKind
from streamcl.samples.registry import TARGET_KINDS

KERNEL = "kernel"
#: The recipes in which the kernel head answers. They take a pretrained backbone wherever they can.
WITH_THE_HEAD = ADAPTIVE, KERNEL
#: These ask for that head, since the network that `default` trains from scratch lacks them.
HEAD_SETTINGS = vars(RECIPES[ADAPTIVE].settings).keys() - vars(RECIPES["default"].settings).keys()
#: With any other setting, the user has asked for the network that `default` trains from scratch.
SHARED_SETTINGS = frozenset(("precision", "drift", "prior"))
#: A photograph has more pixels than the first, and no side shorter than the second.
SMALL_PIXELS, MIN_SIDE = 64 * 64, 28
#: The sides that a photograph is reduced to, as far as the budget pays.
PHOTO_SIDES = (224, 168, 112)
#: In a server, a first image with a longer side than this gets the first of those.
MAX_SERVED_SIDE = 256
#: One foreign text among the first so many calls for the multilingual encoder, and it stays while
#: there is one among the second.
FOREIGN_AMONG, ENGLISH_AMONG = 10, 50
#: A budget must pay for a text of this many tokens: the shortest, and a usual one. The English
#: encoder needs only the first, since a network from scratch is far behind it.
SHORT_TOKENS, USUAL_TOKENS = 8, 32
#: For embeddings, a budget must have this many times their width squared, in bytes and in FLOPs.
HEAD_PRICE = 64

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


MULTILINGUAL_MODEL = Model(
    "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 12, 384, 470
)
TEXT_MODEL = Model("hf:sentence-transformers/all-MiniLM-L6-v2", 6, 384, 91)
IMAGE_MODEL = Model("hf:facebook/dinov2-small", 12, 384, 88)
#: Their accuracy in int8 has been measured.
MODELS = MULTILINGUAL_MODEL, TEXT_MODEL, IMAGE_MODEL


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
    names_the_head = isinstance(settings, Mapping) and (
        not HEAD_SETTINGS.isdisjoint(settings) or isinstance(settings.get("watching"), bool)
    )
    insists = backbone is None and (text_fields or max_tokens is not None or names_the_head)
    if TARGET_KINDS[target].generative:
        name, recipe = for_generation(method)
    else:
        has_the_head = method == "default" and (insists or is_pretrained(backbone))
        recipe = RECIPES[name := ADAPTIVE if has_the_head else method]
    if text_fields and name not in WITH_THE_HEAD:
        raise InvalidValueError(
            f"text_fields needs the method default or {KERNEL}, a backbone of texts or "
            "none, and a target other than text"
        )
    return name, recipe


def left_open(config: LearnerConfig, has_backbone: bool, given: Collection[str]) -> LearnerConfig:
    """With whether the first sample may still change it. `given` names what the user chose."""
    if config.recipe in WITH_THE_HEAD:
        return replace(config, picks=config.backbone == AUTO)
    side = config.image_size
    fits = not side or (
        side**2 > SMALL_PIXELS and IMAGE_MODEL.is_affordable(config.budget, _tokens(side))
    )
    return replace(config, picks=fits and not has_backbone and _may_pick(config.recipe, given))


def backbone_for(kind: str, method: str, settings: Mapping[str, Any]) -> str | None:
    """For a command, which knows its kind of data. None leaves it to the first sample."""
    has_the_head = recipe_for(method, None, "class", settings)[0] in WITH_THE_HEAD
    if kind == "texts" and not (has_the_head or _may_pick(method, settings)):
        return TEXT_MODEL.name
    return AUTO if kind == "features" else None


def served_side(x: object) -> int | None:
    """The image size of a server that was given none, by its first input."""
    is_large = isinstance(x, np.ndarray) and x.ndim == 3 and max(x.shape) > MAX_SERVED_SIDE
    return PHOTO_SIDES[0] if is_large else None


def picked(
    config: LearnerConfig, backbone: Backbone, x: Any, kind: type[InputKind], first: np.ndarray
) -> tuple[LearnerConfig, Backbone | None]:
    """By the first input `x`, which was read as `first`. With no backbone, the given one stays."""
    if not config.picks:
        return _at_its_own_size(config, backbone) if kind.augments else config, None
    config, insists = replace(config, picks=False), config.recipe in WITH_THE_HEAD
    if kind.name == "texts":
        if is_foreign(x) and MULTILINGUAL_MODEL.is_affordable(config.budget, USUAL_TOKENS):
            try:
                return pretrained(config, MULTILINGUAL_MODEL, "texts")
            except DownloadError as error:
                log.warning("streamcl takes its English encoder: %s", error)
        if insists or TEXT_MODEL.is_affordable(config.budget, SHORT_TOKENS):
            return pretrained(config, TEXT_MODEL, "texts")
        return _from_scratch(config, TEXT_MODEL, "texts")
    if kind.name != "images":
        return _for_embeddings(config) if _suits_the_head(config, first) else config, None
    height, width = (min(side, config.image_size or side) for side in first.shape[:2])
    is_small = not insists and (height * width <= SMALL_PIXELS or min(height, width) < MIN_SIDE)
    # An update of the pretrained model would be a thousand times what the user has priced.
    is_priced = config.budget.updates_per_sample not in (None, DEFAULT_UPDATES_PER_SAMPLE)
    if is_small and (config.small_from_scratch or is_priced or config.recipe != "default"):
        return config, None
    for side in (sides := [config.image_size] if config.image_size else PHOTO_SIDES):
        if IMAGE_MODEL.is_affordable(config.budget, _tokens(side)) or (
            insists and side == sides[-1]
        ):
            return pretrained(replace(config, image_size=side), IMAGE_MODEL, "images")
    return (config, None) if is_small else _from_scratch(config, IMAGE_MODEL, "images")


def text_model_for(config: LearnerConfig, texts: int, foreign: int) -> Model | None:
    """The one to switch to, after so many texts, of which so many were not in English."""
    if config.backbone == MULTILINGUAL_MODEL.name:
        return TEXT_MODEL if max(1, foreign) * ENGLISH_AMONG < texts else None
    return (
        MULTILINGUAL_MODEL
        if foreign * FOREIGN_AMONG >= texts and foreign >= min(2, texts)
        else None
    )


def on_another_backbone(config: LearnerConfig, source: object) -> LearnerConfig:
    """For a refit. On it, `default` may stand for another recipe."""
    method = "default" if config.recipe == ADAPTIVE else config.recipe
    name = source if isinstance(source, str) else None
    config = replace(config, backbone=name, switches=False, small_from_scratch=False)
    if method != "default":
        return config
    recipe, usual = recipe_for(method, source, config.target, None, config.text_fields)
    if recipe == config.recipe:
        return config
    kept = {name: getattr(config.settings, name) for name in SHARED_SETTINGS}
    config = replace(config, recipe=recipe, settings=usual.settings.updated(kept))
    return replace(config, image_size=None, max_tokens=None, features=None, freeze_depth=None)


def for_kind(config: LearnerConfig, kind: type[InputKind]) -> LearnerConfig:
    """Vectors and dicts have no encoder to adapt."""
    if config.recipe != ADAPTIVE or issubclass(kind, KeptKind):
        return config
    usual = RECIPES[KERNEL].settings
    kept = {name: getattr(config.settings, name) for name in vars(usual)}
    return replace(config, recipe=KERNEL, settings=usual.updated(kept))


def pretrained(config: LearnerConfig, model: Model, inputs: str) -> tuple[LearnerConfig, Backbone]:
    if recipe := config.method.when_picked:
        kept = {name: getattr(config.settings, name) for name in _kept_settings(config.recipe)}
        config = replace(config, recipe=recipe, settings=RECIPES[recipe].settings.updated(kept))
    switches = config.method.keeps_inputs and inputs == "texts"
    config = replace(config, backbone=model.name, picks=False, switches=switches)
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


def _suits_the_head(config: LearnerConfig, first: np.ndarray) -> bool:
    if config.recipe != "default" or config.max_features or config.freeze_depth is not None:
        return False
    budget, least = config.budget, HEAD_PRICE * len(first) ** 2
    has_room = not isinstance(budget.memory, int) or budget.memory >= least
    return has_room and (budget.flops_per_sample or least) >= least and is_embedding(first)


def _for_embeddings(config: LearnerConfig) -> LearnerConfig:
    log.warning("streamcl takes these vectors for embeddings, and answers by its kernel head.")
    kept = {name: getattr(config.settings, name) for name in SHARED_SETTINGS}
    return replace(config, recipe=KERNEL, settings=RECIPES[KERNEL].settings.updated(kept))


def _at_its_own_size(config: LearnerConfig, backbone: Backbone) -> LearnerConfig:
    """A named backbone's. Under a budget in FLOPs, which may not pay, the first image decides."""
    is_free = config.recipe == ADAPTIVE and config.backbone and not config.budget.flops_per_sample
    if not is_free or config.image_size or config.small_from_scratch:
        return config
    module: Any = backbone.module
    return replace(config, image_size=(backbone.native_size or module.example().shape[2:])[0])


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
