"""Methods from outside the package, and the contract that catches their mistakes."""

import random
from pathlib import Path

import pytest
import torch
from helpers import feed, make, samples, tiny_network

import streamcl
from streamcl.core import plugins
from streamcl.parts import Freezer, Incremental, Objective, Retriever
from streamcl.recipes.registry import RECIPES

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
