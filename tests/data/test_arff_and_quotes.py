"""ARFF, formats that are refused, stray quotes, and targets that are numbers."""

import pandas as pd
import pytest

from streamcl.core.errors import DataError
from streamcl.data.splits import open_splits

ARFF = """% A comment
@RELATION 'a stream'

@attribute Size NUMERIC
@attribute 'the shop' {1, 2, 3}
@attribute when date "yyyy-MM-dd HH:mm:ss"
@attribute outcome {UP, DOWN}
@data
1.5,2,"1970-01-02 00:00:00",UP,
?,3,"1970-01-01 00:01:00",DOWN,
"""


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    data = open_splits(tmp_path / name, tested=False, **options).train
    return [(data.sample(row), data.target(row)) for row in range(len(data))]


@pytest.mark.parametrize("text", [ARFF, "\ufeff" + ARFF.replace(",\n", "\r\n\r\n")])
def test_arff_has_typed_columns_and_its_label_last(text, tmp_path):
    assert read(tmp_path, "a.ARFF", text) == [
        ({"Size": 1.5, "the shop": "2", "when": 86_400}, "UP"),
        ({"the shop": "3", "when": 60}, "DOWN"),
    ]


def test_sparse_arff_and_arff_of_numbers(tmp_path):
    text = "".join(f"@attribute {name} real\n" for name in "aby")
    text = f"@relation r\n{text}@data\n{{1 4, 2 0.5}}\n"
    assert read(tmp_path, "a.arff", text, amounts=True) == [({"a": 0, "b": 4}, 0.5)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.arff", ARFF + "1,9,?,UP\n", "as ARFF.* 9 .*line 11"),
        ("a.arff", ARFF + "1,2\n", "as ARFF.*line 11"),
        ("a.arff", ARFF.partition("1.5")[0], "no rows"),
        ("a.arff", "a,label\n1,2\n", "as ARFF"),
        ("a.libsvm", "1 3:0.5\n", "LIBSVM"),
        ("a.xlsx", "", "spreadsheet"),
        ("a.tar.gz", "", "unpack"),
        ("a.csv.gz", "plain", "Not a gzipped file"),
        ("a.pkl", "", "pickle"),
        ("a.unheard", "words", "cannot tell"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_in_its_own_terms(name, text, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, name, text)


@pytest.mark.parametrize("closing", ['5"', '"nine', 'an 5" disk', None])
@pytest.mark.parametrize("gap", [1, 300])
@pytest.mark.parametrize("form", ["{},{}", "{1}\t7\t{0}"])
def test_a_stray_quote_is_refused_at_its_line(closing, gap, form, tmp_path):
    cells = [f"item {n}" for n in range(400)]
    cells[20], cells[20 + gap] = '"twelve', closing or "plain"
    rows = [
        form.format("note", "label"),
        *(form.format(c, "ab"[n % 2]) for n, c in enumerate(cells)),
    ]
    with pytest.raises(DataError, match=r"line 22 of .* opens a quote"):
        read(tmp_path, "a.csv", "\n".join(rows))


def test_real_cells_of_many_lines_are_read(tmp_path):
    texts = [
        'Dear Sir,\nit broke, again\nYours, "Al"',
        "one, two\nthree, four",
        "a\n" * 50 + "b",
        "c d",
    ]
    text = pd.DataFrame({"text": texts, "label": ["x", "y"] * 2}).to_csv(index=False)
    assert [x for x, _ in read(tmp_path, "a.csv", text)] == texts


def test_targets_that_are_numbers_are_read_as_the_column_writes_them(tmp_path):
    assert read(tmp_path, "a.csv", "a;Target\n1;2,5\n2;1.000,25\n", amounts=True) == [
        ({"a": 1}, 2.5),
        ({"a": 2}, 1000.25),
    ]
    with pytest.raises(DataError, match=r"line 3 .* no plain number"):
        read(tmp_path, "a.csv", "a,target\n1,2\n2,NaN\n", amounts=True)


def test_a_parquet_categorical_of_integers_and_a_text_beside_numbers(tmp_path):
    frame = pd.DataFrame(
        {
            "shop": pd.Categorical([7]),
            "note": ["it was far better than I hoped"],
            "label": pd.Categorical([1]),
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    data = open_splits(tmp_path / "a.parquet", tested=False).train
    assert (data.sample(0), data.target(0)) == ({"shop": "7", "note": frame["note"][0]}, 1)
