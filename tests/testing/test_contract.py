"""What every registered method promises."""

import io
import random
from functools import cache

import numpy as np
import pytest
import torch
from helpers import (
    ADAPTERS,
    CLOSED_FORM,
    SHORT_STREAM_SETTINGS,
    backbone_for,
    encoded,
    feed,
    image_of,
    in_tiers,
    make,
    network_for,
    samples,
    state_of,
)
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.testing.contract import CHECKS, tensor_nbytes
from streamcl.testing.subjects import Subject

pytestmark = pytest.mark.parametrize("method", in_tiers(streamcl.methods()))

STREAM = samples(200, classes=20)
IMAGES = [image for image, _ in STREAM]
GOOD = IMAGES[0]


@cache
def subject(method):
    return Subject(method, {})


@pytest.mark.parametrize("check", CHECKS)
def test_the_public_contract(method, check):
    """Each check raises if the method breaks its promise; test_plugins.py shows that they do."""
    check(subject(method))


def test_the_seed_matters_wherever_a_method_draws(method):
    """The backbone's weights are the same, so only the method's own draws can differ."""
    one, two = (feed(make(method, budget=None, seed=seed), STREAM[:40]) for seed in (1, 2))
    differs = one.predict_proba_one(GOOD) != two.predict_proba_one(GOOD)
    assert differs == (method not in ("ncm", "slda", "kernel"))


def test_global_generators_are_left_alone(method):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    settings = None if method in CLOSED_FORM else {"augment": "randaugment"}
    if method in (*ADAPTERS, "artihippo"):
        settings |= SHORT_STREAM_SETTINGS[method]
    learner = make(method, backbone=backbone_for(method, "auto"), budget=None, settings=settings)
    feed(learner, STREAM[:40]).predict_one(GOOD)
    assert learner.usage.steps > 0
    assert states() == before


def test_predictions_hold_until_the_announced_update(method):
    """Prequential evaluation relies on this to predict in batches."""
    rate = 10_000 if method in CLOSED_FORM else subject(method).short_rate // 2
    learner = make(method, budget=streamcl.Budget(flops_per_sample=rate))
    answer, quiet, checked = {}, 0, 0
    for image, label in STREAM:
        known = label in learner.classes
        learner.learn_one(image, label)
        if quiet > 1 and known:
            assert learner.predict_proba_one(GOOD) == answer
            quiet, checked = quiet - 1, checked + 1
        else:
            answer, quiet = learner.predict_proba_one(GOOD), learner.samples_until_update
    assert checked > 10


def test_the_items_of_the_ledger_hold_what_they_name(method):
    learner = feed(make(method), STREAM[:40])
    usage, rows = learner.usage, learner.settings.get("batch_size", 1)
    slots = usage.memory_slots + learner.settings.get("validation_samples", 0)
    module = network_for(method)
    stored = module(torch.zeros(2, 3, 8, 8))[0] if method in CLOSED_FORM else GOOD
    assert usage.nbytes_by_item["samples"] == slots * (stored.nbytes + 4 * (method == "kernel"))
    module = network_for(method)
    weights = sum(tensor.nbytes for tensor in module.state_dict().values())
    assert 0 < usage.nbytes_by_item["weights"] - weights < 2048  # the head
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(torch.zeros(2, 3, 8, 8))
    plain = usage.steps * rows * counter.get_total_flops() / 2
    if not usage.flops_by_item["search"]:  # which holds its own passes
        assert plain <= usage.flops_by_item["forward"] < 1.1 * plain


@pytest.mark.slow
def test_a_full_memory_gives_way_to_400_classes(method):
    if method in (*CLOSED_FORM, "finetune", *ADAPTERS[:-1]):
        pytest.skip("it has no episodic memory")
    if method == "artihippo":
        pytest.skip("its buffer holds one task, and does not fill the cap")
    cap = (320 if method == "default" else 200) * 1024  # It has a second head.
    learner = make(method, budget=streamcl.Budget(updates_per_sample=0.02, memory=cap))
    rng = np.random.default_rng(0)
    slots = feed(learner, [(image_of(i, rng), i) for i in range(2)]).usage.memory_slots
    before = feed(learner, [(image_of(i % 2, rng), i % 2) for i in range(slots)]).usage
    assert before.stored_samples == before.memory_slots
    for label in range(2, 400):
        learner.learn_one(image_of(label, rng), label)
        usage = learner.usage
        assert tensor_nbytes(learner) + usage.nbytes_by_item["labels"] <= usage.nbytes
        slot_items = ("samples", "slot_metadata", "logits")
        slot_nbytes = sum(map(usage.nbytes_by_item.get, slot_items)) / usage.memory_slots
        assert cap - slot_nbytes < usage.nbytes <= cap
    given_up = before.nbytes_by_item["samples"] - usage.nbytes_by_item["samples"]
    assert given_up > 300 * image_of(0, rng).nbytes
    assert len(learner.predict_proba_one(GOOD)) == 400


def truncated():
    return Image.open(io.BytesIO(encoded(image_of(0, np.random.default_rng(0), 64))[:3000]))


BAD_IMAGES = [
    (lambda: torch.full((3, 8, 8), torch.nan), ValueError, "NaN"),
    (lambda: torch.full((3, 8, 8), -2.0), ValueError, r"\[0, 1\]"),
    (lambda: torch.zeros(8, 8, 3), ValueError, "C×H×W"),
    (lambda: torch.zeros(3, 8, 8, dtype=torch.int64), TypeError, "uint8 or float"),
    (lambda: np.zeros((8, 8, 5), np.uint8), ValueError, "channels"),
    (lambda: np.zeros((0, 8, 3), np.uint8), ValueError, "pixels"),
    (lambda: np.broadcast_to(np.uint8(0), (9000, 9000)), ValueError, "64,000,000"),
    (lambda: np.zeros((8, 8, 3)), TypeError, "uint8"),
    (lambda: "cat.png", TypeError, "not str"),
    (lambda: None, TypeError, "not NoneType"),
    (truncated, ValueError, "corrupt"),
]


@pytest.mark.parametrize("learned", [0, 30])
def test_bad_input_is_named_and_changes_nothing(method, learned):
    learner = feed(make(method), STREAM[:learned])
    before = state_of(learner)
    for bad, error, cause in BAD_IMAGES:
        with pytest.raises(error, match=cause):
            learner.learn_one(bad(), "new")
        with pytest.raises(error, match=cause):
            learner.learn_many([GOOD, bad()], ["new", "new"])
        with pytest.raises(error, match=cause):
            learner.predict_one(bad())
    for label in (None, 1.5, float("nan"), ["a"], b"a"):
        with pytest.raises(TypeError, match="a label must be"):
            learner.learn_one(GOOD, label)
    with pytest.raises(TypeError, match="a task must be"):
        learner.learn_one(GOOD, "new", task=[1])
    with pytest.raises(ValueError, match="2 images but 1 labels"):
        learner.learn_many([GOOD, GOOD], ["new"])
    with pytest.raises(TypeError, match="single image"):
        learner.learn_many(GOOD, range(8))
    with pytest.raises(streamcl.BudgetError, match="classes"):
        learner.learn_many([GOOD] * 500, range(500))
    assert state_of(learner) == before


def test_a_corrupt_checkpoint_is_refused(method, tmp_path):
    whole = state_of(feed(make(method), STREAM[:30]))
    for damaged in (
        b"",
        whole[: len(whole) // 2],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(b'samples\\": 30', b'samples\\": 31'),
    ):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(streamcl.CheckpointError, match="corrupt"):
            streamcl.load(tmp_path / "damaged", backbone=network_for(method))


@pytest.mark.gpu
def test_it_learns_on_cuda_and_moves_to_the_cpu(method, tmp_path):
    learner = make(method, budget=streamcl.Budget(updates_per_sample=1), device="cuda")
    feed(learner, samples(100) * 3).save(tmp_path / "saved")
    moved = streamcl.load(tmp_path / "saved", backbone=network_for(method), device="cpu")
    images = [image_of(i, np.random.default_rng(5)) for i in range(4)]
    assert learner.predict_many(images) == moved.predict_many(images) == ["c0", "c1", "c2", "c3"]
    # Only the weights that are kept folded follow the precision, which may differ.
    ours, theirs = (one.usage.nbytes_by_item | {"predictor": 0} for one in (learner, moved))
    assert ours == theirs
    same = dict.fromkeys(("nbytes", "nbytes_by_item", "peak_nbytes"))
    assert vars(moved.usage) | same == vars(learner.usage) | same
