"""A new learner that has been taught nothing but what an old one stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from torch import nn

from streamcl.budget.spec import BudgetLike, as_budget
from streamcl.core.errors import InvalidValueError
from streamcl.core.host import default_torch_modes
from streamcl.engine.loop import NOTHING_RESERVED, Engine
from streamcl.learner.build import build
from streamcl.learner.choice import on_another_backbone
from streamcl.learner.config import LearnerConfig
from streamcl.learner.resolve import resolve
from streamcl.learner.session import Checked, Row, Session
from streamcl.learner.state import LearnerState, refuse_unused
from streamcl.learner.stored import described, holds_raw_inputs, input_at, lack_of_inputs
from streamcl.memory.store import Store
from streamcl.recipes.kernel.points import COLUMNS
from streamcl.samples.kind import INPUTS, Encoded

#: What an old learner's stored samples are taught from: their inputs, their fields, or nothing.
Source = Literal["inputs", "fields"] | None


@dataclass(frozen=True)
class Refit:
    session: Session
    source: Source

    @property
    def teaches(self) -> bool:
        return self.source is not None

    @classmethod
    @default_torch_modes()
    def of(
        cls,
        state: LearnerState,
        backbone: str | nn.Module | None,
        budget: BudgetLike,
        settings: Mapping[str, Any] | None,
    ) -> Self:
        """With a new learner that has been taught nothing yet."""
        old = state.engine
        assert old
        if (given := state.config.backbone if backbone is None else backbone) is None:
            raise InvalidValueError("pass your own module, as it was at first, as backbone=")
        is_other = (given if isinstance(given, str) else None) != state.config.backbone
        config = on_another_backbone(state.config, given) if is_other else state.config
        config, size, side = (
            _changed(config, budget, settings),
            old.inputs.shape[:2],
            config.image_size,
        )
        made = config.make_backbone(given, ((side, side) if side else None) if is_other else size)
        new = LearnerState(config, made, state.named_device, given=(*(settings or ()),))
        if old.inputs.name not in {kind.name for kind in new.kinds}:
            raise InvalidValueError(
                f"this learner cannot take another backbone that reads no {old.inputs.name}"
            )
        reads_otherwise = is_other and (made.description or state.backbone.description)
        if _lack_of_memory(state) or (lack_of_inputs(state) and reads_otherwise):
            return cls(Session(new), None)
        if not lack_of_inputs(state) and (is_other or config.method.keeps_inputs):
            return cls(Session(new), "inputs")
        refuse_unused(config, new.given, (type(old.inputs),), made)
        config, made = resolve(config, made, size, device := state.device())
        engine = build(config, made, size, device)
        return cls(
            Session(LearnerState(config, made, state.named_device).running(engine)), "fields"
        )

    def teach(self, state: LearnerState, store: Store, slot: int) -> bool:
        """One of the old learner's stored samples. False if its input was not kept."""
        old, session = state.engine, self.session
        assert old
        if self.source == "fields":
            session.commit(
                Checked(session.state, [_as_arrival(old, store, slot)], NOTHING_RESERVED)
            )
        elif (x := input_at(state, store, slot)) is not None:
            y, key = described(old, store, slot)
            session.commit(session.check([Row(x, y, None, key, _weight(store, slot))]))
        else:
            return False
        return True


def refitted(
    state: LearnerState,
    backbone: str | nn.Module | None,
    budget: BudgetLike,
    settings: Mapping[str, Any] | None,
) -> Session:
    if lack := _lack_of_memory(state):
        raise InvalidValueError(lack)
    if not (refit := Refit.of(state, backbone, budget, settings)).teaches:
        raise InvalidValueError(
            f"this learner cannot take another backbone, since {lack_of_inputs(state)}"
        )
    assert state.engine
    places = [(s, slot) for s, slots in state.engine.memory.places() for slot in slots.tolist()]
    for number in np.random.default_rng(state.config.seed).permutation(len(places)):
        refit.teach(state, *places[number])
    return refit.session


def _lack_of_memory(state: LearnerState) -> str | None:
    config, old = state.config, state.engine
    if not (old and old.memory.admission and old.memory.correctable):
        return f"this {config.recipe} learner has no memory to refit from"
    if not (holds_raw_inputs(old) or config.method.keeps_inputs):
        return (
            f"{config.recipe} stores no inputs to refit from. It trains no weights, so forget has "
            "taken stored samples out exactly"
        )
    return (
        "a prompt's images are not stored, so it cannot be taught again"
        if old.inputs.fields
        else None
    )


def _changed(
    config: LearnerConfig, budget: BudgetLike, settings: Mapping[str, Any] | None
) -> LearnerConfig:
    changed = config.settings.updated({} if settings is None else settings)
    config = replace(config, settings=changed, may_quantise=True)
    return config if budget is None else replace(config, budget=as_budget(budget))


def _as_arrival(engine: Engine, store: Store, slot: int) -> Encoded:
    (fields,) = store.samples(np.array([slot]))
    inputs = {INPUTS: engine.inputs.as_read(fields.get(COLUMNS, fields[INPUTS]))}
    target = engine.target.taught_again(fields, store.labels[slot], engine.labels)
    key, weight = engine.memory.key_of(store, slot), _weight(store, slot)
    return target._replace(fields=target.fields | inputs, key=key, weight=weight)


def _weight(store: Store, slot: int) -> float:
    return store.weights(np.array(slot)).item()
