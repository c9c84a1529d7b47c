"""Predicting: inputs in batches, through a backbone with its batch norms folded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from streamcl.core.devices import download, upload
from streamcl.core.host import ExactFloat32, own_modes
from streamcl.engine.roles import Readout
from streamcl.engine.weights import Weights
from streamcl.samples.kind import INPUTS
from streamcl.samples.labels import Label
from streamcl.samples.prompts import Prompts


class Prediction:
    """For one call: it holds weights derived from the learner's present ones."""

    def __init__(self, weights: Weights, readout: Readout) -> None:
        self.weights = weights
        self.readout = readout
        self.network = network = weights.predictor
        # A network that also trains might cache an inference tensor, which autograd refuses. And
        # in inference mode, dropout could not be given a generator.
        plain = network is weights.network or "evaluation" in network.trace.draws
        self.mode = torch.no_grad if plain else torch.inference_mode
        with torch.no_grad():
            self.folded = network.folded()

    @property
    def features_are_fixed(self) -> bool:
        """Whether learning leaves every input's features as they are."""
        live = self.weights.network
        trains = self.weights.optimizer and (live.trace.blocks or live.keeps_running_statistics)
        return not (trains or live.inputs.observes)

    def batches(self, inputs: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """One at a time, so that `inputs` may be longer than would fit in memory."""
        kind = self.network.inputs
        remaining, rows = map(kind.reduced, inputs), kind.prediction_rows()
        while batch := list(islice(remaining, rows)):
            yield batch

    def answer(self, inputs: list[np.ndarray]) -> np.ndarray:
        """The probabilities for one of `batches`."""
        with self.working():
            return self.probabilities(self.features(inputs))

    def written(self, inputs: list[np.ndarray]) -> list[str]:
        """In place of `answer`, for a learner that writes."""
        network = self.network
        assert isinstance(network.inputs, Prompts)
        with self.working(), network.running(training=False):
            return network.inputs.written(network.backbone, inputs)

    def routes(self, inputs: list[np.ndarray]) -> list[Label | None] | None:
        """For a learner that sends each input to one task: that task's id."""
        return None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around `features` and `probabilities`."""
        with own_modes(), ExactFloat32(self.network.device), self.mode(), self.folded.applied():
            yield

    def probabilities(self, features: Tensor) -> np.ndarray:
        """In float64, so that each row sums to 1 within 1e-9."""
        return download(self.readout.logits(self.network.head, features).double().softmax(1))

    def features(self, inputs: list[np.ndarray]) -> Tensor:
        network = self.network
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for row, values in enumerate(inputs):
            by_shape.setdefault(values.shape, []).append(row)
        found = []
        for rows in by_shape.values():
            batch = upload(np.array([inputs[row] for row in rows]), network.device)
            found.append(network.features({INPUTS: batch}, training=False))
        if len(found) == 1:
            return found[0]
        order = np.argsort(np.concatenate(list(by_shape.values())))
        return torch.cat(found)[upload(order, network.device)]
