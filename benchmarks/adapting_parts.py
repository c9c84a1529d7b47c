"""The papers' parts in the adapting default, each in place of its own, on the same budget.

These figures chose the default, so they are from training samples that the stream left over.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import Measured, Request, Results
from benchmarks.real_sets import accuracy, frozen_passes_kept, in_processes, shuffled, split, taught
from streamcl.budget.ledger import Bill
from streamcl.engine.components import Parts, TrainContext
from streamcl.memory.recorder import Recorder
from streamcl.memory.retrieval import FreshFirst, Pool, Weighted
from streamcl.memory.store import Store
from streamcl.recipes.adaptive import recipe
from streamcl.recipes.adaptive.adapters import Adapters
from streamcl.recipes.al_sar.probe import GradientProbe
from streamcl.recipes.al_sar.recipes import adaptive_freezer
from streamcl.recipes.al_sar.retrieval import SimilarityAware
from streamcl.recipes.lora.adapter import sites_of
from streamcl.recipes.lora.tree_lora.guidance import TreeGuided
from streamcl.recipes.recipe import ModelSpec

#: The samples learned, and those asked about.
SETS = {"trec": (600, 3000), "signs": (250, 600)}
SEGMENT_STEPS, PHASE = 50, 400
#: From the usual parts and the adapted model, to the parts that are tried.
Change = Callable[[Parts, ModelSpec], Parts]


class ByLoss(Weighted):
    reads, flops_per_slot = ("losses",), 12

    def log_weights(self, pool: Pool, store: Store) -> torch.Tensor:
        return (0.1 + pool.losses.clamp(max=1)).log() + _by_use(pool)


class BySimilarityAndUse(SimilarityAware):
    """SAR's shares for the classes, and within each the default's steep preference for the new."""

    def log_weights(self, pool: Pool, store: Store) -> torch.Tensor:
        similar, _ = self.weigh(torch.from_numpy(self.class_uses).float())
        return _by_use(pool) - (similar / similar.abs().mean().clamp(min=1e-9))[pool.labels] / 2

    def fade(self, store: Store, pooled: object, count: int) -> None:
        self.class_uses *= 0.98


def _by_use(pool: Pool) -> torch.Tensor:
    return -recipe.FRESHNESS * pool.uses.log1p() - pool.class_sizes[pool.labels].log() / 2


def by_similarity(parts: Parts, model: ModelSpec, kind: type = SimilarityAware) -> Parts:
    probe = GradientProbe(model.backbone, model.trace, model.rng)
    return replace(parts, probe=probe, retriever=kind(probe.coordinates, 128, "stratified", 1))


def tree(parts: Parts, model: ModelSpec) -> Parts:
    return replace(parts, adapter=TreeGuided(sites_of(model), model.rng, 16, 1, 5, "search"))


CHANGES: dict[str, Change] = {
    "the default": lambda parts, _: parts,
    "uniform draws": lambda parts, _: replace(parts, retriever=FreshFirst(0, 0)),
    "by similarity": by_similarity,
    "by similarity and use": partial(by_similarity, kind=BySimilarityAndUse),
    "by loss": lambda parts, model: replace(
        parts, retriever=ByLoss(), recorder=Recorder(ByLoss.reads, model.trace.feature_width)
    ),
    "a third frozen": lambda parts, _: parts,
    "Fisher-driven freezing": lambda parts, model: replace(parts, freezer=adaptive_freezer(model)),
    "the tree": tree,
}


def _learned(case: str, rows: list[tuple], seed: int) -> object:
    usual, train = recipe.training, Adapters.train

    def training(context: TrainContext, settings: object) -> Parts:
        network = context.adapted.network
        if case == "a third frozen":
            vars(context)["forced_depth"] = len(network.trace.blocks) // 3
        model = ModelSpec(
            network.backbone, network.trace, context.rng, network.inputs, context.target
        )
        return CHANGES[case](usual(context, settings), model)

    def in_segments(adapters: Adapters) -> Iterator[Bill]:
        yield from train(adapters)
        if adapters.parts.adapter and adapters.counts.steps % SEGMENT_STEPS == 0:
            adapters.parts.adapter.renew(SEGMENT_STEPS, adapters.rng, None)

    with (
        mock.patch.object(recipe, "training", training),
        mock.patch.object(Adapters, "train", in_segments),
    ):
        return taught(rows, seed)


def _on_one_set(name: str, case: str, root: Path, seed: int) -> Results:
    rows, (count, asked) = shuffled(split(root, name, "train"), seed), SETS[name]
    with frozen_passes_kept():
        figure = accuracy(_learned(case, rows[:count], seed), rows[count:][:asked])
    yield Measured(f"{name}, {case}", {"accuracy": figure}, seed)


def _there_and_back(case: str, root: Path, seed: int) -> Results:
    trec, emotion = (shuffled(split(root, name, "train"), seed) for name in ("trec", "emotion"))
    with frozen_passes_kept():
        learner = _learned(case, [*trec[:PHASE], *emotion[:PHASE], *trec[PHASE : 2 * PHASE]], seed)
        figure = accuracy(learner, [*trec[-1500:], *emotion[-1500:]])
    yield Measured(f"trec, emotion and back, {case}", {"accuracy": figure}, seed)


def adapting_parts(request: Request) -> Results:
    jobs = {
        f"{name}, {case}": partial(_on_one_set, name, case) for name in SETS for case in CHANGES
    }
    for case in ("the default", "the tree"):
        jobs[f"trec, emotion and back, {case}"] = partial(_there_and_back, case)
    return in_processes(request, jobs)
