"""The state of a learner of vectors or feature dicts."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.random import Generator

from streamcl.budget.ledger import Ledger
from streamcl.core.images import Shape
from streamcl.core.labels import Label
from streamcl.core.runtime import upload
from streamcl.engine.base import Engine
from streamcl.engine.columns import Columns
from streamcl.engine.predict import Prediction
from streamcl.engine.state import LearnerState


class FeatureState(LearnerState):
    """Samples are stored raw, so a replayed one is standardised by today's statistics."""

    def __init__(self, engine: Engine, ledger: Ledger, rng: Generator, columns: Columns) -> None:
        super().__init__(engine, ledger, rng)
        self.columns = self.tables["columns"] = columns

    def shape_of(self, sample: np.ndarray) -> Shape:
        self.columns.check(sample)
        return self.network.input_shape

    def prediction(self, task: Label | None) -> Prediction:
        return _FeaturePrediction(self.engine, self.columns)

    def learn(
        self, pixels: np.ndarray, label: Label, task: Label | None, earns: bool = True
    ) -> None:
        super().learn(self.columns.observe(pixels), label, task, earns)

    def _spend(self) -> None:
        # Only with an update, so that predictions hold between them.
        if self.ledger.covers(self.engine.flops_to_change()):
            standardisation = upload(self.columns.standardisation(), self.network.device)
            self.network.get_buffer("standardisation").copy_(standardisation)
        super()._spend()


class _FeaturePrediction(Prediction):
    def __init__(self, engine: Engine, columns: Columns) -> None:
        super().__init__(engine)
        self.columns = columns
        self.features_are_fixed = False  # A key may yet get a column.

    def batches(self, images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        return super().batches(map(self.columns.placed, images))
