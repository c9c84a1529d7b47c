"""JSON Lines files as users save them."""

import pytest
from helpers import samples, write_folders

from streamcl.core.errors import DataError
from streamcl.data.columns import Choice
from streamcl.data.jsonl import read_jsonl
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream

CLEAN = (
    '{"task": "x", "text": "café\u2028au lait", "label": 1}\n'
    '{"task": "y", "text": "tea", "label": 2}\n'
)


def read(tmp_path, content, label_column=None):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_jsonl([path], Choice(label_column))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip("\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.replace('"text"', '" Text"').replace("label", "LABEL").replace("task", "Task"),
        CLEAN.replace('"x"', '"X "'),
        CLEAN.replace("2}", '2.0, "id": [7]}').replace("é", "\\u00e9"),
    ],
)
def test_a_variant_reads_as_the_clean_file(content, tmp_path):
    data = read(tmp_path, content)
    rows = [(data.tasks[n], data.sample(n), data.label(n)) for n in range(len(data))]
    assert rows == [("x", "café\u2028au lait", 1), ("y", "tea", 2)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "has no rows"),
        (CLEAN.encode("utf-16"), "line 1 .* not UTF-8"),
        ("My data\n" + CLEAN, "line 1 .* not one JSON object"),
        (CLEAN[:-5], "line 2 .* not one JSON object"),
        ('[{"text": "a", "label": 1}, 3]', "item 2 of .* is not a JSON object"),
        ('[{"text": "a", "label": 1},', "not one JSON array"),
        (CLEAN.replace('"tea"', '" "'), "line 2 .* has no text"),
        (CLEAN.replace("2}", "null}"), "line 2 .* has label None"),
        (CLEAN.replace("label", "topic"), "give --label-column one of: task, text, topic"),
        (CLEAN.replace('"task": "x", ', ""), "line 2 .* every line has a task"),
        (CLEAN.replace('"task": "y"', '"TEXT": "y"'), "more than one text"),
    ],
)
def test_a_bad_file_names_its_line_and_the_cause(content, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content)


def test_a_task_order_must_name_every_task_once(tmp_path):
    data = read(tmp_path, CLEAN)
    assert make_stream(data, "disjoint", 1, task_order=" Y, x").samples.sample(0) == "tea"
    for order in ("x", "x,x,y", "x,z"):
        with pytest.raises(ValueError, match="each of these once: x, y"):
            make_stream(data, "tasks", 1, task_order=order)
    with pytest.raises(ValueError, match="needs data with a task column, and --stream tasks"):
        make_stream(data, "gaussian", 1, task_order="x,y")


def test_image_folders_with_a_metadata_file_stay_image_folders(tmp_path):
    write_folders(tmp_path, samples(20))
    (tmp_path / "metadata.jsonl").write_text(CLEAN)
    assert open_splits(tmp_path).train.source.kind == "images"
