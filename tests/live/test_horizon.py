"""The runner and the server take a horizon, and measure it where labels come late."""

from helpers import engine_of, events, feed, make, samples, state_of

import streamcl
from streamcl.server.opening import opened

STREAM = events(80)


def late(runner, stream, horizon, start=0, stop=None):
    for place in range(start, stop or len(stream) + horizon):
        if place < len(stream):
            runner.submit(stream[place][0], id=place)
        if 0 <= (due := place - horizon + 1) < len(stream):
            runner.submit(y=stream[due][1], id=due)


def test_a_given_horizon_is_the_learners():
    with streamcl.Runner(horizon=5) as runner:
        for x, y in STREAM:
            runner.submit(x, y)
    assert state_of(runner.learner) == state_of(feed(streamcl.create(horizon=5), STREAM))


def test_late_labels_show_it_and_a_restart_changes_nothing(tmp_path):
    with streamcl.Runner() as whole:
        late(whole, STREAM, 12)
    for span in ((0, 40), (40, None)):
        with streamcl.Runner(state=tmp_path) as runner:
            late(runner, STREAM, 12, *span)
    assert (runner.status()["horizon"], engine_of(runner.learner).schedule.mixture.lag) == (12, 11)
    assert state_of(runner.learner) == state_of(whole.learner)
    assert runner.learner.usage.nbytes <= runner.learner.usage.byte_budget


def test_unasked_it_spends_no_pass_of_an_image_network():
    with streamcl.Runner(make("default")) as runner:
        late(runner, samples(20), 3)
    assert runner.learner.usage.flops_by_item["quick_readers"] == 0


def test_the_server_keeps_its_horizon_and_takes_another(tmp_path):
    for given, expected in (({"horizon": 50}, 50), ({}, 50), ({"horizon": 3}, 3), ({}, 3)):
        with opened(tmp_path, given, "cpu", 10, {}) as (runner, _):
            runner.submit(*STREAM[0])
            runner.flush()
            assert runner.learner.horizon == expected
