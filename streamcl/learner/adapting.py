"""Giving a pretrained backbone a twin with adapters, as far as the budget pays for one."""

import logging
import math
from contextlib import suppress
from dataclasses import replace

from streamcl.core.errors import InvalidValueError
from streamcl.engine.components import Adapted
from streamcl.engine.model.network import Network
from streamcl.learner.config import Adapting, LearnerConfig
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import LOGIT_SCALE, CosineHead, SphereHead
from streamcl.networks.low_rank import Form, NothingToAdaptError, adapted, matching_layers
from streamcl.networks.structure import unfuse_attention
from streamcl.networks.trace import Trace
from streamcl.recipes.adaptive.adapters import COPIES
from streamcl.recipes.adaptive.recipe import BATCH_ROWS, IMAGE_PASSES, AdaptiveSettings
from streamcl.recipes.closed_form.frozen import WAITING_SLOTS
from streamcl.recipes.kernel.schedule import SAMPLES_PER_UPDATE
from streamcl.samples.kind import InputKind, KeptKind
from streamcl.samples.target_kind import TargetKind
from streamcl.samples.texts import Reach

#: Under a cap, adapters take no more than this share of the spare bytes, and have a lower rank.
ADAPTER_SHARE = 2 / 3
#: The weights are merged if that leaves the samples this many bytes.
MERGING_SPARE = 32 * 2**20
#: An adapter may see an image of at least `REDUCED_SIDE` pixels at these shares of its sides.
SIDE_SHARES, REDUCED_SIDE = (1 / 2, 3 / 4, 1), 160
#: Standardised numbers span far less than logits do.
NUMBER_SCALE = 4
#: It needs the first of these many passes for each image, and a larger one must leave the second.
MIN_PASSES, AMPLE_PASSES = 3, 32

log = logging.getLogger("streamcl")


def planned(config: LearnerConfig, backbone: Backbone, size: Size) -> Adapting | None:
    assert isinstance(config.settings, AdaptiveSettings)
    module, rank, merges = backbone.module, config.settings.rank, config.may_merge
    if not rank:
        return None
    try:
        weights = [
            module.get_parameter(f"{name}.weight") for name in matching_layers(module, "all")
        ]
    except NothingToAdaptError:
        log.warning("streamcl keeps this backbone frozen, since it has no linear layer to adapt.")
        return None
    frozen = config.trace(config.trainable(backbone), size)
    if isinstance(cap := config.budget.memory, int):
        waiting = (
            WAITING_SLOTS
            * math.prod(frozen.input_shape)
            * config.input_kind(backbone).dtype.itemsize
        )
        spare = cap - backbone.nbytes_by_item()["weights"] - waiting - 8 * frozen.feature_width**2
        each = 4 * COPIES * sum(sum(weight.shape) for weight in weights)
        rank = min(rank, int(ADAPTER_SHARE * spare / each))
        merges &= spare - rank * each - sum(weight.nbytes for weight in weights) >= MERGING_SPARE
    if rank <= 0:
        return None
    twin = _twin(backbone, rank)
    if not config.input_kind(backbone).augments:
        size = Reach.of(backbone).one_pass, 1
        return Adapting(rank, *size, merges) if _trace(config, twin, size).blocks else None
    one = frozen.forward_flops_of(1)
    usual = (config.budget.updates_per_sample or 0) * SAMPLES_PER_UPDATE * IMAGE_PASSES * one
    left, chosen = (config.budget.flops_per_sample or usual) - one, None
    for share in SIDE_SHARES if min(size) >= REDUCED_SIDE else (1,):
        if chosen and left < AMPLE_PASSES * share**2 * one:
            break
        smaller = round(share * size[0]), round(share * size[1])
        with suppress(InvalidValueError):  # A backbone may take one size alone.
            trace = _trace(config, twin, smaller)
            if not trace.blocks or left < MIN_PASSES * trace.forward_flops_of(1):
                break
            chosen = Adapting(rank, *smaller, merges)
    return chosen


def adapted_twin(
    config: LearnerConfig, backbone: Backbone, inputs: InputKind, target: TargetKind, bf16: bool
) -> Adapted | None:
    if not config.adapting:
        return None
    rank, height, width, merges = config.adapting
    trace = _trace(config, twin := _twin(backbone, rank), (height, width))
    assert isinstance(inputs, KeptKind)
    excerpts, whole = inputs.for_adapters(backbone, trace.input_shape)
    features, radius = trace.feature_width, LOGIT_SCALE if target.has_labels() else NUMBER_SCALE
    head = SphereHead(features, radius) if target.fields else CosineHead(features)
    return Adapted(
        Network(twin.module.to(inputs.device), head, trace, excerpts, bf16), whole, merges
    )


def _twin(backbone: Backbone, rank: int) -> Backbone:
    module = adapted(backbone.module, Form("all", rank, scale=1))
    unfuse_attention(module)
    return replace(backbone, module=module, text_fields=())


def _trace(config: LearnerConfig, twin: Backbone, size: Size) -> Trace:
    """A record's texts are trained on one at a time."""
    return replace(config, text_fields=(), features=None).trace(twin, size, BATCH_ROWS)
