"""The features that a closed-form head sums: a frozen backbone's, or a table's own columns."""

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download_all, upload
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Readout
from streamcl.engine.predictor import Examined, StorePredictor
from streamcl.memory.store import Store
from streamcl.recipes.closed_form.heads import ClosedForm
from streamcl.recipes.closed_form.tables import OnColumns
from streamcl.samples.columns import FIRST_VALUES
from streamcl.samples.kind import INPUTS, Fields, InputKind
from streamcl.samples.vectors import Vectors


class Lifted(Readout):
    def __init__(self, form: ClosedForm) -> None:
        self.form = form

    def head_width(self, feature_width: int) -> int:
        return self.form.width

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        return self.of_lifted(head, self.form.lift(features))

    def of_lifted(self, head: nn.Module, lifted: Tensor) -> Tensor:
        logits = head(lifted)
        return self.form.with_means(logits, lifted) if self.form.unsolved() else logits

    def logits_flops(self) -> int:
        return self.form.lift_flops() + self.form.means_flops() * bool(self.form.unsolved())

    def embeddings(self, inputs: InputKind, batch: Fields, features: Tensor) -> Tensor:
        """The memory holds features, and no inputs."""
        return self.form.embeddings(features)


class Embedder(StorePredictor):
    def __init__(self, context: TrainContext, form: ClosedForm) -> None:
        super().__init__(context)
        self.form, self.readout = form, Lifted(form)

    def features(self, sample: Fields) -> Tensor:
        return self.network.features(sample, training=False)

    def stored(self, slots: np.ndarray) -> Tensor:
        return self.store.read(slots)[INPUTS].flatten(1)

    @torch.no_grad()
    def examine(self, store: Store, slots: np.ndarray) -> Examined:
        if store is not self.store:
            return super().examine(store, slots)
        features = self.stored(slots)
        return self.examined(features, self.form.lift(features))

    def examined(self, features: Tensor, lifted: Tensor) -> Examined:
        logits = self.readout.of_lifted(self.network.head, lifted)
        both = download_all(self.form.embeddings(features), logits)
        embeddings, outputs = (part.reshape(len(features), -1) for part in both)
        return Examined(embeddings.astype(np.float32), outputs)

    def flops(self, rows: int) -> int:
        return rows * (self.readout.logits_flops() + 2 * self.network.head.weight.numel())

    def holds_outliers(self) -> bool:
        return False

    def replace_outliers(self) -> None:
        """In the store. The sums must then be made again."""


class ColumnEmbedder(Embedder):
    """Its features are a table's values less their columns' origins, with 0 for the missing."""

    def __init__(self, context: TrainContext, form: OnColumns, inputs: Vectors) -> None:
        super().__init__(context, form)
        self.columns, form.inputs, inputs.scaling_is_given = inputs.columns, inputs, True

    def features(self, sample: Fields) -> Tensor:
        origins = upload(self.columns.origins, self.network.device)
        return self._clipped((sample[INPUTS].flatten(1) - origins).nan_to_num_())

    def examined(self, features: Tensor, lifted: Tensor) -> Examined:
        values = features + upload(self.columns.origins, features.device)
        standardised = self.network.inputs.prepare(values)
        return super().examined(standardised, standardised)

    def holds_outliers(self) -> bool:
        """Whether a value is found to be wild, that could not be judged when it came."""
        store = self.store
        if not (self.columns.healed and store.arrivals >= FIRST_VALUES):
            return False
        return bool(store.size == self.form.counts.sum())

    def replace_outliers(self) -> None:
        store, columns = self.store, self.columns
        rows, (low, high, *_) = self.stored(np.arange(store.size)), columns.bounds()
        # A wild first value is no origin.
        is_wild = (columns.origins != 0) & ((columns.origins < low) | (columns.origins > high))
        origins = np.where(is_wild, columns.means.round(), columns.origins)
        rows = rows + upload(columns.origins - origins, rows.device)
        columns.origins[:] = origins
        usual = upload(self.columns.means - self.columns.origins, rows.device)
        store.fields[INPUTS][: store.size, :, 0, 0] = rows.where(rows == self._clipped(rows), usual)
        self.columns.healed[...] = False

    def _clipped(self, rows: Tensor) -> Tensor:
        """One wild value must not flatten a column for good. A 0 may stand for a missing one."""
        low, high, *tamed = upload(self.columns.bounds() - self.columns.origins, rows.device)
        has_gaps = upload(self.columns.counts < self.columns.samples, rows.device)
        is_usual = (rows == rows.clamp(low, high)) | ((rows == 0) & has_gaps)
        return rows.where(is_usual, rows.clamp(*tamed))
