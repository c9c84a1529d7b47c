"""Plain training and plain replay, which most other recipes start from."""

from dataclasses import replace

from streamcl.engine.augment import AUGMENTS
from streamcl.engine.components import Optimization, Parts
from streamcl.engine.model.optimizer import Rates
from streamcl.memory.admission import ADMISSIONS
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.settings import AverageSettings, ReplaySettings, StepSettings


def stepped(settings: StepSettings) -> Parts:
    rates = Rates(float(settings.learning_rate), float(settings.muon_rate))
    optimization = Optimization(rates, cuda_graphs=settings.cuda_graphs)
    return Parts(augment=AUGMENTS[settings.augment], optimization=optimization)


def averaged(settings: AverageSettings) -> Parts:
    optimization = replace(
        (parts := stepped(settings)).optimization,
        ema_decay=settings.weight_average,
        ema_span=settings.average_span,
        augment_head=settings.augment_head and settings.augment != "none",
    )
    return replace(parts, optimization=optimization)


def finetune(model: ModelSpec, settings: AverageSettings) -> Parts:
    """Train on the newest samples alone."""
    return replace(averaged(settings), stream_rows=model.trace.rows)


def balanced_er(model: ModelSpec, settings: ReplaySettings) -> Parts:
    """Store every arrival in a class-balanced memory, and train on uniform draws from it."""
    admission, compression = ADMISSIONS[settings.admission](), settings.max_compression
    return replace(averaged(settings), admission=admission, compression=compression)


def er(model: ModelSpec, settings: ReplaySettings) -> Parts:
    """Chaudhry et al., 2019: the newest samples, and as many from a reservoir."""
    return replace(balanced_er(model, settings), stream_rows=model.one_part_in(2))


RECIPES = {
    "balanced-er": Recipe(balanced_er, ReplaySettings()),
    "er": Recipe(er, ReplaySettings(admission="reservoir")),
    "finetune": Recipe(finetune, AverageSettings(), replaceable=("objective", "freezer")),
}
