"""Exchanging a picked text encoder for the one that the stream's languages call for."""

import logging
from contextlib import nullcontext
from dataclasses import replace

from streamcl.core.errors import BudgetError, StreamclError
from streamcl.core.host import ExactArithmetic
from streamcl.core.state import State
from streamcl.engine.loop import Engine
from streamcl.learner.adapting import planned
from streamcl.learner.build import build
from streamcl.learner.checkpoint import as_loaded
from streamcl.learner.choice import (
    MULTILINGUAL_MODEL,
    TEXT_MODEL,
    Model,
    pretrained,
    text_model_for,
)
from streamcl.learner.state import LearnerState
from streamcl.networks.languages import is_foreign
from streamcl.recipes.adaptive.keeping import KeepingSchedule
from streamcl.recipes.adaptive.memory import FROZEN_FLOPS
from streamcl.samples.kind import Encoded

#: The counts of texts are halved at this many, so that they follow the stream.
COUNTED_TEXTS = 2000
#: After a failure, it waits for this many samples, or for as many as there have been.
MIN_WAIT = 100
#: Another tokenizer may need this many times the tokens, with padding.
TOKEN_MARGIN = 1.5
#: The tables that belong to one backbone, and the items of their bytes.
_OWN_TABLES, _OWN_ITEMS = ("adapters", "answerer"), ("weights", "adapters")

log = logging.getLogger("streamcl")


def after(state: LearnerState, sample: Encoded) -> LearnerState:
    """The learner to go on with, now that it has learned this sample."""
    engine = state.engine
    assert engine
    schedule, ledger = _schedule(engine), engine.ledger
    counts, inputs = schedule.languages, schedule.inputs
    counts.texts += 1
    counts.foreign += is_foreign(inputs.prose(inputs.unpacked(sample.source), state.backbone))
    if counts.texts >= COUNTED_TEXTS:
        counts.texts //= 2
        counts.foreign //= 2
    model = text_model_for(state.config, int(counts.texts), int(counts.foreign))
    schedule.progress.is_saving[...] = 0
    if not model or ledger.samples < counts.retry_at:
        return state
    try:
        if not _can_pay(engine, model):
            schedule.progress.is_saving[...] = 1
            return state
        # The old learner stays as it is meanwhile, and so can answer.
        with engine.weights.lock.lent() if engine.weights.lock else nullcontext():
            return _switched(state, engine, model)
    except StreamclError as error:
        log.warning("streamcl goes on with %s: %s", state.config.backbone, error)
        counts.retry_at[...] = ledger.samples + max(MIN_WAIT, ledger.samples)
        return state


def _can_pay(engine: Engine, model: Model) -> bool:
    """For encoding the stored samples again. A budget in updates pays for that on top."""
    budget, store = engine.ledger.budget, engine.memory.store
    old = TEXT_MODEL if model is MULTILINGUAL_MODEL else MULTILINGUAL_MODEL
    flops = int(store.column(FROZEN_FLOPS).sum()) * model.layers / old.layers
    is_too_dear = budget.flops_per_sample and flops > budget.flops_per_sample * store.size
    if is_too_dear or not model.is_affordable(budget, 1):
        raise BudgetError(f"its texts call for {model.name}, and {budget} cannot pay for that")
    needed = int(TOKEN_MARGIN * flops) + _schedule(engine).refitting_flops()
    return not budget.flops_per_sample or engine.ledger.covers(needed)


def _switched(state: LearnerState, old: Engine, model: Model) -> LearnerState:
    config, backbone = pretrained(state.config, model, "texts")
    size, device = old.inputs.shape[:2], state.device()
    config = replace(config, adapting=config.adapting and planned(config, backbone, size))
    engine = build(config, backbone, size, device)
    engine.byte_budget.grow(len(old.network.head.weight))
    engine.load_state_dict(as_loaded(_transplanted(old, engine)))
    (schedule := _schedule(engine)).reread()
    ledger = engine.ledger
    if ledger.budget.flops_per_sample and not ledger.covers(schedule.encoding_flops()):
        raise BudgetError(f"it has not yet saved the FLOPs to switch to {model.name}")
    with ExactArithmetic(device):
        for bill in engine.on_top(schedule.encode_again()):
            ledger.pay(bill)
    engine.byte_budget.make_room(engine.byte_budget.footprint())
    engine.spend()
    engine.revision = old.revision + 1
    return replace(state, config=config, backbone=backbone).running(engine)


def _transplanted(old: Engine, new: Engine) -> State:
    """The old one's state, with the new one's encoder. It refuses one that would lose samples."""
    saved, fresh, byte_budget = old.state_dict(), new.state_dict(), old.byte_budget
    saved["network"] = {
        name: tensor if name.startswith("backbone.") else saved["network"][name]
        for name, tensor in fresh["network"].items()
    }
    saved["tables"] |= {
        name: table for name, table in fresh["tables"].items() if name in _OWN_TABLES
    }
    slots = max(byte_budget.min_slots, old.memory.store.size)
    held, own = byte_budget.nbytes_by_item(byte_budget.footprint(), slots), new.byte_budget.held()
    needed = held | {item: own.get(item, 0) for item in _OWN_ITEMS}
    if old.ledger.budget.memory == "auto":
        saved["ledger"]["byte_cap"] += sum(needed.values()) - sum(held.values())
    else:
        old.ledger.require(needed, "the encoder that its texts call for")
    return saved


def _schedule(engine: Engine) -> KeepingSchedule:
    assert isinstance(engine.schedule, KeepingSchedule)
    return engine.schedule
