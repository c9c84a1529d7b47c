"""CSV files, other tables, arrays and named data sets, as users have them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import encoded, events, samples, write_folders, write_parquet
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets

import streamcl
from streamcl.core.errors import DataError
from streamcl.data.columns import Choice
from streamcl.data.layouts import find_splits
from streamcl.data.splits import open_splits
from streamcl.data.torch_data import from_torch

CLEAN = "size,kind,label\n1.5,café,0\n-20,tea,1\n,tea,1\n"
ROWS = [({"size": 1.5, "kind": "café"}, 0), ({"size": -20, "kind": "tea"}, 1), ({"kind": "tea"}, 1)]
STREAM = samples(12, classes=2)
IMAGES, CODES = np.stack([x for x, _ in STREAM]), [int(y[1]) for _, y in STREAM]


def contents(data):
    return [(data.sample(index), data.label(index)) for index in range(len(data))]


def read(path, content=None, **choice):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return find_splits(path, Choice(**choice))["train"]()


def assert_images(data, labels=CODES):
    np.testing.assert_equal(contents(data), list(zip(IMAGES, labels, strict=True)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "Orders, by week,,\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("size,kind,label", ' "size", kind ,Label').replace("\n,tea", "\n, Tea "),
        CLEAN.replace("\n", ",\n").replace("\n,tea,1", "\nN/A,tea,1.0"),
        CLEAN.replace("1.5", "\uff11.\uff15").replace("-20", "-2e1"),
        CLEAN.replace("\n-20", "\nsize,kind,label\n-20"),
        ",id,size,kind,label,label_name\n0,7,1.5,café,0,a\n1,8,-20,tea,1,b\n2,9,,tea,1,b\n",
    ],
)
def test_a_csv_variant_reads_as_the_clean_file(content, tmp_path):
    assert contents(read(tmp_path / "data.CSV", content)) == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("size,label\n", "has no rows"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.replace("label", "drink"), "give --label-column one of: size, kind, drink"),
        (CLEAN.replace("kind", "Size"), "more than one column called 'size'"),
        (CLEAN + "1,2,tea,1\n", "line 5 of .* has 4 cells"),
        (CLEAN + "Total,,\n", "line 5 of .* has no label"),
        (CLEAN + "big,tea,1\n", "line 5 of .* 'big' in column 'size', among numbers"),
        ('size,label\n7,a\n"1,234",b\n', "line 3 of .* decimals or thousands"),
        (CLEAN + '"1,2",tea,1\n', "line 5 of .* not written as those above"),
        ("size,label\n$5,a\n$6,b\n", r"line 2 of .* '\$5'"),
        ("day,label\n01/02/2024,a\n", "line 2 of .* day and month"),
        ("day,label\n13/02/2024,a\n02/13/2024,a\n", "line 3 of .* not written as those above"),
        ("n,day,label\n1,15 Jan 24,a\n", "line 2 of .* no plain number or full date"),
        ("n,day,label\n1,15 Jan 2024 10:00 EST,a\n", "no plain number or full date"),
        ("size,label\n1,Cat\n2,cat\n", "line 3 of .* 'Cat' further up"),
        ("a,b,label\nx.png,y.png,a\n", "mixes images"),
    ],
)
def test_a_bad_csv_names_the_file_the_line_and_the_cause(content, cause, tmp_path):
    with pytest.raises(DataError, match=cause) as error:
        read(tmp_path / "data.csv", content)
    assert "data.csv" in str(error.value)


def test_features_read_alike_from_json_lines_and_parquet(tmp_path):
    flat = [x | {"label": y} for x, y in ROWS]
    for rows in (flat, [{"x": x, "y": y} for x, y in ROWS]):
        assert contents(read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))) == ROWS
    pq.write_table(pa.Table.from_pylist(flat), tmp_path / "a.parquet")
    assert contents(read(tmp_path / "a.parquet")) == ROWS
    pq.write_table(pa.table({"embedding": [[1, np.nan]], "class": ["a"]}), tmp_path / "b.parquet")
    assert contents(read(tmp_path / "b.parquet")) == [([1, None], "a")]


def test_strings_in_a_json_column_of_numbers(tmp_path):
    def lines(*cells):
        text = "\n".join(json.dumps({"n": cell, "label": "a"}) for cell in cells)
        return [x for x, _ in contents(read(tmp_path / "a.jsonl", text))]

    assert lines(1.5, "N/A") == [{"n": 1.5}, {}]
    assert lines("75001 ", "75001") == [{"n": "75001"}] * 2
    assert lines(1, "2") == [{"n": 1}, {"n": 2}]
    assert lines("1", "2.5") == [{"n": "1"}, {"n": "2.5"}]
    for cells in ((1, "many"), (1, "1,234")):
        with pytest.raises(DataError, match=r"line 2 of .* which holds numbers"):
            lines(*cells)


def test_columns_choose_among_texts_and_features(tmp_path):
    path, content = tmp_path / "a.csv", 'stars,Title,body,y\n5,So good,"I, too,\nliked it",a\n'
    assert contents(read(path, content, inputs="title")) == [("So good", "a")]
    assert contents(read(path, inputs="stars", label="title")) == [({"stars": 5}, "So good")]
    with pytest.raises(DataError, match="no column 'star'; it has: stars, title"):
        read(path, inputs="star")


@pytest.mark.parametrize("name", ["train/{}.png", "{}.png", "train\\{}.png"])
def test_a_table_of_image_paths(name, tmp_path):
    (tmp_path / "train").mkdir()
    for number, image in enumerate(IMAGES):
        (tmp_path / f"train/{number}.png").write_bytes(encoded(image))
    lines = (f"{name.format(number)},8,{code}\n" for number, code in enumerate(CODES))
    (tmp_path / "train.csv").write_text("file,width,class\n" + "".join(lines))
    assert_images(data := read(tmp_path))
    (tmp_path / "train/1.png").write_text("broken")
    with pytest.raises(DataError, match=r"1\.png, named in line 3 of .*train\.csv"):
        data.sample(1)


def test_a_split_column_gives_the_test_samples(tmp_path):
    (tmp_path / "a.csv").write_text("n,label,Split\n1,a,train\n2,a,TEST\n3,b,Train\n")
    splits = open_splits(tmp_path / "a.csv")
    assert (len(splits.train), contents(splits.test)) == (2, [({"n": 2}, "a")])


def test_a_time_column_orders_the_stream_and_is_no_input(tmp_path):
    path = tmp_path / "a.csv"
    lines = [f"2024-01-{28 - n:02} 10:00,{n},{'ab'[n < 14]}\n" for n in range(28)]
    path.write_text("When,n,label\n" + "".join(lines))
    result = streamcl.evaluate(path, time_column="when")
    assert (result["settings"]["stream"], result["insights"]["schedule"]["labels"]) == (
        *("as-is", ["a", "b"]),
    )
    assert read(path, time="when").sample(3) == {"n": 3}
    with pytest.raises(DataError, match="--stream as-is"):
        streamcl.evaluate(path, time_column="when", stream="gaussian")
    with pytest.raises(DataError, match=r"line 2 of .* '01/02/2024'"):
        read(path, "when,n,label\n01/02/2024,1,a\n", time="when")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": np.c_[CODES], "x_test": IMAGES[:2], "y_test": CODES[:2]},
        {"X": IMAGES.transpose(0, 3, 1, 2) / 255, "y": np.eye(2)[CODES]},
        {"images": IMAGES.astype(int), "labels": np.float32(CODES), "classes": ["a", "b"]},
        {"arr_0": np.asfortranarray(IMAGES), "arr_1": CODES},
    ],
)
def test_npz_files(arrays, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert_images(read(tmp_path / "data.npz"))
    assert len(open_splits(tmp_path).test) == 2


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": IMAGES, "b": CODES}, "needs --columns, one of: a, b"),
        ({"x": IMAGES, "y": CODES[1:]}, r"cannot be \(11,\)"),
        ({"x": np.array([{}], object), "y": [1]}, "as numbers or strings"),
        ({"x": [[1]], "y": [0.5]}, "row 0 of y"),
    ],
)
def test_a_bad_npz_is_explained(arrays, cause, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / "data.npz")


def write_cifar(root):
    (folder := root / "cifar-10-batches-py").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1, 1, 0]}, 2))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["cat", "dog"]}))
    return folder


def test_cifar_on_disk_reads_as_torchvision_reads_it_and_runs_no_code(tmp_path, monkeypatch):
    folder = write_cifar(tmp_path)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    theirs = datasets.CIFAR10(tmp_path)
    expected = [(np.asarray(x), theirs.classes[y]) for x, y in theirs]
    np.testing.assert_equal(contents(open_splits(tmp_path).train), expected)
    (folder / "test_batch").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(DataError, match="getcwd, which is no array"):
        open_splits(tmp_path)


def test_names_are_downloaded_and_then_read_as_folders(tmp_path, monkeypatch):
    """The downloaders are stand-ins, so that the tests need no network."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(datasets, "CIFAR10", lambda root, download: write_cifar(tmp_path / root))
    assert len(open_splits(Path("torchvision:CIFAR-10")).train) == 20

    def snapshot_download(repo_id, *, repo_type, revision, allow_patterns):
        assert (repo_id, repo_type, allow_patterns) == ("me/pets", "dataset", "small/*.parquet")
        if revision:
            write_parquet(tmp_path / "hub/small/train/0000.parquet", IMAGES, label=CODES)
        return tmp_path / "hub"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert streamcl.evaluate("hf:me/pets/small", eval_every=99)["samples"] == 10
    with pytest.raises(DataError, match="give torchvision:mnist"):
        open_splits(tmp_path / "mnist")


def test_photographs_of_mixed_sizes_modes_and_rotations(tmp_path):
    write_folders(tmp_path, STREAM)
    exif = Image.Exif()
    exif[274] = 6
    Image.new("CMYK", (20, 10)).save(tmp_path / "c0/0.JPG", exif=exif)
    for mode in ("P", "LA", "RGBA", "I;16"):
        Image.new(mode, (5, 30)).save(tmp_path / f"c1/{mode}.png")
    assert read(tmp_path).sample(0).shape == (20, 10, 3)
    result = streamcl.evaluate(tmp_path, eval_every=99)
    assert (result["samples"] + result["test_data"]["samples"]) == 17


def test_a_torch_dataset_gives_the_result_of_the_same_files(tmp_path):
    write_folders(tmp_path / "data", samples(60))
    options = {"eval_every": 20, "backbone": "compact:4", "settings": {"batch_size": 4}}
    from_files = streamcl.evaluate(tmp_path / "data", **options)
    folder = datasets.ImageFolder(tmp_path / "data")
    assert streamcl.evaluate(folder, out=tmp_path / "o", **options)["curve"] == from_files["curve"]
    with pytest.raises(FileExistsError):
        streamcl.evaluate(folder, out=tmp_path / "o")
    with pytest.raises(ValueError, match="Did you mean 'limit'"):
        streamcl.evaluate(folder, limt=5)

    loaded = []
    folder.transform = lambda image: loaded.append(image) or image
    assert (from_torch(Subset(folder, [59, 0])).classes.tolist(), len(loaded)) == ([1, 0], 1)
    vectors = TensorDataset(torch.eye(2).repeat(20, 1), torch.arange(40) % 2)
    assert streamcl.evaluate(vectors, vectors, stream="as-is")["a_last"] == 1
    assert streamcl.evaluate(events(300), events(100, 1), stream="as-is")["a_last"] > 0.9


TENTH = 1704844800.0  # 2024-01-10, in seconds


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["2024/01/10", "10 Jan 2024", "Wednesday, January 10, 2024", "2024-01-10"], [TENTH] * 4),
        (["10/01/2024", "13/01/2024"], [TENTH, TENTH + 3 * 86400]),
        (["01/10/2024", "01/13/2024 01:00 +01:00"], [TENTH, TENTH + 3 * 86400]),
        (["1,496.35", "1,234", "12"], [1496.35, 1234, 12]),
        (["1.496,35", "1.234", "0,5"], [1496.35, 1234, 0.5]),
        (["1 496,35", "1'000"], [1496.35, 1000]),
        (["1.234", "5.678"], [1.234, 5.678]),
    ],
)
def test_a_column_that_can_be_read_only_one_way_is_read(cells, values, tmp_path):
    content = "n;value;label\n" + "".join(f"1;{cell};a\n" for cell in cells)
    data = read(tmp_path / "data.csv", content)
    assert [data.sample(row)["value"] for row in range(len(data))] == values


def test_json_lines_read_dates_and_odd_spaces_as_csv_does(tmp_path):
    rows = [("2024-01-10", "new york", "a"), ("2024-01-11T00:00:00Z", "new\u00a0york", "b")]
    names = "day", "city", "label"
    lines = "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    table = "".join(",".join(row) + "\n" for row in (names, *rows))
    found = contents(read(tmp_path / "data.jsonl", lines))
    assert found == contents(read(tmp_path / "data.csv", table))
    assert found[1][0] == {"day": TENTH + 86400, "city": "new york"}
