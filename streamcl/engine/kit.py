"""What a recipe hands to the engine, and what the engine hands to the recipe's schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from streamcl.core.state import Part
from streamcl.engine.augment import Augment, unchanged
from streamcl.engine.optimizer import Rates
from streamcl.engine.roles import (
    Freezer,
    Objective,
    Probe,
    Readout,
    Rester,
    Screening,
    Shortcut,
    Steering,
    Teacher,
)
from streamcl.engine.segments import Segments
from streamcl.engine.weights import Weights
from streamcl.memory.admission import Admission
from streamcl.memory.codecs import Raw
from streamcl.memory.episodic import Memory
from streamcl.memory.retrieval import Retriever, Uniform
from streamcl.memory.store import ARRIVED, DOUBTED, Store, StorePart
from streamcl.networks.heads import GrowingHead
from streamcl.samples.kind import INPUTS, InputKind, TargetKind

if TYPE_CHECKING:
    from streamcl.engine.schedule import Schedule


@dataclass(frozen=True)
class Parts:
    """Checkpoints hold a part's state under its field's name."""

    schedule: Callable[["Rig"], "Schedule"]
    head: type[GrowingHead] = GrowingHead
    #: Where the head sees something other than the backbone's features.
    head_width: int | None = None
    memory: Callable[[Admission | None, int, Store], Memory] = Memory
    #: None for no episodic memory.
    admission: Admission | None = None
    #: The most that the memory may compress images by; 0 keeps them raw.
    compression: float = 0
    #: How many of a batch's rows are the newest arrivals. The rest are replayed.
    stream_rows: int = 0
    retriever: Retriever = field(default_factory=Uniform)
    screening: Screening | None = None
    augment: Augment = unchanged
    probe: Probe | None = None
    freezer: Freezer | None = None
    shortcut: Shortcut | None = None
    rester: Rester | None = None
    #: None for the target's own loss.
    objective: Objective | None = None
    teacher: Teacher | None = None
    readout: Readout = field(default_factory=Readout)
    adapter: Steering | None = None
    segments: Segments | None = None
    #: The share of the FLOPs for predicting on arrivals; 0 for no watcher.
    watching: float = 0.0
    follows_drift: bool = False
    rates: Rates = field(default_factory=Rates)
    #: The decay of the weight average that predicts; 0 for none.
    weight_average: float = 0.0
    average_span: float = 1.0
    cuda_graphs: bool = False
    #: Whether a part may call torch for random numbers.
    draws: bool = False
    #: Settings that these parts turned out not to read, each with the reason.
    unread: Mapping[str, str] = field(default_factory=dict)

    def stateful(self) -> dict[str, Part]:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Part)}
        return {name: part for name, part in parts.items() if part.arrays or part.class_arrays}

    def memory_for(self, inputs: InputKind, target: TargetKind) -> Memory:
        keepers = [part for part in vars(self).values() if isinstance(part, StorePart)]
        columns = {name: dtype for part in keepers for name, dtype in part.columns.items()}
        class_columns = [name for part in keepers for name in part.class_columns]
        others = inputs.fields | target.fields
        codecs = {INPUTS: Raw(inputs.dtype)} | {name: Raw(*form) for name, form in others.items()}
        store = Store(codecs, inputs.device, columns, class_columns)
        memory = self.memory(self.admission, self.stream_rows, store)
        if self.watching:
            for table in memory.tables().values():
                table.columns[ARRIVED] = np.zeros(0, np.uint32)
        if self.follows_drift:
            memory.store.columns[DOUBTED] = np.zeros(0, np.bool_)
        return memory


@dataclass(frozen=True)
class Rig:
    """All that a schedule works on. The ledger is not among it."""

    parts: Parts
    weights: Weights
    memory: Memory
    target: TargetKind
    rng: Generator
    #: The user's freeze depth, in place of the method's choice.
    forced_depth: int | None
    #: Roughly what the cap leaves beside the weights. Optional tables are sized by it.
    spare_nbytes: int
    #: Whether it may keep bytes for folded weights. A learner from before they were kept has none.
    prepares: bool
