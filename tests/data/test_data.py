import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded, samples, write_folders, write_parquet

from streamcl.core.errors import DataError
from streamcl.data.splits import BUNDLED, open_splits

STREAM = samples(20, classes=2)
IMAGES = [image for image, _ in STREAM]
CODES = [int(label[1]) for _, label in STREAM]
NAMES = ["c0", "c1"]


def contents(data):
    return [(data.sample(i).tobytes(), data.label(i)) for i in range(len(data))]


def expected(stream):
    return [(image.tobytes(), label) for image, label in stream]


def test_parquet_shards_read_in_order_and_at_random(tmp_path):
    write_parquet(
        tmp_path / "data/train-00000-of-00002.parquet", IMAGES[:7], NAMES, label=CODES[:7]
    )
    write_parquet(
        tmp_path / "data/train-00001-of-00002.parquet", IMAGES[7:], NAMES, label=CODES[7:]
    )
    write_parquet(tmp_path / "data/Test-00000.PARQUET", IMAGES[-4:], NAMES, Label=CODES[-4:])
    splits = open_splits(tmp_path)
    assert contents(splits.train) == expected(STREAM)
    assert contents(splits.train.take(np.array([19, 0, 7]))) == expected(
        STREAM[i] for i in (19, 0, 7)
    )
    assert contents(splits.test) == expected(STREAM[-4:])


def test_plain_parquet_with_binary_images_and_float_labels(tmp_path):
    table = pa.table({"x": [encoded(image) for image in IMAGES], "label": np.float64(CODES)})
    pq.write_table(table, tmp_path / "all.parquet")
    assert repr(open_splits(tmp_path / "all.parquet").train.names) == "[0, 1]"


def test_two_label_columns_need_a_choice(tmp_path):
    path = write_parquet(tmp_path / "train.parquet", IMAGES, NAMES, fine=CODES, coarse=[1] * 20)
    with pytest.raises(DataError, match="--label-column one of: img, fine, coarse"):
        open_splits(path)
    assert open_splits(path, label_column="Coarse").train.names == ["c1"]


@pytest.mark.parametrize(("label", "cause"), [(None, "None"), (-1, "outside its 2"), (0.5, "0.5")])
def test_a_bad_label_names_its_row(label, cause, tmp_path):
    path = write_parquet(tmp_path / "train.parquet", IMAGES[:3], NAMES, label=[0, 1, label])
    with pytest.raises(DataError, match=rf"row 2 of .*train\.parquet.*{cause}"):
        open_splits(path)


def test_class_folders_with_stray_files_and_other_spellings(tmp_path):
    write_folders(tmp_path / "Train", STREAM)
    write_folders(tmp_path / "val", STREAM[-4:])
    (tmp_path / "Train/c0/0000.png").rename(tmp_path / "Train/c0/0000.PNG")
    for stray in ("c0/Thumbs.db", "c0/._0001.png", ".ipynb_checkpoints/a.png", "empty/notes.txt"):
        (tmp_path / "Train" / stray).parent.mkdir(exist_ok=True)
        (tmp_path / "Train" / stray).write_text("not an image")
    splits = open_splits(tmp_path)
    assert sorted(contents(splits.train)) == sorted(expected(STREAM))
    assert (len(splits.test), splits.test_origin) == (4, "the validation split")


def test_a_class_may_be_called_train(tmp_path):
    write_folders(tmp_path, zip(IMAGES, ["train", "bus"] * 10, strict=True))
    assert open_splits(tmp_path).train.names == ["bus", "train"]


def test_without_a_test_split_a_seeded_share_of_each_class_is_held_out(tmp_path):
    write_folders(tmp_path, zip(IMAGES, NAMES * 10, strict=True))
    splits = open_splits(tmp_path, holdout=0.2, seed=1)
    assert splits.test.classes.tolist() == [0, 0, 1, 1]
    assert sorted([*splits.train.rows, *splits.test.rows]) == list(range(20))
    assert splits.test_origin == "20% of the training data, held out"
    assert contents(open_splits(tmp_path, holdout=0.2, seed=1).test) == contents(splits.test)
    assert contents(open_splits(tmp_path, holdout=0.2, seed=2).test) != contents(splits.test)


def test_tuning_never_opens_the_test_split(tmp_path):
    write_parquet(tmp_path / "train.parquet", IMAGES, NAMES, label=CODES)
    (tmp_path / "test.parquet").write_text("broken")
    assert len(open_splits(tmp_path, holdout=0.25).test) == 5
    with pytest.raises(DataError, match=r"test\.parquet as Parquet"):
        open_splits(tmp_path)


def test_images_are_not_decoded_until_asked_for(tmp_path):
    write_folders(tmp_path / "train", STREAM)
    write_folders(tmp_path / "test", STREAM)
    (tmp_path / "train/c0/0000.png").write_text("broken")
    train = open_splits(tmp_path).train
    assert train.sample(1).shape == (8, 8, 3)
    with pytest.raises(DataError, match=r"0000\.png: not an image"):
        train.sample(0)


def test_unusable_folders_are_explained(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        open_splits(tmp_path / "missing")
    with pytest.raises(DataError, match="IDX files, nor class folders"):
        open_splits(tmp_path)
    write_folders(tmp_path / "train", zip(IMAGES, ["cat", "dog"] * 10, strict=True))
    write_folders(tmp_path / "test", zip(IMAGES, ["Cat", "dog"] * 10, strict=True))
    with pytest.raises(DataError, match="'Cat' is spelled 'cat'"):
        open_splits(tmp_path)


def test_a_wrapper_folder_or_bare_splits_are_not_taken_for_classes(tmp_path):
    write_folders(tmp_path / "wrapped/images", STREAM)
    with pytest.raises(DataError, match=r"Is the data in .*images"):
        open_splits(tmp_path / "wrapped")
    write_folders(tmp_path / "bare", zip(IMAGES, ["train", "test"] * 10, strict=True))
    with pytest.raises(DataError, match="one folder of images for each class"):
        open_splits(tmp_path / "bare")


def test_the_bundled_data():
    splits = open_splits(BUNDLED)
    assert np.bincount(splits.train.classes).tolist() == [500] * 10
    assert np.bincount(splits.test.classes).tolist() == [100] * 10
    assert (splits.train.label(0), splits.train.sample(0).shape) == ("Ankle boot", (28, 28, 1))


def test_images_behind_links_are_read_and_a_bad_link_is_named(tmp_path):
    root, elsewhere = tmp_path / "data", write_folders(tmp_path / "elsewhere", samples(24))
    write_folders(root, samples(24))
    (root / "c0" / "more").symlink_to(elsewhere / "c0")
    for label in ("c1", "c2", "c3"):
        (root / f"linked-{label}").symlink_to(elsewhere / label)
    (root / "notes.csv").write_text("what,when\nnothing,never\n")
    splits = open_splits(root)
    assert len(splits.train) + len(splits.test) == 48
    for target, cause in ((root, "a folder that holds it"), (tmp_path / "gone", "does not exist")):
        (link := root / "c1" / "bad").symlink_to(target)
        with pytest.raises(DataError, match=cause):
            open_splits(root)
        link.unlink()
