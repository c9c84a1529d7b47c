"""The one way in to a learner. What `check` accepts, `commit` cannot refuse."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.host import own_modes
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
        """None before any learning."""
        if not ((engine := self.built.engine) and engine.space.labels):
            return None
        with own_modes():
            return engine.schedule.prediction(task)

    def probabilities(self, xs: Iterable[Any], task: Label | None) -> Iterator[np.ndarray]:
        """Samples × classes, a batch at a time."""
        inputs = map(self.read, xs)
        if not (current := self.prediction(task)):
            return (np.empty((1, 0)) for _ in inputs)
        return map(current.answer, current.batches(inputs))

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
            inputs.append(({} if values is None else {INPUTS: values}, cut))
            if kind:
                firsts.setdefault(kind.name, (kind, values))
        target, samples = built.blueprint.target, []
        targets = [
            (*((None, {}) if y is ABSENT else target.read(y, task)), task)
            for y, task in zip(ys, tasks, strict=False)
        ]
        if len(inputs) != len(targets):
            noun = built.kinds[0].noun
            raise InvalidValueError(f"got {len(inputs)} {noun}s but {len(targets)} labels")
        for (own, cut), (group, more, task) in zip(inputs, targets, strict=True):
            samples.append(Encoded(own | more, group, task, cut))
        if len(firsts) > 1:
            raise InvalidTypeError(
                "a learner takes images or features, and these samples hold both"
            )
        if firsts and not built.engine:
            built = built.settled(*firsts.popitem()[1])
        promise = built.engine.promise(samples, behind) if built.engine else behind
        return Checked(built, samples, promise)
