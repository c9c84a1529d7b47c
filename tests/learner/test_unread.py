"""A setting that nothing reads is named in a warning, and is never refused."""

import warnings

import pytest
from helpers import events, feed, make, samples

import streamcl
from streamcl.parts import Objective

VECTORS = [([x["tiny"], x["huge"]], y) for x, y in events(3)]


def warned_of(method, stream=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        feed(make(method, **options), stream or samples(3))
    messages = [str(warning.message).partition(" has no effect on ") for warning in caught]
    return [name for name, found, _ in messages if found]


@pytest.mark.parametrize(
    ("method", "options", "names"),
    [
        ("slda", {"freeze_depth": 1}, ["freeze_depth"]),
        ("artihippo", {"freeze_depth": 0}, ["freeze_depth"]),
        ("er", {"freeze_depth": 1}, []),
        ("seq-lora", {"settings": {"layers": "all", "admission": "reservoir"}}, ["admission"]),
        ("tree-sar", {"settings": {"layers": "all", "admission": "reservoir"}}, []),
        ("er", {"settings": {"weight_average": 0, "average_span": 2}}, ["average_span"]),
    ],
)
def test_it_is_named_once(method, options, names):
    assert warned_of(method, **options) == names


def test_the_first_sample_may_show_that_it_is_unread():
    options = {"backbone": "auto", "budget": None, "settings": {"augment": "shift"}}
    assert warned_of("er", **options) == []
    assert warned_of("er", VECTORS, **options) == ["augment"]
    assert warned_of("er", VECTORS, **options | {"settings": None}, max_features=16) == [
        "max_features"
    ]


@pytest.mark.usefixtures("own_methods")
def test_a_plugins_own_settings_and_those_of_a_replaced_part():
    def objective(setup):
        assert setup.settings.used == 2
        return Objective()

    streamcl.register("mine", objective=objective, settings={"used": 1, "unused": 1})
    given = {"used": 2, "unused": 2, "smoothing": 0.2, "freshness": 1}
    assert warned_of("mine", settings=given) == ["unused", "smoothing"]

    class Keeping(Objective):
        def __init__(self, setup):
            self.settings = setup.settings

    streamcl.register("mine", objective=Keeping, settings={"used": 1, "unused": 1})
    assert warned_of("mine", settings=given) == []
