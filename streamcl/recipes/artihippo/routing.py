"""Predicting with a grown network: by the task's id, or along the likeliest tasks' paths."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import download
from streamcl.engine.predict import Prediction
from streamcl.engine.roles import Readout
from streamcl.engine.weights import Weights
from streamcl.networks.heads import cosine_logits
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.layers import Path
from streamcl.recipes.artihippo.router import Router
from streamcl.recipes.artihippo.tasks import Task
from streamcl.samples.labels import Label

#: The second likeliest task's path runs too, if it is at least this share as likely as the first.
CLOSE = 0.1


class RoutedPrediction(Prediction):
    """An id that no task has is as good as none."""

    features_are_fixed = False

    def __init__(
        self,
        weights: Weights,
        bank: Bank,
        tasks: list[Task],
        task: Label | None,
        router: Router | None,
    ) -> None:
        super().__init__(weights, Readout())
        self.bank, self.router = bank, router
        named = [known for known in tasks if task is not None and known.id == task]
        self.tasks = [known for known in named or tasks if len(known.centroids)]

    def routes(self, images: list[np.ndarray]) -> list[Label | None]:
        if not self.tasks:
            return [None] * len(images)
        with self.working():
            shares = self._shares(self._along(images, self.bank.pretrained_path, None))
        return [self.tasks[number].id for number in shares.argmax(1)]

    def answer(self, images: list[np.ndarray]) -> np.ndarray:
        with self.working():
            return self._answer(images)

    def _answer(self, images: list[np.ndarray]) -> np.ndarray:
        classes = self.network.head.classes
        if not self.tasks:
            return np.full((len(images), classes), 1 / classes)
        shares, plain = np.ones((len(images), 1)), None
        if len(self.tasks) > 1:
            plain = self._along(images, self.bank.pretrained_path, None)
            shares = self._shares(plain)
        probabilities = np.zeros((len(images), classes))
        for number in np.flatnonzero(shares.any(0)):
            task, rows = self.tasks[number], np.flatnonzero(shares[:, number])
            if plain is not None and self._is_plain(task):
                features = plain[rows]
            else:
                features = self._along([images[row] for row in rows], task.path, task.prompt)
            # Over its own classes alone, so that later ones cannot change even the rounding.
            own = cosine_logits(features, task.head).double().softmax(1)
            weighed = download(own) * shares[rows, number, None]
            probabilities[rows[:, None], download(task.classes)] += weighed
        return probabilities

    def _is_plain(self, task: Task) -> bool:
        return task.path == self.bank.pretrained_path and task.prompt is None

    def _along(self, images: list[np.ndarray], path: Path, prompt: int | None) -> Tensor:
        self.bank.select(path, prompt)
        return self.features(images)

    def _shares(self, features: Tensor) -> np.ndarray:
        """Samples × tasks: the weight of each task's answer. At most two in a row are above 0."""
        if not self.router:
            centroids = torch.cat([task.centroids for task in self.tasks])
            owners = np.repeat(np.arange(len(self.tasks)), [len(t.centroids) for t in self.tasks])
            nearest = owners[download((normalize(features) @ centroids.T).argmax(1))]
            return np.eye(len(self.tasks))[nearest]
        shares = download(self.router.shares(normalize(features), self.tasks)).astype(np.float64)
        np.put_along_axis(shares, shares.argsort(1)[:, :-2], 0, 1)
        shares[shares < CLOSE * shares.max(1, keepdims=True)] = 0
        return shares / shares.sum(1, keepdims=True)
