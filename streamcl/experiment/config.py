"""One run's options and files. It imports no torch, so that `--help` can show its defaults."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from streamcl.budget.spec import preset_names
from streamcl.core.errors import InvalidValueError, check_choice
from streamcl.core.files import replacing
from streamcl.core.validation import Count, Index, NonNegative, field_names, one_of, validated
from streamcl.recipes.catalog import METHODS

CHECKPOINT, RESULT = "checkpoint.safetensors", "result.json"
#: A sweep keeps one for each run. This opens the line that says why the run failed.
LOG, FAILED = "log.txt", "FAILED. "
PLOT = "accuracy.png"
STREAMS = ("gaussian", "disjoint", "blurry", "tasks", "as-is")
#: Before the name of a River model, as a method.
RIVER = "river:"
BACKBONES = "compact:WIDTH, small, resnet32, timm:NAME or hf:NAME"


class TargetDefaults(NamedTuple):
    """What the commands do for one kind of target."""

    #: The name of the score.
    score: str = "accuracy"
    score_format: str = ".1%"
    prequential: bool = True
    #: Whether files hold prompts and answers.
    reads_prompts: bool = False
    #: Whether their targets are numbers.
    reads_amounts: bool = False
    #: Whether they are lists of labels.
    reads_lists: bool = False
    #: An input for a server to build its learner on, where one is needed before any has come.
    stand_in: Any = None


TARGETS = {
    "class": TargetDefaults(),
    "labels": TargetDefaults("F1", reads_lists=True, stand_in=(0,)),
    # Generating takes longer than learning, and a language model answers before it learns.
    "text": TargetDefaults("ROUGE-L", prequential=False, reads_prompts=True, stand_in=""),
    "number": TargetDefaults("mean absolute error", ",.4g", reads_amounts=True, stand_in=(0,)),
}


def option_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _joined(names: object) -> object:
    return ",".join(map(str, names)) if isinstance(names, list) else names


def _option(default: Any, metavar: str, help_text: str, of_learner: bool = False) -> Any:
    """The command makes its flags from these. Those of the learner are the server's too."""
    facts = {"metavar": metavar, "help": help_text, "of_learner": of_learner}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=facts)
    return field(default=default, metadata=facts)


_learner_option = partial(_option, of_learner=True)
_Amount = Annotated[str, BeforeValidator(str)]
_Names = Annotated[StrictStr, BeforeValidator(_joined)]
_Share = Annotated[NonNegative, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class RunConfig:
    """The names are in stored runs, and in the hash that names a run's folder."""

    data: StrictStr | list[StrictStr] | None = _option(
        None,
        "PATH",
        "Class folders; Parquet, CSV, ARFF, JSON Lines, .npz or IDX files; hf:OWNER/NAME; or "
        "torchvision:NAME. Repeat it to make each a task.  [default: a bundled Fashion-MNIST "
        "subset]",
    )
    label_column: StrictStr | None = _option(None, "NAME", "The label column, if ambiguous.")
    columns: _Names | None = _option(None, "A,B,C", "The input columns, if ambiguous.")
    time_column: StrictStr | None = _option(None, "NAME", "Samples arrive in this column's order.")
    holdout: _Share | None = _option(
        None, "SHARE", "Evaluate on this share of the training data, for tuning."
    )
    validation: _Share | None = _option(
        None, "SHARE", "The same, from what is left once any test samples are held out."
    )
    split_seed: Index | None = _option(
        None, "N", "Fixes the held-out test samples.  [default: --seed]"
    )
    limit: Count | None = _option(
        None, "N", "Use a seeded subset of N samples; with --horizon, the first N."
    )
    stream: Annotated[str, one_of(STREAMS, any_case=True)] = _option(
        "gaussian", "|".join(STREAMS), "The order of arrival; tasks for several data sets."
    )
    sigma: NonNegative = _option(0.1, "X", "gaussian: each class's spread in time.")
    tasks: Count = _option(5, "N", "disjoint, blurry, tasks: the number of tasks.")
    task_order: _Names | None = _option(
        None, "A,B,C", "The order of the data's tasks.  [default: as they first appear]"
    )
    blur: Annotated[NonNegative, Field(le=1)] = _option(
        0.1, "SHARE", "blurry: the share of samples outside their task."
    )
    imbalance: Annotated[NonNegative, Field(ge=1)] = _option(
        1.0, "RATIO", "Thin the classes to a long tail; the rarest keeps 1/RATIO of its samples."
    )
    method: StrictStr = _learner_option(
        "default",
        "NAME",
        f"{', '.join(METHODS)}; a plugin's; or, in a run, a rival such as "
        f"{RIVER}forest.ARFClassifier.",
    )
    target: Annotated[str, one_of(TARGETS, any_case=True)] = _learner_option(
        "class",
        "|".join(TARGETS),
        "A label, a list of labels, an answer that a model generates, or a quantity.",
    )
    backbone: StrictStr | None = _learner_option(
        None,
        "NAME",
        f"auto, {BACKBONES}; for features, mlp:WIDTH or linear.  "
        "[default: by the first sample and the method]",
    )
    image_size: Count | None = _learner_option(
        None, "N", "The network's input side.  [default: the first image's size]"
    )
    max_tokens: Count | None = _learner_option(
        None, "N", "Where texts are cut.  [default: 2,048 or 128]"
    )
    text_fields: _Names | None = _learner_option(
        None, "A,B", "The fields that hold texts, to be learned beside the other fields."
    )
    max_features: Count | None = _learner_option(
        None, "N", "The network's inputs, for feature dicts.  [default: from the first dict]"
    )
    horizon: Count | None = _learner_option(
        None,
        "N",
        "Each label comes once N samples have been asked about; 1 is predict, then learn. A run "
        "then scores the stream itself.",
    )
    freeze_depth: Index | None = _learner_option(None, "N", "Freeze N blocks in every update.")
    method_settings: dict[Annotated[str, BeforeValidator(option_name)], Any] = _learner_option(
        {}, "NAME=VALUE", "A method setting, such as augment=shift or batch_size=32. Repeatable."
    )
    budget: StrictStr | None = _learner_option(
        None, "PRESET", f"A TOML file, or: {', '.join(preset_names())}."
    )
    flops_per_sample: _Amount | None = _learner_option(
        None, "414M", "Overrides the budget's compute."
    )
    updates_per_sample: _Amount | None = _learner_option(
        None, "1/16", "The same, in unfrozen updates."
    )
    memory: _Amount | None = _learner_option(
        None, "16MiB", "Overrides the budget's bytes; or 'unlimited'."
    )
    seed: Index = _learner_option(1, "N", "Fixes the stream and the learner.")
    eval_every: Count | None = _option(
        None, "N", "Samples between evaluations.  [default: 1/20 of the stream]"
    )
    prequential: StrictBool = _option(True, "", "Predict each sample before learning it.")
    name: StrictStr | None = _option(
        None, "NAME", "What a report calls this run's row.  [default: the method]"
    )

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """With the stream that suits the data, where none is given."""
        config = cls(**given)
        config = replace(config, prequential=given.get("prequential", config.defaults.prequential))
        if config.defaults.reads_amounts:  # They have no classes to order by, or to hold out by.
            config = replace(config, horizon=config.horizon or 1)
        if "stream" not in given:
            in_order = config.time_column or config.horizon
            config = replace(
                config,
                stream="as-is" if in_order else "tasks" if len(config.paths) > 1 else cls.stream,
            )
        if config.defaults.reads_lists and len(config.paths) > 1:
            raise InvalidValueError("--target labels takes one data set")
        if config.horizon:
            config._check_horizon()
        return config

    def _check_horizon(self) -> None:
        if self.holdout or self.validation or not self.prequential:
            raise InvalidValueError(
                "a run with a horizon, or on numbers, scores every sample before its label comes; "
                "so it takes no holdout, validation or --no-prequential"
            )
        if self.defaults.reads_amounts and (self.stream != "as-is" or len(self.paths) > 1):
            raise InvalidValueError("--target number takes one data set, and --stream as-is")

    @property
    def is_rival(self) -> bool:
        return self.method.startswith(RIVER)

    @property
    def defaults(self) -> TargetDefaults:
        return TARGETS[self.target]

    @property
    def text_names(self) -> list[str]:
        return [name.strip() for name in (self.text_fields or "").split(",") if name.strip()]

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


OPTIONS = [name.removeprefix("method_") for name in field_names(RunConfig)]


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
    given = {option_name(key): value for key, value in options.items()}
    for name in given:
        check_choice("option", name, OPTIONS)
    given["method_settings"] = given.pop("settings", None)
    given = {name: value for name, value in given.items() if value is not None}
    config = validated(RunConfig, given, "option")
    checked = {name: getattr(config, name) for name in given}
    if config.data is not None:
        paths = [config.data] if isinstance(config.data, str) else config.data
        checked["data"] = data_option(paths, beside)
    if (name := config.backbone or "").startswith("hf:"):
        folder = Path(name.removeprefix("hf:"))
        if not folder.is_dir() and (beside / folder).is_dir():
            checked["backbone"] = f"hf:{(beside / folder).resolve()}"
    if config.budget and config.budget.lower().endswith(".toml"):
        checked["budget"] = str((beside / config.budget).resolve())
    return checked


def write_result(result: Mapping[str, Any], out: Path) -> None:
    with replacing(out / RESULT) as scratch:
        scratch.write_text(json.dumps(result, indent=2) + "\n")
