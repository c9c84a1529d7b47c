"""Training against the network as the last segment left it, and herding exemplars with it."""

from collections.abc import Hashable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.labels import Label
from streamcl.core.part import Part
from streamcl.core.runtime import upload
from streamcl.engine.graphs import Feed
from streamcl.engine.network import Network
from streamcl.engine.objectives import sigmoid_distillation
from streamcl.engine.parts import Parts
from streamcl.engine.segments import Segments
from streamcl.engine.step import Trainer
from streamcl.memory.episodic import Batch
from streamcl.memory.herding import Herded, herding_flops


class _Backlog(Part):
    arrays = ("owed_to_updates",)
    class_arrays = ("unherded",)

    def __init__(self) -> None:
        self.unherded = np.zeros(0, np.bool_)
        #: FLOPs that updates get before the next class is herded, so that they never starve.
        self.owed_to_updates = np.zeros((), np.int64)


class Distiller(Trainer):
    def __init__(
        self, network: Network, trace: Trace, parts: Parts, forced_depth: int | None
    ) -> None:
        super().__init__(network, trace, parts, forced_depth)
        if not (parts.segments and isinstance(parts.admission, Herded)):
            raise TypeError("distilling needs segments and a herded memory")
        self.segments: Segments = parts.segments
        self.exemplars: Herded = parts.admission
        self.teacher = self._add_shadow("teacher")
        self.backlog = _Backlog()

    def tables(self) -> dict[str, Part]:
        return super().tables() | {"backlog": self.backlog}

    def announce(self, label: int, task: Label | None) -> None:
        if self.segments.opens_with(label, task):
            self.teacher.copy_from_live()
            self.backlog.unherded[self.exemplars.unranked_classes(self.memory.store)] = True

    def spend(self, ledger: Ledger, rng: Generator) -> None:
        backlog = self.backlog
        while True:
            if backlog.owed_to_updates <= 0 and backlog.unherded.any():
                if not self._try_herding(int(backlog.unherded.argmax()), ledger):
                    return
            elif ledger.credit >= (flops := self.flops_to_change()):
                self.step(ledger, rng)
                backlog.owed_to_updates[...] = max(0, int(backlog.owed_to_updates) - flops)
            else:
                return

    @torch.no_grad()
    def _try_herding(self, label: int, ledger: Ledger) -> bool:
        store, rows = self.memory.store, self.trace.rows
        slots = np.flatnonzero(store.labels == label)
        batches = [slots[start : start + rows] for start in range(0, len(slots), rows)]
        flops = herding_flops(len(slots), self.trace.feature_width)
        flops += sum(self.trace.forward_flops_of(len(batch)) for batch in batches)
        if flops > ledger.credit:
            return False
        ledger.pay({"herding": flops})
        if batches:
            features = [self.teacher.network.features(store.read(b), False) for b in batches]
            self.exemplars.rank(store, slots, torch.cat(features))
        self.backlog.unherded[label] = False
        self.backlog.owed_to_updates[...] = flops
        return True

    def _feed(self, batch: Batch, rng: Generator) -> dict[str, Tensor]:
        old = upload(~self.segments.arriving, self.network.device)
        return super()._feed(batch, rng) | {"old": old}

    def _layout(self) -> Hashable:
        return super()._layout(), bool(self.segments.closed)

    def _loss(self, logits: Tensor, feed: Feed) -> Tensor:
        taught = logits.detach()  # before the first boundary no class is old
        if self.segments.closed:
            teacher = self.teacher.network
            with torch.no_grad():
                taught = teacher.head.padded(
                    teacher.features(feed["images"], False), feed["active"]
                )
        return sigmoid_distillation(logits, feed["targets"], taught, feed["old"])

    def _price(self, depth: int, length: int) -> dict[str, int]:
        price = super()._price(depth, length)
        return price | {"teacher": min(price["teacher"], price["forward"])}

    def _varying_price(self) -> dict[str, int]:
        teacher_flops = self.prices[0]["forward"] if self.segments.closed else 0
        return super()._varying_price() | {"teacher": teacher_flops}
