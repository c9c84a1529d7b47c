"""Plain training and plain replay, which most other recipes start from."""

from dataclasses import replace

from streamcl.engine.augment import AUGMENTS
from streamcl.engine.kit import Parts
from streamcl.engine.optimizer import Rates
from streamcl.engine.schedule import Updates
from streamcl.memory.admission import ADMISSIONS
from streamcl.recipes.recipe import Model, Recipe
from streamcl.recipes.settings import AverageSettings, ReplaySettings, StepSettings


def stepped(settings: StepSettings) -> Parts:
    rates, augment = Rates(settings.learning_rate, settings.muon_rate), AUGMENTS[settings.augment]
    return Parts(Updates, augment=augment, rates=rates, cuda_graphs=settings.cuda_graphs)


def watched(parts: Parts, share: float, drift: bool) -> Parts:
    """Drift is found by watching, and mended in the memory, so it needs both."""
    follows = drift and bool(share and parts.admission)
    unread = {"drift": "it needs watching and a memory"} if drift and not follows else {}
    return replace(parts, watching=share, follows_drift=follows, unread={**parts.unread, **unread})


def averaged(settings: AverageSettings) -> Parts:
    decay, span = settings.weight_average, settings.average_span
    return replace(stepped(settings), weight_average=decay, average_span=span)


def finetune(model: Model, settings: AverageSettings) -> Parts:
    """Train on the newest samples alone."""
    return replace(averaged(settings), stream_rows=model.trace.rows)


def balanced_er(model: Model, settings: ReplaySettings) -> Parts:
    """Store every arrival in a class-balanced memory, and train on uniform draws from it."""
    admission, compression = ADMISSIONS[settings.admission](), settings.most_compression
    return replace(averaged(settings), admission=admission, compression=compression)


def er(model: Model, settings: ReplaySettings) -> Parts:
    """Chaudhry et al., 2019: the newest samples, and as many from a reservoir."""
    return replace(balanced_er(model, settings), stream_rows=model.one_part_in(2))


RECIPES = {
    "balanced-er": Recipe(balanced_er, ReplaySettings()),
    "er": Recipe(er, ReplaySettings(admission="reservoir")),
    "finetune": Recipe(finetune, AverageSettings(), replaceable=("objective", "freezer")),
}
