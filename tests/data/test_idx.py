"""IDX files, and several data sets as tasks."""

import gzip
import struct

import numpy as np
import pytest

from streamcl.core.errors import DataError
from streamcl.data.several import as_tasks
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream

IMAGES = np.arange(6 * 2 * 3, dtype=np.uint8).reshape(6, 2, 3)
LABELS = np.array([7, 1, 7, 1, 2, 2], np.uint8)


def idx(array, code=8):
    return (
        bytes([0, 0, code, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def write(root, pattern="{split}-{kind}-idx{axes}-ubyte", images=IMAGES, case=str):
    for split, count in (("train", 6), ("t10k", 2)):
        for kind, array in (("images", images[:count]), ("labels", LABELS[:count])):
            path = root / case(pattern.format(split=split, kind=kind, axes=array.ndim))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes((gzip.compress if pattern.endswith("gz") else bytes)(idx(array)))
    return root


def assert_whole(data, count):
    assert [data.label(i) for i in range(len(data))] == LABELS[:count].tolist()
    assert np.array_equal([data.sample(i)[:, :, 0] for i in range(count)], IMAGES[:count])


@pytest.mark.parametrize("case", [str, str.upper])
@pytest.mark.parametrize(
    "patterns",
    [
        ["{split}-{kind}-idx{axes}-ubyte.gz"],
        ["{split}-{kind}.idx{axes}-ubyte"],
        ["MNIST/raw/{split}-{kind}-idx{axes}-ubyte", "MNIST/raw/{split}-{kind}-idx{axes}-ubyte.gz"],
        ["{split}-{kind}-idx{axes}-ubyte/{split}-{kind}-idx{axes}-ubyte"],
        [
            "{split}-{kind}-idx{axes}-ubyte/{split}-{kind}-idx{axes}-ubyte",
            "{split}-{kind}.idx{axes}-ubyte",
        ],
        ["{split}-{kind}-idx{axes}-ubyte", "._{split}-{kind}-idx{axes}-ubyte"],
    ],
)
def test_every_usual_layout_gives_the_same_data(patterns, case, tmp_path):
    for pattern in patterns:
        write(tmp_path, pattern, case=case)
    splits = open_splits(tmp_path)
    assert_whole(splits.train, 6)
    assert_whole(splits.test, 2)


def test_either_file_of_a_pair_can_be_named_and_labels_can_be_wide(tmp_path):
    labels = write(tmp_path) / "train-labels-idx1-ubyte"
    labels.write_bytes(idx((LABELS.astype(int) * 1000).astype(">i4"), 0x0C))
    for path in (labels, tmp_path / "train-images-idx3-ubyte"):
        assert open_splits(path).train.names == [1000, 2000, 7000]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-images-idx3-ubyte", idx(IMAGES)[:-1], "cut short"),
        ("train-images-idx3-ubyte", idx(IMAGES) + b"\0", "left over"),
        ("train-images-idx3-ubyte", b"", "inside its header"),
        ("train-images-idx3-ubyte", gzip.compress(idx(IMAGES), mtime=0), r"end its name in \.gz"),
        ("train-images-idx3-ubyte", b"\0\0\x08\x03" + b"\x7f" * 12, "2 GiB"),
        ("train-images-idx3-ubyte", idx(LABELS), "N×H×W"),
        ("train-labels-idx1-ubyte", idx(LABELS[:5]), "each of 6 images"),
        ("train-labels-idx1-ubyte", None, "no file of labels"),
        ("train-images-idx3-ubyte", None, "no file of images"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_cause(name, content, cause, tmp_path):
    (write(tmp_path) / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"train-.*{cause}"):
        open_splits(tmp_path)


def test_two_data_sets_in_one_folder_are_refused(tmp_path):
    for name in ("digits", "letters"):
        write(tmp_path, name + "-{split}-{kind}-idx{axes}-ubyte")
    with pytest.raises(DataError, match=r"give one of: .*digits.*letters"):
        open_splits(tmp_path)


def test_each_data_set_is_a_task_with_its_own_labels_and_shape(tmp_path):
    colour = np.zeros((6, 4, 4, 3), np.uint8)
    paths = [write(tmp_path / "Digits" / "raw"), write(tmp_path / "digits", images=colour)]
    splits = as_tasks(paths, [open_splits(path) for path in paths])
    stream = make_stream(splits.train, "tasks", 1, task_order="digits-2, DIGITS")
    assert [(task.name, task.end) for task in stream.tasks] == [("digits-2", 6), ("digits", 12)]
    assert stream.tasks[1].labels == ["digits/1", "digits/2", "digits/7"]
    assert [stream.samples.sample(index).shape for index in (5, 6)] == [(4, 4, 3), (2, 3, 1)]
    assert splits.test.tasks.tolist() == ["digits"] * 2 + ["digits-2"] * 2


def test_images_and_texts_do_not_mix(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "x", "label": 1}\n' * 3)
    paths = [write(tmp_path / "digits"), tmp_path / "a.jsonl"]
    with pytest.raises(DataError, match="holds texts"):
        as_tasks(paths, [open_splits(path) for path in paths])
