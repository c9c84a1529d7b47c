"""Corrections as users ask for them: checked, and refused by name where need be."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Self

from pydantic import PlainValidator

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_choice, shown
from streamcl.core.host import ExactArithmetic, default_torch_modes
from streamcl.core.interrupts import uninterrupted
from streamcl.core.validation import field_names, validated
from streamcl.engine.corrections import Corrections
from streamcl.learner.state import LearnerState
from streamcl.samples.keys import Key, as_key, packed_key
from streamcl.samples.label_lists import as_any_target
from streamcl.samples.labels import Label, as_label, label_hash
from streamcl.samples.target_kind import TargetKind


def _as_keys(keys: object) -> tuple[Key, ...]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidTypeError(f"keys must be a list, such as [{shown(keys)}]")
    return tuple(map(as_key, keys))


_Key = Annotated[Key, PlainValidator(as_key, json_schema_input_type=Key)]
_Keys = Annotated[tuple[Key, ...], PlainValidator(_as_keys, json_schema_input_type=list[Key])]
_Label = Annotated[Label, PlainValidator(lambda y: as_label(y), json_schema_input_type=Label)]
_Target = Annotated[
    Label | float | tuple[Label, ...],
    PlainValidator(as_any_target, json_schema_input_type=Label | float | list[Label]),
]


@dataclass(frozen=True)
class Relabel:
    key: _Key
    label: _Target


@dataclass(frozen=True)
class Forget:
    keys: _Keys | None = None
    label: _Label | None = None

    def __post_init__(self) -> None:
        if self.keys is None and self.label is None:
            raise InvalidValueError("forget needs keys or a label")


@dataclass(frozen=True)
class Rename:
    old: _Label
    new: _Label


#: Each action's arguments, from Python, a broker or HTTP.
ACTIONS: dict[str, Any] = {"relabel": Relabel, "forget": Forget, "rename": Rename}


@dataclass(frozen=True)
class Correction:
    action: str
    keys: tuple[Key, ...] = ()
    #: The class that it names, and the one that it gives.
    old: Label | None = None
    new: Any = None
    #: `Store.marks`: more samples to forget in a snapshot, or the only ones of its key to relabel.
    marks: tuple[int, ...] = ()

    @classmethod
    def checked(cls, action: str, given: Mapping[str, Any]) -> Self:
        check_choice("correction", action, ACTIONS)
        first, second = astuple(validated(ACTIONS[action], given, "field"))
        if action == "relabel":
            return cls(action, (first,), new=second)
        if action == "rename":
            return cls(action, old=first, new=second)
        return cls(action, first or (), second)

    def arguments(self) -> dict[str, Any]:
        """What `checked` reads."""
        first: Any = {"relabel": next(iter(self.keys), None), "rename": self.old}.get(self.action)
        values = (list(self.keys), self.old) if self.action == "forget" else (first, self.new)
        return dict(zip(field_names(ACTIONS[self.action]), values, strict=True))

    def target(self, kind: TargetKind) -> Any:
        """What it gives, as a sample would bring it; None for nothing."""
        return kind.as_target(self.new) if self.action == "rename" else self.new

    def check_method(self, state: LearnerState) -> None:
        """The refusals that no state can change."""
        if not state.target.has_labels() and self.old is not None:
            state.target.require_classes(f"and so none to {self.action}; name a sample by its key")
        if self.old is not None:
            state.target.as_target(self.old)
        if self.new is not None:
            state.target.read(self.target(state.target), None, "")
        if self.action != "rename":
            _require_memory(state, self.action)

    @default_torch_modes()
    def apply(self, state: LearnerState) -> int:
        """Returns how many stored samples it touched."""
        self.check_method(state)
        engine, keys = state.engine, list(map(packed_key, self.keys))
        known = engine.byte_budget.labels.indices if engine else {}
        if self.action == "rename" and self.old not in known:
            if not (engine and label_hash(self.old) in engine.emptied):
                raise InvalidValueError(f"there is no class {shown(self.old)} to rename")
            return 0
        if not (engine and known):
            return 0
        engine.revision += 1
        with uninterrupted(), ExactArithmetic(state.device()):
            if self.new is None:
                return Corrections(engine).forget(keys, self.old, self.marks)
            if self.old is None:
                target = state.target.read(self.new, None, "")
                return Corrections(engine).relabel(keys[0], target, self.marks)
            if self.new in known and self.new != self.old:
                _require_memory(state, "merge classes")
            Corrections(engine).rename(self.old, self.new)
            return 0


def _require_memory(state: LearnerState, action: str) -> None:
    if not state.config.method.correctable:
        recipe = state.config.recipe
        raise InvalidValueError(f"{recipe} cannot {action}, since it never changes a finished task")
