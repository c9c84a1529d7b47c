"""The default on a pretrained backbone: kept inputs, trials, pacing and forgetting."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import engine_of, feed, state_of
from hypothesis import given
from hypothesis import strategies as st
from replay import taped
from tiny_models import WORDS, hard_images, hard_texts, tiny_encoder
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.engine.model.optimizer import Rates
from streamcl.learner.session import Row
from streamcl.recipes.adaptive import debts
from streamcl.recipes.adaptive.scoring import carried_over
from streamcl.recipes.adaptive.trials import _lead
from streamcl.testing.contract import tensor_nbytes

HARD, ASKED = hard_texts(400, 0), hard_texts(200, 1)


def made(backbone, rate=0.03, **options):
    settings = {"adapter_rate": rate, "rank": 2} | options.pop("settings", {})
    return streamcl.create(backbone=backbone, device="cpu", settings=settings, **options)


def keyed(learner, stream, start=0):
    for key, (x, y) in enumerate(stream, start):
        learner.learn_one(x, y, key=key)
    return learner


def score(learner, stream):
    return np.mean(np.array(learner.predict_many(x for x, _ in stream)) == [y for _, y in stream])


def is_adapted(learner):
    return ", adapted" in learner.plan


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("adapted"))


@pytest.fixture(scope="module")
def once_adapted(encoder):
    return keyed(made(encoder, 0.02, settings={"precision": "fp32"}), HARD[:300])


@pytest.fixture
def adapted(once_adapted):
    return copy.deepcopy(once_adapted)


def test_an_adapted_encoder_takes_over_where_the_frozen_one_fails(encoder, precision, caplog):
    learner = feed(made(encoder), HARD)
    kernel = feed(streamcl.create("kernel", backbone=encoder, device="cpu"), HARD)
    assert learner.plan == f"kernel on {encoder}, adapted"
    assert sum("adapted encoder" in line for line in caplog.messages) == 1
    assert score(learner, ASKED) > max(0.9, score(kernel, ASKED) + 0.1)


def test_until_then_it_answers_as_kernel_does(encoder):
    learner, kernel = made(encoder), streamcl.create("kernel", backbone=encoder, device="cpu")
    for x, y in HARD[:45]:
        assert learner.predict_proba_one(x) == kernel.predict_proba_one(x)
        learner.learn_one(x, y), kernel.learn_one(x, y)
    assert learner.usage.flops_by_item["backward"] > 0


def test_resuming_predicting_and_batches_change_nothing(encoder, precision):
    whole, broken = feed(made(encoder), HARD[:260]), made(encoder)
    states = set()
    for start in range(0, 260, 13):
        broken.predict_one(HARD[start][0]), broken.predict_many(x for x, _ in ASKED[:3])
        broken.learn_many(*zip(*HARD[start : start + 13], strict=True))
        states.add((is_adapted(broken), bool(engine_of(broken).schedule.trials.state.is_open)))
        broken = copy.deepcopy(broken)
    assert states >= {(False, True), (True, True), (True, False)}
    assert state_of(broken) == state_of(whole)
    assert broken.predict_proba_one(ASKED[0][0]) == whole.predict_proba_one(ASKED[0][0])


def test_both_budgets_hold_at_every_sample_and_no_call_stalls(encoder):
    rate, cap = 12_000_000, 700_000
    learner, spent = made(encoder, budget=Budget(rate, cap), max_tokens=16), [0]
    learner.learn_one(*HARD[0])
    with FlopCounterMode(display=False) as counter:
        for count, (x, y) in enumerate(HARD[1:250], start=2):
            learner.learn_one(x, y)
            spent.append((usage := learner.usage).flops)
            assert counter.get_total_flops() <= usage.flops <= rate * count
            assert usage.nbytes <= usage.peak_nbytes <= cap
    assert is_adapted(learner)
    assert tensor_nbytes(learner) <= usage.nbytes - usage.nbytes_by_item["inputs"]
    assert np.diff(spent).max() < 20 * np.diff(spent).mean()


def test_the_usual_budget_is_sixteen_passes_of_each_text(once_adapted):
    usage, store = once_adapted.usage, engine_of(once_adapted).memory.store
    passes = sum(usage.flops_by_item[item] for item in ("forward", "backward", "trials"))
    assert 10 < passes / store.column("frozen_flops").sum() <= 16


def test_merged_weights_answer_as_the_adapter_does(adapted):
    schedule = engine_of(adapted).schedule
    ids = torch.tensor([[2, 5, 8, 3]])
    merged, own = schedule.weights.serving_network, schedule.adapters.answering.network
    found, wanted, frozen = (
        n.features({"inputs": ids}, False) for n in (merged, own, schedule.network)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, frozen, atol=0.01)


def test_no_sample_that_a_trial_scores_was_trained_on(encoder, monkeypatch):
    learner, trained, scored = made(encoder), set(), []
    learner.learn_one(*HARD[0])
    schedule = engine_of(learner).schedule
    sources, count, score = (
        schedule.store.column,
        schedule.adapters.parts.retriever.count_uses,
        schedule.trials.score,
    )

    def count_uses(store, slots):
        trained.update(sources("source")[slots])
        count(store, slots)

    def scoring(*given):
        score(*given)
        scored.extend(texts := sources("source")[sources("scored")])
        assert trained.isdisjoint(texts)

    monkeypatch.setattr(schedule.adapters.parts.retriever, "count_uses", count_uses)
    monkeypatch.setattr(schedule.trials, "score", scoring)
    feed(learner, HARD[1:100] + HARD[:100])  # Each copy of a trained text must be left out too.
    assert len(scored) > 20


def test_in_a_sorted_stream_every_class_is_held_out(encoder):
    store = engine_of(feed(made(encoder), sorted(HARD[:200], key=lambda row: row[1]))).memory.store
    held = np.bincount(store.labels[store.column("held_out")])
    assert len(held) == 2
    assert (held >= 4).all()


def test_where_trials_fail_it_rests_and_says_so_until_new_classes_come(encoder, caplog):
    learner, rng = made(encoder, rate=1e-6), np.random.default_rng(0)
    for x, _ in hard_texts(3000, 2):
        learner.learn_one(x, int(rng.integers(2)))
        if "unused" in learner.plan:
            break
    before = learner.usage.flops_by_item["backward"]
    assert learner.plan.endswith("frozen, with most of its budget unused")
    assert feed(learner, HARD[:20]).usage.flops_by_item["backward"] == before
    assert feed(learner, HARD[20:60]).usage.flops_by_item["backward"] > before
    assert sum("unused" in line for line in caplog.messages) == 1


def test_the_frozen_encoder_wins_its_place_back(adapted, caplog):
    adapters = engine_of(adapted).schedule.adapters
    adapters.step.optimizer.rates = Rates()
    with torch.no_grad():  # As if training had ruined it, so that every text is one point.
        for layer in adapters.layers.values():
            layer.adapter.up.weight[0] = 1e4
    adapters.step.average.copy_from_live()
    adapters.answering.copy_from_live()
    adapters.set_aside()
    adapters.encoder()
    assert score(feed(adapted, hard_texts(250, 5)), ASKED) > 0.55
    assert sum("frozen encoder again, since it has done better" in x for x in caplog.messages) == 1
    assert engine_of(adapted).weights.serving_network is engine_of(adapted).network


def test_forgetting_erases_at_once_and_replaces_the_adapter_in_time(adapted):
    (x, _), schedule = HARD[3], engine_of(adapted).schedule
    assert schedule.debts.seen_by(debts.ANSWERING)[3]
    assert adapted.forget(keys=[3]) == 1
    assert x.encode() not in state_of(adapted)
    assert adapted.plan.endswith("adapted, and forgetting is owed")
    assert "owed" not in adapted.refit().plan
    old = schedule.adapters.answering.state_dict()["tensors"]
    mark = next(tensor for name, tensor in old.items() if "up." in name).detach().numpy().tobytes()
    assert "owed" not in feed(adapted, hard_texts(299 // 2, 3)).plan
    assert is_adapted(adapted)
    assert mark not in state_of(adapted)
    assert schedule.debts.started_at >= 300


def test_the_deadline_holds_with_no_credit_and_a_held_out_sample_costs_nothing(adapted):
    schedule = engine_of(adapted).schedule
    unseen = np.flatnonzero(~schedule.debts.seen_by(debts.LIVE))
    adapted.forget(keys=[int(unseen[0])])
    assert "owed" not in adapted.plan
    adapted.forget(keys=range(280))
    session = adapted._session
    for x, y in ASKED[:9]:
        session.commit(session.check([Row(x, y)]), earns=False)
    assert adapted.plan.split(", ")[1:2] == ["frozen"]
    assert "owed" not in adapted.plan
    assert schedule.debts.started_at >= 300
    assert not any(map(torch.any, schedule.adapters.answering.state_dict()["tensors"].values()))


@pytest.mark.parametrize("seed", range(3))
def test_every_debt_is_paid_in_time_under_steady_forgetting(encoder, seed):
    learner, rng, due = made(encoder, seed=seed), np.random.default_rng(seed), []
    for key, (x, y) in enumerate(hard_texts(330, seed)):
        learner.learn_one(x, y, key=key)
        owing = engine_of(learner).schedule.debts
        assert (owing.due_at > key + 1).all()
        if key % 40 == 39:
            learner.forget(keys=[int(rng.integers(key))])
            due.append(owing.within(key + 1) or 0)
            assert due[-1] < learner.usage.stored_samples / 2
    assert max(due) > 0


def test_corrections_of_classes_reach_the_adapters(adapted):
    keyed(adapted, [("fox of the dog", "third")] * 3, start=1000)
    adapted.relabel(1000, "fourth"), adapted.rename("third", "odd"), adapted.forget(label="fourth")
    resumed = copy.deepcopy(adapted)
    assert state_of(feed(adapted, HARD[300:])) == state_of(feed(resumed, HARD[300:]))
    assert (sorted(adapted.classes), score(adapted, ASKED) > 0.85) == (["even", "odd"], True)


@pytest.mark.parametrize("kind", ["labels", "number", "records"])
def test_tags_numbers_and_records_are_adapted_to(encoder, kind):
    def as_kind(stream):
        if kind == "records":
            return [({"body": x, "size": len(x)}, y) for x, y in stream]
        return [(x, [y] if kind == "labels" else 10.0 * (y == "odd")) for x, y in stream]

    options = {"text_fields": ["body"]} if kind == "records" else {"target": kind}
    learner = made(encoder, 0.01, budget=Budget(updates_per_sample=0.5), **options)
    (xs, ys), _ = zip(*as_kind(ASKED), strict=True), feed(learner, as_kind(HARD[:300]))
    answers = learner.predict_many(xs)
    assert is_adapted(learner)
    assert answers == copy.deepcopy(learner).predict_many(xs)
    right = [
        abs(a - y) < 4 if kind == "number" else a == y for a, y in zip(answers, ys, strict=True)
    ]
    assert np.mean(right) > 0.85


@pytest.mark.filterwarnings("error:CUDA graphs")
def test_images_are_adapted_to_at_half_their_size_and_on_the_tape(tiny_defaults):
    stream = hard_images(60)
    eager, graphed = (feed(made(None), stream[:1]) for _ in "ab")
    recorder = taped(graphed)
    assert engine_of(eager).schedule.adapters.inputs.shape == (112, 112, 3)
    assert state_of(feed(graphed, stream[1:])) == state_of(feed(eager, stream[1:]))
    assert 2 <= recorder.captures < engine_of(graphed).schedule.adapters.counts.steps


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(updates_per_sample="1/16"), None),
        (Budget(), (16, 112, 112, True)),
        (Budget(updates_per_sample=1.5), (16, 168, 168, True)),
        (Budget(updates_per_sample=4), (16, 224, 224, True)),
        (Budget(memory="3.2MiB"), (16, 112, 112, False)),
    ],
)
def test_a_larger_budget_buys_a_larger_image(tiny_defaults, budget, expected):
    learner = streamcl.create(
        backbone=tiny_defaults[1], image_size=224, budget=budget, device="cpu"
    )
    assert learner._session.state.config.adapting == expected


@pytest.mark.slow
def test_an_export_answers_by_the_adapted_encoder_and_holds_no_input(adapted, tmp_path):
    adapted.export(tmp_path / "model")
    ids = np.array([[WORDS.index(word) for word in ASKED[0][0].split()]])
    session = onnxruntime.InferenceSession(tmp_path / "model/model.onnx")
    (found,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    assert found[0] == pytest.approx([*adapted.predict_proba_one(ASKED[0][0]).values()], abs=1e-3)
    assert not any(
        HARD[0][0].encode() in file.read_bytes() for file in (tmp_path / "model").iterdir()
    )


def test_a_runner_reports_and_rolls_back_an_adapted_learner(adapted, tmp_path):
    with streamcl.Runner(adapted, tmp_path) as runner:
        answer, name = runner.predict_proba_one(ASKED[0][0]), runner.snapshot()
        assert (runner.status()["encoder"], runner.status()["forgetting_owed"]) == ("adapted", 0)
        for x, y in HARD[300:]:
            runner.submit(x, y)
            assert runner.predict_one(x) in ("odd", "even")
        runner.rollback(name)
        assert runner.predict_proba_one(ASKED[0][0]) == answer
        runner.forget(keys=[3])
        assert 0 < runner.status()["forgetting_owed"] < 150
    assert not any(HARD[3][0].encode() in file.read_bytes() for file in tmp_path.rglob("*.*"))


@given(st.lists(st.floats(-5, 5), min_size=2, max_size=30))
def test_the_lead_is_the_mean_over_its_standard_error(gains):
    gains = np.array(gains)
    error = gains.std() / len(gains) ** 0.5
    assert _lead(gains) * (error + 1e-12) == pytest.approx(gains.mean(), abs=1e-6)


def test_points_are_carried_over_by_the_turn_that_the_new_ones_show():
    rng = torch.Generator().manual_seed(0)
    old = torch.nn.functional.normalize(torch.randn(900, 6, generator=rng))
    new = old @ torch.linalg.qr(torch.randn(6, 6, generator=rng)).Q
    is_new = torch.arange(900) < 600
    (moved,) = carried_over(old, new * is_new[:, None], is_new)
    torch.testing.assert_close(moved, new, atol=0.02, rtol=0)
