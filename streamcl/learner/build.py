"""Building an engine from choices that have been resolved."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from streamcl.budget.spec import AUTO_SAMPLE_NBYTES
from streamcl.core.devices import keep_freed_memory, move, uses_bf16
from streamcl.core.errors import check_integer
from streamcl.engine.components import Parts, TrainContext
from streamcl.engine.loop import Engine
from streamcl.engine.model.network import Network
from streamcl.engine.model.weights import Weights
from streamcl.learner.adapting import adapted_twin
from streamcl.learner.choice import MODELS
from streamcl.learner.config import LearnerConfig
from streamcl.networks.binned import binned_layer
from streamcl.networks.builtin import Size
from streamcl.networks.catalog import Backbone
from streamcl.networks.int8.encoders import cpu_can_quantise
from streamcl.recipes.planning import weight_nbytes
from streamcl.recipes.recipe import ModelSpec
from streamcl.recipes.settings import AUTO, MonitorSettings, StepSettings

#: Up to this many FLOPs, one sample's pass on a CPU spends more on casts to bf16 than they save.
MAX_FP32_FLOPS = 100_000_000


def build(config: LearnerConfig, backbone: Backbone, size: Size, device: torch.device) -> Engine:
    # It moves first, so that an altered copy shares its weights and leaves none on the host.
    move(backbone.module, device)
    recipe, settings, budget = config.method, config.settings, config.budget
    target, backbone = config.target_kind(backbone), config.trainable(backbone)
    trace = config.trace(backbone, size)
    if trace.unpriced:
        warnings.warn(
            f"these operators have no price, and go unbilled: {', '.join(trace.unpriced)}",
            stacklevel=2,
        )
    keep_freed_memory()
    rng, module = np.random.default_rng(config.seed), backbone.module
    module.to(device, memory_format=backbone.layout)  # type: ignore[call-overload]
    inputs = config.input_kind(backbone)(backbone, trace.input_shape, device)
    bf16 = uses_bf16(settings.precision, device)
    adapted = adapted_twin(config, backbone, inputs, target, bf16)
    if (depth := config.freeze_depth if recipe.freezes else None) is not None:
        blocks = (adapted.network.trace if adapted else trace).blocks
        check_integer("freeze_depth", depth, 0, len(blocks))
    parts = _parts(config, ModelSpec(module, trace, rng, inputs, target, adapted))
    head = target.head(parts.head, parts.readout.head_width(trace.feature_width))
    if parts.optimization.augment_head:
        head.add_augment_head()
    network = Network(module, head, trace, inputs, bf16)
    is_small = inputs.fixed_shapes and trace.forward_flops_of(1) <= MAX_FP32_FLOPS
    is_free = settings.precision == AUTO and isinstance(settings, StepSettings)
    network.answers_in_fp32 = is_small and is_free and device.type == "cpu"
    network.quantises = inputs.skips_padding = _quantises(config, module, device)
    if adapted:
        adapted.network.quantises = network.quantises
    memory, spare = parts.memory_for(inputs, target), AUTO_SAMPLE_NBYTES
    if isinstance(budget.memory, int):
        fixed, trained = weight_nbytes(module)
        if layer := binned_layer(module):  # Bins may come later, and must not resize other tables.
            trained -= layer.bin_weight.nbytes + layer.gain.nbytes
        batch = max(trace.rows, parts.stream_rows) * memory.recent.sample_nbytes(trace.input_shape)
        spare = max(0, budget.memory - fixed - 4 * trained - batch)
    context = TrainContext(
        parts,
        Weights(network),
        memory,
        target,
        rng,
        depth,
        spare,
        config.prior(backbone),
        budget.flops_per_sample,
        adapted,
    )
    return Engine(context, recipe.schedule(context, settings), budget, config.horizon)


def _quantises(config: LearnerConfig, module: torch.nn.Module, device: torch.device) -> bool:
    return (
        config.may_quantise
        and config.settings.precision == AUTO
        and config.shares_weights(device)
        and any(config.backbone == model.name for model in MODELS)
        and not isinstance(config.budget.memory, int)  # The copy in int8 is outside the ledger.
        and getattr(module, "can_quantise", False)
        and cpu_can_quantise()
    )


def _parts(config: LearnerConfig, model: ModelSpec) -> Parts:
    recipe, settings = config.method, config.settings
    parts = recipe.parts(model, settings)
    if parts.objective or parts.selector or not (recipe.freezes or recipe.fits_any_target):
        model.target.require_classes(f"which the loss of {config.recipe} needs")
    if isinstance(settings, MonitorSettings):
        return replace(parts, monitoring=settings.monitoring(config.target_kind))
    return parts
