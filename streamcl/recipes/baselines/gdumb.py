"""GDumb (Prabhu et al., 2020): keep a balanced memory, and train new networks on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from streamcl.budget.ledger import Bill, Work
from streamcl.core.state import Counters, Part
from streamcl.core.validation import Positive
from streamcl.engine.components import Parts, TrainContext
from streamcl.engine.schedule import UpdateSchedule
from streamcl.memory.admission import Greedy
from streamcl.recipes.recipe import ModelSpec, Recipe, Toy
from streamcl.recipes.replay import stepped
from streamcl.recipes.settings import StepSettings, StorageSettings


@dataclass(frozen=True)
class RefitSettings(StorageSettings, StepSettings):
    epochs: Positive = 5.0


class Refits(UpdateSchedule):
    """A refit's updates are taken as credit arrives. The last finished refit predicts."""

    def __init__(self, context: TrainContext, settings: RefitSettings) -> None:
        super().__init__(context)
        self.epochs = settings.epochs
        self.initial = self.train_step.add_copy("initial")
        self.finished = self.train_step.add_copy("finished")
        self.weights.serving_network = self.finished.network
        self.progress = Counters("done", "planned")

    def tables(self) -> dict[str, Part]:
        return {"refit": self.progress}

    def due(self) -> Work:
        return Work(self.flops_to_change(), self._update)

    def _update(self) -> Iterator[Bill]:
        progress = self.progress
        if not progress.done:
            progress.planned[...] = math.ceil(
                self.epochs * self.memory.store.size / self.trace.rows
            )
        yield from self.train_step.update(
            (1 + math.cos(math.pi * progress.done / progress.planned)) / 2
        )
        progress.done += 1
        if progress.done == progress.planned:
            self.finished.copy_from_live()
            self.initial.copy_to_live()
            self.train_step.optimizer.reset()
            progress.done[...] = 0


def gdumb(model: ModelSpec, settings: RefitSettings) -> Parts:
    return replace(stepped(settings), admission=Greedy(), compression=settings.max_compression)


#: It starts afresh so often that it needs a high rate.
_TOY = Toy({"learning_rate": 0.01})
RECIPES = {
    "gdumb": Recipe(
        gdumb, RefitSettings(), schedule=Refits, replaceable=("objective", "freezer"), toy=_TOY
    )
}
