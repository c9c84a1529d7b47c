"""One learner on one stream: fed, evaluated, and able to stop and go on between any two chunks."""

import heapq
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from streamcl.core.devices import CPU, asked_for, download
from streamcl.core.errors import BudgetError, DataError
from streamcl.core.state import State
from streamcl.data.dataset import Sample, sample_nbytes
from streamcl.data.readahead import ReadAhead
from streamcl.data.splits import Splits
from streamcl.data.unreadable import MAX_IN_A_ROW, Unreadable
from streamcl.experiment.config import RunConfig
from streamcl.experiment.configured import learner_for
from streamcl.experiment.evaluation.anytime import AnytimeEvaluator
from streamcl.experiment.evaluation.examiner import Entrant
from streamcl.experiment.evaluation.generation import GenerationEvaluator
from streamcl.experiment.evaluation.label_lists import LabelListEvaluator
from streamcl.experiment.evaluation.on_stream import StreamEvaluator
from streamcl.experiment.evaluation.prequential import Prequential
from streamcl.experiment.opening import for_tuning, open_data, stream_of
from streamcl.experiment.rival import Rival
from streamcl.learner.checkpoint import write_checkpoint
from streamcl.learner.public import Learner, session_of
from streamcl.learner.session import Answer, Row, Session
from streamcl.learner.state import restore
from streamcl.learner.tables import learn_table
from streamcl.recipes.settings import AUTO
from streamcl.samples.registry import TARGET_KINDS

DEFAULT_EVALUATIONS = 20
EVALUATORS = {"class": AnytimeEvaluator, "labels": LabelListEvaluator, "text": GenerationEvaluator}
_CHUNK_SAMPLES = 64
_CHUNK_NBYTES = 64 * 2**20
_TABLE_CELLS = 2**17


class Run:
    def __init__(
        self,
        config: RunConfig,
        device: str,
        saved: State | None = None,
        splits: Splits | None = None,
    ) -> None:
        """`saved` is the content of a checkpoint that `save` wrote. `splits` replace its data."""
        self.config = config
        asked_for(device)  # A wrong name is refused before the data is read.
        path = ", ".join(map(str, config.paths)) or "the data"
        self.folds = bool(saved and saved["run"]["folds"])
        self.splits = for_tuning(splits or open_data(config, self.folds), config)
        self.stream = stream_of(self.splits, config)
        self.kind = self.splits.train.source.kind
        self.target, self.horizon = TARGET_KINDS[config.target], config.horizon or 1
        self.learner = self._entrant(saved, device)
        #: None for a rival.
        self.session = session_of(self.learner) if isinstance(self.learner, Learner) else None
        if self.session and self.kind not in (kind.name for kind in self.session.state.kinds):
            raise DataError(f"{path} holds {self.kind}, which {self.learner.plan} does not take")
        self.inputs = ReadAhead(self.stream.samples)
        self.length = len(self.stream.samples)
        self.eval_every = config.eval_every or math.ceil(self.length / DEFAULT_EVALUATIONS)

        progress = saved["run"] if saved else {}
        if saved and progress["data"] != self._data_fingerprint():
            raise DataError(f"the data in {path} has changed since this run was saved")
        self.unreadable = Unreadable(**progress.get("unreadable", {}))
        if not saved:
            self.unreadable.search(self.splits.test)
            self._check_longest_answers()
        for index in range(progress.get("rival_samples", 0)):  # No code is stored, so it relearns.
            self.learner.learn_many(
                [self.inputs.sample(index)], [self.stream.samples.target(index)]
            )
        self.position = self.learner.usage.samples + self.unreadable.train
        #: The end of the last rows that were tried as a table.
        self._singly_until = 0
        self.test = self.unreadable.readable(self.splits.test)
        self.prequential = Prequential(**progress.get("prequential", {}))
        self.evaluator = self._evaluator(progress.get("evaluator"))
        self.seconds = progress.get("seconds", {"train": 0.0, "evaluation": 0.0})

    @property
    def device(self) -> torch.device:
        return self.session.state.device(self.kind == "features") if self.session else CPU

    @property
    def finished(self) -> bool:
        return self.evaluator.next_point() is None

    @property
    def evaluates_next(self) -> bool:
        return self.evaluator.next_point() == self.position

    def advance(self) -> None:
        """Do one evaluation or learn one chunk. Bad data raises before anything changes."""
        point = self.evaluator.next_point()
        if point == self.position:
            with self._timed("evaluation"):
                self.evaluator.evaluate(self.learner, point)
        elif point is not None and not (self._skip_unreadable(point) or self._learn_table(point)):
            self._learn_chunk(point)

    def save(self, path: Path) -> None:
        progress = {
            "config": asdict(self.config),
            "data": self._data_fingerprint(),
            "folds": self.folds,
            "finished": self.finished,
            "evaluator": self.evaluator.state_dict(),
            "prequential": asdict(self.prequential),
            "seconds": self.seconds,
            "unreadable": asdict(self.unreadable),
        }
        if self.session:
            write_checkpoint(path, {"learner": self.session.state.snapshot(), "run": progress})
        else:
            write_checkpoint(path, {"run": progress | {"rival_samples": self.position}})

    def _entrant(self, saved: State | None, device: str) -> Entrant:
        if self.config.is_rival:
            return Rival(self.config, self.kind)
        if saved:
            return Learner(Session(restore(saved["learner"], asked_for(device))))
        return learner_for(self.config, self.kind, device)

    def _evaluator(self, state: State | None) -> AnytimeEvaluator | StreamEvaluator:
        if not self.config.horizon:
            return EVALUATORS[self.config.target](self.test, self.stream, self.eval_every, state)
        return StreamEvaluator(
            self.prequential, self.target.metric, self.length, self.eval_every, state
        )

    def _skip_unreadable(self, limit: int) -> bool:
        """Pass over the images that cannot be read, if there are any next."""
        errors: list[DataError] = []
        for index in range(self.position, min(self.position + MAX_IN_A_ROW, self.length)):
            try:
                self.inputs.peek(index)
                break
            except DataError as error:
                errors.append(error)
        if len(errors) == min(MAX_IN_A_ROW, self.length):
            raise DataError(f"{len(errors)} images in a row are unreadable. The first: {errors[0]}")
        del errors[limit - self.position :]
        self.unreadable.train += len(errors)
        self.unreadable.note(errors)
        self.position += len(errors)
        del self.prequential.waiting[: len(errors)]
        return bool(errors)

    def _learn_table(self, limit: int) -> bool:
        """Many rows in the compiled loop, each answered just before it is learned."""
        session, start, asks = self.session, self.position, self.config.prequential
        if not (session and (path := session.answering_path) and self.horizon == 1):
            return False
        if start < self._singly_until or self.prequential.waiting:
            return False
        rows = range(start, min(limit, start + 1 + _TABLE_CELLS // path.columns.width))
        samples, answers, self._singly_until = self.stream.samples, list[Answer](), rows.stop
        inputs, labels = [*map(self.inputs.sample, rows)], [*map(samples.target, rows)]
        weights, keys = np.ones(len(rows)), [None] * len(rows)
        with self._timed("train"):
            if not learn_table(session, inputs, labels, weights, keys, answers if asks else None):
                return False
        for index, answer, label in zip(rows, answers, labels, strict=asks):
            self.prequential.note(*answer, label, self.target)
            self.prequential.reveal(samples, index, 1, self.target)
        self.position = rows.stop
        return True

    def _learn_chunk(self, limit: int) -> None:
        """A chunk ends at the first sample that changes the model: an update, or a new class.

        So predicting it in one batch gives what predicting before each sample would. `limit` is
        the next evaluation, and every task's end is one.
        """
        learner, samples, start = self.learner, self.stream.samples, self.position
        first = start == self.unreadable.train
        known, inputs, labels, nbytes = set(learner.classes), [], [], 0
        for index in range(
            start, min(limit, start + min(learner.samples_until_update, _CHUNK_SAMPLES))
        ):
            try:
                inputs.append(self.inputs.sample(index))
            except DataError:  # Never the first. The next call skips it.
                break
            labels.append(samples.target(index))
            nbytes += sample_nbytes(inputs[-1])
            is_new = not known.issuperset(
                self.session.state.target.classes(labels[-1:]) if self.session else ()
            )
            if is_new or nbytes > _CHUNK_NBYTES:
                break
        if first and self.session:  # Building the network is no part of its time to learn.
            self.session.settle(self.session.check([Row(inputs[0], labels[0])]))
        if self.config.prequential:
            self._ask(inputs)
        with self._timed("train"):
            task = self.stream.task_id(start)
            if isinstance(learner, Learner) and len(inputs) == 1:  # A table's row has a short way.
                learner.learn_one(inputs[0], labels[0], task=task)
            else:
                learner.learn_many(inputs, labels, task=task)
        self.position += len(inputs)
        for index in range(start, self.position) if self.config.prequential else ():
            self.prequential.reveal(samples, index, self.horizon, self.target)
        if first:  # The first image fixes the price of an update.
            self._refuse_if_no_update_fits()

    def _ask(self, chunk: list[Sample]) -> None:
        """About every sample that comes before the last of this chunk's labels does."""
        samples, start = self.stream.samples, self.position
        end = min(self.length, start + len(chunk) + self.horizon - 1)
        for first in range(start + len(self.prequential.waiting), end, _CHUNK_SAMPLES):
            asked = range(first, min(end, first + _CHUNK_SAMPLES))
            inputs = [chunk[n - start] if n - start < len(chunk) else self._ahead(n) for n in asked]
            with self._timed("evaluation"):
                self.prequential.ask(
                    self.learner, inputs, [*map(samples.target, asked)], self.target
                )

    def _ahead(self, index: int) -> Sample | None:
        with suppress(DataError):
            return self.stream.samples.sample(index)
        return None

    def _refuse_if_no_update_fits(self) -> None:
        learner, engine = self.learner, self.session and self.session.state.engine
        samples_needed = self.position + (engine.samples_until_work() if engine else 0)
        if not self.session or learner.usage.steps or samples_needed <= self.length:
            return
        roomy = 1.1 * samples_needed  # An update's price grows with the memory and the classes.
        if flops := learner.budget.flops_per_sample:
            minimum = f"--flops-per-sample {math.ceil(flops * roomy / self.length)}"
            backbone = self.session.state.config.backbone
            if (self.config.backbone or AUTO) == AUTO:  # More FLOPs would buy a larger network.
                minimum += f" --backbone {backbone}"
        else:
            minimum = f"--updates-per-sample 1/{max(1, int(self.length / 1.1))}"
        raise BudgetError(
            f"the compute budget pays for no update in {self.length} samples: the first would "
            f"come after {samples_needed}. Give at least {minimum}"
        )

    def _check_longest_answers(self) -> None:
        """Now, and not hours into the stream."""
        samples = self.stream.samples
        if self.session and self.kind == "prompts" and samples.answers is not None:
            for answer in heapq.nlargest(_CHUNK_SAMPLES, samples.answers, len):
                self.session.state.target.read(answer, None, "")

    def _data_fingerprint(self) -> list[object]:
        return [self.stream.digest(), len(self.splits.test), self.splits.test.names]

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self.device != CPU:  # Reading a value waits for all the work before it.
            download(torch.zeros((), device=self.device))
        self.seconds[activity] += time.perf_counter() - started
