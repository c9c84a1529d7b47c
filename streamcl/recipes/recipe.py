"""What a method is: a function from a model to parts, and a few facts about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.random import Generator
from torch import nn

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_integer
from streamcl.engine.components import Adapted, Parts, TrainContext
from streamcl.engine.loop import Engine
from streamcl.engine.schedule import Schedule, UpdateSchedule
from streamcl.networks.trace import Trace
from streamcl.recipes.planning import Plan
from streamcl.recipes.settings import AUTO, Settings
from streamcl.samples.kind import InputKind
from streamcl.samples.target_kind import TargetKind


@dataclass(frozen=True)
class ModelSpec:
    """All that a recipe may know."""

    backbone: nn.Module
    trace: Trace
    rng: Generator
    inputs: InputKind
    target: TargetKind
    adapted: Adapted | None = None

    def one_part_in(self, parts: int) -> int:
        """That share of a batch's rows."""
        return check_integer("this method's batch_size", self.trace.rows, 2 * parts) // parts


@dataclass(frozen=True)
class Toy:
    """How to try a method in seconds, so that a few hundred samples use all its kinds of state."""

    settings: Mapping[str, Any] = field(default_factory=lambda: {"learning_rate": 0.003})
    #: FLOPs a sample that pay for less than an update.
    short_rate: int = 800_000
    needs_attention: bool = False

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings={**self.settings, **settings})


def updates(context: TrainContext, settings: Settings) -> Schedule:
    return UpdateSchedule(context)


@dataclass(frozen=True)
class Recipe:
    """With the settings, backbone and budget that it takes where the user gives none."""

    parts: Callable[[ModelSpec, Any], Parts]
    settings: Settings
    backbone: str = AUTO
    budget: Budget = Budget()  # noqa: RUF009 (it is frozen)
    #: From what it works on and the settings, to what decides its work.
    schedule: Callable[[TrainContext, Any], Schedule] = updates
    #: From the backbone, the settings and the kind of input, to the module that it trains.
    alter: Callable[[nn.Module, Any, type[InputKind]], nn.Module] | None = None
    #: Gives a value to each `auto` among its own settings.
    resolve: Callable[[Any, Plan], Settings] | None = None
    #: What it can tell about itself, by key. Before the first sample there is no engine.
    findings: Mapping[str, Callable[[Engine | None], Any]] = field(default_factory=dict)
    #: The parts that a user's method may replace.
    replaceable: tuple[str, ...] = ("retriever", "admission", "objective", "freezer")
    freezes: bool = True
    #: Whether it takes numbers and lists of labels, though it takes no gradient steps.
    fits_any_target: bool = False
    #: Whether its samples and classes can be changed after they are learned.
    correctable: bool = True
    #: Whether a vocabulary takes the keys that the network has no input for, and an `mlp` has bins.
    sparse: bool = False
    #: Whether it never changes a pretrained backbone's own weights, which learners then share.
    is_frozen: bool = False
    #: Whether its samples may have weights.
    weighs: bool = False
    #: Whether it reads a long text in windows, and passes over markup.
    reads_whole: bool = False
    #: Whether it keeps inputs beside their features, and may adapt a twin of its backbone.
    keeps_inputs: bool = False
    #: Its own defaults where the answers are texts.
    generative_settings: Mapping[str, Any] = field(default_factory=dict)
    #: For a user's method: the one that it changes, and the parts that it replaces.
    base: str | None = None
    replaced: tuple[str, ...] = ()
    #: The recipe that takes its place where the first sample picks a pretrained backbone.
    when_picked: str | None = None
    toy: Toy = field(default_factory=Toy)
