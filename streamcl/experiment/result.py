"""`result.json`: what a finished run measured, and all that is needed to repeat it."""

import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from streamcl.budget.spec import as_arguments
from streamcl.core.devices import has_native_bf16
from streamcl.core.version import VERSION
from streamcl.engine.segments import Segments
from streamcl.experiment.insights import insights
from streamcl.experiment.rival import Rival
from streamcl.experiment.run import Run
from streamcl.recipes.catalog import PICTURED

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "river")


def result_of(run: Run) -> dict[str, Any]:
    learner, usage = run.learner, run.learner.usage
    engine = run.session and run.session.state.engine
    predictions = run.evaluator.record.predictions + run.prequential.samples
    return {
        "format_version": FORMAT_VERSION,
        **run.evaluator.summary(),
        "prequential": run.prequential.summary(run.horizon, run.target)
        if run.config.prequential
        else None,
        **asdict(usage),
        "steps_by_freeze_depth": {str(d): n for d, n in usage.steps_by_freeze_depth.items()},
        "prediction_flops": predictions * usage.flops_per_prediction,
        "train_seconds": run.seconds["train"],
        "evaluation_seconds": run.seconds["evaluation"],
        "settings": asdict(run.config) | {"eval_every": run.eval_every},
        "learner": _learner(run),
        **({"peak_nbytes": learner.nbytes} if isinstance(learner, Rival) else {}),
        "test_data": {"origin": run.splits.test_origin, "samples": len(run.test)},
        "unreadable": run.unreadable.summary(),
        "insights": insights(run),
        "oracle_task_ids": run.stream.gives_task_ids,
        "segments": _segments(run, engine.parts.segments if engine else None),
        **{
            key: _with_task_names(run, run.session.finding(key) if run.session else None)
            for key in PICTURED
        },
        "data_hash": run.splits.digest(),
        "stream_hash": run.stream.digest(),
        "versions": {
            "streamcl": VERSION,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "hardware": hardware(run.device),
    }


def _learner(run: Run) -> dict[str, Any]:
    learner, state = run.learner, run.session and run.session.state
    engine = state.engine if state else None
    return {
        "recipe": state.config.recipe if state else learner.plan,
        "base": state.config.method.base if state else None,
        "replaced": list(state.config.method.replaced) if state else [],
        "backbone": state.config.backbone if state else None,
        "input_size": list(engine.inputs.shape[:2]) if engine else None,
        "budget": as_arguments(learner.budget),
        "settings": learner.settings,
        "bf16": bool(engine and engine.network.bf16),
    }


def _segments(run: Run, segments: Segments | None) -> dict[str, Any] | None:
    if not segments:
        return None
    source = "task-ids" if run.stream.gives_task_ids else segments.source
    return {"source": source, "count": int(segments.closed) + 1}


def _with_task_names(run: Run, rows: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """The learner knows a task by its number in the stream, and the data may have a name for it."""
    for row in rows or ():
        if row.get("task") is not None:
            row["task"] = run.stream.tasks[row["task"]].name or f"task {row['task'] + 1}"
    return rows


def hardware(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": model[1] if model else platform.processor(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": has_native_bf16(device),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }
