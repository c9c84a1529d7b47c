"""The encoders' pass in int8, against the models' own."""

import copy
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, state_of
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import WORDS, hard_texts, save_image_model

import streamcl
from benchmarks.tiny_families import save_family
from streamcl.core.jit import compiled
from streamcl.learner import choice, migrations
from streamcl.networks.int8 import blocks, encoders, loops
from streamcl.networks.low_rank import Form, LowRank, adapted

_RNG = np.random.default_rng(0)
TEXTS = [(" ".join(_RNG.choice(WORDS[2:], n)), n % 3) for n in _RNG.integers(1, 30, 70).tolist()]
TEXTS[40] = "one two " * 150, 0
RECORDS = [({"body": x, "title": x[:9] * y, "size": len(x)}, y) for x, y in TEXTS]
pytestmark = pytest.mark.skipif(not encoders.cpu_can_quantise(), reason="needs oneDNN on x86")


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    save_family("bert", folder := tmp_path_factory.mktemp("bert"), "Text encoder")
    return f"hf:{folder}", save_image_model(tmp_path_factory.mktemp("dino"))


@pytest.fixture(autouse=True)
def as_defaults(names, monkeypatch):
    for model, name in zip((choice.TEXT_MODEL, choice.IMAGE_MODEL), names, strict=True):
        monkeypatch.setattr(model, "name", name)


@pytest.fixture(params=[False, True], ids=["packed", "vnni"])
def either_product(request, monkeypatch):
    monkeypatch.setattr(blocks, "cpu_has_vnni", lambda: request.param)


@pytest.fixture
def passes():
    """Its calls are those of the text encoder, in int8."""
    with mock.patch.object(encoders.Bert, "means", wraps=encoders.Bert.means) as means:
        yield means


def kernel(**options):
    return streamcl.create("kernel", backbone=choice.TEXT_MODEL.name, device="cpu", **options)


def scrambled(sample, has_adapters):
    """Biases, norms and adapters would start as if absent."""
    name = (choice.TEXT_MODEL if isinstance(sample[0], str) else choice.IMAGE_MODEL).name
    learner = feed(streamcl.create("kernel", backbone=name, device="cpu"), [sample])
    module, rng = copy.deepcopy(engine_of(learner).network.backbone), torch.Generator()
    module = (adapted(module, Form("all", 2, 1)) if has_adapters else module).eval()
    for name, weight in module.named_parameters():
        is_gain = weight.ndim == 1 and not name.endswith("bias")
        weight.detach().normal_(is_gain, 0.01 if weight.ndim == 4 else 0.1, generator=rng)
    assert any(isinstance(layer, LowRank) for layer in module.modules()) == has_adapters
    return module


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("kind", ["texts", "images"])
def test_it_is_near_the_models_own_and_the_same_in_any_batch(
    kind, has_adapters, either_product, precision
):
    rng = torch.Generator()
    if kind == "texts":
        module, lengths = scrambled(TEXTS[0], has_adapters), torch.tensor([[5], [2], [64], [17]])
        batch = torch.randint(4, 12, (4, 64), generator=rng).where(torch.arange(64) < lengths, -1)
    else:
        module = scrambled((np.zeros((224, 224, 3), np.uint8), 0), has_adapters)
        batch = torch.randn(3, 3, 448, 448, generator=rng)
    with torch.no_grad():
        wanted = module(batch)
    with encoders.quantising():
        found, alone = module(batch), torch.cat(list(map(module, batch.split(1))))
    errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert 0 < errors.min() <= errors.max() < 0.03
    assert torch.equal(found, alone)


def test_no_sum_saturates_on_the_largest_inputs(either_product):
    layer = torch.nn.Linear(64, 48).requires_grad_(False)
    layer.weight.normal_(generator=torch.Generator())[:2] = torch.tensor([[1], [-1]])
    product = blocks.Product([layer])
    top = 127 if product.is_signed else 255
    levels = torch.full((20, 64), top, dtype=torch.uint8).view(torch.int8)
    sums = product.sums(levels, torch.empty(20, 48, dtype=torch.int32))
    wanted = top * np.rint(product.terms[1] / product.terms[0])
    np.testing.assert_array_equal(sums.numpy(), np.tile(wanted, (20, 1)))


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=40), st.sampled_from([0, 128]))
def test_a_level_is_within_half_a_step_of_its_value(values, centre):
    rows, ranges = np.array([values], np.float32), np.empty((1, 2), np.float32)
    compiled(loops.quantise, True)(rows, centre, levels := np.empty(rows.shape, np.int8), ranges)
    (step, zero), levels = ranges[0].tolist(), levels.view(np.uint8) if centre else levels
    np.testing.assert_allclose(zero + step * levels, rows, rtol=0, atol=0.501 * step + 1e-25)
    assert step == pytest.approx((max(0, *values) - min(0, *values)) / 254, rel=1e-5, abs=1e-25)


def test_gelu_is_torchs():
    rows = np.linspace(-30, 30, 4001, dtype=np.float32)[None]
    wanted = torch.nn.functional.gelu(torch.tensor(rows))
    compiled(loops.gelu, True)(rows)
    np.testing.assert_allclose(rows, wanted, atol=1e-5)


def test_learners_share_one_copy():
    gc.collect()
    before = len(encoders._by_storage)
    learners = [feed(kernel(), TEXTS[:3]) for _ in range(2)]
    assert len(encoders._by_storage) == before + 1
    del learners
    gc.collect()
    assert len(encoders._by_storage) == before


@pytest.mark.parametrize(
    "options", [{"budget": streamcl.Budget(memory="64MiB")}, {"settings": {"precision": "fp32"}}]
)
def test_a_set_cap_or_precision_keeps_to_floats(options, passes):
    feed(kernel(**options), TEXTS[:3])
    assert not passes.called


def test_another_backbone_keeps_to_floats(names, monkeypatch, passes):
    monkeypatch.setattr(choice.TEXT_MODEL, "name", "hf:other")
    feed(streamcl.create("kernel", backbone=names[0], device="cpu"), TEXTS[:3])
    assert not passes.called


def test_an_older_learner_keeps_to_floats_until_it_is_refitted(tmp_path, passes):
    learner = feed(streamcl.create(device="cpu"), TEXTS[:5])
    saved = streamcl.learner.checkpoint.from_bytes(learner.__getstate__()["checkpoint"])
    trend = saved["learner"]["state"]["tables"]["trend"]
    trend["products"] = engine_of(learner).schedule.trend.products
    migrations._from_version_10(saved)
    streamcl.learner.checkpoint.write_checkpoint(tmp_path / "old", saved)
    passes.reset_mock()
    old = feed(streamcl.load(tmp_path / "old", device="cpu"), TEXTS[5:8])
    assert not passes.called
    old.refit()
    assert passes.called


def test_it_resumes_exactly(precision, tmp_path):
    rows = hard_texts(40, 0)
    learner = feed(streamcl.create(device="cpu"), rows[:20])
    learner.save(tmp_path / "saved")
    again = streamcl.load(tmp_path / "saved", device="cpu")
    assert engine_of(again).network.quantises
    assert state_of(feed(again, rows[20:])) == state_of(feed(learner, rows[20:]))


@pytest.mark.parametrize("method", ["default", "kernel"])
@pytest.mark.parametrize("rows", [TEXTS, RECORDS], ids=["texts", "records"])
def test_learn_many_encodes_in_batches_and_equals_a_loop(method, rows, passes):
    options = {"backbone": choice.TEXT_MODEL.name, "device": "cpu"}
    options |= {"text_fields": ["title", "body"]} if rows is RECORDS else {}
    wanted, at_once = (streamcl.create(method, **options) for _ in range(2))
    feed(wanted, rows)
    singly = passes.call_count
    at_once.learn_many(*zip(*rows, strict=True))
    assert state_of(at_once) == state_of(wanted)
    assert passes.call_count - singly < singly / 2


def test_a_budget_that_skips_samples_encodes_none_ahead(passes):
    learner = kernel(budget=streamcl.Budget(updates_per_sample=1 / 16))
    learner.learn_many(*zip(*TEXTS[:40], strict=True))
    assert passes.call_count > 3
    assert {len(call.args[1]) for call in passes.call_args_list} == {1}


def test_a_runner_encodes_its_queue_in_batches_to_the_same_state(passes):
    singly, queued = (feed(kernel(), TEXTS[:1]) for _ in range(2))
    with streamcl.Runner(singly) as runner:
        for x, y in TEXTS[1:]:
            runner.submit(x, y)
            runner.flush()
    passes.reset_mock()
    with streamcl.Runner(queued) as runner, runner._writer.steady:
        for x, y in [*TEXTS[1:9], (5, 0), *TEXTS[9:]]:
            runner.submit(x, y)
    assert passes.call_count < len(TEXTS) / 4
    assert state_of(queued) == state_of(singly)
