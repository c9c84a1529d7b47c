"""Asking one learner about the same test images again and again, at the least cost."""

from collections.abc import Iterator
from functools import partial
from itertools import filterfalse

import numpy as np
from torch import Tensor

from streamcl.core.devices import upload
from streamcl.core.errors import InvalidValueError
from streamcl.data.dataset import Dataset
from streamcl.engine.predictor import Predictor
from streamcl.experiment.rival import Rival
from streamcl.learner.public import Learner, session_of
from streamcl.samples.labels import Label

#: Test images are kept decoded up to this many bytes; the rest are decoded each time.
DECODED_NBYTES = 256 * 2**20
Entrant = Learner | Rival


class Examiner:
    """Keeps each image decoded or, where learning cannot change them, its features."""

    def __init__(self, test: Dataset) -> None:
        self.test = test
        self._decoded: dict[int, np.ndarray] = {}
        self._decoded_nbytes = 0
        #: What read them. A learner of texts may change it.
        self._backbone: object = None
        self._features: Tensor | None = None
        self._memo: dict[bytes, Tensor] = {}
        self._embedded = np.zeros(len(test), np.bool_)

    def answers(self, learner: Entrant, asked: np.ndarray) -> np.ndarray:
        """For each test sample asked about, its likeliest class's place in `learner.classes`."""
        if isinstance(learner, Rival):
            labels = learner.predict_many(map(self.test.sample, asked.tolist()))
            return np.array([learner.labels.indices.get(label, 0) for label in labels], np.int64)
        found = (batch.argmax(1) for batch in self.probabilities(learner, asked))
        return np.concatenate([np.zeros(0, np.int64), *found])

    def probabilities(
        self, learner: Learner, asked: np.ndarray, task: Label | None = None
    ) -> Iterator[np.ndarray]:
        current = session_of(learner).predictor(task)
        if current is None:
            raise InvalidValueError("the learner has learned nothing yet")
        current.memo = None if current.features_are_fixed else self._memo
        if current.features_are_fixed:
            self._embed(learner, current, asked[~self._embedded[asked]])
            return map(
                partial(self._from_features, current),
                np.split(asked, range(4096, len(asked), 4096)),
            )
        return map(current.answer, self._batches(learner, current, asked))

    def routes(self, learner: Learner, asked: np.ndarray) -> list[Label | None] | None:
        """The task that each is sent to without an id; None if the learner sends them nowhere."""
        if not (current := session_of(learner).predictor()):
            return None
        routes: list[Label | None] = []
        for batch in self._batches(learner, current, asked):
            if (found := current.routes(batch)) is None:
                return None
            routes += found
        return routes

    def _batches(
        self, learner: Learner, current: Predictor, asked: np.ndarray
    ) -> Iterator[list[np.ndarray]]:
        if self._backbone is not (backbone := session_of(learner).state.backbone):
            self._decoded, self._decoded_nbytes, self._backbone = {}, 0, backbone
        read, kept, indices = session_of(learner).read, self._decoded, asked.tolist()
        # Before any pass: kept images would lie between its activations, and fragment the heap.
        for index in filterfalse(kept.__contains__, indices):
            values = read(self.test.sample(index))
            if self._decoded_nbytes + values.nbytes > DECODED_NBYTES:
                break
            kept[index] = values
            self._decoded_nbytes += values.nbytes
        return current.batches(kept[i] if i in kept else read(self.test.sample(i)) for i in indices)

    def _embed(self, learner: Learner, current: Predictor, missing: np.ndarray) -> None:
        network, read = current.network, session_of(learner).read
        for batch in current.batches(read(self.test.sample(index)) for index in missing.tolist()):
            done, missing = np.split(missing, [len(batch)])
            with current.working():
                features = current.features(batch)
                if self._features is None:
                    self._features = features.new_empty(len(self.test), features.shape[1])
                self._features[upload(done, network.device)] = features
            self._embedded[done] = True

    def _from_features(self, current: Predictor, asked: np.ndarray) -> np.ndarray:
        if self._features is None:  # Nothing has been asked yet.
            return np.zeros((0, 1))
        with current.working():
            features = self._features[upload(asked, current.network.device)]
            return current.finished(current.read_out(features))
