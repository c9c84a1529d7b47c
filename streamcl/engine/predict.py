"""Predicting: images in batches, through a backbone with its batch norms folded."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from streamcl.core.runtime import download, upload
from streamcl.engine.base import Engine


class Prediction:
    """For one call: it holds weights derived from the engine's present ones."""

    @torch.no_grad()
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.network = network = engine.predictor
        # A network that also trains might cache an inference tensor, which autograd refuses.
        self.mode = torch.no_grad if network is engine.network else torch.inference_mode
        self.folded = network.folded()
        self.rows = network.prediction_rows()
        self.features_are_fixed = engine.features_are_fixed

    def features(self, images: Iterable[np.ndarray]) -> Iterator[Tensor]:
        return map(self._features, self.batches(images))

    def batches(self, images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """One at a time, so that `images` may be longer than would fit in memory."""
        remaining = map(self.network.reduced, images)
        while batch := list(islice(remaining, self.rows)):
            yield batch

    def answer(self, images: list[np.ndarray]) -> np.ndarray:
        """The probabilities for one of `batches`."""
        return self.probabilities(self._features(images))

    @torch.inference_mode()
    def probabilities(self, features: Tensor) -> np.ndarray:
        """In float64, so that each row sums to 1 within 1e-9."""
        return download(self.engine.logits(features).double().softmax(1))

    def _features(self, images: list[np.ndarray]) -> Tensor:
        network = self.network
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for row, pixels in enumerate(images):
            by_shape.setdefault(pixels.shape, []).append(row)
        found = []
        with torch.inference_mode(False), self.mode(), self.folded.applied():
            for rows in by_shape.values():
                batch = upload(np.array([images[row] for row in rows]), network.device)
                found.append(network.features(batch, training=False))
        if len(found) == 1:
            return found[0]
        order = np.argsort(np.concatenate(list(by_shape.values())))
        return torch.cat(found)[upload(order, network.device)]
