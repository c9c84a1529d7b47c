"""A program written against a release keeps working. The fixture is never regenerated."""

import json
from pathlib import Path

import surface

RELEASED = json.loads((Path(__file__).parent / "fixtures/surface/68c4a97.json").read_text())


def test_every_released_call_still_means_the_same():
    today = surface.python()
    for name, released in RELEASED["python"].items():
        assert name in today
        by_place = [argument for argument in released if argument[1].startswith("POSITIONAL")]
        assert today[name][: len(by_place)] == by_place, name
        assert [argument for argument in released if argument not in today[name]] == [], name
        added = [argument for argument in today[name] if argument not in released]
        assert all(default is not None for *_, default in added), name


def test_every_released_flag_setting_route_and_key_is_still_there():
    assert set(RELEASED["names"]) - set(surface.names()) == set()
