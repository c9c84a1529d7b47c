"""How well the kernel head would do on an encoder's points, for samples that are held out."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from streamcl.core.devices import download, upload
from streamcl.core.linalg import divided, with_length
from streamcl.memory.store import Store
from streamcl.networks.heads import ZeroedHead
from streamcl.recipes.kernel.local import LocalFit
from streamcl.samples.kind import INPUTS
from streamcl.samples.target_kind import TargetKind

#: Each encoder's outputs get the best of these factors and shifts, so that none wins by sharpness.
_FACTORS, _SHIFTS = [2 ** (n / 3) for n in range(-12, 6)], [n / 2 for n in range(-4, 9)]
#: That of the map from one encoder's points to the next one's.
_RIDGE = 0.5


@torch.no_grad()
def held_out_errors(
    store: Store, points: Tensor, known: np.ndarray, asked: np.ndarray, live: LocalFit, classes: int
) -> np.ndarray:
    """For each of the slots `asked`, by a head fitted to the others that are `known`.

    Its two columns are the loss and the error, and NaN where no other sample has the target.
    """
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
    fit.trend.add(points, target.indicators(groups, part.fields, len(live.naming)))
    head.weight.data, head.bias.data = (rows.float() for rows in fit.trend.solve())
    outputs, fairness = fit.held_out(head, rows := known.searchsorted(asked))
    is_fair = download(fairness)
    errors = np.full((len(asked), 2), np.nan, np.float32)
    if is_fair.any():
        fair, chosen = (
            upload(some, store.device) for some in (np.flatnonzero(is_fair), rows[is_fair])
        )
        fields = {name: part.fields[name].index_select(0, chosen) for name in target.fields}
        errors[is_fair] = _errors(target, outputs.index_select(0, fair), groups[chosen], fields)
    return errors


def scoring_flops(live: LocalFit, known: int, asked: int) -> int:
    trend = live.trend
    return known * trend.add_flops() + trend.solve_flops() + live.held_out_flops(asked)


def carried_over(old: Tensor, new: Tensor, is_new: Tensor, *others: Tensor) -> list[Tensor]:
    """The `new` points where there are any, and else the `old` ones, moved as those have moved.

    The move is a linear one, by ridge regression. `others` are moved too.
    """
    rows = is_new.nonzero()[:, 0]
    before, moves = old.index_select(0, rows), (new - old).index_select(0, rows)
    centre, shift = before.mean(0), moves.mean(0)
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
