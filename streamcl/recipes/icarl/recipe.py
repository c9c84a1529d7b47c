"""Herded exemplars, distillation, and the nearest class mean."""

from dataclasses import dataclass, replace

from streamcl.core.validation import Count
from streamcl.engine.components import Parts
from streamcl.engine.segments import Segments
from streamcl.recipes.icarl.herding import Herded
from streamcl.recipes.icarl.means import MovingMeans
from streamcl.recipes.icarl.schedule import Distillation, Herding
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.replay import averaged
from streamcl.recipes.settings import AverageSettings, StorageSettings


@dataclass(frozen=True)
class IcarlSettings(StorageSettings, AverageSettings):
    segment_samples: Count = 5000


def icarl(model: ModelSpec, settings: IcarlSettings) -> Parts:
    loss, exemplars = Distillation(Segments(settings.segment_samples)), Herded()
    return replace(
        averaged(settings),
        admission=exemplars,
        compression=settings.max_compression,
        stream_rows=model.one_part_in(2),
        segments=loss.segments,
        objective=loss,
        readout=MovingMeans(model.trace.feature_width),
    )


_TOY = Toy().changed(segment_samples=30)
RECIPES = {"icarl": Recipe(icarl, IcarlSettings(), schedule=Herding, replaceable=(), toy=_TOY)}
