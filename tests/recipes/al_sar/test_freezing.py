import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from streamcl.recipes.al_sar.freezing import AdaptiveFreezer, batch_freezing_criterion


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


FLOPS = doubles([30, 20, 10])


def test_the_criterion_by_hand():
    # Information per FLOP is 7/30, 6/20 and 0, so the best is 0.3.
    assert batch_freezing_criterion(doubles([1, 6]), FLOPS, 2).tolist() == pytest.approx([0, 1, -8])


@given(st.lists(st.tuples(st.floats(0, 9), st.integers(1, 99)), min_size=1), st.floats(0, 9))
def test_the_criterion_against_the_papers_sums(blocks, informativeness):
    fisher, backward = map(list, zip(*blocks, strict=True))
    depths, forward = range(len(blocks) + 1), 50
    best = max(sum(fisher[n:]) / (forward + sum(backward[n:])) for n in depths)
    expected = [best * sum(backward[:n]) - informativeness * sum(fisher[:n]) for n in depths]
    flops = [forward + sum(backward[n:]) for n in depths]
    found = batch_freezing_criterion(doubles(fisher), doubles(flops), informativeness).tolist()
    assert found == pytest.approx(expected, abs=1e-9)


def depths_for(signals, fisher):
    freezer, depths = AdaptiveFreezer(2), []
    for signal in signals:
        depths.append(int(freezer.depth(torch.tensor(signal).float(), FLOPS)))
        freezer.observe(depths[-1], doubles(fisher[depths[-1] :]))
    return depths


def test_it_freezes_from_the_second_update_and_refreshes_on_every_fourth():
    assert depths_for([5.0] * 9, [1, 6]) == [0, 1, 1, 1, 0, 1, 1, 1, 0]


def test_dull_batches_freeze_more_and_surprising_ones_less():
    assert depths_for([1.0] * 41 + [0.01, 1, 50], [1, 6])[-3:] == [2, 1, 0]


def test_no_signal_freezes_nothing():
    assert depths_for([0.0] * 4, [0, 0]) == [0] * 4
