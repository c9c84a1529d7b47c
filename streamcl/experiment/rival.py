"""A River model in a learner's place, so that a study can compare the two. It has no budget."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from importlib import import_module
from operator import or_
from typing import Any

from streamcl.budget.ledger import Ledger, Usage
from streamcl.core.errors import InvalidValueError
from streamcl.experiment.config import RIVER, RunConfig
from streamcl.experiment.configured import budget_for
from streamcl.samples.frames import from_row
from streamcl.samples.labels import Label, LabelMap
from streamcl.samples.values import plain_features


class Rival:
    samples_until_update = 1

    def __init__(self, config: RunConfig, kind: str) -> None:
        from river import base

        self.plan, self.settings = config.method, dict(config.method_settings)
        #: That of the learners which it stands beside in a report.
        self.budget = budget_for(config, None)
        if kind not in ("features", "texts") or config.defaults.reads_prompts:
            raise InvalidValueError(f"{self.plan} takes a table of features or texts, not {kind}")
        if config.defaults.reads_lists:
            raise InvalidValueError(f"{self.plan} takes one label a sample, not --target labels")
        *steps, last = config.method.removeprefix(RIVER).split("|")
        parts = [_model(name, {}, config.seed) for name in steps]
        parts.append(_model(last, self.settings, config.seed))
        needed = base.Regressor if config.defaults.reads_amounts else base.Classifier
        if not isinstance(parts[-1], needed):
            raise InvalidValueError(
                f"--target {config.target} needs a {needed.__name__}, and {last} is none"
            )
        self.is_binary = not getattr(parts[-1], "_multiclass", True)
        self.model, self.has_labels = reduce(or_, parts), needed is base.Classifier
        self.labels, self.samples = LabelMap(), 0

    @property
    def classes(self) -> list[Label]:
        return self.labels.labels

    @property
    def usage(self) -> Usage:
        """Its FLOPs are not known."""
        return replace(
            Ledger(self.budget).usage({}, 0, 0, 0), samples=self.samples, byte_budget=None
        )

    @property
    def nbytes(self) -> int:
        """By River's own count, which takes long."""
        return self.model._raw_memory_usage

    def learn_many(self, xs: Iterable[Any], ys: Iterable[Any], task: object = None) -> None:
        for x, y in zip(xs, ys, strict=True):
            if self.has_labels and y not in self.labels.indices:
                if self.is_binary and len(self.labels) == 2:
                    raise InvalidValueError(f"{self.plan} takes two classes, and {y!r} is a third")
                self.labels.add(y)
            with self._blamed():
                self.model.learn_one(
                    _as_given(x), bool(self.labels.indices[y]) if self.is_binary else y
                )
            self.samples += 1

    def predict_many(self, xs: Iterable[Any]) -> list[Any]:
        with self._blamed():
            answers = [self.model.predict_one(_as_given(x)) for x in xs]
        if not self.is_binary:
            return answers
        return [dict(enumerate(self.classes)).get(answer) for answer in answers]

    def predict_proba_many(self, xs: Iterable[Any]) -> list[dict[Label, float]] | None:
        """None for a model that gives no probabilities."""
        with self._blamed(), suppress(NotImplementedError):
            found = [self.model.predict_proba_one(_as_given(x)) for x in xs]
            if not self.is_binary:
                return found
            return [{y: one.get(bool(n), 0) for n, y in enumerate(self.classes)} for one in found]
        return None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidValueError(
                f"{self.plan} fails on this data, after {self.samples:,} samples: {error!r}. "
                f"It may need a step before it, as in {RIVER}preprocessing.StandardScaler|MODEL"
            ) from error


def _model(name: str, settings: Mapping[str, Any], seed: int) -> Any:
    from river import base

    module, _, attribute = name.strip().rpartition(".")
    kind: Any = None
    if all(part.isidentifier() for part in module.split(".")):
        with suppress(ImportError):
            kind = getattr(import_module(f"river.{module}"), attribute, None)
    if not (isinstance(kind, type) and issubclass(kind, base.Estimator)):
        raise InvalidValueError(f"River has no model {name!r}; name one as forest.ARFClassifier")
    seeded = {"seed": seed} if "seed" in inspect.signature(kind).parameters else {}
    try:
        return kind(**seeded | {**settings})
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"cannot make {name}: {error}") from error


def _as_given(x: Any) -> Any:
    """River takes a text or a dict, without the values that are missing."""
    if isinstance(x := from_row(x), str):
        return x
    features = plain_features(x if isinstance(x, Mapping) else dict(enumerate(x)))
    sets = {key: value for key, value in features.items() if isinstance(value, tuple)}
    flags = {f"{key}={one}": 1.0 for key, value in sets.items() for one in value}
    return {key: value for key, value in features.items() if key not in sets} | flags
