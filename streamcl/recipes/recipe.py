"""What a method is: a function from a model to parts, and a few facts about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpy.random import Generator
from torch import nn

from streamcl.budget.spec import Budget
from streamcl.core.errors import check_integer
from streamcl.engine.kit import Parts
from streamcl.engine.loop import Engine
from streamcl.networks.trace import Trace
from streamcl.recipes.settings import Settings
from streamcl.samples.kind import InputKind

AUTO = "auto"


@dataclass(frozen=True)
class Model:
    """All that a recipe may know."""

    backbone: nn.Module
    trace: Trace
    rng: Generator
    #: Whether its targets are classes.
    classifies: bool = True
    #: Whether the backbone hands on a table's columns as they are.
    is_table: bool = False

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


@dataclass(frozen=True)
class Recipe:
    """With the settings, backbone and budget that it takes where the user gives none."""

    parts: Callable[[Model, Any], Parts]
    settings: Settings
    backbone: str = AUTO
    budget: Budget = Budget()  # noqa: RUF009 (it is frozen)
    #: From the backbone, the settings and the kind of input, to the module that it trains.
    alter: Callable[[nn.Module, Any, type[InputKind]], nn.Module] | None = None
    #: From the settings, the budget and that module, to settings without its own `auto` values.
    fit: Callable[[Any, Budget, nn.Module], Settings] | None = None
    #: The settings that no part reads, given the others; each with the reason.
    unread: Callable[[Any], Mapping[str, str]] | None = None
    #: What it can tell about itself, by key. Before the first sample there is no engine.
    findings: Mapping[str, Callable[[Engine | None], Any]] = field(default_factory=dict)
    #: The parts that a user's method may replace.
    replaceable: tuple[str, ...] = ("retriever", "objective", "freezer")
    freezes: bool = True
    #: Whether its samples and classes can be changed after they are learned.
    correctable: bool = True
    #: Its own defaults where the answers are texts.
    writing: Mapping[str, Any] = field(default_factory=dict)
    toy: Toy = field(default_factory=Toy)
