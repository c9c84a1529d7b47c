"""`streamcl report`."""

import copy
import csv
import json
import shutil
import subprocess
from pathlib import Path

import helpers
import pytest
from click.testing import CliRunner
from helpers import SHORT_STREAM_SETTINGS, needs, network_for, samples

import streamcl
from streamcl.command.cli import main
from streamcl.experiment import configured
from streamcl.report import figures

MARKUP = "<script>document.title='x'</script> $\\frac{ & |_%"
FORMULA = "=SUM(A1)"
OLD = json.loads((Path(__file__).parents[1] / "fixtures" / "results/result-v1.json").read_text())


def report(folder, status=0):
    outcome = CliRunner().invoke(main, ["report", str(folder)], catch_exceptions=False)
    assert outcome.exit_code == status, outcome.output
    return outcome.output


def write(folder, method, seed, a_auc, **changes):
    result = copy.deepcopy(OLD) | {"a_auc": a_auc, "stream_hash": str(seed)} | changes
    result["settings"] |= {"method": method, "seed": seed}
    (path := folder / f"{len(list(folder.iterdir()))}").mkdir()
    (path / "result.json").write_text(json.dumps(result))


def test_the_leaderboard_by_hand_in_every_format(tmp_path):
    for seed, (one, other) in enumerate([(0.5, 0.49), (0.6, 0.58), (0.7, 0.67)]):
        write(tmp_path, FORMULA, seed, other)
        write(tmp_path, MARKUP, seed, one)
    assert "Warning" not in report(tmp_path)
    files = tmp_path / "report-files"
    first, second = csv.DictReader((files / "leaderboard.csv").read_text().splitlines())
    assert (first["method"], first["a_auc"], first["a_auc_sd"]) == (MARKUP, "60.0", "10.0")
    assert [second[key] for key in ("method", "a_auc_difference", "a_auc_difference_sd")] == [
        *(f"'{FORMULA}", "-2.0", "1.0")
    ]
    markdown, latex = ((files / f"leaderboard.{kind}").read_text() for kind in ("md", "tex"))
    assert r"\</script\> \$\\frac{ \& \|\_% | 3 | 60.0 ± 10.0 |" in markdown
    assert r"\$\textbackslash{}frac\{ \& \textbar{}\_\% & 3 & 60.0 $\pm$ 10.0" in latex.replace(
        r"\allowbreak{}", ""
    )
    assert "<td>−2.0 ± 1.0</td>" in (tmp_path / "report.html").read_text()
    assert [path.read_bytes()[:4] for path in files.glob("*.pdf")] == [b"%PDF"] * 4


def test_unfair_comparisons_and_broken_files_get_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr("streamcl.report.page.MAX_DRAWN_STREAMS", 1)
    assert "holds no result.json" in report(tmp_path, status=1)
    write(tmp_path, "a", 1, 0.5)
    write(tmp_path, "a", 1, 0.5)
    write(tmp_path, "b", 1, 0.4, stream_hash="other", flop_budget=2 * OLD["flop_budget"])
    write(tmp_path, "c", 2, 0.3)
    write(tmp_path, "d", 1, 0.3, learner=OLD["learner"] | {"budget": {"flops_per_sample": 5}})
    write(tmp_path, "e", 1, 0.3, settings=OLD["settings"] | {"stream": "blurry"})
    write(tmp_path, "f", 1, 0.3, format_version=2)
    (tmp_path / "result.json").write_text("{")
    output, page = report(tmp_path), (tmp_path / "report.html").read_text()
    for warning in (
        *("unequal budgets, 2 in all", "unequal streams, 2 in all", "the budgets are unequal"),
        *("are not paired", "different seeds", "1 is left out: it repeats 0", "newer release"),
        " result.json is left out",
    ):
        assert warning in output
        assert warning in page
    rows = list(
        csv.DictReader((tmp_path / "report-files/leaderboard.csv").read_text().splitlines())
    )
    assert [row["a_auc_difference"] for row in rows] == [""] * 5


@needs("chromedriver")
@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path, monkeypatch):
    def on_a_tiny_network(method, backbone, **options):
        return streamcl.create(method, backbone=network_for(method), **options)

    monkeypatch.setattr(configured, "create", on_a_tiny_network)
    stream = [(x, y.replace("c0", MARKUP).replace("c1", "猫\x07")) for x, y in samples(120)]
    for method in ("al-sar", "lb-cl", "tree-lora", "artihippo"):
        streamcl.evaluate(
            stream,
            method=method,
            name=f"{method} {MARKUP}",
            settings=SHORT_STREAM_SETTINGS.get(method),
            freeze_depth=1 if method == "al-sar" else None,
            flops_per_sample="300k",
            memory="64KiB",
            out=tmp_path / method,
        )
    report(tmp_path)
    shutil.rmtree(tmp_path / "report-files")

    with helpers.browser() as browser:
        browser.get((tmp_path / "report.html").as_uri())
        text, run = browser.find_element("tag name", "body").text, browser.execute_script
        assert f"al-sar {MARKUP}" in text
        assert (
            run("return document.scripts.length + performance.getEntriesByType('resource').length")
            == 0
        )
        assert run("return [...document.images].every(image => image.naturalWidth > 200)")
        assert run("return document.body.scrollWidth <= innerWidth")
    for caption in (
        *("Anytime accuracy", "against FLOPs", "FLOPs went", "bytes were", "class schedule"),
        *("Freeze depth", "Fisher information", "Sensitivity", "Class similarity"),
        *("LoRA tree", "grown network"),
    ):
        assert caption in text


def table_of(folder):
    return list(csv.DictReader((folder / "report-files/leaderboard.csv").read_text().splitlines()))


def unfinished(folder, name, log):
    (folder / name).mkdir()
    (folder / name / "log.txt").write_text(log)


def test_a_method_that_lacks_a_seed_is_ranked_on_the_others_and_its_failure_is_named(tmp_path):
    for seed, score in ((1, 0.342), (2, 0.30)):
        write(tmp_path, "default", seed, score)
    write(tmp_path, "plugin", 1, 0.338)
    unfinished(tmp_path, "plugin-seed2", "started\nFAILED. RuntimeError: no luck\n")
    unfinished(tmp_path, "later-seed1", "")
    report(tmp_path)
    assert [row["method"] for row in table_of(tmp_path)[:2]] == ["default", "plugin"]
    assert "| plugin | 1 of 2 |" in (tmp_path / "report-files/leaderboard.md").read_text()
    for path in (tmp_path / "report.html", *tmp_path.glob("report-files/leaderboard.*")):
        text = path.read_text().replace(r"\allowbreak{}", "")
        assert "plugin-seed2 is left out: it failed with RuntimeError: no luck" in text
        assert "it never started. Its log is later-seed1/log.txt" in text


def test_a_data_set_is_known_by_its_content(tmp_path):
    for city, seed in (("cityA", 1), ("cityB", 2), ("copy of A", 1)):
        (path := tmp_path / city / "train.csv").parent.mkdir()
        sizes = (x["tiny"] for x, _ in helpers.events(60, seed))
        path.write_text("size,label\n" + "".join(f"{s},{n % 2}\n" for n, s in enumerate(sizes)))
        for own in (3,) if "copy" in city else (1, 2):
            streamcl.evaluate(path, seed=own, out=tmp_path / "runs" / f"{city}{own}")
    assert "repeats" not in report(tmp_path / "runs")
    found = [(row["stream"].split(",")[0], row["seeds"]) for row in table_of(tmp_path / "runs")]
    assert found == [("cityA/train.csv", "3"), ("cityB/train.csv", "2")]


def on_a_stream(folder, names, error=False):
    for seed in (1, 2):
        for name in names:
            scores = {"accuracy": 0.7, "balanced_accuracy": 0.6, "log_loss": 0.5, "kappa": 0.4}
            scores |= {"last_label_accuracy": 0.5, "commonest_class_accuracy": 0.75}
            more = {"settings": OLD["settings"] | {"horizon": 1}, "prequential": scores}
            if error:
                scores = {"mean_absolute_error": 6624 + 1018 * (seed - 1), "last_value_error": 9000}
                more |= {"score": "mean_error", "prequential": scores}
            write(folder, name, seed, 0.7, **more)


def test_errors_are_plain_numbers_and_the_page_links_its_files(tmp_path):
    on_a_stream(tmp_path, ["default"], error=True)
    report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<td>7133 ± 720</td>" in page
    assert "<td>Repeating the last value</td><td></td><td>9000 ± 0</td>" in page
    for path in (tmp_path / "report-files").iterdir():
        assert f'href="report-files/{path.name}"' in page


def test_long_names_stay_apart_in_a_legend():
    start = "river:preprocessing.StandardScaler|linear_model."
    labels = figures._apart([f"{start}LogisticRegression", f"{start}Perceptron", "er"], 36)
    assert labels == ["river:…LogisticRegression", "river:…Perceptron", "er"]


@needs("pdflatex")
def test_the_latex_compiles_and_fits_its_page(tmp_path):
    long = "river:preprocessing.StandardScaler|linear_model.LogisticRegression"
    on_a_stream(tmp_path, [long, "\u03b1-replay with \u039b=0.5", "caf\u00e9 \u65b9\u6cd5", MARKUP])
    unfinished(tmp_path, "my_plugin-gaussian-seed2-abcdef", f"FAILED. {MARKUP}")
    report(tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}"
        r"\input{report-files/leaderboard}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log
    assert r"$\alpha$" in (tmp_path / "report-files/leaderboard.tex").read_text()
    assert table_of(tmp_path)[0]["commonest_class_accuracy"] == "75.0"
