"""What a method of your own is made of. docs/guides/extending.md says what you may rely on."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, make_dataclass, replace
from typing import Any

from numpy.random import Generator

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice
from streamcl.engine.kit import Parts
from streamcl.engine.roles import Freezer, Objective
from streamcl.memory.retrieval import Weighted as Retriever
from streamcl.recipes.lora.adapter import Adapter, Incremental, Site, sites_of
from streamcl.recipes.recipe import Model
from streamcl.recipes.registry import RECIPES
from streamcl.recipes.settings import Settings, setting

__all__ = ["Adapter", "Freezer", "Incremental", "Objective", "Retriever", "Setup"]
_BUILT_IN = frozenset(RECIPES)
#: Marks the settings that a user's method adds.
_OWN = "own"
_KINDS = {"retriever": Retriever, "objective": Objective, "freezer": Freezer, "adapter": Adapter}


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
        raise InvalidValueError(f"a method needs a name of its own, not {name!r}")
    check_choice("base", base, RECIPES)
    recipe = RECIPES[base]
    given = zip(_KINDS, (retriever, objective, freezer, adapter), strict=True)
    makers = {kind: maker for kind, maker in given if maker}
    own_settings = _extended(recipe.settings, settings or {})
    _check_base(base, makers)

    def parts(model: Model, chosen: Any) -> Parts:
        usual, (watched, reads) = recipe.parts(model, chosen), _watched(chosen)
        setup = Setup(watched, len(model.trace.blocks), sites_of(model), model.rng)
        made = {kind: maker(setup) for kind, maker in makers.items()}
        for kind, part in made.items():
            if not isinstance(part, _KINDS[kind]):
                raise InvalidTypeError(f"{name}'s {kind} must be a streamcl.parts.{kind.title()}")
        if "retriever" in made and not usual.admission:
            raise InvalidValueError(
                f"{name} has a retriever, and no memory to draw from; set replay"
            )
        unread = dict(recipe.unread(chosen) if recipe.unread else {}) | dict(usual.unread)
        for own in fields(chosen):
            if own.metadata["part"] in (*made, _OWN):
                unread[own.name] = "none of its parts reads it"
        alive = weakref.ref(watched)
        del watched, setup
        # A part that keeps the settings may read any of them later.
        unread = {} if alive() else {key: why for key, why in unread.items() if key not in reads}
        probe = None if "retriever" in made else usual.probe  # It serves the replaced retriever.
        return replace(usual, **made, probe=probe, draws=usual.draws or bool(made), unread=unread)

    RECIPES[name] = replace(recipe, parts=parts, settings=own_settings, unread=None)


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
        if hasattr(usual, name):
            continue
        if not isinstance(value, bool | int | float | str):
            raise InvalidTypeError(
                f"setting {name} must be a number, a bool or a string, not {value!r}"
            )
        new.append((name, type(value), setting(value, _check_like, _OWN, like=value)))
    kind = make_dataclass("OwnSettings", new, bases=(type(usual),), frozen=True)
    return kind(**vars(usual)).updated(changes)


def _check_like(name: str, value: object, like: object) -> None:
    if type(value) is not type(like) and {type(value), type(like)} != {int, float}:
        raise InvalidTypeError(f"{name} must be like its default, {like!r}, not {value!r:.80}")


def _watched(settings: Settings) -> tuple[Settings, set[str]]:
    """An equal copy, and the names that get read from it."""
    reads: set[str] = set()

    def read(self: Settings, name: str) -> Any:
        reads.update(vars(settings) if name == "__dict__" else [name])
        return object.__getattribute__(self, name)

    watched = type("Settings", (type(settings),), {"__getattribute__": read})(**vars(settings))
    reads.clear()
    return watched, reads
