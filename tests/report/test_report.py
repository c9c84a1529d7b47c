"""`streamcl report`."""

import copy
import csv
import json
import shutil
from pathlib import Path

import helpers
import pytest
from click.testing import CliRunner
from helpers import SHORT_STREAM_SETTINGS, needs, network_for, samples

import streamcl
from streamcl.command.cli import main
from streamcl.experiment import configured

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
    assert r"\$\textbackslash{}frac\{ \& \textbar{}\_\% & 3 & 60.0 $\pm$ 10.0" in latex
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
