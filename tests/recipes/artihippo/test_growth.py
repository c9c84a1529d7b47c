"""ArtiHippo on a stream: tasks, their search, their bytes, and routing."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from helpers import (
    SHORT_STREAM_SETTINGS,
    engine_of,
    image_of,
    make,
    network_for,
    state_of,
    write_folders,
)
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.command.cli import main
from streamcl.recipes.artihippo.placement import PLACEMENTS
from streamcl.recipes.artihippo.search import Search

CLASSES = {"a": (0, 1), "b": (2, 3), "c": (4, 5)}
IMAGES = [image_of(index, np.random.default_rng(9)) for index in range(6)]


def grower(memory="200KiB", rate=0.4, device="cpu", **settings):
    settings = SHORT_STREAM_SETTINGS["artihippo"] | {"tolerance": 0} | settings
    searching = ["tolerance", "search_samples"]
    for name in {"adapt": searching, "reuse": [*searching, "rank"]}.get(settings.get("path"), ()):
        del settings[name]
    budget = Budget(updates_per_sample=rate, memory=memory)
    return make("artihippo", budget=budget, settings=settings, device=device)


def task_samples(task, count):
    rng = np.random.default_rng(ord(task))
    return [(image_of(i, rng), i) for i in rng.choice(CLASSES[task], count).tolist()]


def teach(learner, task, count=60, given=True):
    learner.learn_many(*zip(*task_samples(task, count), strict=True), task=task if given else None)
    return learner


def answers(learner, task):
    return [learner.predict_proba_one(image, task=task) for image in IMAGES]


def schedule(learner):
    return engine_of(learner).schedule


def until(learner, task, reached):
    for image, label in task_samples(task, 200):
        learner.learn_one(image, label, task=task)
        if reached(schedule(learner)):
            return learner
    raise AssertionError("the stream ended first")


def is_evolving(schedule):
    return schedule.search and len(schedule.search.paths) > 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "settings",
    [
        *({"placement": placement} for placement in PLACEMENTS),
        *({"path": path} for path in ("adapt", "reuse")),
        {"sampling": "uniform"},
        {"prompts": True},
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_old_tasks_answers_never_change(settings, device):
    learner = teach(grower(device=device, **settings), "a")
    before = answers(learner, "a")
    teach(teach(learner, "b"), "c")
    for old, new in zip(before, answers(learner, "a"), strict=True):
        assert new == old | dict.fromkeys(range(2, 6), 0)
    for task, classes in CLASSES.items():
        assert learner.predict_many([IMAGES[i] for i in classes], task=task) == list(classes)


def test_without_an_id_or_with_an_unknown_one_centroids_find_the_task():
    learner = teach(teach(teach(grower(), "a"), "b"), "c")
    assert learner.predict_many(IMAGES) == learner.predict_many(IMAGES, task="z") == [*range(6)]
    assert set(learner.predict_many(IMAGES, task="b")) <= {2, 3}


@pytest.mark.parametrize(
    "segments", [{"segments": "length"}, {"segments": "new-classes", "segment_samples": 20}]
)
def test_segments_stand_in_for_task_ids(segments):
    learner = grower(**{"segment_samples": 60} | segments)
    for task in CLASSES:
        teach(learner, task, given=False)
    assert [task["task"] for task in learner.grown_tasks()] == [None] * 3
    assert learner.predict_many(IMAGES) == [*range(6)]


def test_a_finished_tasks_id_is_refused_and_nothing_changes():
    learner = teach(teach(grower(), "a", 20), "b", 20)
    before = state_of(learner)
    with pytest.raises(ValueError, match="'a' is finished"):
        learner.learn_one(IMAGES[0], "new", task="a")
    assert state_of(learner) == before


def test_a_supernet_step_moves_only_its_paths_candidates_and_the_head():
    learner = until(
        teach(grower(path="search"), "a"), "b", lambda e: e.search and e.search.steps_done > 2
    )
    grown = schedule(learner)
    path = [grown.search.offers[0].new, grown.search.offers[1].old[0]]
    before = {name: weight.clone() for name, weight in grown.network.named_parameters()}
    list(grown.update_along(path))
    moved = {n for n, w in grown.network.named_parameters() if not torch.equal(w, before[n])}
    expert = f"backbone.blocks.0.attn.branch.proj.experts.{path[0]}"
    assert moved == {f"{expert}.weight", f"{expert}.bias", "head.weight"}


def test_a_task_keeps_only_its_winners_weights(monkeypatch):
    def winner(search, tolerance):
        first, second = search.offers
        return [[first.new, second.adapting[0]] if len(second.old) == 1 else [first.old[0], -1]]

    monkeypatch.setattr(Search, "ranked", winner)
    learner = teach(teach(teach(grower(), "a"), "b"), "c", 1)
    first, second, _ = learner.grown_tasks()
    assert (first["operations"], second["operations"]) == (["new", "adapt"], ["reuse", "skip"])
    assert (first["sources"], second["sources"]) == ([None, None], [0, None])
    assert (first["added_weights"], second["added_weights"]) == (8 * 8 + 8 + 2 * 8 * 2, 0)
    assert schedule(learner).bank.nbytes == 4 * first["added_weights"]
    # Five tokens of width 8: four projections, and attention's two products.
    assert second["flops_saved"] == 4 * 2 * 5 * 8 * 8 + 2 * 2 * 5 * 5 * 8
    assert first["flops_saved"] == -2 * 5 * (2 * 8 * 2)


def test_adapt_everywhere_is_a_separate_lora_for_each_task():
    learner = teach(teach(grower(path="adapt"), "a"), "b")
    for task in learner.grown_tasks():
        assert (task["operations"], task["sources"]) == (["adapt"] * 2, [None] * 2)
    assert learner.usage.flops_by_item["search"] == 0


def test_a_prompt_trains_and_is_counted():
    learner = teach(grower(path="reuse", prompts=True), "a")
    assert schedule(learner).bank.prompts.offsets["0"].any()
    assert learner.grown_tasks()[0]["added_weights"] == 8


@pytest.mark.parametrize(
    "reached",
    [
        lambda schedule: schedule.open.samples == 5,
        lambda schedule: schedule.search and schedule.search.steps_done,
        is_evolving,
    ],
    ids=["buffering", "supernet", "evolution"],
)
@pytest.mark.slow
def test_at_any_stage_a_task_predicts_resumes_exactly_and_can_end(reached, tmp_path):
    learner = until(teach(grower(prompts=True), "a"), "b", reached)
    before = answers(learner, "b")
    assert learner.predict_many(IMAGES[2:4], task="b") == [2, 3]
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=network_for("artihippo"), device="cpu")
    ended = streamcl.load(tmp_path / "saved", backbone=network_for("artihippo"), device="cpu")
    assert state_of(teach(resumed, "b", 30)) == state_of(teach(learner, "b", 30))
    assert answers(teach(ended, "c"), "b") == [old | {4: 0, 5: 0} for old in before]


@pytest.mark.parametrize("rate", [0.25, 1])
def test_the_search_fits_its_allowance_and_is_spread_over_samples(rate):
    learner, spent = teach(grower(rate=rate), "a", 1), [0]
    for image, label in task_samples("a", 60):
        learner.learn_one(image, label, task="a")
        spent.append(learner.usage.flops_by_item["search"])
    allowance = rate * schedule(learner).full_flops()
    assert schedule(learner).path
    assert 15 * allowance < spent[-1] <= 30 * allowance
    assert np.diff(spent).max() <= 3 * allowance + schedule(learner).flops_to_change()


def test_the_bill_covers_what_torch_counts_over_several_tasks():
    learner = grower(prompts=True)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        teach(teach(learner, "a", 45), "b", 45)
    assert 0.9 * learner.usage.flops < counter.get_total_flops() <= learner.usage.flops


def test_near_the_cap_fewer_candidates_are_offered_and_at_it_a_task_is_refused():
    def offered(memory):
        learner = until(grower(memory, buffer=8), "a", lambda schedule: schedule.search)
        assert learner.usage.peak_nbytes <= memory
        offers = schedule(learner).search.offers
        return sum(c is not None for o in offers for c in (*o.adapting, o.new)), learner

    minimum = teach(grower(buffer=8), "a", 1).usage.nbytes
    counts = [offered(minimum + more)[0] for more in (900, 2200, 9000)]
    assert counts == [0, 2, 4]

    learner = offered(minimum + 900)[1]
    with pytest.raises(streamcl.BudgetError, match="tasks"):  # noqa: PT012
        for task in range(9):
            before = state_of(learner)
            learner.learn_many(IMAGES[:2] * 5, [0, 1] * 5, task=task)
    assert state_of(learner) == before


def test_at_the_cap_a_segment_goes_on():
    learner = grower("14KiB", segment_samples=5, rate=0.3)
    for _ in range(4):
        teach(learner, "a", given=False)
    assert learner.grown_tasks()[-1]["samples"] > 60
    assert learner.usage.peak_nbytes <= 14 * 1024


def test_only_a_grown_network_can_be_drawn(tmp_path):
    with pytest.raises(ValueError, match="er grows no network"):
        make("er").draw_growth(tmp_path / "a.png")
    with pytest.raises(ValueError, match="nothing yet"):
        grower().draw_growth(tmp_path / "a.png")
    learner = grower()
    learner.learn_one(IMAGES[0], 0, task=r"$\broken{")
    learner.draw_growth(tmp_path / "a.SVG")
    assert r"$\broken{" in (tmp_path / "a.SVG").read_text()


def test_the_command_makes_each_data_set_a_task(tmp_path):
    arguments = [
        "run",
        "--method",
        "artihippo",
        "--backbone",
        "timm:test_vit",
        "--image-size",
        "16",
    ]
    for task, side in (("a", 8), ("b", 12)):
        stream = [(np.resize(x, (side, side, 3)), str(y % 2)) for x, y in task_samples(task, 50)]
        arguments += ["--data", str(write_folders(tmp_path / task, stream))]
    for name, value in SHORT_STREAM_SETTINGS["artihippo"].items():
        arguments += ["--set", f"{name}={value}"]
    outcome = CliRunner().invoke(
        main, [*arguments, "--eval-every", "90", "--out", str(tmp_path / "out")]
    )
    assert outcome.exit_code == 0, outcome.output
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert [(task["task"], task["samples"]) for task in result["growth"]] == [("a", 45), ("b", 45)]
    assert result["tasks"]["labels"] == [["a/0", "a/1"], ["b/0", "b/1"]]
    assert result["tasks"]["accuracy_given_id"] == result["tasks"]["routing_accuracy"] == [1, 1]
    assert Image.open(tmp_path / "out" / "growth.png").width > 500
