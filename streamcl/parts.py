"""What a method of your own is made of. docs/guides/extending.md says what you may rely on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, make_dataclass, replace
from typing import Any

from numpy.random import Generator
from pydantic import StrictBool, StrictFloat, StrictInt, StrictStr

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, check_integer
from streamcl.engine.components import Parts
from streamcl.engine.interfaces import Freezer, Objective
from streamcl.memory.admission import Balanced
from streamcl.memory.recorder import Recorder
from streamcl.memory.retrieval import Weighted as Retriever
from streamcl.memory.store import Store
from streamcl.recipes.default import ADAPTING
from streamcl.recipes.lora.adapter import Adapter, Incremental, Site, sites_of
from streamcl.recipes.recipe import ModelSpec, Recipe
from streamcl.recipes.registry import ON_ADAPTERS, RECIPES
from streamcl.recipes.settings import Settings

__all__ = ["Adapter", "Admission", "Freezer", "Incremental", "Objective", "Retriever", "Setup"]
_BUILT_IN = frozenset(RECIPES)
#: By the type of its default, what a setting of the user's own accepts.
_TYPES = {bool: StrictBool, str: StrictStr} | dict.fromkeys((int, float), StrictInt | StrictFloat)


class Admission(Balanced):
    """Which samples the memory keeps. By itself it keeps the classes balanced."""

    def admits(self, store: Store, label: int, rng: Generator) -> bool:
        """Whether to store an arrival of this class at all."""
        return True

    def slot_for(self, store: Store, label: int, rng: Generator) -> int | None:
        if not self.admits(store, label, rng):
            return None
        slot = super().slot_for(store, label, rng)
        return slot if slot is None else check_integer("victim's slot", slot, 0, store.capacity - 1)


_KINDS = {
    "retriever": Retriever,
    "admission": Admission,
    "objective": Objective,
    "freezer": Freezer,
    "adapter": Adapter,
}


@dataclass(frozen=True)
class Setup:
    """What a part may know when it is made."""

    #: The base method's settings and your own, as attributes.
    settings: Any
    #: How many blocks the backbone has.
    blocks: int
    #: The adapted layers, if the base method has any.
    sites: Sequence[Site]
    #: The learner's own generator, which checkpoints hold.
    rng: Generator


Maker = Callable[[Setup], Any]


def register(
    name: str,
    *,
    base: str = "default",
    retriever: Maker | None = None,
    admission: Maker | None = None,
    objective: Maker | None = None,
    freezer: Maker | None = None,
    adapter: Maker | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Add a method: `base`, with some of its parts replaced. Registering a name again replaces it.

    Args:
        retriever, admission, objective, freezer, adapter: each makes its part from a `Setup`.
        settings: defaults for settings of your own, or other defaults for the base's.
    """
    if not (isinstance(name, str) and name.strip()) or name in _BUILT_IN:
        raise InvalidValueError(f"a method needs a name of its own, not {name!r}")
    check_choice("base", base, RECIPES)
    given = zip(_KINDS, (retriever, admission, objective, freezer, adapter), strict=True)
    makers = {kind: maker for kind, maker in given if maker}
    _check_base(base, makers)
    recipe = _changed(name, replace(RECIPES[base], base=base), makers, settings or {})
    if recipe.when_picked:  # The kernel head has no parts, so adapters learn from replay.
        lora, usual = RECIPES["seq-lora"], vars(RECIPES[base].settings)
        lora = replace(lora, settings=lora.settings.updated(ADAPTING), base=base)
        own = {key: value for key, value in (settings or {}).items() if key not in usual}
        recipe = replace(recipe, when_picked=name + ON_ADAPTERS)
        RECIPES[name + ON_ADAPTERS] = _changed(name, lora, makers, own)
    RECIPES[name] = recipe


def _changed(
    name: str, recipe: Recipe, makers: Mapping[str, Maker], settings: Mapping[str, Any]
) -> Recipe:
    def parts(model: ModelSpec, chosen: Any) -> Parts:
        usual = recipe.parts(model, chosen)
        setup = Setup(chosen, len(model.trace.blocks), sites_of(model), model.rng)
        made = {kind: maker(setup) for kind, maker in makers.items()}
        for kind, part in made.items():
            if not isinstance(part, _KINDS[kind]):
                raise InvalidTypeError(f"{name}'s {kind} must be a streamcl.parts.{kind.title()}")
        keepers = [made[kind] for kind in ("retriever", "admission") if kind in made]
        if keepers and not usual.admission:
            raise InvalidValueError(f"{name} has a part for the memory, and no memory; set replay")
        if reads := {record for part in keepers for record in part.reads}:
            made["recorder"] = Recorder(reads, model.trace.feature_width)
        probe = None if "retriever" in made else usual.probe  # It serves the replaced retriever.
        return replace(usual, **made, probe=probe, draws=usual.draws or bool(made))

    own = _extended(recipe.settings, settings)
    weighs = recipe.weighs and "objective" not in makers
    return replace(recipe, parts=parts, settings=own, replaced=tuple(makers), weighs=weighs)


def _check_base(base: str, makers: Mapping[str, Maker]) -> None:
    if not (replaceable := RECIPES[base].replaceable):
        raise InvalidValueError(f"{base} has no parts to replace; try base='default'")
    for kind in makers:
        if kind not in replaceable:
            example = "inc-lora" if kind == "adapter" else "default"
            raise InvalidValueError(f"{base} has no {kind} to replace; try base={example!r}")


def _extended(usual: Settings, changes: Mapping[str, Any]) -> Settings:
    new = []
    for name, value in changes.items():
        if name in vars(usual):
            continue
        if not (kind := next((_TYPES[t] for t in _TYPES if isinstance(value, t)), None)):
            raise InvalidTypeError(
                f"setting {name} must be a number, a bool or a string, not {value!r}"
            )
        new.append((name, kind, value))
    extended = make_dataclass("OwnSettings", new, bases=(type(usual),), frozen=True)
    return extended(**vars(usual)).updated(changes)
