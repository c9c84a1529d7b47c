"""Predicting: inputs in batches, through a backbone with its batch norms folded."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, download_all, upload
from streamcl.core.errors import DivergedError
from streamcl.core.host import ExactArithmetic, default_torch_modes
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Readout
from streamcl.engine.model.weights import Weights
from streamcl.engine.recent.mixture import Mixture, Slow
from streamcl.memory.store import Store
from streamcl.networks.folding import Folded
from streamcl.networks.trace import pool_features
from streamcl.samples.kind import INPUTS, Fields
from streamcl.samples.labels import Label
from streamcl.samples.target_kind import TargetKind

FOLDED_ROWS = 4
NOT_FINITE_ANSWER = "the network's answer is not finite; lower its learning rate"


class Examined(NamedTuple):
    """A batch, on the host."""

    embeddings: np.ndarray
    #: The head's, before any calibration.
    outputs: np.ndarray
    #: The targets, where they are not the groups.
    values: np.ndarray | None = None


class Predictor:
    """For one call: it may hold weights derived from the learner's present ones."""

    def __init__(
        self,
        weights: Weights,
        readout: Readout,
        target: TargetKind,
        logit_scale: float = 1.0,
        offsets: np.ndarray | None = None,
        mixture: Mixture | None = None,
    ) -> None:
        self.weights, self.readout, self.target = weights, readout, target
        self.network = network = weights.serving_network
        #: One over the temperature that calibrates the probabilities.
        self.logit_scale = logit_scale
        #: The logarithms of the classes' prior, if they have one.
        self.offsets = None if offsets is None else offsets[: network.head.classes]
        self.mixture = mixture
        # A network that also trains might cache an inference tensor, which autograd refuses. And
        # in inference mode, dropout could not be given a generator.
        plain = network is weights.network or "evaluation" in network.trace.draws
        self.mode = torch.no_grad if plain else torch.inference_mode
        self._folded: Folded | None = None
        #: Where a caller that asks about the same inputs again lets frozen features be kept.
        self.memo: dict[bytes, Tensor] | None = None

    @property
    def features_are_fixed(self) -> bool:
        """Whether learning leaves every input's features as they are."""
        live = self.weights.network
        trains = self.weights.optimizer and (live.trace.blocks or live.keeps_running_statistics)
        return not (trains or live.inputs.observes or self.mixture)

    def flops(self) -> int:
        """The price of one sample's answer."""
        network = self.network
        head_flops = 2 * network.head.weight.numel() + self.readout.logits_flops()
        quick = self.mixture.flops(network.head.classes, learning=False) if self.mixture else 0
        tokens = 2 * network.inputs.most_tokens() * network.head.classes
        return network.trace.forward_flops_of(1) + head_flops + quick + tokens

    def batches(self, inputs: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """One at a time, so that `inputs` may be longer than would fit in memory."""
        kind = self.network.inputs
        remaining, rows = map(kind.reduced, inputs), kind.prediction_rows()
        while batch := list(islice(remaining, rows)):
            yield batch

    def answer(self, inputs: list[np.ndarray]) -> np.ndarray:
        """For one of `batches`: the probabilities, or a column of numbers."""
        if self.mixture:
            return self.mixed(self.examined(inputs))
        return self.finished(self.outputs(inputs))

    def outputs(self, inputs: list[np.ndarray]) -> np.ndarray:
        if self.network.inputs.vocabulary or self.network.inputs.line:
            return self.examined(inputs).outputs
        with self.working():
            return self.read_out(self.features(inputs))

    def mixed(self, examined: Examined) -> np.ndarray:
        """`answer`, for a batch that has been examined."""
        if not self.mixture:
            return self.finished(examined.outputs)
        _require_finite(examined.outputs)
        return np.array(list(map(self.mixture.answer, self.each(examined))))

    def each(self, examined: Examined) -> Iterator[Slow]:
        for embedding, outputs in zip(examined.embeddings, examined.outputs, strict=True):
            yield Slow(embedding, outputs.astype(np.float64), self.logit_scale, self.offsets)

    def answer_one(self, values: np.ndarray) -> np.ndarray:
        return self.answer([self.network.inputs.reduced(values)])

    def read_out(self, features: Tensor) -> np.ndarray:
        return download(self.readout.logits(self.network.head, features))

    def finished(self, outputs: np.ndarray) -> np.ndarray:
        """In float64, so that each row of probabilities sums to 1 within 1e-9."""
        _require_finite(outputs := outputs.astype(np.float64))
        if self.offsets is not None:
            outputs += self.offsets / self.logit_scale
        return self.target.decode(outputs, self.logit_scale)

    def examine(self, batch: Fields) -> Examined:
        network, inputs, values = self.network, self.network.inputs, self.target.values(batch)
        with self.working(), self._folding(len(batch[INPUTS])):
            features = network.features(batch, training=False)
            outputs = self._with_line(self.readout.logits(network.head, features), batch[INPUTS])
            found = download_all(self.readout.embeddings(inputs, batch, features), outputs, values)
        embeddings, scores, amounts = (part.reshape(len(features), -1) for part in found)
        embeddings = embeddings.astype(np.float32)
        if inputs.vocabulary and (tokens := inputs.found(batch[INPUTS])):
            scores = scores + inputs.vocabulary.outputs(tokens, *scores.shape)
            embeddings = inputs.with_tokens(embeddings, batch[INPUTS])
        return Examined(embeddings, scores, None if values is None else amounts)

    def examined(self, inputs: list[np.ndarray]) -> Examined:
        """`examine` for one of `batches`."""
        batches, order = self._by_shape(inputs)
        embeddings, outputs, _ = zip(*(self.examine({INPUTS: b}) for b in batches), strict=True)
        return Examined(np.concatenate(embeddings)[order], np.concatenate(outputs)[order])

    def generate(self, inputs: list[np.ndarray]) -> list[str]:
        """In place of `answer`, for a generative target."""
        network = self.network
        with self.working(), network.running(training=False):
            return network.inputs.generate(network.backbone, inputs)

    def routes(self, inputs: list[np.ndarray]) -> list[Label | None] | None:
        """For a learner that sends each input to one task: that task's id."""
        return None

    def for_export(self) -> "Predictor":
        """One whose `traced` reads nothing from the host."""
        return self

    def traced_features(self, *given: Tensor) -> Tensor:
        batch = self.network.inputs.from_onnx(*given)
        return pool_features(self.network.backbone(batch), batch.shape[0])

    def traced(self, *given: Tensor) -> Tensor:
        """`answer` in tensor operations alone, for export, and so with no quick readers."""
        network = self.network
        outputs = self.readout.logits(network.head, self.traced_features(*given))
        outputs = self._with_line(outputs, given[0])
        if (wide := network.inputs.traced_outputs(network.head.classes, *given)) is not None:
            outputs = outputs + wide
        if self.offsets is not None:
            outputs = outputs + torch.tensor(self.offsets / self.logit_scale, dtype=outputs.dtype)
        return self.target.decode_traced(outputs, self.logit_scale)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around `features` and `read_out`."""
        with default_torch_modes(), ExactArithmetic(self.network.device), self.mode():
            yield

    def features(self, inputs: list[np.ndarray]) -> Tensor:
        if len(inputs) == 1:
            return self._features_of_one(upload(np.array(inputs), self.network.device))
        batches, order = self._by_shape(inputs)
        with self._folding(len(inputs)):
            found = [self.network.features({INPUTS: batch}, training=False) for batch in batches]
        return found[0] if len(found) == 1 else torch.cat(found)[upload(order, self.network.device)]

    def _with_line(self, outputs: Tensor, batch: Tensor) -> Tensor:
        inputs = self.network.inputs
        return (
            outputs + self.target.as_outputs(inputs.along_line(batch)) if inputs.line else outputs
        )

    def _features_of_one(self, batch: Tensor) -> Tensor:
        network, weights = self.network, self.weights
        self._folded = self._folded or weights.folded(afresh=False)
        flat = weights.flat.get(network) if self._folded is weights.prepared else None
        if not flat:
            with self._folding(1):
                return network.features({INPUTS: batch}, training=False, alone=True)
        with network.running(training=False, alone=True):
            return pool_features(flat(network.inputs.prepare(batch)), 1).float()

    def _folding(self, rows: int) -> AbstractContextManager[object]:
        """A few rows take less time than folding would, unless it is already done."""
        if not self._folded:
            self._folded = self.weights.folded(afresh=rows >= FOLDED_ROWS)
        return self._folded.applied() if self._folded else nullcontext()

    def _by_shape(self, inputs: list[np.ndarray]) -> tuple[list[Tensor], np.ndarray]:
        """A batch for each shape, and where each input lies in them."""
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for row, values in enumerate(inputs):
            by_shape.setdefault(values.shape, []).append(row)
        batches = (np.array([inputs[row] for row in rows]) for rows in by_shape.values())
        order = np.array([row for rows in by_shape.values() for row in rows]).argsort()
        return [upload(batch, self.network.device) for batch in batches], order


def _require_finite(outputs: np.ndarray) -> None:
    if not math.isfinite(np.add.reduce(outputs, None)):
        raise DivergedError(NOT_FINITE_ANSWER)


class StorePredictor:
    """Predicts on the samples that a memory holds."""

    def __init__(self, context: TrainContext) -> None:
        self.context, self.network, self.store = (
            context,
            context.weights.network,
            context.memory.store,
        )
        #: While it is set, it gives the embeddings and the outputs of the store's slots.
        self.shortcut: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None

    def examine(self, store: Store, slots: np.ndarray) -> Examined:
        context = self.context
        if self.shortcut and store is self.store:
            values = context.target.values(store.fields)
            own = None if values is None else download(values)[slots].reshape(len(slots), -1)
            return Examined(*self.shortcut(slots), own)
        batch = self.network.inputs.collated(store.read(slots))
        return Predictor(context.weights, context.parts.readout, context.target).examine(batch)

    def embeddings(self, store: Store, slots: np.ndarray) -> np.ndarray:
        """A table's are its prepared columns, which take no pass."""
        inputs, is_plain = self.network.inputs, type(self.context.parts.readout) is Readout
        if self.shortcut or not (inputs.is_surveyed and is_plain):
            return self.examine(store, slots).embeddings
        found = download(inputs.prepare(batch := store.read(slots)[INPUTS]))
        return inputs.with_tokens(found, batch) if inputs.vocabulary else found

    def columns(self) -> Tensor:
        """For a kind of input that `observes`: its `columns_of` all that the store holds."""
        return self.network.inputs.columns_of(self.store.fields[INPUTS][: self.store.size])

    def flops(self, rows: int) -> int:
        """Texts are billed at the longest that they may be."""
        each = 2 * self.network.head.weight.numel() + self.store.decoding_flops
        each += 2 * self.network.inputs.most_tokens() * self.network.head.classes
        return self.network.trace.forward_flops_of(rows) + rows * each
