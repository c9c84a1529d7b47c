"""`streamcl run` from Python, where the data may be any torch `Dataset`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from streamcl.core.errors import DataError, InvalidValueError, SourceError
from streamcl.data.layouts import Readers
from streamcl.data.splits import read_splits
from streamcl.data.torch_data import from_torch
from streamcl.experiment.config import RESULT, RunConfig, checked_options, write_result
from streamcl.experiment.result import result_of
from streamcl.experiment.run import Run


def evaluate(
    data: Any = None,
    test: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Learn a stream, evaluating along the way. Returns what `result.json` holds.

    Args:
        data: a torch `Dataset` or any sequence of (x, y) pairs, or what `--data` takes: a
            path, or a list of paths that are a task each. A string after y names the task.
        test: beside a data set, its test samples. Without it, a seeded tenth is held out.
        out: a folder to write `result.json` to, for `streamcl report`.
        options: those of `streamcl run`, such as `method="er"` or `flops_per_sample="50M"`,
            and `settings` for a dict of the method's settings.
    """
    paths = data if isinstance(data, list | tuple) and data else [data]
    is_path = data is None or all(isinstance(path, str | os.PathLike) for path in paths)
    if is_path and test is not None:
        raise InvalidValueError("test goes with a data set; a path holds its own test split")
    if out is not None and Path(out, RESULT).exists():
        raise FileExistsError(f"{out} holds a result; give another out")
    named = {"data": list(map(os.fspath, paths))} if is_path and data is not None else {}
    config, splits = RunConfig.of(checked_options(options | named)), None
    if config.horizon and test is not None:
        raise InvalidValueError("a run with a horizon scores the stream itself, and takes no test")
    if not is_path:
        given, reads = {"train": data, "test": test}, config.defaults
        readers: Readers = {
            n: partial(from_torch, d, reads.reads_prompts, reads.reads_amounts, reads.reads_lists)
            for n, d in given.items()
            if d is not None
        }
        splits = read_splits(
            readers, "the data", config.holdout, config.holdout_seed, not config.horizon
        )
    run = Run(config, device, splits=splits)
    try:
        while not run.finished:
            run.advance()
    except SourceError as error:
        raise DataError(str(error)) from error
    result = result_of(run)
    if splits:
        result["settings"]["data"] = f"{type(data).__name__} of {len(splits.train):,}"
    if out is not None:
        write_result(result, Path(out))
    return result
