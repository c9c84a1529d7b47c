"""Asking one learner about the same test images again and again, at the least cost."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from streamcl.core.labels import Label
from streamcl.data.dataset import Dataset
from streamcl.engine.predict import Prediction
from streamcl.engine.routing import RoutedPrediction
from streamcl.learner import Learner, checked, prediction

#: Test images are kept decoded up to this many bytes; the rest are decoded each time.
DECODED_NBYTES = 256 * 2**20


class Examiner:
    """Keeps each image decoded or, where learning cannot change them, its features."""

    def __init__(self, test: Dataset) -> None:
        self.test = test
        self._decoded: dict[int, np.ndarray] = {}
        self._decoded_nbytes = 0
        self._features: Tensor | None = None
        self._embedded = np.zeros(len(test), np.bool_)

    def answers(self, learner: Learner, asked: np.ndarray, task: Label | None = None) -> np.ndarray:
        """For each test image asked about, its likeliest class's place in `learner.classes`."""
        current = prediction(learner, task)
        if current is None:
            raise ValueError("the learner has learned nothing yet")
        if current.features_are_fixed:
            features = self._fixed_features(learner, current, asked).split(4096)
            batches = map(current.probabilities, features)
        else:
            batches = map(current.answer, self._batches(learner, current, asked))
        return np.concatenate([np.zeros(0, np.int64), *(batch.argmax(1) for batch in batches)])

    def routes(self, learner: Learner, asked: np.ndarray) -> list[Label | None] | None:
        """The task that each is sent to without an id; None if the learner sends them nowhere."""
        current = prediction(learner)
        if not isinstance(current, RoutedPrediction):
            return None
        batches = self._batches(learner, current, asked)
        return [task for batch in batches for task in current.routes(batch)]

    def _batches(
        self, learner: Learner, current: Prediction, asked: np.ndarray
    ) -> Iterator[list[np.ndarray]]:
        return current.batches(self._decode(learner, index) for index in asked.tolist())

    def _decode(self, learner: Learner, index: int) -> np.ndarray:
        if index in self._decoded:
            return self._decoded[index]
        pixels = checked(learner, self.test.sample(index))
        if self._decoded_nbytes + pixels.nbytes <= DECODED_NBYTES:
            self._decoded[index] = pixels
            self._decoded_nbytes += pixels.nbytes
        return pixels

    def _fixed_features(self, learner: Learner, current: Prediction, asked: np.ndarray) -> Tensor:
        if self._features is None:
            shape = len(self.test), current.engine.trace.feature_width
            self._features = torch.empty(shape, device=current.network.device)
        missing = asked[~self._embedded[asked]]
        samples = (checked(learner, self.test.sample(index)) for index in missing.tolist())
        for features in current.features(samples):
            done, missing = np.split(missing, [len(features)])
            self._features[done] = features
            self._embedded[done] = True
        return self._features[asked]
