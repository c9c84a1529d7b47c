"""The compiled loops of the CPU give the very pixels that torch's operators give elsewhere."""

import numpy as np
import torch
from device import DEVICE, NAME
from hypothesis import given
from hypothesis import strategies as st

from streamcl.core.shape import Shape
from streamcl.engine.augment import shift
from streamcl.memory.transform import TransformCode

SHAPES = st.builds(Shape, st.integers(12, 70), st.integers(12, 70), st.sampled_from([1, 3]))


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


@given(SHAPES, st.sampled_from([0, 1 / 8, 1 / 2]), st.booleans(), st.integers(0, 99))
def test_a_shift_moves_the_same_pixels(shape, reach, flip, seed):
    images = noise(6, *shape)
    here, there = (
        shift(batch, np.random.default_rng(seed), reach, flip)
        for batch in (images, images.to(DEVICE))
    )
    assert torch.equal(here.images, there.images.cpu())
    assert np.array_equal(here.moves, there.moves)


@given(SHAPES, st.floats(0, 1))
def test_any_code_of_any_length_is_decoded_alike(shape, share):
    (code := TransformCode(shape)).fit(noise(2, *shape).numpy())
    code.width = max(16, int(share * code.width))
    held = noise(3, *code.held_shape(shape))
    apart = (code.decode(held, shape).int() - code.decode(held.to(DEVICE), shape).cpu()).abs()
    # A GPU's products sum in another order, which can round a rare value the other way.
    assert apart.max() <= (NAME == "cuda")
    assert apart.float().mean() < 0.002
