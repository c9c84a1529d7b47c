"""A network's weights, with all that follows their shape as classes arrive."""

from collections.abc import Mapping

from numpy.random import Generator

from streamcl.core.state import State, load_module
from streamcl.engine.network import Network
from streamcl.engine.optimizer import Optimizer
from streamcl.engine.shadow import Shadow


class Weights:
    def __init__(self, network: Network) -> None:
        self.network = network
        #: The network that answers: the live one, or one of the shadows.
        self.predictor = network
        #: None where nothing learns by gradients.
        self.optimizer: Optimizer | None = None
        self.shadows: dict[str, Shadow] = {}

    def grow(self, class_rows: int) -> None:
        self.network.head.grow(class_rows)
        if self.optimizer:
            for name, parameter in self.network.head.named_parameters("head"):
                self.optimizer.adopt(name, parameter)
        for shadow in self.shadows.values():
            shadow.grow(class_rows)

    def add_class(self, rng: Generator) -> None:
        self.network.head.add_class(rng)
        for shadow in self.shadows.values():
            shadow.add_class()

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        """Held, or to be held with `class_rows` classes."""
        more = sum(
            (class_rows - len(table)) * table.shape[1:].numel() * table.element_size()
            for table in self.network.head.parameters()
        )
        held = {"weights": self.network.nbytes + more}
        if not self.optimizer:
            return held
        copies = {name: shadow.nbytes + more for name, shadow in self.shadows.items()}
        return held | {
            "weight_average": copies.pop("average", 0),
            "weight_copies": sum(copies.values()),
            "optimizer": self.optimizer.nbytes + 2 * more,
        }

    def state_dict(self) -> State:
        followers = {name: part.state_dict() for name, part in self._followers().items()}
        return {"network": dict(self.network.state_dict())} | followers

    def load_state_dict(self, state: State) -> None:
        load_module(self.network, state["network"])
        for name, part in self._followers().items():
            part.load_state_dict(state[name])

    def _followers(self) -> Mapping[str, Optimizer | Shadow]:
        return {"optimizer": self.optimizer, **self.shadows} if self.optimizer else {}
