"""The examples run as they are. The brokers' and the server's tests run theirs."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["own_loop", "river_pipeline"])
def test_an_example_learns(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert float(re.search(r"([\d.]+)%", capsys.readouterr().out)[1]) > 80
