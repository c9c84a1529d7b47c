import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import feed, make, samples, state_of, tiny_network
from safetensors import safe_open
from torch import nn

import streamcl
from streamcl import CheckpointError
from streamcl.learner import checkpoint


@pytest.mark.slow
def test_a_new_process_resumes_exactly(tmp_path):
    stream = samples(60, classes=20)
    feed(make(backbone="small", budget=None), stream[:37]).save(tmp_path / "saved")
    program = f"""
import torch, streamcl, helpers
torch.set_num_threads(1)
learner = streamcl.load({str(tmp_path / "saved")!r}, device="cpu")
helpers.feed(learner, helpers.samples(60, classes=20)[37:]).save({str(tmp_path / "end")!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
    assert (tmp_path / "end").read_bytes() == state_of(
        feed(make(backbone="small", budget=None), stream)
    )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    learner = feed(make(), samples(5))
    learner.save(tmp_path / "saved")

    def full_disk(_, path, __):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoint, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        feed(learner, samples(5)).save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert streamcl.load(tmp_path / "saved", backbone=tiny_network()).usage.samples == 5


def test_a_pickle_is_refused_without_being_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "saved").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(CheckpointError, match="not a streamcl checkpoint"):
        streamcl.load(tmp_path / "saved")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "CHECKPOINT_VERSION", 99)
        make().save(tmp_path / "saved")
    with pytest.raises(CheckpointError, match=r"version 99.*upgrade"):
        streamcl.load(tmp_path / "saved")


def test_the_right_module_must_be_passed_again(tmp_path):
    feed(make(), samples(5)).save(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="pass it as backbone="):
        streamcl.load(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="not the one that was saved"):
        streamcl.load(tmp_path / "saved", backbone=nn.Conv2d(3, 12, 1))
    with pytest.raises(FileNotFoundError):
        streamcl.load(tmp_path / "missing")


def test_tied_weights_are_saved(tmp_path):
    layer = nn.Conv2d(3, 3, 1)
    learner = feed(make(backbone=nn.Sequential(layer, layer)), samples(10))
    learner.save(tmp_path / "saved")
    loaded = streamcl.load(tmp_path / "saved", backbone=nn.Sequential(layer, layer), device="cpu")
    assert state_of(loaded) == state_of(learner)


def test_saving_keeps_a_files_mode_and_writes_through_a_link(tmp_path):
    learner = streamcl.create()
    learner.learn_many([[1.0], [2.0]], ["a", "b"], keys=["a-secret-key", "other"])
    learner.save(real := tmp_path / "real")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to("real")
    learner.forget(keys=["a-secret-key"])
    learner.save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert b"a-secret-key" not in real.read_bytes()


def test_a_file_that_is_replaced_during_a_load_is_read_whole(tmp_path, monkeypatch):
    checkpoint.write_checkpoint(path := tmp_path / "saved", {"learner": {"a": np.arange(9999)}})

    def racing(*arguments, **options):
        file = safe_open(*arguments, **options)
        checkpoint.write_checkpoint(path, {"learner": {"a": np.zeros(1)}})
        return file

    monkeypatch.setattr(checkpoint, "safe_open", racing)
    assert checkpoint.read_checkpoint(path)["learner"]["a"].tolist() == list(range(9999))
