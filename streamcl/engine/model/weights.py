"""A network's weights, with all that follows their shape as classes arrive."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from numpy.random import Generator

from streamcl.core.state import State, load_module
from streamcl.engine.model.copies import ModelCopy, ModelEma
from streamcl.engine.model.network import Network
from streamcl.engine.model.optimizer import Optimizer
from streamcl.networks.flat import Step, flattened
from streamcl.networks.folding import Folded


class SharedLock(Protocol):
    """Held while a learner is used, where other threads predict."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def lent(self) -> AbstractContextManager[None]:
        """For its holder: let others have it during the block."""


class Weights:
    def __init__(self, network: Network) -> None:
        self.network = network
        #: The network that answers: the live one, or one of the copies.
        self.serving_network = network
        #: None where nothing learns by gradients.
        self.optimizer: Optimizer | None = None
        self.model_copies: dict[str, ModelCopy] = {}
        self.skipped_in_a_row = 0
        #: The predictor's folded weights, where they have bytes of their own, and are kept.
        self.prepared: Folded | None = None
        self.prepared_is_stale = True
        #: For the usual predictor, the quickest way from one prepared image to its features.
        self.flat: dict[Network, Step | None] = {}
        self.lock: SharedLock | None = None
        #: What answers during an update, where the live network would otherwise.
        self.serving_copy: ModelCopy | None = None

    def prepare(self, max_nbytes: float) -> None:
        """Keep folded weights between predictions, if they take no more than this."""
        folded = self.serving_network.folded()
        self.prepared = folded if folded and folded.nbytes <= max_nbytes else None
        self.flat = {self.serving_network: flattened(self.serving_network.backbone, self.prepared)}

    def folded(self, afresh: bool) -> Folded | None:
        """Without kept ones, they are made only `afresh`, and last for one call."""
        if self.lock and self.serving_network is self.network and not self.optimizer:
            return None  # Folding changes the layers, which the learning thread may be running.
        if self.prepared and not (
            self.serving_copy and self.serving_network is self.serving_copy.network
        ):
            if self.prepared_is_stale:
                self.prepared.refresh()
                self.prepared_is_stale = False
            return self.prepared
        return folded.refresh() if afresh and (folded := self.serving_network.folded()) else None

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around long work that changes nothing but the live network. Others predict meanwhile."""
        usual, trains = (
            self.serving_network,
            self.serving_network is self.network and self.optimizer,
        )
        if not self.lock or (trains and not self.serving_copy):
            yield
            return
        if trains and self.serving_copy:
            self.serving_copy.copy_from_live()
            self.serving_network = self.serving_copy.network
        try:
            with self.lock.lent():
                yield
        finally:
            self.serving_network = usual

    def grow(self, class_rows: int) -> None:
        self.network.head.grow(class_rows)
        if self.optimizer:
            for name, parameter in self.network.head.named_parameters("head"):
                self.optimizer.adopt(name, parameter)
        for model_copy in self.copies().values():
            model_copy.grow(class_rows)

    def add_classes(self, classes: int, rng: Generator) -> None:
        """Until there are that many."""
        while self.network.head.classes < classes:
            self.network.head.add_class(rng)
        for model_copy in self.copies().values():
            model_copy.add_class()

    def drop_class(self, index: int, into: int | None) -> None:
        self.network.head.drop_class(index, into)
        if self.optimizer:
            self.optimizer.drop_class(index)
        for model_copy in self.copies().values():
            model_copy.drop_class(index, into)

    def restart_average(self) -> None:
        if isinstance(average := self.model_copies.get("average"), ModelEma):
            average.steps = 0

    def copies(self) -> dict[str, ModelCopy]:
        return self.model_copies | ({"published": self.serving_copy} if self.serving_copy else {})

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        """Held, or to be held with `class_rows` classes."""
        more = sum(
            (class_rows - len(table)) * table.shape[1:].numel() * table.element_size()
            for table in self.network.head.parameters()
        )
        held = {"weights": self.network.nbytes + more}
        if self.prepared:
            held["predictor"] = self.prepared.nbytes
        if self.serving_copy:
            held["published"] = self.serving_copy.nbytes + more
        if not self.optimizer:
            return held
        copies = {name: model_copy.nbytes + more for name, model_copy in self.model_copies.items()}
        return held | {
            "weight_average": copies.pop("average", 0),
            "weight_copies": sum(copies.values()),
            "optimizer": self.optimizer.nbytes + 2 * more,
        }

    def state_dict(self) -> State:
        followers = {name: part.state_dict() for name, part in self._followers().items()}
        own = {"network": dict(self.network.state_dict()), "skipped": self.skipped_in_a_row}
        return own | followers | {"folded": bool(self.prepared)}

    def load_state_dict(self, state: State) -> None:
        load_module(self.network, state["network"])
        if not state["folded"]:
            self.prepare(0)
        self.load_followers(state)

    def load_followers(self, state: State) -> None:
        self.skipped_in_a_row = state["skipped"]
        for name, part in self._followers().items():
            part.load_state_dict(state[name])

    def _followers(self) -> Mapping[str, Optimizer | ModelCopy]:
        return {"optimizer": self.optimizer, **self.model_copies} if self.optimizer else {}
