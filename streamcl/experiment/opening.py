"""The data and the stream that a run's options describe."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.data.several import as_tasks
from streamcl.data.splits import BUNDLED, Splits, hold_out, open_splits
from streamcl.data.streams import Stream, make_stream
from streamcl.experiment.config import RunConfig


def open_data(config: RunConfig, folds: bool = False) -> Splits:
    paths = config.paths or [BUNDLED]
    named: dict[str, Any] = {"columns": config.columns, "time_column": config.time_column}
    named |= {"generative": config.defaults.reads_prompts, "folds": folds}
    named |= {"amounts": config.defaults.reads_amounts, "tested": not config.horizon}
    named |= {"lists": config.defaults.reads_lists, "text_fields": tuple(config.text_names)}
    opened = [
        open_splits(path, config.holdout, config.label_column, config.holdout_seed, **named)
        for path in paths
    ]
    return as_tasks(paths, opened) if len(paths) > 1 else opened[0]


def for_tuning(splits: Splits, config: RunConfig) -> Splits:
    """With `validation`, the test samples are set aside unseen, even if they were held out."""
    if config.validation is None:
        return splits
    return replace(hold_out(splits.train, config.validation, config.seed), whole=splits.whole)


def stream_of(splits: Splits, config: RunConfig) -> Stream:
    if config.time_column and (splits.train.times is None or config.stream != "as-is"):
        raise DataError("--time-column needs one table with such a column, and --stream as-is")
    is_cut = config.horizon and config.stream == "as-is"  # A subset would part neighbours in time.
    stream = make_stream(
        splits.train,
        config.stream,
        config.seed,
        limit=None if is_cut else config.limit,
        sigma=config.sigma,
        tasks=config.tasks,
        blur=config.blur,
        imbalance=config.imbalance,
        task_order=config.task_order,
    )
    if not is_cut:
        return stream
    return Stream(stream.samples.take(np.arange(len(stream.samples))[: config.limit]))
