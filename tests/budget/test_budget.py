import re
from fractions import Fraction

import pytest
from helpers import ADAPTERS, feed, make, samples, state_of
from hypothesis import given, settings
from hypothesis import strategies as st

import streamcl
from streamcl import Budget, BudgetError
from streamcl.budget.ledger import Bill, Ledger
from streamcl.budget.spec import as_arguments, as_budget, overridden, preset_names


@pytest.mark.parametrize("flops", ["414M", "414m", " 414 MFLOPs", "0.414G", "4.14e8", 414e6])
def test_flops_as_people_type_them(flops):
    assert Budget(flops).flops_per_sample == 414_000_000


@pytest.mark.parametrize(
    ("memory", "nbytes"),
    [("7.64MiB", 8_011_120), ("16 mb", 16_000_000), ("1gib", 2**30), (9, 9), ("Unlimited", None)],
)
def test_bytes_as_people_type_them(memory, nbytes):
    assert Budget(memory=memory).memory == nbytes


@pytest.mark.parametrize("name", ["flops_per_sample", "memory", "updates_per_sample"])
@pytest.mark.parametrize("value", [0, -1, "lots", "7,64M", "", True, float("nan"), float("inf")])
def test_bad_amounts_are_refused(name, value):
    with pytest.raises(BudgetError, match=name):
        Budget(**{name: value})


def test_compute_is_given_one_way():
    with pytest.raises(BudgetError, match="not both"):
        Budget("1M", updates_per_sample=1)


def test_presets_hold_the_published_amounts():
    exempt = ("optimizer", "slot_metadata")
    assert as_budget("cifar10-paper") == Budget("6.62G", "7.64MiB", exempt=exempt)
    assert as_budget("cifar10-small") == Budget("414M", "7.64MiB", exempt=exempt)
    assert as_budget("cifar10-tiny") == Budget("41.4M", "7.64MiB", exempt=exempt)
    assert as_budget("cifar100-paper") == Budget("9.93G", "13.44MiB", exempt=exempt)
    assert as_budget("live-small").exempt == Budget().exempt == ()
    for name in preset_names():
        assert Budget(**as_arguments(as_budget(name))) == as_budget(name)


def test_overrides_keep_the_exemptions():
    preset = as_budget("cifar10-small")
    expected = Budget(updates_per_sample=0.5, memory="1MiB", exempt=preset.exempt)
    assert overridden(preset, None, "1/2", "1MiB") == expected
    assert overridden(preset, None, None, None) == preset


def test_a_users_own_file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes('\ufeffFlops-Per-Sample = 2e6\r\n\r\nMEMORY = "1 MiB"\r\n'.encode())
    assert as_budget(path) == as_budget(str(path)) == Budget("2M", "1MiB")
    for text, cause in (
        ('flops_per_sampel = "2M"', "Did you mean 'flops_per_sample'"),
        ('memory = "1MiB"', "must set memory, and"),
        ("memory = 1MiB", "line 1"),
        ('flops_per_sample = 1\nmemory = 1\nexempt = ["weights"]', "unknown exemption"),
    ):
        path.write_text(text)
        with pytest.raises(BudgetError, match=rf"mine\.toml.*{cause}"):
            as_budget(path)


def test_the_ledger_never_lends():
    ledger = Ledger(Budget(100))
    ledger.count_sample(full_update_flops=1000)
    with pytest.raises(RuntimeError):
        ledger.pay(Bill({"forward": 60, "backward": 41}, depth=0))
    assert ledger.credit == 100


@settings(max_examples=12)
@given(st.fractions(Fraction(1, 20), 2, max_denominator=20))
def test_updates_per_sample_is_exact(rate):
    learner = make("balanced-er", budget=Budget(updates_per_sample=float(rate)), image_size=8)
    for count, (image, label) in enumerate(samples(20), start=1):
        due, steps = learner.samples_until_update, learner.usage.steps
        learner.learn_one(image, label)
        assert learner.usage.steps == int(rate * count)
        assert (learner.usage.steps > steps) == (due == 1)


@pytest.mark.parametrize("method", streamcl.methods())
def test_a_refusal_names_the_least_that_would_do(method):
    sized = {"image_size": 32} if method in (*ADAPTERS, "artihippo") else {"backbone": "small"}

    def learner(memory):
        return make(method, budget=Budget(memory=memory), **sized)

    with pytest.raises(BudgetError, match="at least") as refusal:
        learner("1KiB")
    rounded, minimum = re.search(r"least (\S+) \((\d+) bytes", str(refusal.value)).groups()
    stream = samples(20, side=32)
    assert feed(learner(rounded), stream).usage.steps > 0
    assert feed(learner(minimum), stream).usage.peak_nbytes == int(minimum)

    short = learner(int(minimum) - 1)
    before = state_of(short)
    with pytest.raises(BudgetError, match=minimum):
        feed(short, stream)
    assert state_of(short) == before


def test_a_module_too_large_is_refused_before_any_image():
    with pytest.raises(BudgetError, match="weights alone"):
        make(budget=Budget(memory=100))


def test_the_papers_bytes_hold_the_model_and_about_2000_images():
    learner = make(backbone="resnet32", budget="cifar10-small", settings={"weight_average": 0})
    usage = feed(learner, samples(2, side=32)).usage
    assert 1980 <= usage.memory_slots <= 2000
    assert usage.exempt_nbytes_by_item["slot_metadata"] == 8 * usage.memory_slots
    assert usage.exempt_nbytes_by_item["optimizer"] > 2 * 4 * 466_000
    assert 0 <= usage.byte_budget - usage.nbytes < 3072


def test_a_weight_average_is_paid_for_in_slots():
    usage = feed(make(backbone="resnet32", budget="cifar10-small"), samples(2, side=32)).usage
    assert usage.nbytes_by_item["weight_average"] == pytest.approx(
        usage.nbytes_by_item["weights"], rel=1e-3
    )
    assert 1370 <= usage.memory_slots <= 1390


def test_an_unlimited_memory_keeps_everything():
    usage = feed(make(budget=Budget("1K", memory=None)), samples(300)).usage
    assert usage.byte_budget is None
    assert usage.stored_samples == 300 <= usage.memory_slots < 600


def test_a_cap_beyond_the_machine_is_explained():
    with pytest.raises(BudgetError, match="lower the memory budget"):
        feed(make(budget=Budget(memory="100000TiB")), samples(1))
