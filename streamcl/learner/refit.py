"""A new learner that has been taught nothing but what an old one stores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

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
from streamcl.learner.session import Row, Session
from streamcl.learner.state import LearnerState, refuse_unused
from streamcl.learner.stored import described, holds_raw_inputs, input_at, lack_of_inputs
from streamcl.memory.store import Store
from streamcl.recipes.kernel.points import COLUMNS
from streamcl.samples.kind import INPUTS, Encoded


@default_torch_modes()
def refitted(
    state: LearnerState,
    source: str | nn.Module | None,
    budget: BudgetLike,
    settings: Mapping[str, Any] | None,
) -> Session:
    old = _with_a_memory(state)
    if (source := state.config.backbone if source is None else source) is None:
        raise InvalidValueError("pass your own module, as it was at first, as backbone=")
    name = source if isinstance(source, str) else None
    is_other = name != state.config.backbone
    config = on_another_backbone(state.config, source) if is_other else state.config
    config = _changed(config, budget, settings)
    size = old.inputs.shape[:2]
    side = config.image_size
    backbone = config.make_backbone(source, ((side, side) if side else None) if is_other else size)
    session = Session(
        LearnerState(config, backbone, state.named_device, given=(*(settings or ()),))
    )
    places = [(store, slot) for store, slots in old.memory.places() for slot in slots.tolist()]
    places = [places[n] for n in np.random.default_rng(config.seed).permutation(len(places))]
    if lack := lack_of_inputs(state):
        if is_other and (backbone.description or state.backbone.description):
            raise InvalidValueError(f"this learner cannot take another backbone, since {lack}")
    elif is_other or config.method.keeps_inputs:
        for place in places:
            if (x := input_at(state, *place)) is not None:
                y, key = described(old, *place)
                session.commit(session.check([Row(x, y, None, key, _weight(*place))]))
        return session
    refuse_unused(config, session.state.given, (type(old.inputs),), backbone)
    config, backbone = resolve(config, backbone, size, device := state.device())
    engine = build(config, backbone, size, device)
    for place in places:
        engine.learn(_as_arrival(old, *place), NOTHING_RESERVED)
    return Session(LearnerState(config, backbone, state.named_device).running(engine))


def _with_a_memory(state: LearnerState) -> Engine:
    config, old = state.config, state.engine
    if not (old and old.memory.admission and old.memory.correctable):
        raise InvalidValueError(f"this {config.recipe} learner has no memory to refit from")
    if not (holds_raw_inputs(old) or config.method.keeps_inputs):
        raise InvalidValueError(
            f"{config.recipe} stores no inputs to refit from. It trains no weights, so forget has "
            "taken stored samples out exactly"
        )
    if old.inputs.fields:
        raise InvalidValueError("a prompt's images are not stored, so it cannot be taught again")
    return old


def _changed(
    config: LearnerConfig, budget: BudgetLike, settings: Mapping[str, Any] | None
) -> LearnerConfig:
    config = replace(config, settings=config.settings.updated({} if settings is None else settings))
    return config if budget is None else replace(config, budget=as_budget(budget))


def _as_arrival(engine: Engine, store: Store, slot: int) -> Encoded:
    (fields,) = store.samples(np.array([slot]))
    inputs = {INPUTS: engine.inputs.as_read(fields.get(COLUMNS, fields[INPUTS]))}
    target = engine.target.taught_again(fields, store.labels[slot], engine.labels)
    key, weight = engine.memory.key_of(store, slot), _weight(store, slot)
    return target._replace(fields=target.fields | inputs, key=key, weight=weight)


def _weight(store: Store, slot: int) -> float:
    return store.weights(np.array(slot)).item()
