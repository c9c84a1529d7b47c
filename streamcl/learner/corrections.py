"""Corrections as users ask for them: checked, and refused by name where need be."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, shown
from streamcl.core.host import ExactFloat32, own_modes
from streamcl.core.interrupts import uninterrupted
from streamcl.engine.corrections import Corrections
from streamcl.learner.built import Built
from streamcl.recipes.registry import RECIPES
from streamcl.samples.keys import Key, as_key, packed_key
from streamcl.samples.labels import Label, as_label

#: Each action's arguments.
ACTIONS = {"relabel": ("key", "label"), "forget": ("keys", "label"), "rename": ("old", "new")}


@dataclass(frozen=True)
class Correction:
    action: str
    keys: tuple[Key, ...] = ()
    #: The class that it names, and the one that it gives.
    old: Label | None = None
    new: Label | None = None

    @classmethod
    def checked(cls, action: str, given: Mapping[str, Any]) -> Self:
        check_choice("correction", action, ACTIONS)
        for name in given:
            check_choice("field", name, ACTIONS[action])
        first, second = map(given.get, ACTIONS[action])
        if action == "relabel":
            return cls(action, (as_key(first),), new=as_label(second))
        if action == "rename":
            return cls(action, old=as_label(first), new=as_label(second))
        if first is None and second is None:
            raise InvalidValueError("forget needs keys or a label")
        if isinstance(first, str | bytes) or not isinstance(first, Iterable | None):
            raise InvalidTypeError(f"keys must be a list, such as [{shown(first)}]")
        keys = tuple(map(as_key, () if first is None else first))
        return cls(action, keys, None if second is None else as_label(second))

    def arguments(self) -> dict[str, Any]:
        """What `checked` reads."""
        first: Any = {"relabel": next(iter(self.keys), None), "rename": self.old}.get(self.action)
        values = (list(self.keys), self.old) if self.action == "forget" else (first, self.new)
        return dict(zip(ACTIONS[self.action], values, strict=True))

    def check_method(self, built: Built) -> None:
        """The refusals that no state can change."""
        if not (built.target.classifies or (self.old is None and self.new is None)):
            raise InvalidValueError(
                f"this learner has no classes to {self.action}; forget a sample by its key, and "
                "teach it again"
            )
        if self.action != "rename":
            _require_memory(built, self.action)

    @own_modes()
    def apply(self, built: Built) -> int:
        """Returns how many stored samples it touched."""
        self.check_method(built)
        engine, keys = built.engine, list(map(packed_key, self.keys))
        known = engine.space.labels.indices if engine else {}
        if self.action == "rename" and self.old not in known:
            raise InvalidValueError(f"there is no class {shown(self.old)} to rename")
        if not (engine and known):
            return 0
        with uninterrupted(), ExactFloat32(built.device):
            if self.new is None:
                return Corrections(engine).forget(keys, self.old)
            if self.old is None:
                return Corrections(engine).relabel(keys[0], self.new)
            if self.new in known and self.new != self.old:
                _require_memory(built, "merge classes")
            Corrections(engine).rename(self.old, self.new)
            return 0


def _require_memory(built: Built, action: str) -> None:
    if not RECIPES[recipe := built.blueprint.recipe].correctable:
        raise InvalidValueError(f"{recipe} cannot {action}, since it never changes a finished task")
