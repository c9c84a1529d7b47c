"""A new learner that has been taught nothing but what an old one stores."""

import numpy as np
from torch import nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.host import default_torch_modes
from streamcl.engine.loop import NOTHING_RESERVED, Engine
from streamcl.learner.build import build
from streamcl.learner.state import LearnerState
from streamcl.samples.kind import INPUTS, Encoded


@default_torch_modes()
def refitted(state: LearnerState, module: nn.Module | None) -> LearnerState:
    config, old = state.config, state.engine
    if not (old and old.memory.admission and old.memory.correctable):
        raise InvalidValueError(f"this {config.recipe} learner has no memory to refit from")
    if not old.memory.replays:
        raise InvalidValueError(
            f"{config.recipe} trains no weights, and forget has taken stored samples out exactly"
        )
    if old.inputs.fields:
        raise InvalidValueError("a prompt's images are not stored, so it cannot be taught again")
    if (source := config.backbone or module) is None:
        raise InvalidValueError("pass your own module, as it was at first, as backbone=")
    if module is not None and module != source:
        raise InvalidValueError(f"a refit keeps the backbone {source!r}; leave out backbone=")
    size = old.inputs.shape[:2]
    backbone = config.make_backbone(source, size)
    engine = build(config, backbone, size, state.device())
    for slot in engine.rng.permutation(old.memory.store.size):
        engine.learn(_as_arrival(old, slot), NOTHING_RESERVED)
    return LearnerState(config, backbone, state.named_device).running(engine)


def _as_arrival(engine: Engine, slot: np.integer) -> Encoded:
    store = engine.memory.store
    (fields,) = store.samples(np.array([slot]))
    key = engine.memory.key_of(store, int(slot))
    inputs = {INPUTS: engine.inputs.as_read(fields[INPUTS])}
    target = engine.target.taught_again(fields, store.labels[slot], engine.labels)
    return target._replace(fields=target.fields | inputs, key=key)
