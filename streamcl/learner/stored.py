"""The samples that a learner holds, as a user could have given them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from streamcl.core.devices import download
from streamcl.core.errors import InvalidValueError
from streamcl.engine.loop import Engine
from streamcl.learner.state import LearnerState
from streamcl.memory.store import ARRIVED, SOURCE, Store
from streamcl.recipes.kernel.points import COLUMNS
from streamcl.samples.keys import Key, unpacked_key
from streamcl.samples.kind import INPUTS, KeptKind

#: An input, its target and its key.
Sample = tuple[Any, Any, Key | None]


def samples(state: LearnerState) -> Iterator[Sample]:
    """As they are now, whatever the learner does while they are gone through."""
    require_inputs(state)
    if not (engine := state.engine):
        return iter(())
    places = [(store, slot) for store, slots in engine.memory.places() for slot in slots.tolist()]
    if ARRIVED in engine.memory.store.columns:
        places.sort(key=lambda place: place[0].columns[ARRIVED][place[1]])
    found = [(_later(engine, *place), *described(engine, *place)) for place in places]
    return ((x(), y, key) for x, y, key in found if x)


def require_inputs(state: LearnerState) -> None:
    if lack := lack_of_inputs(state):
        raise InvalidValueError(f"this {state.config.recipe} learner stores no inputs: {lack}")


def lack_of_inputs(state: LearnerState) -> str | None:
    if not (engine := state.engine) or state.config.method.keeps_inputs:
        return None
    if not (holds_raw_inputs(engine) and engine.memory.correctable):
        return "it keeps what it has made of them. The default keeps texts and images"
    return engine.inputs.lost


def holds_raw_inputs(engine: Engine) -> bool:
    """A kernel head keeps a table's columns as they came."""
    has_columns = COLUMNS in engine.memory.store.codecs and not engine.inputs.frozen_values
    return engine.memory.replays or has_columns


def input_at(state: LearnerState, store: Store, slot: int) -> Any:
    """None where it was not kept."""
    assert state.engine
    x = None if lack_of_inputs(state) else _later(state.engine, store, slot)
    return x and x()


def numbers_at(state: LearnerState, store: Store, slot: int) -> dict[str, float] | None:
    assert state.engine
    inputs = state.engine.inputs
    if not (inputs.key_names and lack_of_inputs(state)) or not (
        store is state.engine.memory.recent
        or COLUMNS in store.codecs
        or state.engine.memory.replays
    ):
        return None
    held = store.fields.get(COLUMNS, store.fields[INPUTS])[slot][None]
    return inputs.named_numbers(
        download(held.flatten(1) if COLUMNS in store.codecs else inputs.columns_of(held))[0]
    )


def read_again(state: LearnerState, slot: int) -> np.ndarray | None:
    """A stored sample with fields as `read` gives it, as far as they were kept."""
    assert state.engine
    store, inputs = state.engine.memory.store, state.engine.inputs
    if SOURCE in store.columns:
        x = input_at(state, store, slot)
        return None if x is None else state.inputs.read(x)[1]
    if not (state.engine.memory.replays or COLUMNS in store.codecs):
        return None
    held = store.fields.get(COLUMNS, store.fields[INPUTS])
    return inputs.from_columns(download(held[slot]))


def described(engine: Engine, store: Store, slot: int) -> tuple[Any, Key | None]:
    """Its target and its key."""
    own = engine.target.values({name: held[slot] for name, held in store.fields.items()})
    values = None if own is None else download(own)
    target = engine.target.recalled(store.labels[slot], values, engine.labels)
    return target, unpacked_key(engine.memory.key_of(store, slot))


def _later(engine: Engine, store: Store, slot: int) -> Callable[[], Any] | None:
    """Unpacked all at once, photographs would take ten times the memory's bytes."""
    if SOURCE not in store.columns:
        (fields,) = store.samples(np.array([slot]))
        return partial(engine.inputs.as_read, fields.get(COLUMNS, fields[INPUTS]))
    assert isinstance(engine.inputs, KeptKind)
    packed = store.columns[SOURCE][slot]
    return partial(engine.inputs.unpacked, packed) if packed else None
