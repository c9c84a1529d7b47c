"""What a recipe hands to the engine."""

from dataclasses import dataclass, field

import torch

from streamcl.adapters.base import Adapter
from streamcl.core.part import Part
from streamcl.engine.augment import Augment
from streamcl.engine.freezing import Freezer
from streamcl.engine.objectives import Objective
from streamcl.engine.optimizer import Rates
from streamcl.engine.probe import GradientProbe
from streamcl.engine.segments import Segments
from streamcl.engine.trial import TrialStep
from streamcl.growth.bank import Bank
from streamcl.growth.plan import GrowthRules
from streamcl.heads.readout import Readout
from streamcl.memory.admission import Admission
from streamcl.memory.episodic import Memory
from streamcl.memory.retrieval import Retriever, Uniform
from streamcl.memory.store import StorePart
from streamcl.memory.task_buffer import TaskBuffer


@dataclass(frozen=True)
class Parts:
    """Parts return values. None of them sees the learner, steps the optimizer or bills."""

    augment: Augment
    rates: Rates
    cuda_graphs: bool = True
    #: None for no episodic memory.
    admission: Admission | None = None
    #: How many of a batch's rows are the newest arrivals. The rest are replayed.
    stream_rows: int = 0
    #: The decay of the weight average that predicts; 0 for none.
    weight_average: float = 0.0
    average_span: float = 1.0
    retriever: Retriever = field(default_factory=Uniform)
    trial: TrialStep | None = None
    probe: GradientProbe | None = None
    freezer: Freezer | None = None
    objective: Objective = field(default_factory=Objective)
    readout: Readout = field(default_factory=Readout)
    adapter: Adapter | None = None
    #: With no adapter, each boundary leaves a teacher, and the loss is iCaRL's.
    segments: Segments | None = None
    #: Start again from the initial weights after this many passes over the memory; 0 for never.
    refit_epochs: float = 0.0
    #: With these, each segment is a task that gets its own path through the experts.
    bank: Bank | None = None
    growth: GrowthRules | None = None

    def stateful(self) -> dict[str, Part]:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Part)}
        return {name: part for name, part in parts.items() if part.arrays or part.class_arrays}

    def memory(self, device: torch.device, dtype: torch.dtype) -> Memory:
        keepers = [part for part in vars(self).values() if isinstance(part, StorePart)]
        columns = {name: dtype for part in keepers for name, dtype in part.columns.items()}
        class_columns = [name for part in keepers for name in part.class_columns]
        if self.growth and self.admission:
            return TaskBuffer(self.admission, self.growth.held_slots, device, columns)
        return Memory(self.admission, self.stream_rows, device, columns, class_columns, dtype)
