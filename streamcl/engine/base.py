"""What every way of learning has: a network with a growing head, a memory, and parts with state."""

from abc import ABC, abstractmethod

from numpy.random import Generator
from torch import Tensor

from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.labels import Label
from streamcl.core.part import Part, State
from streamcl.engine.network import Network
from streamcl.memory.episodic import Memory


class Engine(ABC):
    """Turns credit into learning. Engines alone bill FLOPs."""

    def __init__(self, network: Network, trace: Trace, memory: Memory) -> None:
        self.network = network
        self.trace = trace
        self.memory = memory

    @property
    def predictor(self) -> Network:
        return self.network

    @property
    @abstractmethod
    def features_are_fixed(self) -> bool:
        """Whether learning leaves every image's features as they are."""

    def logits(self, features: Tensor) -> Tensor:
        """From the predictor's features."""
        return self.predictor.head(features)

    def prediction_flops(self) -> int:
        return self.trace.forward_flops_of(1) + 2 * self.network.head.weight.numel()

    def announce(self, label: int, task: Label | None) -> None:  # noqa: B027
        """Hear of a sample just before it is stored."""

    @abstractmethod
    def spend(self, ledger: Ledger, rng: Generator) -> None:
        """Do all the work that the credit covers."""

    @abstractmethod
    def full_flops(self) -> int:
        """What a budget means by one update."""

    @abstractmethod
    def flops_to_change(self) -> int:
        """Predictions stay as they are until this much is saved up, or a class arrives."""

    @abstractmethod
    def tables(self) -> dict[str, Part]:
        """The parts to save, grow and count, beside the memory."""

    def grow(self, class_rows: int) -> None:
        self.network.head.grow(class_rows)

    def add_class(self, rng: Generator) -> None:
        self.network.head.add_class(rng)

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        """The bytes of weights and their like, held or to be held with `class_rows` classes."""
        return {"weights": self.network.nbytes + self._more_head_nbytes(class_rows)}

    def state_dict(self) -> State:
        return {"network": dict(self.network.state_dict())}

    def load_state_dict(self, state: State) -> None:
        self.network.load_state_dict(state["network"])

    def _more_head_nbytes(self, class_rows: int) -> int:
        return sum(
            (class_rows - len(table)) * table.shape[1:].numel() * table.element_size()
            for table in self.network.head.parameters()
        )
