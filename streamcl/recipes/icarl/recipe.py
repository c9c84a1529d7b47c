"""Herded exemplars, distillation, and the nearest class mean."""

from dataclasses import dataclass, replace
from functools import partial

from streamcl.core.errors import check_integer
from streamcl.engine.kit import Parts
from streamcl.engine.segments import Segments
from streamcl.recipes.icarl.herding import Herded
from streamcl.recipes.icarl.means import MovingMeans
from streamcl.recipes.icarl.schedule import Distillation, Herding
from streamcl.recipes.recipe import Model, Recipe, Toy
from streamcl.recipes.replay import averaged
from streamcl.recipes.settings import AverageSettings, StorageSettings, setting


@dataclass(frozen=True)
class SegmentSettings(StorageSettings, AverageSettings):
    segment_samples: int = setting(5000, check_integer, least=1)


def icarl(model: Model, settings: SegmentSettings) -> Parts:
    loss, exemplars = Distillation(Segments(settings.segment_samples)), Herded()
    return replace(
        averaged(settings),
        schedule=partial(Herding, loss, exemplars),
        admission=exemplars,
        compression=settings.most_compression,
        stream_rows=model.one_part_in(2),
        segments=loss.segments,
        objective=loss,
        teacher=loss,
        readout=MovingMeans(model.trace.feature_width),
    )


_TOY = Toy().changed(segment_samples=30)
RECIPES = {"icarl": Recipe(icarl, SegmentSettings(), replaceable=(), toy=_TOY)}
