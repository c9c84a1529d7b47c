"""JSON events: strings that spell values, times, nesting, and keys that are renamed."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import pytest
from helpers import feed, state_of
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import save_text_model

import streamcl
from streamcl.live.records import Record, plain_sample
from streamcl.samples.features import CATEGORY, NUMBER, read_features
from streamcl.samples.spelled import spelled
from streamcl.samples.values import plain_features

SPELLED = {
    **dict.fromkeys(
        ("1234.50", " 1,234.5", "1.234,50", "$1,234.50", "1 234,50 €", "USD 1234.5"), 1234.5
    ),
    **dict.fromkeys(("-$5", "$-5", "−5", "-5.0e0"), -5),
    **{"$1,234": 1234, "1.234": 1.234, "12,5": 12.5, "0.123456789012": 0.123456789012, "0": 0},
    **{"1970-01-02": 86400, "1970-01-01T02:00:00+01:00": 3600, "1970-01-01t00:00:00z": 0},
    **dict.fromkeys(("007", "01234", "4915112345678", "1,234", "€1.234", "01/02/2024", "1e999")),
    **dict.fromkeys(("192.168.100.200", "2024-13-01", "inf", "nan", "A12", "1_000", "$")),
}


@pytest.mark.parametrize("text", SPELLED)
def test_what_a_string_spells(text):
    assert spelled(text) == SPELLED[text]


@given(st.text("0123456789.,-+e:TZ $€٣", min_size=1, max_size=26))
def test_no_string_is_refused_and_each_is_a_category(text):
    entries = read_features({"a": text})
    assert list(entries["kind"]).count(CATEGORY) == 1
    assert np.isfinite(entries["value"]).all()


def test_a_time_has_its_hour_weekday_and_day_by_its_own_clock():
    time = dt.datetime(2024, 2, 3, 23, 30, tzinfo=dt.timezone(dt.timedelta(hours=-5)))
    for value in (time, pd.Timestamp(time), time.isoformat()):
        entries = read_features({"at": value})
        assert {*entries["value"][entries["kind"] == NUMBER]} == {time.timestamp(), 23.5, 5, 34}


def test_objects_and_lists_are_flattened():
    event = {"user": {"age": 3, "tags": ["b", "a", "b", None]}, "at": np.array([1, 2]), "no": []}
    flat = {"user.age": 3, "user.tags": ("a", "b"), "at.0": 1, "at.1": 2, "items.0.price": 9}
    assert plain_features(event | {"items": [{"price": 9}]}) == flat
    assert (read_features({"genre": ["x"]}) == read_features({"genre": "x"})).all()


def nested_events(count):
    start = dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    times = (start + dt.timedelta(hours=7 * n) for n in range(count))
    return [({"at": t, "user": {"tags": ["a", f"t{t.day % 3}"]}}, t.hour > 11) for t in times]


def test_the_journal_keeps_times_and_lists():
    ((event, _),) = nested_events(1)
    again = Record.unpacked(Record(plain_sample(event), 1).packed()).x
    assert (read_features(again) == read_features(event)).all()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_hour_is_learned_from_a_file(suffix, tmp_path):
    events, path = nested_events(600), tmp_path / f"events.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(json.dumps(x | {"label": y}, default=str) for x, y in events))
    else:
        frame = pd.DataFrame({"at": x["at"], "n": 1, "label": int(y)} for x, y in events)
        getattr(frame, f"to_{suffix}")(path, index=False)
    assert streamcl.evaluate(path, horizon=50)["prequential"]["accuracy"] > 0.8


def payments(count, name="amount"):
    return [({name: n % 10, "country": "fr", "x1": 0}, n % 10 > 4) for n in range(count)]


@pytest.mark.parametrize("method", ["default", "slda"])
@pytest.mark.parametrize("name", ["Amount", " amount", "amuont", "payment.amount"])
def test_a_question_with_a_renamed_key_alone_is_refused(method, name):
    learner = feed(streamcl.create(method, backbone="auto"), payments(40))
    for ask in (
        learner.predict_one,
        learner.wants_label,
        lambda x: learner.predict_many(pd.DataFrame([x])),
    ):
        with pytest.raises(ValueError, match=f"has '{name}', and the learner knows 'amount'"):
            ask({name: 9})
    for x in ({name: 9, "country": "de"}, {"x2": 1}, {"weight": 1}, {}):
        assert learner.predict_one(x) in (False, True)
    learner.learn_one({name: 9}, True)
    assert learner.predict_one({name: 9}) in (False, True)


def test_a_renamed_text_field_is_refused(tmp_path):
    learner = streamcl.create(
        backbone=save_text_model("distilbert", tmp_path), text_fields=["body"]
    )
    learner.learn_one({"body": "red cat", "stars": 1}, "a")
    with pytest.raises(ValueError, match="has 'Body', and the learner knows 'body'"):
        learner.predict_one({"Body": "red cat", "stars": 1})
    assert learner.predict_one({"stars": 1}) == "a"


def test_forgetting_reaches_the_names_of_keys():
    learner = feed(streamcl.create(), payments(30))
    for key, name in enumerate(("ann@example.org", "ann@example.org", "diagnosis")):
        learner.learn_one({"amount": 1, name: 1}, "rare" if key == 2 else True, key=key)
    learner.forget(keys=[0])
    assert b"ann@example.org" in state_of(learner)
    learner.forget(keys=[1])
    assert b"ann@example.org" not in state_of(learner)
    learner.forget(label="rare")
    assert b"diagnosis" not in state_of(learner)
    with pytest.raises(ValueError, match="knows 'amount'"):
        learner.predict_one({"Amount": 1})


@pytest.mark.parametrize("in_questions", [False, True])
def test_a_runner_notices_a_renamed_column(in_questions, tmp_path):
    with streamcl.Runner(feed(streamcl.create(), payments(50)), tmp_path) as runner:
        runner.submit({"Amount": 1}, id=1)
        runner.flush()
        with pytest.raises(ValueError, match="knows 'amount'"):
            runner.predict_one({"Amount": 1})
        runner.predict_many([{"other": 1}, {"amount": 1}])
        assert (runner.status()["unknown_questions"], runner.status()["missing_columns"]) == (3, [])
        for x, y in payments(100, "Amount"):
            runner.predict_one(x) if in_questions else runner.submit(x, y)
        runner.flush()
        assert runner.status()["missing_columns"] == ["amount"]
        assert 'streamcl_missing_columns{learner="default"} 1.0' in runner.metrics()
        assert runner.status()["rejected"]["invalid"] == 0
