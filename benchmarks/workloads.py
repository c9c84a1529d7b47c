"""streamcl's side of each speed comparison, and the decoded stream that both sides share."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

import streamcl
from benchmarks.turns import Work
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream
from streamcl.experiment.evaluation.examiner import Examiner
from streamcl.learner.public import session_of
from streamcl.learner.session import Row

IMAGE_NBYTES = 32 * 32 * 3


@dataclass(frozen=True)
class Bench:
    data: Path
    decoded: Path
    device: str

    @classmethod
    def prepare(cls, data: Path, folder: Path, device: str) -> Self:
        samples = make_stream(open_splits(data).train, "gaussian", 1).samples
        np.save(folder / "images.npy", [samples.sample(index) for index in range(len(samples))])
        np.save(folder / "labels.npy", samples.classes)
        return cls(data, folder, device)

    def train(self) -> tuple[np.ndarray, np.ndarray]:
        images = np.load(self.decoded / "images.npy", mmap_mode="r")
        return np.asarray(images), np.load(self.decoded / "labels.npy")

    def arrivals(self) -> Iterator[tuple[np.ndarray, int]]:
        """The Gaussian stream, again and again. `cycle` would keep each, and fragment the heap."""
        images, labels = self.train()
        while True:
            yield from zip(images, labels.tolist(), strict=True)

    def learner(self, method: str, **options: Any) -> streamcl.Learner:
        return streamcl.create(method, device=self.device, image_size=32, **options)


def updates(bench: Bench, depth: int | None) -> Work:
    """Whole al-sar updates on a full memory, each with the 16 `learn_one` calls that pay for it."""
    learner = bench.learner(
        "al-sar", backbone="resnet32", budget="cifar10-small", freeze_depth=depth
    )
    arrivals = bench.arrivals()
    _learn_without_updates(learner, arrivals, 20_000)
    return _by_update(learner, arrivals)


def storing(bench: Bench, method: str) -> Work:
    """`learn_one` on a full memory, with no credit for an update."""
    budget = streamcl.Budget(1, "7.64MiB", exempt=["optimizer"])
    learner = bench.learner(method, backbone="resnet32", budget=budget)
    for image, label in bench.arrivals():
        learner.learn_one(image, label)
        yield 0


def stream(bench: Bench, per_unit: int, budget: Any = "cifar10-tiny", **settings: Any) -> Work:
    """The default, by `per_unit` samples."""
    learner, arrivals = bench.learner("default", budget=budget, settings=settings), bench.arrivals()
    # `usage` would be slow enough to show.
    spent = session_of(learner).state.engine.ledger.flops_by_item
    while True:
        before = sum(spent.values())
        for image, label in islice(arrivals, per_unit):
            learner.learn_one(image, label)
        yield sum(spent.values()) - before


def evaluation(bench: Bench, backbone: str, images_per_unit: int) -> Work:
    """As `streamcl run` evaluates. The first unit decodes the images."""
    learner = bench.learner("default", backbone=backbone, budget="cifar10-small")
    for image, label in islice(bench.arrivals(), 200):
        learner.learn_one(image, label)
    examiner = Examiner(open_splits(bench.data).test)
    flops = learner.usage.flops_per_prediction * images_per_unit
    while True:
        examiner.answers(learner, np.arange(images_per_unit))
        yield flops


def at_scale(bench: Bench, method: str, backbone: str, slots: int, classes: int) -> Work:
    """Updates on a full memory, 10 samples apart. Labels go round, whatever the images show."""
    arrivals = ((image, n % classes) for n, (image, _) in zip(count(), bench.arrivals()))
    exempt = ("optimizer", "slot_metadata")

    def filled(memory: int | str, samples: int) -> streamcl.Learner:
        budget = streamcl.Budget(updates_per_sample="1/10", memory=memory, exempt=exempt)
        settings = {"storage": "raw"}
        learner = bench.learner(method, backbone=backbone, budget=budget, settings=settings)
        _learn_without_updates(learner, arrivals, samples)
        return learner

    usage = filled("auto", classes).usage
    learner = filled(usage.nbytes + (slots - usage.memory_slots) * IMAGE_NBYTES, slots)
    assert (learner.usage.stored_samples, len(learner.classes)) == (slots, classes)
    return _by_update(learner, arrivals)


def adapter_updates(bench: Bench, method: str, segments: int) -> Work:
    """Updates inside one segment, after `segments` have been stored. The weights are random."""
    learner = streamcl.create(
        method,
        backbone="timm:vit_tiny_patch16_224",
        image_size=112,
        device=bench.device,
        settings={"segment_samples": 10**9} | ({"kept_segments": segments} if segments else {}),
    )
    arrivals, adapter = bench.arrivals(), session_of(learner).state.engine.parts.adapter
    while segments and not adapter.stored.all():
        for image, label in islice(arrivals, learner.samples_until_update):
            learner.learn_one(image, label, task=learner.usage.steps)
    return _by_update(learner, arrivals)


def tree_sar_updates(bench: Bench) -> Work:
    budget = streamcl.Budget(updates_per_sample="1/4", memory="256MiB")
    learner = streamcl.create("tree-sar", image_size=112, budget=budget, device=bench.device)
    _learn_without_updates(learner, arrivals := bench.arrivals(), 500)
    return _by_update(learner, arrivals)


def single_predictions(bench: Bench, bare: bool, is_own: bool) -> Work:
    """The default at `cifar10-tiny`. The bare pass has the same layers, in eager fp32."""
    layers = (
        (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in pairwise((3, 16, 32, 64))
    )
    own = nn.Sequential(*chain(*layers), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    learner = bench.learner("default", budget="cifar10-tiny", backbone=own if is_own else None)
    for image, label in islice(bench.arrivals(), 200):
        learner.learn_one(image, label)
    network, flops = session_of(learner).state.engine.network, learner.usage.flops_per_prediction
    plain = torch.nn.Sequential(network.backbone, network.head).eval()
    ready = network.inputs.prepare(torch.tensor(image[None], device=network.device))
    for image, _ in bench.arrivals():
        if bare:
            with torch.inference_mode():
                plain(ready)
        else:
            learner.predict_one(image)
        yield flops


def _learn_without_updates(
    learner: streamcl.Learner, arrivals: Iterator[tuple[np.ndarray, int]], samples: int
) -> None:
    session = session_of(learner)
    for image, label in islice(arrivals, samples):
        session.commit(session.check([Row(image, label)]), earns=False)


def _by_update(learner: streamcl.Learner, arrivals: Iterator[tuple[np.ndarray, int]]) -> Work:
    ledger = session_of(learner).state.engine.ledger
    while True:
        steps, flops = ledger.steps_by_depth.total(), sum(ledger.flops_by_item.values())
        for image, label in islice(arrivals, learner.samples_until_update):
            learner.learn_one(image, label)
        # A new class can raise the price meanwhile, and frozen blocks can leave enough for two.
        taken = ledger.steps_by_depth.total() - steps
        for _ in range(taken):
            yield (sum(ledger.flops_by_item.values()) - flops) / taken
