"""numba's cache and its switch, each in a process of its own."""

import os
import subprocess
import sys

import pytest

SETTLE = "from streamcl.engine.monitor.calibration import Calibration; Calibration().settle()"
TABLE = """
import streamcl
learner = streamcl.create(horizon=1)
learner.learn_many([{"a": n % 9, "b": "xy"[n % 2]} for n in range(200)], [0, 1] * 100)
assert learner.predict_one({"a": 3, "b": "x"}) == 0
"""


def run(code, **environment):
    """Returns what it logged."""
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=environment, check=True, stderr=subprocess.PIPE).stderr


@pytest.mark.slow
def test_only_the_process_that_compiles_says_so(tmp_path):
    logs = [run(SETTLE, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [log.count(b"is compiling") for log in logs] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_empty_cache_file_is_written_again(suffix, tmp_path):
    run(SETTLE, NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(b"")
    run(SETTLE, NUMBA_CACHE_DIR=str(tmp_path))
    assert path.read_bytes()


@pytest.mark.slow
def test_a_table_is_learned_with_numba_switched_off():
    run(TABLE, NUMBA_DISABLE_JIT="1")
