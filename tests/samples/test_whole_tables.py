"""Tables that are read by column, against the same rows read one by one."""

import datetime as dt
from itertools import pairwise
from unittest import mock

import numpy as np
import pandas
import polars
import pytest
from helpers import state_of
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.learner.session import Session
from streamcl.samples.features import names_in, read_features
from streamcl.samples.tables import MIN_ROWS, as_table

NUMBERS = (
    st.floats(-1e9, 1e9) | st.integers(-(2**62), 2**62) | st.sampled_from([True, float("nan")])
)
TEXTS = st.sampled_from(["", " ", "a", "A b a", "12.5", "007", "$3", "2024-05-06T07:08", "東京"])
NOON = dt.datetime(2024, 5, 6, 12, tzinfo=dt.UTC)
TIMES = st.sampled_from([NOON, NOON.astimezone(dt.timezone(dt.timedelta(hours=5))), pandas.NaT])
CELLS = {"n": NUMBERS, 7: TEXTS | st.text(max_size=5), "any": NUMBERS | TEXTS | st.none()}
FORMS = {
    "dicts": list,
    "pandas": pandas.DataFrame,
    "categorical": lambda rows: pandas.DataFrame(rows).astype({"city": "category"}),
    "polars": lambda rows: polars.from_dicts(rows, infer_schema_length=None),
}


def stream(count):
    """New classes, cities and longer notes keep coming, and the last rows have more columns."""
    rng, rows = np.random.default_rng(1), []
    for n in range(count):
        x = {"n": rng.normal(), "city": f"c{rng.zipf(1.5)}" if n % 5 else None}
        x["note"] = " ".join(f"w{w}" for w in rng.integers(99, size=rng.integers(1 + n // 40)))
        x["at"] = dt.datetime(2024, 1, 1) + dt.timedelta(hours=n)
        x |= {f"k{k}": f"v{rng.integers(3)}" if n > 0.7 * count else None for k in range(6)}
        rows.append((x, int(x["n"] > 0) + (n > 300 and x["city"] == "c1")))
    return rows


@given(st.lists(st.fixed_dictionaries(CELLS, optional={"at": TIMES}), min_size=MIN_ROWS))
def test_each_row_gets_its_own_entries(rows):
    table = as_table(rows)
    spans, present = pairwise(table.starts), table.present(slice(None))
    for row, span, has in zip(rows, spans, present, strict=True):
        assert table.values[slice(*span)].tolist() == read_features(row).tolist()
        assert set(np.array(table.names, object)[has]) == set(names_in(row))


@pytest.mark.parametrize(
    ("form", "target"),
    [*((form, "class") for form in FORMS), ("pandas", "number"), ("pandas", "labels")],
)
def test_a_table_with_strings_and_keys_teaches_and_is_answered_as_its_rows_are(form, target):
    xs, ys = zip(*stream(1200), strict=True)
    ys, keys = [[y] for y in ys] if target == "labels" else ys, [f"{n**2}" for n in range(len(ys))]
    options = {"target": target, "device": "cpu"} | ({} if target == "labels" else {"horizon": 1})
    whole, single = (streamcl.create(**options) for _ in "ab")
    for x, y, key in zip(xs, ys, keys, strict=True):
        single.learn_one(x, y, key=key)
    with mock.patch.object(Session, "commit", autospec=True, side_effect=Session.commit) as commit:
        whole.learn_many(FORMS[form](xs), ys, keys=keys)
    assert commit.call_count < len(xs) / 10
    assert state_of(whole) == state_of(single)
    assert whole.predict_many(FORMS[form](xs)) == list(map(single.predict_one, xs))


def test_a_bad_cell_is_named_and_a_renamed_column_too():
    learner, (xs, ys) = streamcl.create(device="cpu"), zip(*stream(90), strict=True)
    with pytest.raises(ValueError, match="'n'"):
        learner.learn_many(pandas.DataFrame([*xs[1:], xs[0] | {"n": float("inf")}]), ys)
    assert learner.usage.samples == 0
    learner.learn_many(pandas.DataFrame(xs), ys)
    with pytest.raises(ValueError, match="rename that key"):
        learner.predict_many([{"City": "c1"}] * MIN_ROWS)


@pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame])
def test_a_frame_with_nested_cells_or_codes_is_read_by_row(frame):
    assert as_table(frame({"a": [[1]] * MIN_ROWS, "b": ["x"] * MIN_ROWS})) is None
    assert as_table(pandas.DataFrame({"a": pandas.Categorical([1] * MIN_ROWS)})) is None
