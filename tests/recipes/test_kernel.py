import numpy as np
import pytest
import torch
from helpers import engine_of, feed, samples, state_of, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import texts

import streamcl
from streamcl.networks.heads import LOGIT_SCALE
from streamcl.recipes.kernel import local, trend
from streamcl.recipes.kernel.schedule import words_of


def frozen(**options):
    backbone, settings = tiny_network().requires_grad_(False), {"precision": "fp32"}
    return streamcl.create(backbone=backbone, device="cpu", settings=settings, **options)


def estimates(learner, xs):
    predictor = engine_of(learner).schedule.predictor(None)
    return predictor.examined([x.reshape(*x.shape[:2], -1) for x in xs])


@pytest.mark.parametrize("count", [30, 150])
def test_the_estimate_is_a_ridge_and_then_kernel_ridge_on_the_nearest_residuals(count):
    stream = samples(count + 5)
    learner = feed(frozen(), stream[:count])
    learner.rename("c0", "c0"), engine_of(learner).schedule.corrected()  # a fresh solve
    points = estimates(learner, [x for x, _ in stream[:count]]).embeddings.astype(float)
    asked, outputs, _ = estimates(learner, [x for x, _ in stream[count:]])

    hot = np.array([[y == label for label in learner.classes] for _, y in stream[:count]], float)
    centred = points - points.mean(0)
    variance = ((centred**2).sum() + 1) / count
    ridge = trend.RIDGE * variance * np.eye(points.shape[1])
    weights = np.linalg.solve(centred.T @ centred + ridge, centred.T @ hot)

    def linear(rows):
        return (rows - points.mean(0)) @ weights + hot.mean(0)

    def kernel(a, b):
        return np.exp(-local.SHARPNESS * ((a[:, None] - b) ** 2).sum(2) / variance)

    for point, found in zip(asked[:, None], outputs, strict=True):
        near = ((points - point) ** 2).sum(1).argsort()[: local.NEIGHBOURS]
        system = kernel(points[near], points[near]) + local.NOISE * np.eye(len(near))
        dual = np.linalg.solve(system, hot[near] - linear(points[near]))
        wanted = linear(point) + kernel(point, points[near]) @ dual
        assert found / 20 == pytest.approx(wanted[0], abs=2e-3)


def test_a_new_class_is_answered_from_its_first_sample_in_a_sorted_stream():
    learner = frozen()
    for x, y in sorted(samples(240, classes=6), key=lambda sample: sample[1]):
        is_new = y not in learner.classes
        learner.learn_one(x, y)
        assert not is_new or learner.predict_one(x) == y
    assert learner.usage.steps == 240


def test_a_forgotten_sample_leaves_no_influence():
    stream, spoiled, clean = samples(80), frozen(), frozen()
    for key, (x, y) in enumerate(stream):
        spoiled.learn_one(x, "c0" if key % 8 == 7 else y, key=key)
    feed(clean, [sample for key, sample in enumerate(stream) if key % 8 != 7])
    assert spoiled.forget(keys=range(7, 80, 8)) == 10
    engine_of(clean).schedule.corrected()
    xs = [x for x, _ in stream[:8]]
    assert estimates(spoiled, xs).outputs == pytest.approx(estimates(clean, xs).outputs, abs=1e-2)


def test_a_full_memory_keeps_a_rare_class_rare():
    rng, budget = np.random.default_rng(0), streamcl.Budget(memory="48KiB")
    learner = streamcl.create("kernel", budget=budget, device="cpu")
    learner.learn_many(rng.normal(size=(1500, 12)), rng.random(1500) < 0.05)
    assert learner.usage.memory_slots < 300
    assert np.mean(learner.predict_many(rng.normal(size=(300, 12)))) < 0.05


def test_a_sample_that_was_just_predicted_on_takes_no_second_pass():
    learner, passes = feed(frozen(), samples(15)[:5]), []
    engine_of(learner).network.backbone.register_forward_hook(lambda *_: passes.append(1))
    for x, y in samples(15)[5:]:
        learner.predict_one(x), learner.learn_one(x, y)
    assert len(passes) == 10
    assert state_of(learner) == state_of(feed(frozen(), samples(15)))


def test_a_labels_name_is_an_example_and_follows_a_rename(text_model):
    learner = streamcl.create(backbone=text_model, device="cpu")
    learner.learn_many(["one two", "the of"], ["cat_dog", "RedBlue"])
    assert learner.predict_many(["cat dog", "Red Blue"]) == ["cat_dog", "RedBlue"]
    assert learner.usage.stored_samples == len(learner.neighbours("cat")) == 2
    learner.rename("RedBlue", "fox")
    assert learner.learn_one("one", "cat_dog") or learner.predict_one("fox") == "fox"


def test_only_words_count_as_names():
    found = map(words_of, ["card_arrival", "CardArrival", "LABEL_3", "c0", "a", 7, "天气", "_"])
    assert list(found) == ["card arrival", "Card Arrival", None, None, None, None, "天气", None]


def test_numbers_are_learned_from_texts_despite_a_wild_one(text_model):
    learner = streamcl.create(backbone=text_model, target="number", device="cpu")
    worth = {"colour": 1e6, "number": 2e6, "animal": 3e6}
    stream = [(x, worth[y]) for x, y in texts(260, np.random.default_rng(0))]
    feed(learner, [*stream[:50], ("the", 1e20), *stream[50:200]])
    assert np.mean([abs(learner.predict_one(x) - y) for x, y in stream[200:]]) < 2e5


@given(st.integers(0, 2**16), st.integers(1, 12))
def test_the_trend_takes_out_exactly_what_it_took_in(seed, rows):
    points = torch.tensor(np.random.default_rng(seed).normal(size=(rows + 3, 4)))
    once, twice = trend.Trend(4), trend.Trend(4)
    for table, taken in ((once, points[:3]), (twice, points)):
        table.grow(2)
        table.add(taken, taken[:, :2].abs())
    twice.add(points[3:], points[3:, :2].abs(), -1)
    torch.testing.assert_close(once.solve(), twice.solve())


@pytest.mark.parametrize("copies", [1, 3])
def test_a_held_out_estimate_is_that_of_a_fit_without_the_sample(copies):
    stream = samples(25)
    engine = engine_of(feed(frozen(), stream * copies))
    engine.schedule.corrected()
    with torch.no_grad():
        logits, is_fair = engine.parts.readout.held_out(engine.network.head, np.arange(25))
    points = local.held_points(engine.memory.store)[:, :-1].double().numpy()
    hot, variance = (
        np.eye(4)[engine.memory.store.labels],
        float(engine.parts.readout.trend.variance),
    )
    for place in range(25):
        kept = np.arange(len(points)) % 25 != place
        centre, mean = points[kept].mean(0), hot[kept].mean(0)
        rows, asked = points[kept] - centre, points[place] - centre
        ridge = trend.RIDGE * variance * np.eye(len(centre))
        weights = np.linalg.solve(rows.T @ rows + ridge, rows.T @ hot[kept])
        both = np.vstack([asked, rows])
        kernel = np.exp(-local.SHARPNESS * ((both[:, None] - rows) ** 2).sum(2) / variance)
        left = np.linalg.solve(
            kernel[1:] + local.NOISE * np.eye(len(rows)), hot[kept] - mean - rows @ weights
        )
        wanted = asked @ weights + mean + kernel[0] @ left
        np.testing.assert_allclose(logits[place] / LOGIT_SCALE, wanted, atol=2e-3)
        assert is_fair[place] == (hot[kept] @ hot[place]).any()


def clusters(count, classes, seed=0, noise=0.8):
    """Images on which a flattening backbone gives wide features, as an encoder does."""
    centres, rng = (
        np.random.default_rng(9).normal(size=(classes, 8, 8)),
        np.random.default_rng(seed),
    )
    ys = np.arange(count) % classes
    xs = 128 + 25 * (centres[ys] + noise * rng.normal(size=(count, 8, 8)))
    return list(xs.clip(0, 255).astype(np.uint8)), ys.tolist()


def flat(**options):
    backbone = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.Flatten())
    torch.nn.init.ones_(backbone[0].weight)
    return streamcl.create(backbone=backbone.requires_grad_(False), device="cpu", **options)


def confidence(learner, xs):
    return np.mean([max(chances.values()) for chances in learner.predict_proba_many(xs)])


@pytest.mark.parametrize("action", ["forget", "relabel"])
@pytest.mark.parametrize("target", ["class", "labels"])
def test_corrected_labels_leave_the_calibration_and_the_threshold(target, action):
    (xs, ys), (asked, _) = clusters(90, 5, noise=1.5), clusters(200, 5, seed=1, noise=1.5)
    learner, form = flat(target=target), (lambda y: [y]) if target == "labels" else int
    learner.learn_many(xs[:70], map(form, ys[:70]))
    before, answers = confidence(learner, asked), learner.predict_many(asked)
    learner.learn_many(xs[70:], [form((y + 1) % 5) for y in ys[70:]], keys=range(70, 90))
    assert confidence(learner, asked) < before - 0.1
    for key in range(70, 90):
        learner.forget(keys=[key]) if action == "forget" else learner.relabel(key, form(ys[key]))
    assert confidence(learner, asked) == pytest.approx(before, abs=0.04)
    assert sum(a == b for a, b in zip(learner.predict_many(asked), answers, strict=True)) > 180


@pytest.mark.parametrize("each", [1, 3])
def test_few_samples_a_class_are_calibrated_in_any_order(each):
    (xs, ys), (asked, truth) = clusters(20 * each, 20, noise=1), clusters(300, 20, seed=1, noise=1)
    for order in (np.arange(len(ys)), np.argsort(ys)):
        (learner := flat()).learn_many([xs[n] for n in order], [ys[n] for n in order])
        accuracy = np.mean(np.array(learner.predict_many(asked)) == truth)
        assert confidence(learner, asked) == pytest.approx(accuracy, abs=0.15 / each)


@pytest.mark.parametrize("change", [0, 2])
def test_samples_that_are_taught_again_do_not_narrow_the_limit_for_strangeness(change):
    (xs, ys), learner = clusters(60, 3), flat()
    for turn in range(4):
        learner.learn_many([x + change * turn for x in xs], ys)
    assert 0 < learner.predict_many(clusters(400, 3, seed=1)[0], reject=0.05).count(None) < 48
