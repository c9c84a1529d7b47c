"""Predicting with a grown network: by the task's id, or along the likeliest tasks' paths."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import download
from streamcl.engine.interfaces import Readout
from streamcl.engine.model.weights import Weights
from streamcl.engine.predictor import Predictor
from streamcl.networks.heads import cosine_logits
from streamcl.networks.trace import pool_features
from streamcl.recipes.artihippo.bank import Bank
from streamcl.recipes.artihippo.layers import Path
from streamcl.recipes.artihippo.router import Router
from streamcl.recipes.artihippo.tasks import Task
from streamcl.samples.labels import Label
from streamcl.samples.target_kind import TargetKind

#: The second likeliest task's path runs too, if it is at least this share as likely as the first.
CLOSE = 0.1


class RoutedPredictor(Predictor):
    """An id that no task has is as good as none."""

    features_are_fixed = False

    def __init__(
        self,
        weights: Weights,
        target: TargetKind,
        bank: Bank,
        tasks: list[Task],
        task: Label | None,
        router: Router | None,
    ) -> None:
        super().__init__(weights, Readout(), target)
        self.bank, self.router, self.every_task = bank, router, tasks
        named = [known for known in tasks if task is not None and known.id == task]
        self.tasks = [known for known in named or tasks if len(known.centroids)]
        with self.working():
            self.scores = router.scorer(self.tasks) if router and len(self.tasks) > 1 else None

    def flops(self) -> int:
        """Without a task id, at the price of the dearest paths that one sample can take."""
        tasks, bank = self.every_task, self.bank
        centroids = sum(task.centroids.numel() for task in tasks)
        routing = self.network.trace.forward_flops_of(1) + 2 * centroids if len(tasks) > 1 else 0
        paths = sorted(bank.costs.forward(bank.uses(t.path), 1) + 2 * t.head.numel() for t in tasks)
        return routing + sum(paths[-2 if self.router else -1 :])

    def routes(self, images: list[np.ndarray]) -> list[Label | None]:
        if not self.tasks:
            return [None] * len(images)
        with self.working():
            shares = self._shares(self._along(images, self.bank.pretrained_path, None))
        return [self.tasks[number].id for number in download(shares.argmax(1))]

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
            shares = download(self._shares(plain)).astype(np.float64)
            shares /= shares.sum(1, keepdims=True)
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

    def traced(self, *given: Tensor) -> Tensor:
        """A graph cannot choose, so every task's path runs."""
        batch = self.network.inputs.from_onnx(*given)

        def along(path: Path, prompt: int | None) -> Tensor:
            self.bank.select(path, prompt)
            return pool_features(self.network.backbone(batch), batch.shape[0])

        shares = self._shares(along(self.bank.pretrained_path, None))
        places = torch.eye(self.network.head.classes, device=batch.device)
        answers = [
            cosine_logits(along(t.path, t.prompt), t.head).softmax(1) @ places[t.classes]
            for t in self.tasks
        ]
        return (torch.stack(answers, 2) * shares[:, None]).sum(2)

    def _is_plain(self, task: Task) -> bool:
        return task.path == self.bank.pretrained_path and task.prompt is None

    def _along(self, images: list[np.ndarray], path: Path, prompt: int | None) -> Tensor:
        self.bank.select(path, prompt)
        return self.features(images)

    def _shares(self, features: Tensor) -> Tensor:
        """Samples × tasks: the weight of each task's answer. At most two in a row are above 0."""
        units, sizes = normalize(features), [len(task.centroids) for task in self.tasks]
        if self.scores:
            by_task = [own.logsumexp(1) for own in self.scores(units).split(sizes, 1)]
            shares = torch.stack(by_task, 1).softmax(1)
        else:
            shares = torch.stack([(units @ t.centroids.T).amax(1) for t in self.tasks], 1)
        best, places = shares.topk(min(2 if self.scores else 1, len(sizes)))
        kept = best * (best >= CLOSE * best[:, :1]) if self.scores else torch.ones_like(best)
        return torch.zeros_like(shares).scatter(1, places, kept / kept.sum(1, keepdim=True))
