"""Frames, odd offsets and units, wild values, and images with odd tags."""

import datetime as dt
import io
import json
import struct

import numpy as np
import pandas as pd
import pytest
from helpers import CLOSED_FORM, feed, state_of
from PIL import Image, ImageOps
from tiny_models import save_text_model

import streamcl
from streamcl.samples.pixels import as_pixels

VALUES = np.random.default_rng(0).normal(size=(700, 3))


def accuracy(method, xs, wild_at=None):
    learner = streamcl.create(method, backbone="linear" if method in CLOSED_FORM else None)
    labels, taught = (VALUES[:, 0] > 0).tolist(), xs[:500].copy()
    if wild_at is not None:
        taught[wild_at, 0] = 1e6
    learner.learn_many(taught, labels[:500])
    return np.mean(np.equal(learner.predict_many(xs[500:]), labels[500:]))


@pytest.mark.parametrize("method", ["default", *CLOSED_FORM])
@pytest.mark.slow
def test_no_offset_unit_or_wild_value_costs_a_feature(method):
    plain = accuracy(method, VALUES)
    assert plain > 0.95
    for offsets, units in (([1.7e9, 0, 0], [30, 1, 1]), ([0, -1e12, 5], [1e-9, 1e6, 1])):
        assert accuracy(method, VALUES * units + offsets) == pytest.approx(plain, abs=0.02)
    for place, loss in ((0, 0.02), (5, 0.02), (20, 0.03), (100, 0.03), (450, 0.03)):
        assert accuracy(method, VALUES, place) > plain - loss, place


def test_a_frame_and_its_rows_are_learned_as_dicts_are():
    frame = pd.DataFrame(
        {
            "size": [1.5, np.nan, 3],
            "count": pd.array([pd.NA, 2, 3], "Int64"),
            "day": pd.to_datetime(["2024-01-10", None, "2024-01-12"]),
            "kind": pd.Categorical(["a", "b", None]),
        }
    )
    day = dt.date(2024, 1, 10)
    dicts = [
        {"size": 1.5, "day": day, "kind": "a"},
        {"count": 2, "kind": "b", "day": pd.NaT, "size": pd.NA},
        {"size": 3, "count": 3, "day": day + dt.timedelta(2)},
    ]
    labels, whole = pd.Series([0, 1, 0], index=[9, 8, 7]), streamcl.create()
    whole.learn_many(frame, labels.to_frame())
    by_rows = feed(
        streamcl.create(), zip((row for _, row in frame.iterrows()), labels, strict=True)
    )
    expected = feed(streamcl.create(), zip(dicts, labels, strict=True))
    assert state_of(whole) == state_of(by_rows) == state_of(expected)
    assert whole.predict_many(frame) == expected.predict_many(dicts)


def test_a_frame_of_texts_gives_an_answer_for_each_row_even_with_an_odd_padding_id(tmp_path):
    backbone = save_text_model("distilbert", tmp_path)
    (config := tmp_path / "config.json").write_text(
        json.dumps(json.loads(config.read_text()) | {"pad_token_id": -1})
    )
    learner, frame = streamcl.create(backbone=backbone), pd.DataFrame({"text": ["a b", "c", "a"]})
    learner.learn_many(frame, ["x", "y", "x"])
    assert learner.predict_many(frame) == learner.predict_many(["a b", "c", "a"])
    assert learner.predict_one(frame.iloc[1]) == learner.predict_one("c")
    with pytest.raises(ValueError, match="one column of texts"):
        learner.predict_many(frame.assign(other=1))


def jpeg(orientation, *more_tags):
    tags = [struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0), *more_tags]
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(tags) + bytes(4)
    pixels = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", exif=exif)
    return Image.open(file)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_resolution_stored_as_text_does_not_stop_a_photo_being_turned(orientation):
    as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    expected = np.asarray(ImageOps.exif_transpose(jpeg(orientation)))
    assert np.array_equal(as_pixels(jpeg(orientation, as_text)), expected)


def test_a_very_long_side_is_refused():
    with pytest.raises(ValueError, match="side is at most 65,535"):
        as_pixels(np.zeros((1, 70_000), np.uint8))
