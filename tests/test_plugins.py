"""Methods from outside the package, and the contract that catches their mistakes."""

import random
import runpy
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, make, samples, state_of, tiny_network
from replay import taped

import streamcl
from streamcl.core import plugins
from streamcl.parts import Admission, Freezer, Incremental, Objective, Retriever
from streamcl.recipes.registry import RECIPES
from streamcl.testing.contract import it_learns
from streamcl.testing.subjects import Subject

EXAMPLE = Path(__file__).parents[1] / "examples" / "my_method.py"
pytestmark = pytest.mark.usefixtures("own_methods")


class EveryOther(Freezer):
    arrays = ("steps",)

    def __init__(self, blocks):
        self.blocks, self.steps = blocks, torch.zeros((), dtype=torch.int64)

    def depth(self, signal, flops_by_depth):
        self.steps += 1
        return self.steps % 2 * self.blocks

    def observe(self, depth, squared_norms):
        pass

    def flops(self):
        return 3


class Shrinking(Incremental):
    def steer(self, gradients):
        for site in self.live(gradients):
            gradients[site.up_name].add_(site.pair.up.weight.detach(), alpha=0.1)

    def flops(self, names):
        return sum(2 * site.pair.up.weight.numel() for site in self.live(names))


class Costly(Objective):
    def loss(self, logits, active, batch, store):
        torch.ones(100, 100) @ torch.ones(100, 10)
        return super().loss(logits, active, batch, store)


class Declared(Costly):
    def flops(self, rows, class_rows):
        return 2 * 100 * 100 * 10


class Forgetful(Retriever):
    flops_per_slot = 1

    def __init__(self):
        self.calls = torch.zeros(2000)

    def log_weights(self, pool, store):
        self.calls += 1
        return self.calls[0].sin() * pool.labels


class Unseeded(Objective):
    def loss(self, logits, active, batch, store):
        return random.uniform(0.5, 1) * super().loss(logits, active, batch, store)


def test_the_example_keeps_its_settings(tmp_path):
    """test_manual.py holds it to the contract."""
    plugins.load_plugin(str(EXAMPLE))
    learner = feed(make("rare-first", settings={"power": 2}), samples(40))
    learner.save(tmp_path / "saved")
    assert streamcl.load(tmp_path / "saved", backbone=tiny_network()).settings["power"] == 2
    with pytest.raises(TypeError, match="power must be a valid integer or a valid number"):
        make("rare-first", settings={"power": "high"})
    del RECIPES["rare-first"]
    with pytest.raises(streamcl.CheckpointError, match="load its plugin"):
        streamcl.load(tmp_path / "saved")


def test_a_freezer_an_adapter_and_an_objective_are_used_and_billed():
    streamcl.register(
        "mine",
        base="inc-lora",
        freezer=lambda setup: EveryOther(setup.blocks),
        adapter=lambda setup: Shrinking(setup.sites, setup.rng),
        objective=lambda setup: Declared(),
        settings={"layers": "all", "rank": 2, "replay": "uniform"},
    )
    streamcl.check_method("mine")
    usage = feed(make("mine"), samples(40)).usage
    assert usage.steps_by_freeze_depth[1] == (usage.steps + 1) // 2
    assert usage.flops_by_item["statistics"] == 200_000 * usage.steps
    assert usage.flops_by_item["adapters"] == 2 * 12 * 2 * usage.steps_by_freeze_depth[0]


@pytest.mark.parametrize(
    ("parts", "causes"),
    [
        ({"objective": lambda setup: Costly()}, "FLOPs ran, and .* were billed"),
        ({"retriever": lambda setup: Forgetful()}, "list all state.*it holds .* bytes, and bills"),
        ({"objective": lambda setup: Unseeded()}, "global generator.*predicting changes.*differs"),
    ],
)
@pytest.mark.slow
def test_the_contract_names_what_a_method_breaks(parts, causes):
    streamcl.register("mine", base="balanced-er", **parts)
    with pytest.raises(AssertionError, match=f"(?s){causes}"):
        streamcl.check_method("mine")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "er"}, "a name of its own"),
        ({"name": "a", "base": "slda"}, "no parts to replace"),
        ({"name": "a", "adapter": Shrinking}, "try base='inc-lora'"),
        ({"name": "a", "base": "finetune", "retriever": Forgetful}, "no retriever"),
    ],
)
def test_a_bad_registration_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        streamcl.register(**arguments)
    assert "a" not in streamcl.methods()


def test_an_installed_packages_entry_point_is_found(tmp_path, monkeypatch):
    (tmp_path / "their_methods.py").write_text("import streamcl\nstreamcl.register('theirs')")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1")
    (info / "entry_points.txt").write_text("[streamcl.methods]\nbad = gone\ngood = their_methods")
    monkeypatch.syspath_prepend(tmp_path)
    plugins._entry_points.cache_clear()
    with pytest.warns(UserWarning, match="cannot load the plugin bad"):
        assert streamcl.create("theirs").plan.startswith("theirs")


def test_a_setting_of_its_own_may_share_a_name_with_another_methods():
    streamcl.register("mine", base="er", settings={"layers": 3, "rank": "high"})
    streamcl.check_method("mine")
    assert make("mine").settings["layers"] == 3


class Curious(Retriever):
    """It reads every record, and counts each slot's replays itself."""

    reads, flops_per_slot = ("losses", "ages", "features"), 30
    columns: ClassVar = {"replays": np.int32}

    def log_weights(self, pool, store):
        assert pool.ages.tolist() == store.ages[pool.slots].tolist()
        return pool.losses.clamp(max=3) - pool.ages / 100 + pool.features.mean(1)

    def replayed(self, store, slots):
        store.column("replays")[slots] += 1


@pytest.mark.parametrize("method", ["by-loss", "curious"])
def test_parts_that_read_the_records_keep_the_contract_and_the_graphs(method):
    runpy.run_path(EXAMPLE.with_name("by_loss.py"))
    streamcl.register("curious", retriever=lambda _: Curious())
    streamcl.check_method(method)
    eager, graphed = (make(method, image_size=8) for _ in "ab")
    taped(graphed)
    assert state_of(feed(graphed, samples(80))) == state_of(feed(eager, samples(80)))


def test_the_records_are_those_of_each_samples_latest_replay():
    settings = {"learning_rate": 1e-12, "augment": "none", "weight_average": 0, "batch_size": 4}
    streamcl.register("curious", base="balanced-er", retriever=lambda _: Curious())
    backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    learner, stream = make("curious", backbone=backbone, settings=settings), samples(4) * 15
    for key, (x, y) in enumerate(stream):
        learner.learn_one(x, y, key=key)
    learner.forget(keys=[57])
    store, network = (engine := engine_of(learner)).memory.store, engine.network
    assert store.ages.tolist() == [age for age in range(59, -1, -1) if age != 2]
    assert store.column("replays").tolist() == store.column("uses").tolist()
    seen = store.column("replays") > 0
    assert 10 < seen.sum() < store.size
    assert (np.isinf(store.losses[~seen]).all(), store.features[~seen].any()) == (True, False)
    features = network.features(store.read(np.arange(store.size)), training=False).detach()
    labels = torch.from_numpy(store.labels).long()
    losses = torch.nn.functional.cross_entropy(network.head(features), labels, reduction="none")
    assert store.features[seen] == pytest.approx(features[seen].numpy(), abs=0.02)
    assert store.losses[4:][seen[4:]] == pytest.approx(losses[4:][seen[4:]].tolist(), abs=0.02)


def test_an_admission_chooses_what_is_stored_and_what_leaves():
    class Choosy(Admission):
        reads, slot = ("ages",), None

        def admits(self, store, label, rng):
            return label != 1

        def victim(self, store, label, rng):
            return store.ages.argmax() if self.slot is None else self.slot

    streamcl.register("choosy", base="er", admission=lambda _: Choosy())
    learner = feed(make("choosy"), stream := samples(8, classes=2) * 50)
    store = engine_of(learner).memory.store
    admitted = [399 - number for number, (_, y) in enumerate(stream) if y == "c0"]
    assert sorted(store.ages.tolist()) == sorted(admitted)[: store.capacity] != sorted(admitted)
    with pytest.raises(ValueError, match="keeps losses only for a part whose `reads`"):
        _ = store.losses
    Choosy.slot = -1
    with pytest.raises(ValueError, match="victim's slot must be from 0"):
        learner.learn_one(*stream[0])


class Uniform(Retriever):
    flops_per_slot = 1

    def log_weights(self, pool, store):
        return 0 * pool.uses


@pytest.mark.parametrize("base", ["er", "balanced-er"])
def test_a_plain_retriever_learns_the_contracts_lesson(base):
    streamcl.register("uniform", base=base, retriever=lambda _: Uniform())
    it_learns(Subject("uniform", {}))


def test_a_method_on_the_default_learns_texts_on_the_pretrained_encoder(tiny_defaults, tmp_path):
    streamcl.register("uniform", retriever=lambda _: Uniform(), settings={"power": 1})
    learner = streamcl.create("uniform", settings={"power": 2}, device="cpu")
    learner.learn_many(["red cat", "blue dog"] * 40, ["a", "b"] * 40)
    assert learner.plan.startswith(f"uniform with adapters on {tiny_defaults[0]}")
    assert (learner.settings["power"], learner.predict_one("blue dog")) == (2, "b")
    assert isinstance(engine_of(learner).parts.retriever, Uniform)
    learner.save(tmp_path / "saved")
    assert streamcl.load(tmp_path / "saved").plan == learner.plan
    assert "uniform with adapters" not in streamcl.methods()
