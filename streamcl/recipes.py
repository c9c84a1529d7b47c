"""The methods, each a short recipe of parts. docs/methods.md lists departures from the papers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numpy.random import Generator
from torch import nn

from streamcl.adapters.base import Adapter, Incremental, Site
from streamcl.adapters.layers import AdaptedLinear
from streamcl.adapters.lbcl import LearnMoreBotherLess
from streamcl.adapters.olora import Orthogonal
from streamcl.adapters.treelora import TreeGuided
from streamcl.backbones.trace import Trace
from streamcl.budget.spec import Budget
from streamcl.core.errors import check_integer
from streamcl.core.plugins import load_entry_points
from streamcl.engine.augment import AUGMENTS
from streamcl.engine.freezing import AdaptiveFreezer
from streamcl.engine.objectives import Asymmetric, DarkExperience, PriorAdjusted
from streamcl.engine.optimizer import Rates
from streamcl.engine.parts import Parts
from streamcl.engine.probe import GradientProbe
from streamcl.engine.segments import SEGMENTS, Segments
from streamcl.engine.trial import TrialStep
from streamcl.growth.bank import Bank
from streamcl.heads.closed_form import ClosedForm, LinearDiscriminant, NearestMean, Ridge
from streamcl.heads.readout import MovingMeans
from streamcl.memory.admission import ADMISSIONS, BalancedFresh, Greedy
from streamcl.memory.herding import Herded
from streamcl.memory.retrieval import FreshFirst
from streamcl.memory.sar import SimilarityAware
from streamcl.planning import AUTO
from streamcl.settings import (
    AdapterSettings,
    AverageSettings,
    DarkSettings,
    DefaultSettings,
    GrowthSettings,
    KeepingSettings,
    RefitSettings,
    ReplaySettings,
    RidgeSettings,
    SarSettings,
    SegmentSettings,
    Settings,
    ShrinkageSettings,
    StepSettings,
    TreeSettings,
    TrialSettings,
    TripletSettings,
)


@dataclass(frozen=True)
class Model:
    """All that a recipe may know."""

    backbone: nn.Module
    trace: Trace
    rng: Generator


def finetune(model: Model, settings: AverageSettings) -> Parts:
    """Train on the newest samples alone."""
    return replace(_averaged(settings), stream_rows=model.trace.rows)


def balanced_er(model: Model, settings: ReplaySettings) -> Parts:
    """Store every arrival in a class-balanced memory, and train on uniform draws from it."""
    return replace(_averaged(settings), admission=ADMISSIONS[settings.admission]())


def default(model: Model, settings: DefaultSettings) -> Parts:
    """Spend the updates on little-used samples, and adjust the loss for that skew."""
    return replace(
        balanced_er(model, settings),
        retriever=FreshFirst(settings.freshness),
        objective=PriorAdjusted(settings.smoothing),
    )


def sar(model: Model, settings: SarSettings) -> Parts:
    """Seo et al., 2025: draw the samples that, with those of similar classes, were used least."""
    probe = GradientProbe(model.backbone, model.trace, model.rng)
    retriever = SimilarityAware(
        probe.coordinates, settings.similarity_groups, settings.frequency, settings.temperature
    )
    return replace(balanced_er(model, settings), retriever=retriever, probe=probe)


def al(model: Model, settings: ReplaySettings) -> Parts:
    """Seo et al., 2025: freeze the blocks that a batch would teach less than they cost."""
    return replace(balanced_er(model, settings), freezer=_adaptive_freezer(model))


def al_sar(model: Model, settings: SarSettings) -> Parts:
    return replace(sar(model, settings), freezer=_adaptive_freezer(model))


def er(model: Model, settings: ReplaySettings) -> Parts:
    """Chaudhry et al., 2019: the newest samples, and as many from a reservoir."""
    return replace(balanced_er(model, settings), stream_rows=_one_part_in(2, model))


def er_ace(model: Model, settings: ReplaySettings) -> Parts:
    return replace(er(model, settings), objective=Asymmetric())


def der_plus_plus(model: Model, settings: DarkSettings) -> Parts:
    objective = DarkExperience(settings.logit_weight, settings.label_weight)
    return replace(er(model, settings), stream_rows=_one_part_in(3, model), objective=objective)


def mir(model: Model, settings: TrialSettings) -> Parts:
    parts = er(model, settings)
    check_integer("candidates", settings.candidates, model.trace.rows - parts.stream_rows)
    return replace(parts, trial=TrialStep(settings.candidates, settings.trial_rate))


def gdumb(model: Model, settings: RefitSettings) -> Parts:
    """Prabhu et al., 2020: keep a balanced memory, and train new networks on it."""
    return replace(_stepped(settings), admission=Greedy(), refit_epochs=settings.epochs)


def icarl(model: Model, settings: SegmentSettings) -> Parts:
    """Rebuffi et al., 2017: herded exemplars, distillation, and the nearest class mean."""
    return replace(
        _averaged(settings),
        admission=Herded(),
        stream_rows=_one_part_in(2, model),
        segments=Segments(settings.segment_samples),
        readout=MovingMeans(model.trace.feature_width),
    )


def seq_lora(model: Model, settings: AdapterSettings) -> Parts:
    return _adapting(model, settings, Adapter(sites_of(model), model.rng))


def inc_lora(model: Model, settings: AdapterSettings) -> Parts:
    return _adapting(model, settings, Incremental(sites_of(model), model.rng))


def o_lora(model: Model, settings: KeepingSettings) -> Parts:
    adapter = Orthogonal(sites_of(model), model.rng, int(settings.kept_segments), settings.penalty)
    return _adapting(model, settings, adapter)


def lb_cl(model: Model, settings: TripletSettings) -> Parts:
    adapter = LearnMoreBotherLess(
        sites_of(model),
        model.rng,
        int(settings.kept_segments),
        settings.penalty,
        settings.injection,
        settings.projection,
        settings.seed_samples,
    )
    parts = _adapting(model, settings, adapter)
    if not adapter.seed_samples:
        return parts
    # The seeds come from the window of newest samples, which a replayed batch then needs too.
    rows = parts.stream_rows or _one_part_in(2, model)
    check_integer(f"with {rows} new samples a batch, seed_samples", adapter.seed_samples, 1, rows)
    return replace(parts, stream_rows=rows)


def tree_lora(model: Model, settings: TreeSettings) -> Parts:
    kept, depth = int(settings.kept_segments), settings.tree_depth
    adapter = TreeGuided(sites_of(model), model.rng, kept, settings.penalty, depth, settings.arm)
    return _adapting(model, settings, adapter)


def artihippo(model: Model, settings: GrowthSettings) -> Parts:
    """Savadikar et al., 2023: search each task's path through a growing bank of experts."""
    return Parts(
        AUGMENTS[settings.augment],
        Rates(settings.learning_rate, head=settings.head_rate),
        cuda_graphs=False,
        admission=BalancedFresh(),
        retriever=FreshFirst(settings.freshness),
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        bank=Bank(model.backbone, model.trace, settings.form),
        growth=settings.rules,
    )


def ncm(model: Model, settings: Settings) -> ClosedForm:
    return NearestMean(model.trace.feature_width)


def slda(model: Model, settings: ShrinkageSettings) -> ClosedForm:
    return LinearDiscriminant(model.trace.feature_width, settings.shrinkage)


def ridge(model: Model, settings: RidgeSettings) -> ClosedForm:
    return Ridge(model.trace.feature_width, settings.shrinkage, settings.random_features, model.rng)


def _stepped(settings: StepSettings) -> Parts:
    rates = Rates(settings.learning_rate, settings.muon_rate)
    return Parts(AUGMENTS[settings.augment], rates, settings.cuda_graphs)


def _averaged(settings: AverageSettings) -> Parts:
    return replace(
        _stepped(settings),
        weight_average=settings.weight_average,
        average_span=settings.average_span,
    )


def _adapting(model: Model, settings: AdapterSettings, adapter: Adapter) -> Parts:
    """Any adapter, with any replay and freezing."""
    parts = {"none": finetune, "sar": sar}.get(settings.replay, balanced_er)(model, settings)
    if settings.replay == "fresh":
        parts = replace(parts, retriever=FreshFirst(settings.freshness))
    return replace(
        parts,
        adapter=adapter,
        rates=replace(parts.rates, head=settings.head_rate),
        segments=SEGMENTS[settings.segments](settings.segment_samples),
        freezer=_adaptive_freezer(model) if settings.freezing else None,
    )


def sites_of(model: Model) -> list[Site]:
    trained = (name for block in model.trace.blocks for name in block.parameters)
    layers = dict(model.backbone.named_modules())
    return [
        Site(name, layer, model.trace.probeable.get(f"{name}.adapter.down"))
        for name in dict.fromkeys(weight.rpartition(".adapter.")[0] for weight in trained)
        if isinstance(layer := layers[name], AdaptedLinear)
    ]


def _one_part_in(parts: int, model: Model) -> int:
    return check_integer("this method's batch_size", model.trace.rows, 2 * parts) // parts


def _adaptive_freezer(model: Model) -> AdaptiveFreezer | None:
    return AdaptiveFreezer(len(model.trace.blocks)) if model.trace.blocks else None


@dataclass(frozen=True)
class Recipe:
    """With the settings, backbone and budget that it takes where the user gives none."""

    parts: Callable[[Model, Any], Parts | ClosedForm]
    settings: Settings
    backbone: str = AUTO
    budget: Budget = Budget()  # noqa: RUF009 (it is frozen)


_FROZEN = ("timm:resnet18.a1_in1k", Budget(updates_per_sample=1))
_ADAPTED = "hf:facebook/dinov2-small"
_ONE_PASS = (_ADAPTED, Budget(updates_per_sample="1/16"))
RECIPES = {
    "default": Recipe(default, DefaultSettings()),
    "al-sar": Recipe(al_sar, SarSettings()),
    "al": Recipe(al, ReplaySettings()),
    "sar": Recipe(sar, SarSettings()),
    "balanced-er": Recipe(balanced_er, ReplaySettings()),
    "er": Recipe(er, ReplaySettings(admission="reservoir")),
    "er-ace": Recipe(er_ace, ReplaySettings(admission="reservoir")),
    "der++": Recipe(der_plus_plus, DarkSettings(admission="reservoir")),
    "mir": Recipe(mir, TrialSettings(admission="reservoir")),
    "gdumb": Recipe(gdumb, RefitSettings()),
    "icarl": Recipe(icarl, SegmentSettings()),
    "finetune": Recipe(finetune, AverageSettings()),
    "ncm": Recipe(ncm, Settings(), *_FROZEN),
    "slda": Recipe(slda, ShrinkageSettings(shrinkage=3.0), *_FROZEN),
    "ridge": Recipe(ridge, RidgeSettings(), *_FROZEN),
    "seq-lora": Recipe(seq_lora, AdapterSettings(), *_ONE_PASS),
    "inc-lora": Recipe(inc_lora, AdapterSettings(), *_ONE_PASS),
    "o-lora": Recipe(o_lora, KeepingSettings(), *_ONE_PASS),
    "lb-cl": Recipe(lb_cl, TripletSettings(), *_ONE_PASS),
    "tree-lora": Recipe(tree_lora, TreeSettings(), *_ONE_PASS),
    "tree-sar": Recipe(
        tree_lora, TreeSettings(replay="sar", freezing=True, weight_average=0.98), _ADAPTED
    ),
    "artihippo": Recipe(artihippo, GrowthSettings(), _ADAPTED),
}
#: What `default` stands for on a pretrained backbone: on a short budget, and on one for updates.
PRETRAINED_DEFAULT, ADAPTER_DEFAULT = "slda", "tree-sar"


def methods() -> list[str]:
    """The names that `create` accepts."""
    load_entry_points()
    return list(RECIPES)
