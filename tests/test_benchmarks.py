"""The harness, and that the manual's tables are those of the stored rows."""

import sys

import pytest
from helpers import unread_settings

from benchmarks import harness, tables
from benchmarks.__main__ import main as harness_main
from benchmarks.catalog import NAMES, benchmark
from benchmarks.harness import ON_A_GPU, RESULTS, Row, stored
from benchmarks.studies import STUDIES, Case
from streamcl import Learner
from streamcl.command.cli import main
from streamcl.command.options import typed
from streamcl.experiment.config import RunConfig


def test_a_table_gives_each_cases_mean_and_spread_and_its_source():
    runs = [("a, x", 1, 0.5, 10), ("a, x", 2, 0.7, 2010), ("b, x", 1, 0.25, None), ("c", 1, 0, 0)]
    rows = [
        Row("toy", case, seed, f"c{seed}", "A CPU", {"a_last": score} | ({"steps": n} if n else {}))
        for case, seed, score, n in runs
    ]
    assert tables.table(rows, pattern="^(.*), x$").splitlines() == [
        "| Case | A_last | Updates |",
        "| --- | --- | --- |",
        "| a | 60.0 ± 14.1 | 1,010 |",
        "| b | 25.0 |  |",
        "",
        "*Benchmark `toy`, at c1, c2, on A CPU.*",
    ]


@pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.stem)
def test_the_manuals_tables_are_the_stored_rows(page):
    assert tables.filled(text := page.read_text("utf-8")) == text, "run make docs"


def test_every_stored_row_is_of_a_benchmark_that_can_be_run_again():
    for path in RESULTS.iterdir():
        assert callable(benchmark(path.stem))
        for row in stored(path.stem):
            assert (row.benchmark, bool(row.commit and row.cpu)) == (path.stem, True)
            assert row.figures.keys() <= tables.FIGURES.keys()
            case = row.case.removesuffix(ON_A_GPU)
            assert row.benchmark not in STUDIES or case in STUDIES[row.benchmark]()
    assert {path.stem for path in RESULTS.iterdir()} == set(NAMES)


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_gives_only_settings_that_are_read(name):
    for case in STUDIES[name]().values():
        with main.commands["run"].make_context("run", case.options.split()) as context:
            assert unread_settings(RunConfig.of(typed(context.params))) == set()


@pytest.mark.slow
def test_a_run_is_stored_in_place_of_its_earlier_row(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(
        STUDIES, "scaling", lambda: {"toy": Case("--limit 60 --eval-every 60", data=None)}
    )
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr("benchmarks.__main__.update_manual", lambda: None)
    monkeypatch.setattr("benchmarks.__main__.commit", lambda: "abc1234")
    for seed in (1, 2):
        harness.store(Row("scaling", "toy", seed, "old", "A CPU", {"steps": -1}))
    monkeypatch.setattr(sys, "argv", ["", "scaling", f"--out={tmp_path}"])
    harness_main()
    found = [(row.seed, row.commit, row.figures["steps"] > 0) for row in stored("scaling")]
    assert found == [(1, "abc1234", True), (2, "old", False)]
    assert "| toy |" in capsys.readouterr().out


def test_every_public_method_of_a_learner_is_timed():
    public = {name for name, one in vars(Learner).items() if callable(one) and name[0] != "_"}
    timed = {row.case.split("`")[1] for row in stored("calls")}
    assert public - timed == {"draw_tree", "grown_tasks", "draw_growth"}
