"""An input as a point: its frozen features as a unit vector, beside any scaled columns."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import download, download_all, upload
from streamcl.core.state import Part
from streamcl.engine.components import TrainContext
from streamcl.engine.model.network import Network
from streamcl.engine.predictor import Examined, Predictor, StorePredictor
from streamcl.memory.store import Store
from streamcl.recipes.kernel.local import LocalFit, held_points
from streamcl.samples.kind import INPUTS

#: The field in which the store keeps a table's raw columns.
COLUMNS = "raw_columns"
#: Beside the texts' variance of about 1: that which all columns share, and that which goes to them
#: by how much each says of the target.
EVEN_VARIANCE, EARNED_VARIANCE = 0.15, 0.5


class Points(StorePredictor, Part):
    arrays = ("scales",)

    def __init__(self, context: TrainContext, fit: LocalFit) -> None:
        super().__init__(context)
        self.weights = context.weights
        self.fit, self.inputs, width = fit, self.network.inputs, fit.trend.width
        self.cut, columns = self.inputs.frozen_values, self.inputs.count_columns(width)
        self.scales, self.frozen_width = torch.zeros(columns), width - columns
        #: The last single input's digest and features. A sample that was just predicted on takes
        #: no second pass to be learned, though it is billed for one.
        self._last: tuple[bytes, bytes] = b"", b""
        #: By digest, the features of the inputs that are about to be learned.
        self._foreseen: dict[bytes, Tensor] = {}
        #: Likewise the last single point, with the state that it met, and its outputs.
        self._answered: tuple[object, bytes] = None, b""

    def of_one(self, batch: Tensor) -> Tensor:
        """To the bit the same, whether it is asked about or learned."""
        if self.cut == 0:
            return self._joined(None, batch)
        batch = self.inputs.collated({INPUTS: batch})[INPUTS]
        (digest, kept), own = self._last, self._digest(download(batch)[0])
        if own != digest:
            found = self._foreseen[own] if own in self._foreseen else self._frozen(batch)
            self._last = own, (kept := download(found).tobytes())
        frozen = upload(np.frombuffer(kept, np.float32)[None].copy(), self.network.device)
        return self._joined(frozen, batch)

    def of_many(self, inputs: list[np.ndarray], memo: dict[bytes, Tensor] | None) -> Tensor:
        batch = None if self.cut is None else upload(np.array(inputs), self.network.device)
        if self.cut == 0:
            return self._joined(None, batch)
        digests, known = list(map(self._digest, inputs)), {} if memo is None else memo
        known |= self._encoded(
            {d: x for d, x in zip(digests, inputs, strict=True) if d not in known}
        )
        return self._joined(torch.stack([known[digest] for digest in digests]), batch)

    def foresee(self, inputs: list[np.ndarray]) -> None:
        own = (self.inputs.collated({INPUTS: torch.from_numpy(x[None])})[INPUTS] for x in inputs)
        digests = (self._digest(batch[0].numpy()) for batch in own)
        self._foreseen = self._encoded(dict(zip(digests, inputs, strict=True)))

    def traced(self, *given: Tensor) -> Tensor:
        if parts := self.inputs.traced_parts(self.weights.serving_network.backbone, *given):
            return torch.cat([on_the_sphere(parts[0]), parts[1] * self.scales], 1)
        features = Predictor(self.context.weights, self.fit, self.fit.target).traced_features(
            *given
        )
        return normalize(features) if self.cut is None else features * self.scales

    def rescale(self, targets: Tensor) -> None:
        """Standardise the stored columns anew, and weigh each by its correlation with `targets`."""
        store = self.store
        self.inputs.refresh()
        columns = self._columns(store.fields[COLUMNS][: store.size])
        centred, targets = columns - columns.mean(0), targets - targets.mean(0)
        variances, spreads = centred.square().mean(0), targets.square().mean(0)
        squared = (centred.T @ targets / store.size).square() / (variances[:, None] * spreads)
        by_chance = 2 * (spreads > 0).sum() / store.size
        told = (squared.nan_to_num(0, 0).sum(1) - by_chance).clamp(0, 1)
        earned = EARNED_VARIANCE * told / told.sum().clamp(min=1) / variances.clamp(min=0.05)
        self.scales.copy_((EVEN_VARIANCE / variances.sum().clamp(min=1) + earned).sqrt())
        held = held_points(store)
        held[:, self.frozen_width : -1] = columns * self.scales
        held[:, -1] = held[:, :-1].square().sum(1)

    def rescale_flops(self) -> int:
        """For each stored sample."""
        passes = self.network.trace.forward_flops_of(1) if self.cut == 0 else 0
        return passes + 2 * len(self.scales) * (len(self.fit.naming) + 5)

    def forget_last(self) -> None:
        self._last, self._foreseen = (b"", b""), {}
        self.outdate()

    def outdate(self) -> None:
        """The fit has changed."""
        self._answered = None, b""

    @torch.no_grad()
    def examine(self, store: Store, slots: np.ndarray) -> Examined:
        batch = store.read(slots)
        if store is self.store:
            points = batch[INPUTS].flatten(1)[:, :-1]
        else:
            points = torch.cat([self.of_one(one) for one in batch[INPUTS].split(1)])
        return self.examined(points, self.fit.target.values(batch))

    def examined(self, points: Tensor, values: Tensor | None) -> Examined:
        embeddings, targets = (p.reshape(len(points), -1) for p in download_all(points, values))
        embeddings, head = embeddings.astype(np.float32), self.network.head
        asked = embeddings.tobytes(), self.store.generation, head.classes
        if (answered := self._answered)[0] != asked:
            answered = asked, download(self.fit.logits(head, points)).tobytes()
            self._answered = answered if len(points) == 1 else (None, b"")
        outputs = np.frombuffer(answered[1], np.float32).reshape(len(points), -1).copy()
        return Examined(embeddings, outputs, None if values is None else targets)

    def embeddings(self, store: Store, slots: np.ndarray) -> np.ndarray:
        if store is not self.store:
            return super().embeddings(store, slots)
        return download(held_points(store).index_select(0, upload(slots, store.device))[:, :-1])

    def columns(self) -> Tensor:
        return self.store.fields[COLUMNS][: self.store.size].flatten(1)

    def flops(self, rows: int) -> int:
        return rows * (self.fit.logits_flops() + 2 * self.network.head.weight.numel())

    def _encoded(self, inputs: dict[bytes, np.ndarray]) -> dict[bytes, Tensor]:
        by_shape, found = dict[object, dict[bytes, np.ndarray]](), dict[bytes, Tensor]()
        for digest, values in inputs.items():
            by_shape.setdefault(values.shape, {})[digest] = values
        for group in by_shape.values():
            features = self._frozen(upload(np.array(list(group.values())), self.network.device))
            found |= zip(group, features, strict=True)
        return found

    def _frozen(self, batch: Tensor) -> Tensor:
        return encoded(self.weights.serving_network, batch)

    def _columns(self, raw: Tensor) -> Tensor:
        return self.inputs.column_features(
            raw, lambda batch: self.network.features({INPUTS: batch}, training=False)
        )

    def _joined(self, frozen: Tensor | None, batch: Tensor | None) -> Tensor:
        parts = [] if frozen is None else [frozen]
        if self.cut is not None and batch is not None:
            parts.append(self._columns(batch[:, self.cut :]) * self.scales)
        return torch.cat(parts, 1)

    def _digest(self, values: np.ndarray) -> bytes:
        part = values[: self.cut]
        return hashlib.sha256(repr(part.shape).encode() + part.tobytes()).digest()


class PointPredictor(Predictor):
    """Its features are points."""

    points: Points
    #: Whether another encoder may come to answer.
    may_change = False

    @property
    def features_are_fixed(self) -> bool:
        return super().features_are_fixed and not self.may_change

    def features(self, inputs: list[np.ndarray]) -> Tensor:
        if len(inputs) == 1:
            return self.points.of_one(upload(np.array(inputs), self.network.device))
        is_frozen = self.network is self.weights.network
        return self.points.of_many(inputs, self.memo if is_frozen else None)

    def outputs(self, inputs: list[np.ndarray]) -> np.ndarray:
        return self.examined(inputs).outputs

    def examined(self, inputs: list[np.ndarray]) -> Examined:
        with self.working():
            return self.points.examined(self.features(inputs), None)

    def for_export(self) -> Predictor:
        self.readout = self.points.fit.for_export(self.network.head)
        return self

    def traced_features(self, *given: Tensor) -> Tensor:
        return self.points.traced(*given)


def encoded(network: Network, batch: Tensor) -> Tensor:
    """The part of each point that comes from the encoder."""
    return on_the_sphere(network.features({INPUTS: batch}, training=False))


def on_the_sphere(features: Tensor) -> Tensor:
    """Of several texts, each has an equal part of the length."""
    return normalize(features, dim=-1).flatten(1) / math.sqrt(math.prod(features.shape[1:-1]))
