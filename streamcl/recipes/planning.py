"""What `auto` means: a network and its settings, from the budget and the input's size alone."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from streamcl.budget.spec import Budget
from streamcl.core.shape import Shape
from streamcl.engine.model.muon import muon_flops, takes_muon
from streamcl.memory.transform import Tiling
from streamcl.networks.builtin import Size, compact
from streamcl.networks.trace import Trace
from streamcl.recipes.settings import AUTO, BatchSettings, Settings, StepSettings, StorageSettings
from streamcl.samples.kind import InputKind
from streamcl.samples.target_kind import TargetKind

WIDTHS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
#: The width for this many FLOPs a sample, and for budgets that are given in updates.
REFERENCE_WIDTH, REFERENCE_FLOPS = 16, 40e6
#: The most of the byte cap that the weights and their copies may take from the samples.
WEIGHT_SHARE, MLP_WEIGHT_SHARE = 1 / 3, 1 / 4
BATCH_SIZES = (16, 32, 64, 128)
MLP_WIDTHS = (8, 16, 32, 64)
#: This many samples should pay for an update of an `mlp`.
MLP_SAMPLES_PER_UPDATE = 8
FEATURE_BATCH_SIZE = 32
#: The smallest pool of bins, and the bytes of one beside its weights.
MIN_POOL, BIN_NBYTES = 16, 32
#: The most that Muon's products may add to the passes of an update.
MUON_SHARE = 0.1
#: The most of the byte cap that one batch's images may be.
BATCH_SHARE = 0.125
#: The most of a sample's FLOPs that encoding it may take.
CODEC_SHARE = 0.05
#: The plan expects a stream at least this long, whose oldest classes live on in the memory.
PLANNED_SAMPLES = 50_000
AUGMENT_BY_REPLAYS = ((150, "cutout"), (75, "crop-flip"), (0, "shift-flip"))
#: For the rates and for watching, on images and texts.
AUTO_STEPS = {"learning_rate": 3e-3, "muon_rate": 0.03, "watching": 0.03}
#: On the features' small network, Muon would take six times the FLOPs of the passes.
FEATURE_RATES = {"learning_rate": 0.01, "muon_rate": 0.0}
#: There a prediction is so cheap that this share watches every sample.
FEATURE_WATCHING = 0.1


@dataclass(frozen=True)
class Plan:
    """All that the choice of an `auto` setting may rest on."""

    budget: Budget
    size: Size
    inputs: type[InputKind]
    target: type[TargetKind]
    device: torch.device
    #: Whether the backbone was given by name, and not as a module.
    is_named: bool
    #: Under some settings: the module that is trained, and its trace.
    module: Callable[[Settings], nn.Module]
    trace: Callable[[Settings], Trace]


def resolved(settings: Settings, plan: Plan) -> Settings:
    """With a value for each `auto` of the shared parts."""
    if isinstance(settings, StepSettings):
        settings = settings.updated(_choose_steps(settings, plan))
    if isinstance(settings, StorageSettings) and settings.storage == AUTO:
        storage = choose_storage(plan.budget, Shape(*plan.size, 3))
        settings = replace(settings, storage=storage if plan.inputs.compresses else "raw")
    if not isinstance(settings, BatchSettings):
        return settings
    if settings.batch_size == AUTO and plan.inputs.has_cheap_passes:
        settings = replace(settings, batch_size=FEATURE_BATCH_SIZE)
    elif settings.batch_size == AUTO:
        module, trace = plan.module(settings), plan.trace(settings)
        trained = (module.get_parameter(n) for block in trace.blocks for n in block.parameters)
        settings = replace(settings, batch_size=choose_batch_size(plan.budget, trace, trained))
    if not plan.inputs.augments:
        return replace(settings, augment="none")
    if settings.augment != AUTO:
        return settings
    return replace(settings, augment=choose_augment(plan.budget, plan.trace(settings), settings))


def _choose_steps(settings: StepSettings, plan: Plan) -> dict[str, float | str]:
    chosen: dict[str, float | str] = dict(AUTO_STEPS)
    if plan.inputs.has_cheap_passes:
        chosen["watching"] = FEATURE_WATCHING
    if plan.inputs.has_cheap_passes and plan.is_named:
        chosen["precision"] = "fp32"  # Casts would take longer than they save.
        if settings.learning_rate == settings.muon_rate == AUTO:
            chosen |= FEATURE_RATES
    return {name: value for name, value in chosen.items() if getattr(settings, name) == AUTO}


def choose_network(budget: Budget, size: Size) -> str:
    """Cost grows with the square of the width, so more FLOPs go evenly to size and to updates."""
    ideal = (
        REFERENCE_WIDTH * ((budget.flops_per_sample or REFERENCE_FLOPS) / REFERENCE_FLOPS) ** 0.25
    )
    width = min(WIDTHS, key=lambda width: max(width / ideal, ideal / width))
    if isinstance(budget.memory, int):
        copies = 2 if "optimizer" in budget.exempt else 3  # live, averaged and momentum
        max_nbytes = WEIGHT_SHARE * budget.memory / copies
        while width > WIDTHS[0] and _nbytes(width, size) > max_nbytes:
            width = WIDTHS[WIDTHS.index(width) - 1]
    return f"compact:{width}"


def affords_mlp(
    budget: Budget, width: int, inputs: int, bins: int = 0, more_flops: int = 0
) -> bool:
    """Whether the budget trains it well and has room for it."""
    weights = width * (inputs + width + bins)
    update_flops = 6 * weights * FEATURE_BATCH_SIZE + more_flops
    flops = MLP_SAMPLES_PER_UPDATE * (budget.flops_per_sample or math.inf)
    cap = budget.memory if isinstance(budget.memory, int) else math.inf
    nbytes = 12 * weights + bins * (4 * width + BIN_NBYTES)
    return update_flops <= flops and nbytes <= MLP_WEIGHT_SHARE * cap


def choose_mlp(budget: Budget, inputs: int) -> str:
    """The widest that is afforded, even with Muon."""

    def fits(width: int) -> bool:
        matrices = (torch.empty(width, columns, device="meta") for columns in (inputs, width))
        return affords_mlp(budget, width, inputs, 0, sum(map(muon_flops, matrices)))

    return f"mlp:{max(filter(fits, MLP_WIDTHS), default=MLP_WIDTHS[0])}"


def mlp_width(backbone: str | None) -> int:
    """0 for any other backbone."""
    kind, _, width = str(backbone).partition(":")
    return int(width) if kind == "mlp" else 0


def choose_bins(budget: Budget, width: int, inputs: int, wanted: int) -> int:
    """They get what the `mlp` leaves."""
    while wanted >= MIN_POOL and not affords_mlp(budget, width, inputs, wanted):
        wanted //= 2
    return wanted if wanted >= MIN_POOL else 0


def choose_batch_size(budget: Budget, trace: Trace, trained: Iterable[Tensor]) -> int:
    """The smallest, which gives the most updates, that keeps the optimizer's share low."""
    step_flops = sum(muon_flops(weight) for weight in trained if takes_muon(weight))
    row_flops = _row_flops(trace)
    cap = budget.memory if isinstance(budget.memory, int) else math.inf
    max_rows = BATCH_SHARE * cap / math.prod(trace.input_shape)
    for rows, larger in pairwise(BATCH_SIZES):
        if step_flops <= MUON_SHARE * rows * row_flops or larger > max_rows:
            return rows
    return BATCH_SIZES[-1]


def choose_storage(budget: Budget, shape: Shape) -> str:
    """Raw where nothing is evicted, or where too few FLOPs are left to replay more samples."""
    affords = Tiling.of(shape).flops <= CODEC_SHARE * (budget.flops_per_sample or math.inf)
    return "compressed" if affords and budget.memory is not None else "raw"


def choose_augment(budget: Budget, trace: Trace, settings: Settings) -> str:
    """By how often a stored sample will be replayed, so that no budget overfits its memory."""
    rows = (budget.updates_per_sample or 0) * trace.rows
    replays = rows or (budget.flops_per_sample or 0) / _row_flops(trace)
    if isinstance(budget.memory, int):
        ratio = isinstance(settings, StorageSettings) and settings.max_compression
        slots = (ratio or 1) * budget.memory / math.prod(trace.input_shape)
        replays *= max(1, PLANNED_SAMPLES / slots)
    return next(name for minimum, name in AUGMENT_BY_REPLAYS if replays >= minimum)


def weight_nbytes(module: nn.Module) -> tuple[int, int]:
    """Of the fixed weights, and of the trained ones."""
    trained = sum(weight.nbytes for weight in module.parameters() if weight.requires_grad)
    return sum(weight.nbytes for weight in module.parameters()) - trained, trained


def _row_flops(trace: Trace) -> float:
    return (trace.forward_flops + trace.backward_by_depth[0]) / trace.rows


def _nbytes(width: int, size: Size) -> int:
    with torch.device("meta"):
        return sum(weight.nbytes for weight in compact(width, size).parameters())
