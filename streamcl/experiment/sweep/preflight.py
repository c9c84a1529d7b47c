"""Building each kind of run once, to refuse a bad study before any work, and to price it."""

from contextlib import suppress
from dataclasses import replace

from streamcl.core.errors import DataError, InvalidValueError, StreamclError
from streamcl.data.dataset import Dataset, Sample
from streamcl.data.splits import Splits
from streamcl.data.unreadable import MAX_IN_A_ROW
from streamcl.experiment.config import RunConfig
from streamcl.experiment.configured import learner_for
from streamcl.experiment.opening import for_tuning, open_data, stream_of
from streamcl.experiment.rival import Rival
from streamcl.learner.public import session_of
from streamcl.learner.session import Row


class Preflight:
    def __init__(self) -> None:
        self._data: dict[str, Splits] = {}
        self._rates: dict[str, int] = {}

    def flops(self, config: RunConfig) -> int:
        """What the run may spend. For a budget in updates it is at the first update's price."""
        data = [
            config.data,
            config.holdout,
            config.label_column,
            config.columns,
            config.text_fields,
            config.time_column,
            config.target,
            bool(config.horizon),
        ]
        try:
            if (key := repr(data)) not in self._data:
                self._data[key] = open_data(config)
            samples = stream_of(for_tuning(self._data[key], config), config).samples
            if (
                key := repr(replace(config, seed=0, stream="", validation=None))
            ) not in self._rates:
                self._rates[key] = _rate(config, samples)
        except StreamclError as error:
            raise InvalidValueError(f"{config.name or config.method}: {error}") from error
        return self._rates[key] * len(samples)


def _rate(config: RunConfig, samples: Dataset) -> int:
    if config.is_rival:
        return Rival(config, samples.source.kind).usage.flops
    session = session_of(learner_for(config, samples.source.kind, "cpu"))
    engine = session.check([Row(_first_readable(samples), samples.target(0))]).state.engine
    assert engine
    return int(engine.rate)


def _first_readable(samples: Dataset) -> Sample:
    for index in range(1, min(len(samples), MAX_IN_A_ROW)):
        with suppress(DataError):
            return samples.sample(index - 1)
    return samples.sample(0)
