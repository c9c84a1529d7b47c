"""The features that a closed-form head sums: a frozen backbone's, or a table's own columns."""

import numpy as np
import torch
from torch import Tensor, nn

from streamcl.core.devices import download, download_all, upload
from streamcl.engine.components import TrainContext
from streamcl.engine.interfaces import Readout
from streamcl.engine.predictor import Examined, StorePredictor
from streamcl.memory.store import Store
from streamcl.recipes.closed_form.heads import ClosedForm
from streamcl.recipes.closed_form.tables import OnColumns
from streamcl.rules.columns import FIRST_VALUES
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

    def columns(self) -> Tensor:
        """It holds features, and no inputs."""
        return self.store.fields[INPUTS].new_zeros(0, self.network.inputs.shape.height).double()

    def origins_in(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The columns that are measured from a value of one of these samples."""
        return np.zeros(0, np.int64)

    def move_origins(self, columns: np.ndarray, others: np.ndarray) -> None:
        """To the mean of these other stored samples, which are out of the sums meanwhile."""

    def holds_outliers(self) -> bool:
        return False

    def replace_outliers(self) -> None:
        """In the store. The sums must then be made again."""


class ColumnEmbedder(Embedder):
    """Its features are a table's values less their columns' origins, with 0 for the missing."""

    def __init__(self, context: TrainContext, form: OnColumns, inputs: Vectors) -> None:
        super().__init__(context, form)
        self.table, form.inputs, inputs.scaling_is_given = inputs.columns, inputs, True
        self.table.keeps_origins = True

    def features(self, sample: Fields) -> Tensor:
        origins = upload(self.table.origins, self.network.device)
        return self._clipped((sample[INPUTS].flatten(1) - origins).nan_to_num_())

    def examined(self, features: Tensor, lifted: Tensor) -> Examined:
        values = features + upload(self.table.origins, features.device)
        standardised = self.network.inputs.prepare(values)
        return super().examined(standardised, standardised)

    def columns(self) -> Tensor:
        if not self.store.size:
            return super().columns()
        rows, device = self.stored(np.arange(self.store.size)), self.network.device
        has_gaps = upload(self.table.counts < self.table.samples, device)
        return (rows + upload(self.table.origins, device)).masked_fill(
            (rows == 0) & has_gaps, torch.nan
        )

    def origins_in(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        origins = self.table.origins
        rows = download(self.context.memory.recent.read(positions)[INPUTS].flatten(1)) - origins
        if len(slots):
            rows = np.concatenate([rows, download(self.stored(slots))])
        return np.flatnonzero((origins != 0) & (np.abs(rows) <= 0.5).any(0))

    def move_origins(self, columns: np.ndarray, others: np.ndarray) -> None:
        origins, device = self.table.origins, self.network.device
        shifts = np.zeros_like(origins)
        shifts[columns] = -origins[columns]
        if len(others):
            rows = download(self.stored(others))
            means = (rows.sum(0) / np.maximum((rows != 0).sum(0), 1)).round()
            shifts[columns] = np.where(rows.any(0), np.where(means, means, 1), shifts)[columns]
            has_gaps = self.table.counts < self.table.samples
            moved = np.where((rows == 0) & has_gaps, 0, rows - shifts)
            self.store.fields[INPUTS][upload(others, device), :, 0, 0] = upload(moved, device)
        self.form.sums -= upload(self.form.counts[:, None] * shifts, device)
        origins += shifts
        self.network.inputs.buffers["standardisation"][::2].zero_()  # The next solve sets them.

    def holds_outliers(self) -> bool:
        """Whether a value is found to be wild, that could not be judged when it came."""
        store = self.store
        if not (self.table.healed and store.arrivals >= FIRST_VALUES):
            return False
        return bool(store.size == self.form.counts.sum())

    def replace_outliers(self) -> None:
        store, columns = self.store, self.table
        rows, (low, high, *_) = self.stored(np.arange(store.size)), columns.bounds()
        # A wild first value is no origin.
        is_wild = (columns.origins != 0) & ((columns.origins < low) | (columns.origins > high))
        origins = np.where(is_wild, columns.means.round(), columns.origins)
        rows = rows + upload(columns.origins - origins, rows.device)
        columns.origins[:] = origins
        usual = upload(self.table.means - self.table.origins, rows.device)
        store.fields[INPUTS][: store.size, :, 0, 0] = rows.where(rows == self._clipped(rows), usual)
        self.table.healed[...] = False

    def _clipped(self, rows: Tensor) -> Tensor:
        """One wild value must not flatten a column for good. A 0 may stand for a missing one."""
        low, high, *tamed = upload(self.table.bounds() - self.table.origins, rows.device)
        has_gaps = upload(self.table.counts < self.table.samples, rows.device)
        is_usual = (rows == rows.clamp(low, high)) | ((rows == 0) & has_gaps)
        return rows.where(is_usual, rows.clamp(*tamed))
