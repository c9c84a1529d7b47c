"""One run's options and files. It imports no torch, so that `--help` can show its defaults."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from streamcl.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    check_choice,
    check_integer,
    check_number,
)
from streamcl.core.files import replacing

CHECKPOINT, RESULT = "checkpoint.safetensors", "result.json"
PLOT = "accuracy.png"
STREAMS = ("gaussian", "disjoint", "blurry", "tasks", "as-is")
TARGETS = ("class", "text", "number")
_AMOUNTS = ("flops_per_sample", "updates_per_sample", "memory")
#: With the least that each may be.
_COUNTS = {
    **dict.fromkeys(
        ("limit", "tasks", "image_size", "eval_every", "max_tokens", "max_features"), 1
    ),
    **dict.fromkeys(("freeze_depth", "seed", "split_seed"), 0),
}
_SHARES = ("holdout", "validation", "blur")
_NUMBERS = (*_SHARES, "sigma", "imbalance")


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
    #: The inputs' columns, with commas between them.
    columns: str | None = None
    time_column: str | None = None
    #: For held-out test samples; None for `seed`.
    split_seed: int | None = None
    validation: float | None = None
    #: What a report calls the run's row; None for the method.
    name: str | None = None
    target: str = "class"

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """With the stream that suits the data, where none is given."""
        config = cls(**given)
        if config.target == "text" and "prequential" not in given:
            config = replace(config, prequential=False)  # Writing takes longer than learning.
        if "stream" in given:
            return config
        usual = "as-is" if config.time_column else "tasks" if len(config.paths) > 1 else cls.stream
        return replace(config, stream=usual)

    @property
    def holdout_seed(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def paths(self) -> list[Path]:
        return [Path(p) for p in ([self.data] if isinstance(self.data, str) else self.data or [])]

    def folder_name(self) -> str:
        """Equal settings give the same name, so `--resume` finds its run again."""
        defaults = asdict(RunConfig())
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
        name = re.sub(r"[^\w+-]+", "_", self.name or self.method)[:40]
        return f"{name}-{self.stream}-seed{self.seed}-{digest[:6]}"


OPTIONS = [name.removeprefix("method_") for name in asdict(RunConfig())]


def check_unchanged(before: RunConfig, given: dict[str, Any], what: str) -> None:
    """Data may move; a run checks that it is the same."""
    for name, value in given.items():
        if name != "data" and value != (old := getattr(before, name)):
            flag = "set" if name == "method_settings" else name.replace("_", "-")
            raise InvalidValueError(f"{what} has --{flag} {old}, so it cannot resume with {value}")


def data_option(paths: Sequence[str], beside: Path = Path()) -> str | list[str] | None:
    """Paths become absolute, and names for a download stay as they are."""
    found = [
        path
        if path.startswith(("hf:", "torchvision:"))
        else str((beside / Path(path).expanduser()).resolve())
        for path in paths
    ]
    return found[0] if len(found) == 1 else found or None


def checked_options(options: Mapping[str, Any], beside: Path = Path()) -> dict[str, Any]:
    """A run's options from Python or a study file, as `RunConfig` fields."""
    checked = {}
    for key, value in options.items():
        name = option_name(key)
        check_choice("option", name, OPTIONS)
        if value is None:
            continue
        if name == "data":
            paths = value if isinstance(value, list) else [value]
            value = data_option([_of_type(name, path, str) for path in paths], beside)
        elif name == "settings":
            name = "method_settings"
            value = {option_name(k): v for k, v in _of_type("settings", value, dict).items()}
        elif name in _AMOUNTS:
            value = str(value)
        elif name in _COUNTS:
            value = check_integer(name, value, _COUNTS[name])
        elif name in _NUMBERS:
            check_number(name, value, 0)
            if name in _SHARES and not (value <= 1 if name == "blur" else 0 < value < 1):
                raise InvalidValueError(f"{name} must be between 0 and 1, not {value}")
            value = float(value)
        elif name in ("columns", "task_order") and isinstance(value, list):
            value = ",".join(map(str, value))
        else:
            value = _of_type(name, value, bool if name == "prequential" else str)
        if name == "stream":
            check_choice("stream", value := value.lower(), STREAMS)
        if name == "target":
            check_choice("target", value := value.lower(), TARGETS)
        if name == "budget" and value.lower().endswith(".toml"):
            value = str((beside / value).resolve())
        checked[name] = value
    return checked


def option_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def write_result(result: Mapping[str, Any], out: Path) -> None:
    with replacing(out / RESULT) as scratch:
        scratch.write_text(json.dumps(result, indent=2) + "\n")


def _of_type(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise InvalidTypeError(f"{name} must be a {kind.__name__}, not {value!r:.80}")
    return value
