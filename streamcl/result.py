"""`result.json`: what a finished run measured, and all that is needed to repeat it."""

import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import streamcl
from streamcl.budget.spec import as_arguments
from streamcl.core.runtime import has_native_bf16, uses_bf16
from streamcl.insights import insights
from streamcl.learner import snapshot
from streamcl.run import Run

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow")


def result_of(run: Run) -> dict[str, Any]:
    learner, usage = run.learner, run.learner.usage
    saved = snapshot(learner)
    predictions = run.evaluator.record.predictions + run.prequential.samples
    return {
        "format_version": FORMAT_VERSION,
        **run.evaluator.summary(),
        "prequential": run.prequential.summary() if run.config.prequential else None,
        **asdict(usage),
        "steps_by_freeze_depth": {str(d): n for d, n in usage.steps_by_freeze_depth.items()},
        "prediction_flops": predictions * usage.flops_per_prediction,
        "train_seconds": run.seconds["train"],
        "evaluation_seconds": run.seconds["evaluation"],
        "settings": asdict(run.config) | {"eval_every": run.eval_every},
        "learner": {
            "recipe": saved["blueprint"]["recipe"],
            "backbone": saved["blueprint"]["backbone"],
            "input_size": list(saved["input_size"]),
            "budget": as_arguments(learner.budget),
            "settings": learner.settings,
            "bf16": uses_bf16(learner.settings["precision"], run.device),
        },
        "test_data": {"origin": run.splits.test_origin, "samples": len(run.evaluator.test)},
        "unreadable": run.unreadable.summary(),
        "insights": insights(run),
        "oracle_task_ids": run.stream.gives_task_ids,
        "segments": _segments(run, saved["state"]["tables"]),
        "growth": _growth(run) if "growth" in saved["state"] else None,
        "stream_hash": run.stream.digest(),
        "versions": {
            "streamcl": streamcl.__version__,
            "python": platform.python_version(),
            **{name: version(name) for name in _LIBRARIES},
        },
        "hardware": hardware(run.device),
    }


def _segments(run: Run, tables: dict[str, Any]) -> dict[str, Any] | None:
    if "segments" not in tables:
        return None
    chosen = run.learner.settings.get("segments", "length")
    source = "task-ids" if run.stream.gives_task_ids else chosen
    return {"source": source, "count": int(tables["segments"]["closed"]) + 1}


def _growth(run: Run) -> list[dict[str, Any]]:
    """The learner knows a task by its number in the stream, and the data may have a name for it."""
    tasks = run.learner.grown_tasks()
    for task in tasks:
        if task["task"] is not None:
            task["task"] = run.stream.tasks[task["task"]].name or f"task {task['task'] + 1}"
    return tasks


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
