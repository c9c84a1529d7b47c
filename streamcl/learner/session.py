"""The one way in to a learner. What `check` accepts, `commit` cannot refuse."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.host import own_modes
from streamcl.core.prompt import Prompt
from streamcl.core.state import State
from streamcl.engine.loop import NOTHING_PROMISED
from streamcl.engine.predict import Prediction
from streamcl.engine.space import Promise
from streamcl.learner.built import Built
from streamcl.recipes.registry import RECIPES
from streamcl.samples.kind import INPUTS, Encoded
from streamcl.samples.labels import Label

#: In place of an input or a target that is still to come.
ABSENT = object()


class Checked(NamedTuple):
    built: Built
    samples: list[Encoded]
    promise: Promise


class Session:
    """The public learner, a run, the runner and the server each hold one."""

    def __init__(self, built: Built) -> None:
        self.built = built
        #: Gives another learner for the first input, in place of the one that it was made with.
        self.choose: Callable[[Any], Built] | None = None
        #: Set where samples are accepted some time before they are committed.
        self.promised: Promise | None = None

    def check(self, xs: Iterable[Any], ys: Iterable[Any], tasks: Iterable[Any]) -> Checked:
        """All or none. It changes nothing."""
        checked = self._draft(xs, ys, tasks, NOTHING_PROMISED)
        if checked.built.engine and checked.promise is not NOTHING_PROMISED:
            checked.built.engine.check_room(checked.promise)
        return checked

    def settle(self, checked: Checked) -> None:
        """Take the network that was built for these, and learn nothing."""
        self.built = checked.built

    def commit(self, checked: Checked, earns: bool = True) -> None:
        self.settle(checked)
        engine = self.built.engine
        with own_modes():
            for sample in checked.samples:
                assert engine
                engine.learn(sample, self.promised or checked.promise, earns)

    @contextmanager
    def promising(
        self, xs: Iterable[Any], ys: Iterable[Any], tasks: Iterable[Any], turn: Any
    ) -> Iterator[None]:
        """Check samples that will wait in a queue, and keep their room unless the block raises.

        Another thread commits meanwhile, holding the lock `turn`. Few samples need to wait for it.
        """
        before = self.built, self.promised
        built, _, promise = self._draft(xs, ys, tasks, self.promised or Promise(queued=True))
        if built.engine and (built is not self.built or promise is not self.promised):
            with turn:
                built.engine.check_room(promise)
                self.built, self.promised = built, promise
        try:
            yield
        except BaseException:
            with turn:
                self.built, self.promised = before
            raise

    def prediction(self, task: Label | None = None) -> Prediction | None:
        """None until a classifier has a class."""
        if not (
            (engine := self.built.engine) and (engine.space.labels or self.built.target.writes)
        ):
            return None
        with own_modes():
            return engine.schedule.prediction(task)

    def probabilities(self, xs: Iterable[Any], task: Label | None) -> Iterator[np.ndarray]:
        """Samples × classes, a batch at a time."""
        if self.built.target.writes:
            raise InvalidTypeError("a learner that writes has no probabilities; use predict_one")
        inputs = map(self.read, xs)
        if not (current := self.prediction(task)):
            return (np.empty((1, 0)) for _ in inputs)
        return map(current.answer, current.batches(inputs))

    def written(self, xs: Iterable[Any]) -> list[str]:
        current = self.prediction()
        assert current
        return [
            text for batch in current.batches(map(self.read, xs)) for text in current.written(batch)
        ]

    def read(self, x: object) -> np.ndarray:
        return self.built.read(x)[1]

    @own_modes()
    def finding(self, key: str) -> Any:
        """What the method tells about itself under this key, or None."""
        find = RECIPES[self.built.blueprint.recipe].findings.get(key)
        return find and find(self.built.engine)

    def snapshot(self) -> State:
        """What a checkpoint holds. It shares tensors with the live learner."""
        built = self.built
        saved: State = {"blueprint": built.blueprint.as_data()}
        if description := built.backbone.description:
            saved["description"] = description
        if not (engine := built.engine):
            return saved | {"backbone": dict(built.backbone.module.state_dict())}
        return saved | {"input_size": engine.inputs.shape[:2], "state": engine.state_dict()}

    def _draft(
        self, xs: Iterable[Any], ys: Iterable[Any], tasks: Iterable[Any], behind: Promise
    ) -> Checked:
        """Every refusal but that for room."""
        built, inputs, firsts = self.built, [], dict[str, Any]()
        for x in xs:
            if self.choose and not (built.engine or firsts or x is ABSENT):
                built = self.choose(x)
            kind, values, cut = (None, None, False) if x is ABSENT else built.read(x)
            text = x if isinstance(x, str | Prompt) else ""
            inputs.append(({} if values is None else {INPUTS: values}, cut, text))
            if kind:
                firsts.setdefault(kind.name, (kind, values))
        samples, count = [], 0
        for count, (y, task) in enumerate(zip(ys, tasks, strict=False), start=1):
            if count <= len(inputs):
                own, cut, text = inputs[count - 1]
                read = Encoded({}, None) if y is ABSENT else built.target.read(y, task, text)
                samples.append(Encoded(own | read.fields, read.group, task, cut or read.cut))
        if count != len(inputs):
            raise InvalidValueError(f"got {len(inputs)} {built.kinds[0].noun}s but {count} labels")
        if len(firsts) > 1:
            raise InvalidTypeError(
                "a learner takes images or features, and these samples hold both"
            )
        if firsts and not built.engine:
            built = built.settled(*firsts.popitem()[1])
        promise = built.engine.promise(samples, behind) if built.engine else behind
        return Checked(built, samples, promise)
