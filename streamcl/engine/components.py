"""What a recipe hands to the engine, and what the engine hands to the recipe's schedule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from streamcl.core.state import Part
from streamcl.engine.augment import Augment, unchanged
from streamcl.engine.interfaces import (
    CandidateSelector,
    Freezer,
    GradientTransform,
    Objective,
    Probe,
    Readout,
)
from streamcl.engine.model.network import Network
from streamcl.engine.model.optimizer import Rates
from streamcl.engine.model.weights import Weights
from streamcl.engine.segments import Segments
from streamcl.memory.admission import Admission
from streamcl.memory.codecs import Padded, Raw
from streamcl.memory.episodic import Memory
from streamcl.memory.recorder import Recorder
from streamcl.memory.retrieval import Retriever, Uniform
from streamcl.memory.store import ARRIVED, QUARANTINED, Store, StorePart
from streamcl.networks.heads import GrowingHead
from streamcl.samples.kind import INPUTS, InputKind, KeptKind
from streamcl.samples.target_kind import TargetKind


@dataclass(frozen=True)
class Optimization:
    """How the weights are stepped and averaged."""

    rates: Rates = field(default_factory=Rates)
    #: The decay of the weight average that predicts; 0 for none.
    ema_decay: float = 0.0
    #: The most of the updates so far that the average reaches back over.
    ema_span: float = 1.0
    cuda_graphs: bool = False
    #: Whether a second head is told how each image was augmented.
    augment_head: bool = False


@dataclass(frozen=True)
class Monitoring:
    """How arrivals are predicted before they are learned."""

    #: The share of the FLOPs that the predictions may take.
    share: float
    follows_drift: bool
    #: Whether the schedule's own work makes them, at no further cost.
    inline: bool


@dataclass(frozen=True)
class Parts:
    """Checkpoints hold a part's state under its field's name."""

    head: type[GrowingHead] = GrowingHead
    memory: Callable[[Admission | None, int, Store], Memory] = Memory
    #: None for no episodic memory.
    admission: Admission | None = None
    #: The most that the memory may compress images by; 0 keeps them raw.
    compression: float = 0
    #: How many of a batch's rows are the newest arrivals. The rest are replayed.
    stream_rows: int = 0
    retriever: Retriever = field(default_factory=Uniform)
    recorder: Recorder | None = None
    selector: CandidateSelector | None = None
    augment: Augment = unchanged
    probe: Probe | None = None
    freezer: Freezer | None = None
    #: None for the target's own loss.
    objective: Objective | None = None
    readout: Readout = field(default_factory=Readout)
    adapter: GradientTransform | None = None
    segments: Segments | None = None
    monitoring: Monitoring | None = None
    optimization: Optimization = field(default_factory=Optimization)
    #: Whether a part may call torch for random numbers.
    draws: bool = False

    def stateful(self) -> dict[str, Part]:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Part)}
        return {name: part for name, part in parts.items() if part.arrays or part.class_arrays}

    def memory_for(self, inputs: InputKind, target: TargetKind) -> Memory:
        keepers = [part for part in vars(self).values() if isinstance(part, StorePart)]
        columns = {name: dtype for part in keepers for name, dtype in part.columns.items()}
        class_columns = [name for part in keepers for name in part.class_columns]
        others = inputs.fields | target.fields
        codecs = {INPUTS: (Padded if inputs.pads else Raw)(inputs.dtype)}
        codecs |= {name: Raw(*form) for name, form in others.items()}
        store = Store(codecs, inputs.device, columns, class_columns)
        memory = self.memory(self.admission, self.stream_rows, store)
        if self.monitoring:
            for table in memory.tables().values():
                table.columns[ARRIVED] = np.zeros(0, np.uint32)
        if self.monitoring and self.monitoring.follows_drift:
            memory.store.columns[QUARANTINED] = np.zeros(0, np.bool_)
        return memory


class Adapted(NamedTuple):
    """A twin of a frozen backbone, with adapters."""

    #: It trains on excerpts, under a head of its own.
    network: Network
    #: What reads a whole input for it.
    inputs: KeptKind
    #: Whether there are bytes for a copy of the adapted layers, with an adapter merged in.
    merges: bool


@dataclass(frozen=True)
class TrainContext:
    """All that a schedule works on. It pays for nothing: the engine does."""

    parts: Parts
    weights: Weights
    memory: Memory
    target: TargetKind
    rng: Generator
    #: The user's freeze depth, in place of the method's choice.
    forced_depth: int | None
    #: Roughly what the cap leaves beside the weights. Optional tables are sized by it.
    spare_nbytes: int
    #: "stream" or "even", for a method that learns as if its classes were even.
    prior: str | None = None
    #: For a budget in FLOPs.
    flops_per_sample: int | None = None
    adapted: Adapted | None = None
