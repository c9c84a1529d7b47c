"""Giving the network more inputs or more bins, where the first sample had too few columns."""

from dataclasses import replace
from operator import le
from typing import Any

import torch
from torch import Tensor

from streamcl.core.state import State
from streamcl.engine.byte_budget import Reservation
from streamcl.engine.loop import Engine
from streamcl.learner.build import build
from streamcl.learner.checkpoint import as_loaded
from streamcl.learner.state import LearnerState
from streamcl.recipes.planning import affords_mlp, choose_bins, mlp_width
from streamcl.samples.kind import INPUTS, Encoded

#: The pool of bins is replaced by one that is at least this many times as large.
GROWTH = 1.5
_READERS = "window", "mixture"
#: Tables that take their sizes from what they load.
_SELF_SIZED = "vocabulary", "long_keys", "weighing", "evidence", "wanted", *_READERS


def after(
    state: LearnerState, sample: Encoded, has_new_columns: bool, reserved: Reservation
) -> LearnerState:
    """The learner to go on with, now that it has learned this sample."""
    config, old, values = state.config, state.engine, sample.fields[INPUTS]
    assert old
    if not (hidden := mlp_width(config.backbone)):
        return state
    width, bins = old.inputs.shape.height, config.bins
    wanted = 0 if config.max_features else old.inputs.outgrown_by(values)
    if wanted and affords_mlp(config.budget, hidden, wanted, bins):
        width, has_new_columns = wanted, True
    if has_new_columns and (more := config.bins_for(type(old.inputs), values)) > GROWTH * bins:
        more = choose_bins(config.budget, hidden, width, more)
        bins = more if more > GROWTH * bins else bins
    if (width, bins) == (old.inputs.shape.height, config.bins):
        return state
    config, size = replace(config, bins=bins), (width, 1)
    backbone = config.make_backbone(config.backbone, size)
    engine = build(replace(config, horizon=None), backbone, size, state.device())
    if not _take_over(engine, old, reserved):
        return state
    return replace(state, config=config, backbone=backbone).running(engine)


def _take_over(new: Engine, old: Engine, reserved: Reservation) -> bool:
    """New inputs have never had a value, so its answers stay. False if it lacks the bytes."""
    byte_budget, more = new.byte_budget, new.inputs.shape.height - old.inputs.shape.height
    footprint = old.byte_budget.footprint(reserved)
    slot_shape = footprint.slot_shape._replace(height=footprint.slot_shape.height + more)
    needed = byte_budget.min_nbytes(replace(footprint, slot_shape=slot_shape))
    held = old.byte_budget.min_nbytes(footprint)
    saved = as_loaded(old.state_dict())
    if old.ledger.budget.memory == "auto":
        added = {item: max(0, nbytes - held.get(item, 0)) for item, nbytes in needed.items()}
        saved["ledger"]["byte_cap"] += new.ledger.counted(added)
    elif not new.ledger.fits(
        held | {item: max(n, held.get(item, 0)) for item, n in needed.items()}
    ):
        return False
    byte_budget.grow(len(old.network.head.weight))
    tables, width = saved["tables"], old.inputs.shape.height
    whole = {name: _widened(tables.pop(name), width, more) for name in old.memory.tables()}
    whole |= {name: tables.pop(name) for name in _SELF_SIZED if name in tables}
    if more:  # The quick readers start afresh, with a window that suits the new width.
        whole = {name: table for name, table in whole.items() if name not in _READERS}
    fresh = as_loaded(new.state_dict())
    whole["key_names"] = tables.pop("key_names") | {
        "max_nbytes": fresh["tables"]["key_names"]["max_nbytes"]
    }
    # With fewer spare bytes the monitor keeps fewer scores, and then starts afresh.
    saved["tables"] = {
        name: own for name, own in tables.items() if _fits(own, fresh["tables"][name])
    }
    saved = _laid_over(fresh, saved)
    saved["tables"] |= whole
    new.load_state_dict(saved)
    if mixture := old.schedule.mixture:
        new.set_horizon(int(mixture.lag) + 1, reserved)
    byte_budget.make_room(byte_budget.footprint())
    new.revision = old.revision + 1
    return True


def _fits(old: State, fresh: State) -> bool:
    tensors = ((own, fresh[name]) for name, own in old.items() if isinstance(own, Tensor))
    return all(all(map(le, own.shape, other.shape)) for own, other in tensors)


def _laid_over(fresh: Any, old: Any) -> Any:
    """Each old table takes the first places of the fresh one."""
    if isinstance(old, dict):
        return fresh | {name: _laid_over(fresh[name], own) for name, own in old.items()}
    if not isinstance(old, Tensor) or old.shape == fresh.shape:
        return old
    table = fresh.detach().clone()
    table[tuple(map(slice, old.shape))] = old.detach()
    return table


def _widened(store: State, width: int, more: int) -> State:
    """A slot's tokens come after its columns."""
    held, (height, *others) = store[INPUTS], store["shape"]
    if not store["capacity"] or height < width:
        return store
    gap = held.new_full((len(held), more, *others), torch.nan)
    inputs = torch.cat([held[:, :width], gap, held[:, width:]], 1)
    return store | {
        INPUTS: inputs,
        "shape": [height + more, *others],
        "capacity": max(1, len(held)),
    }
