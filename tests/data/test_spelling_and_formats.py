"""A row means the same in every file, split and format, and nothing is left out unsaid."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas
import pillow_heif
import pytest
from click.testing import CliRunner
from helpers import samples, write_folders
from PIL import Image

import streamcl
from streamcl.command.cli import main
from streamcl.core.errors import DataError
from streamcl.data.splits import open_splits

TEXT = "Amount,City,label\n1.5,Paris,0\n20,Rome,1\n"
ROWS = [({"Amount": 1.5, "City": "Paris"}, 0), ({"Amount": 20, "City": "Rome"}, 1)]
FRAME = pandas.DataFrame([x | {"label": y} for x, y in ROWS])
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def save(frame, path):
    WRITERS[path.name.partition(".")[2]](frame, path)
    return path


def rows_of(data):
    return [(data.sample(index), data.label(index)) for index in range(len(data))]


def read(path, **options):
    return rows_of(open_splits(path, tested=False, **options).train)


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_keeps_the_users_spelling(suffix, tmp_path):
    assert read(save(FRAME, tmp_path / f"a.{suffix}")) == ROWS


def test_a_runs_checkpoint_answers_the_files_own_rows(tmp_path):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame(
        {"Amount": rng.normal(size=900), "City": rng.choice(["Paris", "Rome"], 900)}
    )
    truth = (frame.Amount + (frame.City == "Paris") > 0.5).astype(int)
    path, out = save(frame.assign(label=truth), tmp_path / "a.csv"), tmp_path / "out"
    CliRunner().invoke(
        main, ["run", f"--data={path}", f"--out={out}", "--horizon=50"], catch_exceptions=False
    )
    assert (
        np.mean(streamcl.load(out / "checkpoint.safetensors").predict_many(frame) == truth) > 0.93
    )


def test_a_category_takes_its_commonest_spelling_in_every_split(tmp_path):
    (tmp_path / "train.csv").write_text("City,label\nPARIS,a\nParis,a\n Paris,b\n")
    (tmp_path / "test.csv").write_text("CITY,Label\nparis,a\n")
    splits = open_splits(tmp_path)
    assert [x for x, _ in rows_of(splits.train) + rows_of(splits.test)] == [{"City": "Paris"}] * 4


def test_a_stored_run_that_read_in_lower_case_goes_on_so(tmp_path):
    (path := tmp_path / "a.csv").write_text(TEXT)
    assert read(path, folds=True)[0][0] == {"amount": 1.5, "city": "paris"}


@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("parquet", "parquet"), ("csv", "xlsx")])
def test_the_training_split_settles_the_types_of_inputs_and_labels(suffixes, tmp_path):
    codes = ["10", "20", "AB"] * 4
    save(pandas.DataFrame({"code": codes, "label": codes}), tmp_path / f"train.{suffixes[0]}")
    test = pandas.DataFrame({"code": [10, 20], "label": ["10", "20"]})
    save(test, tmp_path / f"test.{suffixes[1]}")
    assert rows_of(open_splits(tmp_path).test) == [({"code": "10"}, "10"), ({"code": "20"}, "20")]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("name", "frame", "cause"),
    [
        ("test", FRAME.rename(columns={"Amount": "Sum"}), "no column 'Amount'.*it has 'Sum'"),
        ("test", FRAME.drop(columns="City"), "no column 'City'"),
        ("test", FRAME.assign(Amount=["low", "high"]), "'low' in .*'amount'"),
        ("train-2", FRAME.rename(columns={"Amount": "Sum"}), "no column 'Amount'"),
    ],
)
def test_files_that_disagree_are_refused(name, frame, cause, suffix, tmp_path):
    save(FRAME, tmp_path / f"train-1.{suffix}")
    save(frame, tmp_path / f"{name}.{suffix}")
    with pytest.raises(DataError, match=cause):
        open_splits(tmp_path)


@pytest.mark.parametrize("share", [0.1, 0.55, 0.9])
@pytest.mark.parametrize("spread", [5, 1000.5])
@pytest.mark.parametrize("word", ["not measured", "unknown"])
def test_a_word_among_numbers_never_makes_them_categories(word, spread, share, tmp_path):
    rng = np.random.default_rng(0)
    cells = (word if rng.random() < share else spread + rng.integers(spread) for _ in range(200))
    (path := tmp_path / "a.csv").write_text("size,label\n" + "".join(f"{c},a\n" for c in cells))
    with pytest.raises(DataError, match=f"'{word}' in column 'size', among numbers"):
        read(path)


def test_a_folder_of_several_formats_is_read_whole_and_the_rest_is_named(tmp_path):
    for name in ("january.csv", "february.csv.gz", "march.parquet", "april.xlsx", "march.csv"):
        save(FRAME, tmp_path / name)
    (tmp_path / "cities.csv").write_text("City,size,label\nParis,2,0\n")
    (tmp_path / "may.feather").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"left out: .*cities.csv, .*march.csv, .*may.feather$"):
        assert read(tmp_path) == ROWS * 4


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_tables_are_read_and_a_cut_one_is_refused(module, tmp_path):
    path = tmp_path / f"a [1].CSV.{ {gzip: 'gz', bz2: 'BZ2', lzma: 'xz'}[module] }"
    path.write_bytes(packed := module.compress(("\ufeffSales\n" + TEXT).encode()))
    assert read(path) == ROWS
    path.write_bytes(packed[:-12])
    with pytest.raises(DataError, match="cannot read"):
        read(path)


def test_a_zip_file_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.json.zip", "w") as archive:
        archive.writestr("a.json", json.dumps(FRAME.to_dict("records")))
    assert read(path) == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.json", "[]")
    with pytest.raises(DataError, match="must hold one file"):
        read(path)


def test_a_workbook_may_have_notes_titles_and_dates_but_only_one_table(tmp_path):
    book, day = openpyxl.Workbook(), pandas.Timestamp("1970-01-02")
    book.active.append(["Made by", "the sales team"])
    for row in (["Sales"], [], [None, "Day", "Label"], [None, day, "a"], [], [None, day, "b"]):
        (book["Data"] if "Data" in book else book.create_sheet("Data")).append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert read(path) == [({"Day": 86_400}, "a"), ({"Day": 86_400}, "b")]
    book.copy_worksheet(book["Data"])
    book.save(path)
    with pytest.raises(DataError, match="a table in each of Data, Data Copy"):
        read(path)


def test_heic_is_read_with_no_change_to_pillow_and_other_files_are_named(tmp_path):
    write_folders(tmp_path, samples(4, classes=1))
    for name in ("phone", "raw"):
        (tmp_path / name).mkdir()
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(tmp_path / "phone/1.HEIC")
    (tmp_path / "raw/1.CR2").write_bytes(b"")
    with pytest.warns(UserWarning, match=r"left out: .*raw/1.CR2$"):
        pixels, label = read(tmp_path)[-1]
    assert (pixels.shape, label) == ((48, 64, 3), "phone")
    np.testing.assert_allclose(pixels[0, 0], [255, 0, 0], atol=4)
    assert ".heic" not in Image.registered_extensions()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_labels_that_differ_only_in_case_are_refused(suffix, tmp_path):
    with pytest.raises(DataError, match="label 'Good', which is 'good' further up"):
        read(save(FRAME.assign(label=["good ", "Good"]), tmp_path / f"a.{suffix}"))
