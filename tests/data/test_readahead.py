import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamcl.core.errors import DataError
from streamcl.data import readahead
from streamcl.data.readahead import ReadAhead


class Numbered:
    """Each image holds its own index."""

    def __init__(self, count, unreadable=(), nbytes=8):
        self.count, self.unreadable, self.nbytes = count, set(unreadable), nbytes
        self.readers = []

    def __len__(self):
        return self.count

    def sample(self, index):
        self.readers.append(threading.current_thread())
        if index in self.unreadable:
            raise DataError(f"row {index}")
        return np.full(self.nbytes // 8, index, np.int64)


def test_a_stream_is_decoded_once_in_order_and_off_the_learners_thread():
    samples = Numbered(200)
    reader = ReadAhead(samples)
    assert [reader.sample(index)[0] for index in range(200)] == list(range(200))
    assert len(samples.readers) == 200
    assert samples.readers.count(threading.current_thread()) == 1


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 149), st.integers(1, 80)), max_size=5))
def test_any_order_gives_the_right_images(stretches):
    reader = ReadAhead(Numbered(150))
    order = [i for start, length in stretches for i in range(start, min(start + length, 150))]
    assert [reader.sample(index)[0] for index in order] == order


@pytest.mark.parametrize("bad", [0, 1, 30, 65])
def test_an_unreadable_image_raises_at_its_turn_and_can_be_mended(bad):
    samples = Numbered(100, unreadable=[bad])
    reader = ReadAhead(samples)
    assert [reader.sample(index)[0] for index in range(bad)] == list(range(bad))
    with pytest.raises(DataError, match=f"row {bad}"):
        reader.sample(bad)
    samples.unreadable.clear()
    assert [reader.sample(index)[0] for index in range(bad, 100)] == list(range(bad, 100))


def test_large_images_shorten_the_blocks(monkeypatch):
    monkeypatch.setattr(readahead, "BLOCK_NBYTES", 240)
    samples = Numbered(100, nbytes=80)
    reader = ReadAhead(samples)
    for index in range(20):
        reader.sample(index)
        assert len(samples.readers) <= index + 2 * 3
