"""Images that cannot be decoded are left out and counted, unless the whole source has gone."""

from dataclasses import dataclass, field

import numpy as np

from streamcl.core.errors import DataError, SourceError
from streamcl.data.dataset import Dataset

MAX_IN_A_ROW = 100
MAX_CAUSES = 100


@dataclass
class Unreadable:
    train: int = 0
    #: The places of those in the test data.
    test: list[int] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)

    def note(self, errors: list[DataError]) -> None:
        self.causes += map(str, errors[: MAX_CAUSES - len(self.causes)])

    def search(self, test: Dataset) -> None:
        """Before the run, so that every evaluation is on the same samples."""
        for index in range(len(test) if test.source.kind in ("images", "prompts") else 0):
            try:
                test.sample(index)
            except DataError as error:
                self.test.append(index)
                self.note([error])
            except SourceError as error:
                raise DataError(str(error)) from error
        if 2 * len(self.test) > len(test):
            raise DataError(f"most test images are unreadable, and the first: {self.causes[0]}")

    def readable(self, test: Dataset) -> Dataset:
        return test.take(np.delete(np.arange(len(test)), self.test))

    def summary(self) -> dict[str, object]:
        return {"train": self.train, "test": len(self.test), "causes": self.causes}
