"""The settings of one run. It imports no torch, so that `--help` can show its defaults."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunConfig:
    #: None for the bundled data. Each of several is a task.
    data: str | list[str] | None = None
    label_column: str | None = None
    holdout: float | None = None
    limit: int | None = None
    stream: str = "gaussian"
    sigma: float = 0.1
    tasks: int = 5
    blur: float = 0.1
    imbalance: float = 1.0
    method: str = "default"
    backbone: str | None = None
    image_size: int | None = None
    freeze_depth: int | None = None
    method_settings: dict[str, Any] = field(default_factory=dict)
    budget: str | None = None
    flops_per_sample: str | None = None
    updates_per_sample: str | None = None
    memory: str | None = None
    seed: int = 1
    #: None for 20 evaluations.
    eval_every: int | None = None
    prequential: bool = True
    max_tokens: int | None = None
    #: The names in the data's task column, with commas between them.
    task_order: str | None = None
    max_features: int | None = None

    @property
    def paths(self) -> list[Path]:
        return [Path(p) for p in ([self.data] if isinstance(self.data, str) else self.data or [])]

    def folder_name(self) -> str:
        """Equal settings give the same name, so `--resume` finds its run again."""
        defaults = asdict(RunConfig())
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
        return f"{self.method}-{self.stream}-seed{self.seed}-{digest[:6]}"


def check_unchanged(before: RunConfig, given: dict[str, Any], what: str) -> None:
    """Data may move; a run checks that it is the same."""
    for name, value in given.items():
        if name != "data" and value != (old := getattr(before, name)):
            flag = "set" if name == "method_settings" else name.replace("_", "-")
            raise ValueError(f"{what} has --{flag} {old}, so it cannot resume with {value}")
