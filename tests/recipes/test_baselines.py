"""The baselines' own parts, against slow and obvious versions."""

import copy

import numpy as np
import pytest
import torch
from helpers import empty_store, engine_of, feed, image_of, make, samples, state_of, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.core.shape import Shape
from streamcl.engine.segments import Segments
from streamcl.memory.admission import Greedy, Reservoir
from streamcl.memory.episodic import NOT_STORED, Batch, Memory
from streamcl.recipes.baselines.der import DarkExperience
from streamcl.recipes.baselines.er_ace import Asymmetric
from streamcl.recipes.icarl.herding import Herded, herding_order
from streamcl.recipes.icarl.schedule import sigmoid_distillation
from streamcl.samples.kind import INPUTS

ONE_UPDATE = Budget(updates_per_sample=1)
SPARE = -1e9
PIXELS = np.zeros((1, 2, 1), np.uint8)


def batch_of(labels, stream_rows, slots=()):
    return Batch({}, torch.tensor(labels), torch.tensor(slots), stream_rows)


@given(st.integers(0, 1000), st.integers(1, 40))
def test_the_window_holds_the_newest_samples_and_knows_their_slots(seed, count):
    memory, rng = Memory(Reservoir(), 4, empty_store(0, 0)), np.random.default_rng(seed)
    for table in memory.tables().values():
        table.grow(1)
    for number in range(count):
        memory.resize(6 if number < 20 else 3, Shape(1, 2, 1), rng)
        memory.offer({INPUTS: PIXELS + number}, 0, rng, {})
    newest, stored = (
        memory.newest(),
        memory.store.fields[INPUTS][: memory.store.size, 0, 0, 0].tolist(),
    )
    numbers = newest.fields[INPUTS][:, 0, 0, 0].tolist()
    assert set(numbers) == set(range(max(0, count - 4), count))
    for number, slot in zip(numbers, newest.slots, strict=True):
        if slot != NOT_STORED:
            assert stored[slot] == number
        elif not 20 < count < 24:  # shrinking forgets the links
            assert number not in stored


def test_finetuning_forgets_what_replay_keeps():
    rng = np.random.default_rng(0)
    stream = [(image_of(i % 2 + 2 * (i >= 150), rng), i % 2 + 2 * (i >= 150)) for i in range(400)]
    probes = [image_of(index, rng) for index in range(4)]
    options = {"budget": ONE_UPDATE, "settings": {"learning_rate": 0.01}}
    assert feed(make("er", **options), stream).predict_many(probes) == [0, 1, 2, 3]
    finetuned = feed(make("finetune", **options), stream)
    assert set(finetuned.predict_many(probes)) == {2, 3}
    assert finetuned.usage.nbytes_by_item["samples"] == 0


def test_er_ace_keeps_arrivals_from_pushing_on_absent_classes():
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = Asymmetric().loss(
        logits, torch.ones(3, dtype=torch.bool), batch_of([2, 0, 1, 2], 2), None
    )
    arrivals = cross_entropy(logits[:2, [0, 2]], torch.tensor([1, 0]))
    torch.testing.assert_close(loss, arrivals + cross_entropy(logits[2:], torch.tensor([1, 2])))
    assert not torch.autograd.grad(loss, logits)[0][:2, 1].any()


def test_der_matches_the_first_logits_on_the_classes_known_then():
    objective = DarkExperience(logit_weight=0.5, label_weight=2)
    store = empty_store(3, 4, objective)
    for slot in range(3):
        store.write(slot, {INPUTS: PIXELS}, 0)
    first = torch.tensor([[1.0, 2, SPARE, SPARE], [3, 4, SPARE, SPARE], [5, 6, SPARE, SPARE]])
    objective.loss(first, torch.arange(4) < 2, batch_of([0, 0, 0], 1, [NOT_STORED, 1, 0]), store)
    assert store.column("logit_count").tolist() == [2, 2, 0]

    later = torch.tensor([[0.0, 0, 0, SPARE], [4, 7, 9, SPARE], [0, 0, 0, SPARE]])
    loss = objective.loss(
        later, torch.arange(4) < 3, batch_of([0, 0, 0], 1, [NOT_STORED, 1, 0]), store
    )
    assert float(loss) == pytest.approx(np.log(3) + 0.5 * (1 + 9) / 2 + 2 * np.log(3))
    assert store.column("logits")[:, :3].tolist() == [[5, 6, 0], [3, 4, 0], [0, 0, 0]]

    objective.loss(later, torch.arange(4) < 3, batch_of([0, 0, 0], 1, [2, 2, 0]), store)
    assert store.column("logits")[2].tolist() == [4, 7, 9, 0]
    assert store.column("logit_count").tolist() == [2, 2, 3]


def test_stored_logits_count_even_under_the_papers_exemptions():
    budget = Budget("1K", "40KiB", exempt=["optimizer", "slot_metadata"])
    usage = feed(make("der++", budget=budget), samples(3)).usage
    assert usage.nbytes_by_item["logits"] == usage.memory_slots * 16 * 4


@pytest.mark.usefixtures("fp32")
def test_mir_picks_the_samples_that_a_real_step_harms_most_and_leaves_no_trace():
    module = tiny_network()
    module[7] = nn.Identity()
    learner = feed(make("mir", backbone=module), samples(40))
    engine, before = engine_of(learner), state_of(learner)
    labels = torch.tensor(engine.memory.store.labels[:12]).long()
    new, old = engine.memory.newest(), engine.memory.replay(torch.arange(12), labels, 12)
    picked = engine.parts.selector.pick(
        engine.network, engine.weights.optimizer.parameters, new, old, 5
    )
    assert state_of(learner) == before

    twin = copy.deepcopy(engine.network)
    losses = cross_entropy(twin(old.fields), old.targets, reduction="none").detach()
    cross_entropy(twin(new.fields), new.targets).backward()
    torch.optim.SGD(twin.parameters(), 0.05).step()
    rise = cross_entropy(twin(old.fields), old.targets, reduction="none") - losses
    assert picked.slots.tolist() == rise.topk(5).indices.tolist()


@pytest.mark.parametrize("method", ["default", "mir", "icarl", "gdumb", "der++", "er-ace"])
def test_all_extra_work_is_billed_as_torch_counts_it(method):
    learner = make(method, backbone="compact:8", budget=Budget(updates_per_sample=0.2))
    with FlopCounterMode(display=False) as counter:
        usage = feed(learner, samples(70, side=32)).usage
    assert 1 <= usage.flops / counter.get_total_flops() < 1.03
    extra = {"mir": ["trials"], "icarl": ["teacher", "herding"]}.get(method, [])
    assert all(usage.flops_by_item[item] for item in extra)


def test_gdumb_predicts_with_the_last_finished_refit_and_starts_again():
    learner = make("gdumb", budget=ONE_UPDATE, settings={"epochs": 16})
    image, finishes = samples(1)[0][0], []
    for number in range(1, 21):
        before = learner.predict_proba_one(image)
        learner.learn_one(image // (1 + number % 2), number % 2)
        if number > 2 and learner.predict_proba_one(image) != before:
            finishes.append(number)
            state = learner._session.state.snapshot()["state"]
            for name, initial in tiny_network().named_parameters("backbone"):
                assert torch.equal(state["network"][name], initial)
                assert not state["optimizer"]["means"][name].any()
    # 16 passes in batches of 16 take an update for each sample stored: 1, 2, 4 and 8.
    assert finishes == [3, 7, 15]
    items = learner.usage.nbytes_by_item
    assert items["weight_copies"] == pytest.approx(2 * items["weights"], abs=16)


def test_the_greedy_sampler_keeps_each_classs_first_samples():
    store, rng = empty_store(4, 2), np.random.default_rng(0)
    for number, label in enumerate([0] * 6 + [1] * 6):
        Greedy().offer(store, {INPUTS: PIXELS + number}, label, rng)
    numbers = store.fields[INPUTS][:, 0, 0, 0].numpy()
    assert sorted(numbers[store.labels == 1]) == [6, 7]
    assert numbers[store.labels == 0].max() < 4


@given(st.integers(0, 1000))
def test_herding_adds_the_sample_that_best_keeps_the_mean(seed):
    features = torch.randn(9, 4, generator=torch.Generator().manual_seed(seed))
    units, order = nn.functional.normalize(features), []
    while len(order) < 9:
        rest = [row for row in range(9) if row not in order]
        order.append(min(rest, key=lambda r: (units[[*order, r]].mean(0) - units.mean(0)).norm()))
    assert herding_order(features).tolist() == order


def test_exemplars_leave_from_the_end_of_the_herding_order():
    admission, rng = Herded(), np.random.default_rng(0)
    store = empty_store(6, 2, admission)
    for _ in range(6):
        admission.offer(store, {INPUTS: PIXELS}, 0, rng)
    features = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    admission.rank(store, np.arange(6), features)
    order = herding_order(features).tolist()
    assert set(admission.survivors(store, 2, rng)) == set(order[:2])
    assert [admission.offer(store, {INPUTS: PIXELS}, 1, rng) for _ in range(3)] == order[:2:-1]


def test_icarls_loss_takes_old_classes_from_the_teacher():
    logits, teacher = torch.log(torch.tensor([[3.0, 1 / 4]])), torch.zeros(1, 2)
    loss = sigmoid_distillation(logits, torch.tensor([1]), teacher, torch.tensor([True, False]))
    assert float(loss) == pytest.approx(-(np.log(3 / 4) + np.log(1 / 4)) / 2 - np.log(1 / 5))


@pytest.mark.parametrize(
    ("tasks", "boundaries"),
    [
        ([None] * 8, [3, 6]),
        (["a"] * 5 + ["b", "b", "a"], [5, 7]),
        ([1, True, 1, 1, "1", None, None], [4, 5]),
    ],
)
def test_segments_follow_task_ids_or_else_a_count(tasks, boundaries):
    segments = Segments(length=3)
    segments.grow(1)
    assert [n for n, task in enumerate(tasks) if segments.opens_with(0, task)] == boundaries


def test_icarls_teacher_is_the_network_at_the_boundary_and_survives_a_resume(tmp_path):
    learner, stream = make("icarl"), samples(90)
    learner.learn_many(*zip(*stream[:50], strict=True), task="first")
    assert learner.usage.flops_by_item["teacher"] == 0
    weight = learner._session.state.snapshot()["state"]["network"]["backbone.0.weight"].clone()
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=tiny_network(), device="cpu")
    for each in (learner, resumed):
        each.learn_many(*zip(*stream[50:], strict=True), task="second")
    state = learner._session.state.snapshot()["state"]
    assert torch.equal(state["teacher"]["tensors"]["backbone.0.weight"], weight)
    assert not torch.equal(state["network"]["backbone.0.weight"], weight)
    assert state_of(resumed) == state_of(learner)


def test_herding_never_starves_the_updates():
    learner = make("icarl", budget=Budget("100K"), settings={"segment_samples": 2})
    usage = feed(learner, samples(400)).usage
    assert 0.2 < usage.flops_by_item["herding"] / usage.flops < 0.6


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("der++", {"batch_size": 4}, "batch_size must be at least 6"),
        ("mir", {"candidates": 4}, "candidates must be at least 8"),
        ("gdumb", {"weight_average": 0.9}, "unknown setting"),
        ("ridge", {"random_features": 10**6}, "less than or equal to 20000"),
        ("slda", {"shrinkage": 0}, "shrinkage must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(method, settings, cause):
    with pytest.raises(ValueError, match=cause):
        make(method, backbone="small", budget=None, settings=settings)
