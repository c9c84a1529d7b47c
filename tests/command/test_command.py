import json
import os
import signal

import pytest
from click.testing import CliRunner
from helpers import samples, write_folders
from PIL import Image

import streamcl
from streamcl.command.cli import main
from streamcl.experiment.run import Run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stream = [(image, label.replace("c0", "[bold]$x_{")) for image, label in samples(90)]
    write_folders(tmp_path / "$\\data$/train", stream)
    write_folders(tmp_path / "$\\data$/test", stream[::2])
    return tmp_path / "$\\data$"


def run(data, arguments, status=0):
    source = ["--data", str(data)] if data else []
    outcome = CliRunner().invoke(
        main, ["run", *source, "--device", "cpu", *arguments.split()], catch_exceptions=False
    )
    assert outcome.exit_code == status, outcome.output
    return outcome.output


def result_in(folder):
    with open(f"{folder}/result.json") as file:
        return json.load(file)


def untimed(folder):
    return {key: value for key, value in result_in(folder).items() if "seconds" not in key}


def but_for_rounding(result):
    """An unreadable image changes the batches of predictions, which only the log loss shows."""
    return result | {"prequential": pytest.approx(result["prequential"], abs=0.003)}


def test_a_run_writes_its_result_plot_and_checkpoint(data):
    output = run(
        data,
        "--budget cifar10-tiny --flops-per-sample 4M --memory 1MiB --limit 80 --out o "
        "--set augment=none --set Learning-Rate=2e-3 --stream disjoint --tasks 2",
    )
    result = result_in("o")
    assert f"{result['a_auc']:.1%}" in output
    assert (result["format_version"], result["samples"], len(result["curve"])) == (1, 80, 20)
    assert 0 < result["flops"] <= result["flop_budget"] == 80 * 4_000_000
    assert 0 < result["peak_nbytes"] <= result["byte_budget"] == 2**20
    assert set(result["exempt_nbytes_by_item"]) == {"optimizer", "slot_metadata"}
    assert result["learner"]["settings"]["learning_rate"] == 0.002
    assert result["prediction_flops"] > 0 < result["train_seconds"]
    assert result["versions"]["streamcl"] == streamcl.__version__
    with Image.open("o/accuracy.png") as plot:
        assert plot.size == (1040, 650)
    assert streamcl.load("o/checkpoint.safetensors").usage.steps == result["steps"]


@pytest.mark.parametrize(
    ("stream", "number"), [("gaussian", signal.SIGINT), ("blurry", signal.SIGTERM)]
)
def test_a_signal_saves_and_resume_gives_the_unbroken_result(data, monkeypatch, stream, number):
    options = f"--method al-sar --stream {stream} --eval-every 20"
    run(data, f"{options} --out whole")
    advance = Run.advance

    def interrupted(self):
        if self.position > 45:
            os.kill(os.getpid(), number)
        advance(self)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "advance", interrupted)
        assert "--resume --out cut" in run(data, f"{options} --out cut", status=130)
    assert 45 < streamcl.load("cut/checkpoint.safetensors").usage.samples < 90
    assert "unfinished run" in run(data, f"{options} --out cut", status=1)
    assert "--seed 1" in run(data, "--seed 2 --out cut --resume", status=1)
    run(None, "--resume --out cut")
    assert untimed("cut") == untimed("whole")


def test_corrupt_images_are_left_out_and_counted(data):
    first, last = (sorted((data / "train" / name).iterdir()) for name in ("[bold]$x_{", "c3"))
    broken = [*first[:2], last[5], last[-1], next((data / "test/c1").iterdir())]
    for path in broken:
        path.write_bytes(path.read_bytes()[:60])
    options = "--stream as-is --eval-every 2 --backbone compact:4"
    assert "4 training and 1 test images" in run(data, f"{options} --out cut")
    cut = result_in("cut")
    assert {path for path in broken if str(path) in " ".join(cut["unreadable"]["causes"])} == {
        *broken
    }
    run(data, "--out cut --resume")
    assert untimed("cut")["unreadable"] == cut["unreadable"]
    for path in broken:
        path.unlink()
    run(data, f"{options} --out without")
    same = ("samples", "flops", "a_last", "test_data", "per_class_accuracy", "prequential")
    assert [cut[key] for key in same] == [but_for_rounding(untimed("without"))[key] for key in same]


def test_a_source_that_has_gone_saves_the_run_until_it_is_back(data, monkeypatch):
    monkeypatch.setattr("streamcl.experiment.run.MAX_IN_A_ROW", 5)
    run(data, "--stream as-is --eval-every 45 --out whole")
    files = {path: path.read_bytes() for path in (data / "train/c2").iterdir()}
    for path in files:
        path.write_bytes(b"")
    assert "5 images in a row" in run(data, "--stream as-is --eval-every 45 --out cut", status=1)
    for path, content in files.items():
        path.write_bytes(content)
    run(data, "--out cut --resume")
    assert untimed("cut") == but_for_rounding(untimed("whole"))


def test_tensorboard_gets_the_curve(data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(data, "--out o --eval-every 30 --tensorboard")
    logged = EventAccumulator("o/tensorboard").Reload().Scalars("accuracy")
    expected = [(p["samples"], pytest.approx(p["accuracy"])) for p in result_in("o")["curve"]]
    assert [(event.step, event.value) for event in logged] == expected


def test_changed_data_does_not_resume(data):
    run(data, "--out o")
    next((data / "train/c1").iterdir()).unlink()
    assert "has changed" in run(data, "--out o --resume", status=1)


def test_another_runs_results_are_not_overwritten_by_accident(data):
    run(data, "--out o --eval-every 90")
    assert "other settings" in run(data, "--out o --seed 2", status=1)
    run(data, "--out o --overwrite --memory 1KiB", status=1)
    assert result_in("o")["settings"]["seed"] == 1
    run(data, "--out o --seed 2 --overwrite --eval-every 90")
    assert result_in("o")["settings"]["seed"] == 2


def test_too_little_compute_is_refused_with_an_amount_that_works(data):
    minimum = run(data, "--flops-per-sample 1K --out o", status=1).split("at least ")[1]
    run(data, f"{minimum} --out o")
    assert result_in("o")["steps"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--memory 10KiB", "needs at least"),
        ("--method sra", "Did you mean 'sar'"),
        ("--set batch_size=many", "batch_size must be a valid integer"),
        ("--budget missing.toml", "missing.toml"),
        ("--backbone compact:wide", "needs a width"),
    ],
)
def test_bad_options_give_one_line_and_write_nothing(data, arguments, cause):
    (line,) = run(data, arguments, status=1).splitlines()
    assert cause in line
    assert not os.path.exists("runs")


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("sigma", "nan", "a finite number"),
        ("imbalance", 0.5, "greater than or equal to 1"),
        ("limit", "few", "a valid integer"),
        ("holdout", 1, "less than 1"),
    ],
)
def test_the_command_and_python_refuse_an_option_in_the_same_words(data, flag, value, cause):
    assert f"{flag} must be {cause}" in run(data, f"--{flag} {value}", status=2)
    with pytest.raises((TypeError, ValueError), match=f"{flag} must be {cause}"):
        streamcl.evaluate(data, **{flag: float(value) if value == "nan" else value})


def test_the_default_says_what_it_chose(data):
    first, *rest = run(data, "--flops-per-sample 3M --out o").splitlines()
    assert (
        " 'default' and a network that suits the budget and the first sample. The budget is 3 "
        in first
    )
    assert "the network compact:8, in batches of " in "".join(rest)
    assert result_in("o")["learner"]["backbone"] == "compact:8"


@pytest.mark.parametrize("stream", ["disjoint", "tasks"])
def test_given_task_ids_reach_the_learner_and_are_marked(data, stream):
    output = run(data, f"--method icarl --stream {stream} --tasks 2 --eval-every 90 --out o")
    result, given = result_in("o"), stream == "tasks"
    assert result["oracle_task_ids"] == ("Oracle" in output) == given
    assert bool(result["flops_by_item"]["teacher"]) == given


def test_a_closed_form_head_keeps_its_own_compute_under_a_memory_override(data):
    output = run(data, "--method slda --backbone small --memory 1MiB --eval-every 90 --out o")
    assert "90 of 90 samples" in output


@pytest.mark.slow
def test_the_demo_learns_the_bundled_data(tmp_path):
    run(None, f"--out {tmp_path} --eval-every 5000 --no-prequential")
    assert result_in(tmp_path)["a_last"] >= 0.75


def test_flops_agrees_with_fvcore_block_by_block():
    output = CliRunner().invoke(main, ["flops", "small"]).output
    rows = [line.split() for line in output.splitlines() if line.split()[1:2] == ["block2"]]
    # 2 × 16×16 positions × 32 outputs × 16×9 inputs
    assert (rows[0][2], rows[0][4]) == ("2.36", "2.36")
    assert "cannot price: none" in output


@pytest.mark.parametrize("fault", [TypeError, ValueError])
def test_a_fault_of_its_own_keeps_its_traceback(fault, data, monkeypatch):
    def advance(run):
        raise fault("a bug")

    monkeypatch.setattr(Run, "advance", advance)
    with pytest.raises(fault, match="a bug"):
        run(data, "--out o")


def test_an_unread_setting_gets_one_plain_line(data):
    output = run(
        data, "--method ncm --backbone small --freeze-depth 1 --eval-every 90 --out o", status=1
    )
    assert output.startswith("Error: freeze_depth has no effect on ncm, since ")


def test_evaluate_takes_a_list_of_paths_as_tasks(data):
    paths = [write_folders(data / name, samples(40, seed=seed)) for seed, name in enumerate("ab")]
    result = streamcl.evaluate([paths[0], str(paths[1])], method="er", backbone="small")
    assert result["tasks"]["names"] == ["a", "b"]
