"""The examples run as they are. The brokers' and the server's tests run theirs."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from tiny_models import save_text_model, texts

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["own_loop", "river_pipeline"])
def test_an_example_learns(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 80


@pytest.mark.parametrize("way", [[], ["--server"]], ids=["library", "server"])
@pytest.mark.slow
def test_the_ticket_router_lives_its_year(way, tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    rows = [{"text": x, "label": f"{y}{len(x) % 2}"} for x, y in texts(200, rng)]
    (path := tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    backbone = save_text_model("distilbert", tmp_path / "model")
    monkeypatch.setattr("sys.argv", ["", str(path), f"--backbone={backbone}", *way])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / "ticket_router.py", run_name="__main__")
    printed = capsys.readouterr().out
    print(printed)
    for line in (
        "Relabelled: 1",
        "request: 1",
        "ticket's key: []",
        "key='spring-0'",
        "labels.json",
    ):
        assert line in printed
