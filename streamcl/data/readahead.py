"""Decoding a stream's next images in another thread, while the learner works."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from streamcl.core.errors import DataError
from streamcl.data.dataset import Dataset, Sample, sample_nbytes

BLOCK_SAMPLES = 64
BLOCK_NBYTES = 32 * 2**20


class ReadAhead:
    """Holds the block being read and the next. Reading out of order is right, but slow."""

    def __init__(self, samples: Dataset) -> None:
        self.samples = samples
        self._thread = ThreadPoolExecutor(1, "streamcl-decoder")
        self._ready: deque[Sample] = deque()
        self._coming: Future[list[Sample]] | None = None
        self._next_index = 0

    def sample(self, index: int) -> Sample:
        self.peek(index)
        self._next_index += 1
        return self._ready.popleft()

    def peek(self, index: int) -> None:
        """Have it decoded, or raise."""
        if index != self._next_index:
            self._ready.clear()
            self._coming, self._next_index = None, index
        if not self._ready:
            coming, self._coming = self._coming, None
            self._ready.extend(coming.result() if coming else [])
            if not self._ready:  # So an unreadable image raises when its turn comes, not before.
                self._ready.append(self.samples.sample(index))
            self._coming = self._thread.submit(self._block, index + len(self._ready))

    def _block(self, start: int) -> list[Sample]:
        images, nbytes = [], 0
        with suppress(DataError):
            for index in range(start, min(start + BLOCK_SAMPLES, len(self.samples))):
                images.append(self.samples.sample(index))
                if (nbytes := nbytes + sample_nbytes(images[-1])) >= BLOCK_NBYTES:
                    break
        return images
