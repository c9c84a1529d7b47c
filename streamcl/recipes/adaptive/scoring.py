"""How well the kernel head would do on an encoder's points, for samples that are held out."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from streamcl.core.devices import download, upload
from streamcl.core.linalg import divided, with_length
from streamcl.memory.store import QUARANTINED, Store
from streamcl.networks.heads import ZeroedHead
from streamcl.recipes.kernel.local import LocalFit
from streamcl.samples.kind import INPUTS
from streamcl.samples.target_kind import TargetKind

#: The head is fitted without each of so many parts of those samples in turn.
FOLDS = 4
#: Each encoder's outputs get the best of these factors and shifts, so that none wins by sharpness.
_FACTORS, _SHIFTS = [2 ** (n / 3) for n in range(-12, 6)], [n / 2 for n in range(-4, 9)]
#: That of the map from one encoder's points to the next one's.
_RIDGE = 0.5


@torch.no_grad()
def held_out_errors(
    store: Store, points: Tensor, known: np.ndarray, asked: np.ndarray, live: LocalFit, classes: int
) -> np.ndarray:
    """A loss and an error for each of the slots `asked`, by a head fitted to others `known`."""
    target, places, part = live.target, upload(known, store.device), copy.copy(store)
    part.fields = {name: store.fields[name].index_select(0, places) for name in target.fields}
    part.fields[INPUTS] = with_length(points := points.index_select(0, places))
    part.columns, part.size = {"label": store.labels[known]}, len(known)
    fit, head = LocalFit(live.trend.width, target, False), ZeroedHead(live.trend.width)
    for table in (fit, fit.trend):
        table.grow(len(live.naming))
        table.move_to(store.device)
    fit.store, head.classes = part, classes
    groups = upload(part.labels.astype(np.int64), store.device)
    fit.trend.add(points, wanted := target.indicators(groups, part.fields, len(live.naming)))
    rows, outputs = known.searchsorted(asked), points.new_empty(len(asked), classes)
    for fold in range(min(FOLDS, len(rows))):
        part.columns[QUARANTINED] = np.isin(np.arange(part.size), rows[fold::FOLDS])
        chosen = upload(rows[fold::FOLDS].copy(), store.device)
        left_out = points.index_select(0, chosen), wanted.index_select(0, chosen)
        fit.trend.add(*left_out, -1)
        head.weight, head.bias = (nn.Parameter(one.float()) for one in fit.trend.solve())
        outputs[fold::FOLDS].copy_(fit.logits(head, left_out[0]))
        fit.trend.add(*left_out)
    chosen = upload(rows, store.device)
    fields = {name: part.fields[name].index_select(0, chosen) for name in target.fields}
    return _errors(target, outputs.nan_to_num(0, 0, 0), groups.index_select(0, chosen), fields)


def scoring_flops(live: LocalFit, known: int, asked: int) -> int:
    trend = live.trend
    answers = asked * (live.logits_flops() + 2 * trend.sums.numel())
    return (known + 2 * asked) * trend.add_flops() + FOLDS * trend.solve_flops() + answers


def carried_over(old: Tensor, new: Tensor, is_new: Tensor, *others: Tensor) -> list[Tensor]:
    """The `new` points where there are any, and else the `old` ones, moved as those have moved.

    The move is a linear one, by ridge regression. `others` are moved too.
    """
    rows = is_new.nonzero()[:, 0]
    before, moves = old.index_select(0, rows), (new - old).index_select(0, rows)
    centre, shift = before.mean(0).nan_to_num(), moves.mean(0).nan_to_num()
    before = before - centre
    pull = divided(moves.T @ before, before.T @ before, _RIDGE)
    moved = [
        normalize(torch.addmm(some + shift, some - centre, pull.T)) * some.norm(dim=1, keepdim=True)
        for some in (old, *others)
    ]
    return [new.where(is_new[:, None], moved[0]), *moved[1:]]


def carrying_flops(width: int, new: int, moved: int) -> int:
    return width**2 * (4 * new + 2 * moved + 3 * width)


def _errors(
    target: TargetKind, outputs: Tensor, groups: Tensor, fields: dict[str, Tensor]
) -> np.ndarray:
    """The error is whether the likeliest label is wrong, or how far a number is."""
    centre, factor, shift = outputs.mean(), 1.0, 0.0

    def losses(factor: float, shift: float) -> Tensor:
        return target.loss(factor * (outputs - centre) + centre + shift, groups, fields, "none")

    def least(found: list[Tensor]) -> int:
        return int(download(torch.stack(found).sum(1).argmin()))

    for _ in range(2):
        factor = _FACTORS[least([losses(one, shift) for one in _FACTORS])]
        shift = _SHIFTS[least([losses(factor, one) for one in _SHIFTS])]
    wanted = target.indicators(groups, fields, outputs.shape[1])
    if target.has_labels():
        errors = 1 - wanted.gather(1, outputs.argmax(1, keepdim=True))
    else:
        errors = (wanted - outputs).abs()
    return download(torch.cat([losses(factor, shift)[:, None], errors], 1))
