"""Rows that are read together, against the same rows read one by one."""

import pandas
import pytest
from helpers import feed, state_of
from hypothesis import given
from hypothesis import strategies as st

import streamcl
from streamcl.samples.by_column import MIN_ROWS, ReadRow, read_together
from streamcl.samples.features import read_features

NUMBERS = (
    st.floats(-1e9, 1e9) | st.integers(-(2**62), 2**62) | st.sampled_from([True, float("nan")])
)
TEXTS = st.sampled_from(["", " ", "a", "A b a", "12.5", "007", "$3", "2024-05-06T07:08", "東京"])
CELLS = {"n": NUMBERS, 7: TEXTS | st.text(max_size=5), "any": NUMBERS | TEXTS | st.none()}


@given(
    st.lists(
        st.fixed_dictionaries(CELLS).map(lambda x: {k: x[k] for k in CELLS}), min_size=MIN_ROWS
    )
)
def test_each_row_gets_its_own_entries(rows):
    for row, read in zip(rows, read_together(rows), strict=True):
        assert type(read) is ReadRow
        assert read.entries.tolist() == read_features(row).tolist()


def test_a_frame_with_strings_teaches_as_its_rows_do_and_a_bad_cell_is_named():
    rows = [{"n": n / 3, "city": f"c{n % 7}" if n % 5 else None} for n in range(90)]
    labels, (whole, single) = [0, 1, 2] * 30, (streamcl.create(device="cpu") for _ in "ab")
    with pytest.raises(ValueError, match="'n'"):
        whole.learn_many(pandas.DataFrame([*rows[1:], {"n": float("inf"), "city": "a"}]), labels)
    whole.learn_many(pandas.DataFrame(rows), labels)
    assert state_of(whole) == state_of(feed(single, list(zip(rows, labels, strict=True))))
    assert whole.predict_proba_many(pandas.DataFrame(rows)) == single.predict_proba_many(rows)
