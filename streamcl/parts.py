"""What a method of your own is made of. docs/extending.md says which members you may rely on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Any

from numpy.random import Generator

from streamcl.adapters.base import Adapter, Incremental, Site
from streamcl.core.errors import check_choice
from streamcl.engine.freezing import Freezer
from streamcl.engine.objectives import Objective
from streamcl.engine.parts import Parts
from streamcl.memory.retrieval import Weighted as Retriever
from streamcl.recipes import RECIPES, Model, sites_of
from streamcl.settings import AdapterSettings, ReplaySettings, Settings, StepSettings

__all__ = ["Adapter", "Freezer", "Incremental", "Objective", "Retriever", "Setup"]
_BUILT_IN = frozenset(RECIPES)
_KINDS = {"retriever": Retriever, "objective": Objective, "freezer": Freezer, "adapter": Adapter}


@dataclass(frozen=True)
class Setup:
    """What a part may know when it is made."""

    #: The base method's settings and your own, as attributes.
    settings: Any
    blocks: int
    #: The adapted layers, if the base method has any.
    sites: Sequence[Site]
    rng: Generator


Maker = Callable[[Setup], Any]


def register(
    name: str,
    *,
    base: str = "default",
    retriever: Maker | None = None,
    objective: Maker | None = None,
    freezer: Maker | None = None,
    adapter: Maker | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Add a method: `base`, with some of its parts replaced. Registering a name again replaces it.

    Args:
        retriever, objective, freezer, adapter: each makes its part from a `Setup`.
        settings: defaults for settings of your own, or other defaults for the base's.
    """
    if not (isinstance(name, str) and name.strip()) or name in _BUILT_IN:
        raise ValueError(f"a method needs a name of its own, not {name!r}")
    check_choice("base", base, RECIPES)
    recipe = RECIPES[base]
    given = zip(_KINDS, (retriever, objective, freezer, adapter), strict=True)
    makers = {kind: maker for kind, maker in given if maker}
    own_settings = _extended(recipe.settings, settings or {})
    _check_base(base, own_settings, makers)

    def parts(model: Model, chosen: Any) -> Parts:
        usual = recipe.parts(model, chosen)
        assert isinstance(usual, Parts)
        setup = Setup(chosen, len(model.trace.blocks), sites_of(model), model.rng)
        made = {kind: maker(setup) for kind, maker in makers.items()}
        for kind, part in made.items():
            if not isinstance(part, _KINDS[kind]):
                raise TypeError(f"{name}'s {kind} must be a streamcl.parts.{kind.title()}")
        if "retriever" in made and not usual.admission:
            raise ValueError(f"{name} has a retriever, and no memory to draw from; set replay")
        # The probe serves only the retriever that is being replaced.
        return replace(usual, **made, probe=None if "retriever" in made else usual.probe)

    RECIPES[name] = replace(recipe, parts=parts, settings=own_settings)


def _check_base(base: str, settings: Settings, makers: Mapping[str, Maker]) -> None:
    needs = {"retriever": ReplaySettings, "adapter": AdapterSettings}
    if not isinstance(settings, StepSettings) or base == "icarl":
        raise ValueError(f"{base} has no parts to replace; try base='default'")
    for kind in makers:
        if not isinstance(settings, needs.get(kind, StepSettings)):
            example = "inc-lora" if kind == "adapter" else "default"
            raise ValueError(f"{base} has no {kind} to replace; try base={example!r}")


def _extended(usual: Settings, changes: Mapping[str, Any]) -> Settings:
    new = {name: value for name, value in changes.items() if not hasattr(usual, name)}
    for name, value in new.items():
        if not isinstance(value, bool | int | float | str):
            raise TypeError(f"setting {name} must be a number, a bool or a string, not {value!r}")
    fields = [(name, type(value), field(default=value)) for name, value in new.items()]
    kind = make_dataclass("OwnSettings", fields, bases=(type(usual),), frozen=True)
    return kind(**vars(usual)).updated(changes)
