"""Thresholds and intervals, from how the learner's own recent answers have fared."""

import math
from numbers import Real

from streamcl.core.errors import InvalidTypeError, InvalidValueError, check_share, shown
from streamcl.engine.evidence import Chances, Errors
from streamcl.learner.session import Session
from streamcl.learner.state import LearnerState
from streamcl.samples.labels import Label, as_label

_NO_BYTES = "this learner has set no bytes aside for {}; refit it, if need be with a larger cap"


def threshold(
    state: LearnerState, label: Label, precision: float | None, recall: float | None
) -> float | None:
    if not state.target.has_labels():
        raise InvalidTypeError(f"{state.target.subject} has no probabilities to set a threshold on")
    if (precision is None) == (recall is None):
        raise InvalidValueError("a threshold takes one of precision and recall")
    wanted = precision if recall is None else recall
    if isinstance(wanted, bool) or not (isinstance(wanted, Real) and 0 < wanted <= 1):
        raise InvalidValueError(
            f"a precision or a recall is above 0 and at most 1: {shown(wanted)}"
        )
    if not isinstance(evidence := _evidence(state, "thresholds"), Chances):
        return None
    if (index := class_index(state, label)) >= len(evidence.seen):
        raise InvalidValueError(_NO_BYTES.format(f"the thresholds of {shown(label)}"))
    return evidence.threshold(index, precision, recall)


def interval(
    session: Session, x: object, task: Label | None, coverage: float
) -> tuple[float, float] | None:
    evidence = require_intervals(session.state, coverage)
    values, engine = session.read(x), session.state.engine
    if not (evidence and engine and engine.labels):
        return None
    scale = engine.target.scale_state()
    assert scale
    if path := session.answering_path:
        answer, half = path.bounded(values, coverage)
    else:
        current = engine.schedule.predictor(task)
        examined = current.examined([current.network.inputs.reduced(values)])
        answer = current.mixed(examined).item()
        half = evidence.half_width(scale, examined.embeddings[0], answer, float(coverage))
    is_bounded = math.isfinite(half)
    return max(answer - half, scale.floor.item() if is_bounded else -math.inf), answer + half


def require_intervals(state: LearnerState, coverage: float) -> Errors | None:
    """None before the first sample."""
    if not state.target.scale_state():
        raise InvalidTypeError(
            f'{state.target.subject} has no intervals; they need target="number"'
        )
    check_share("coverage", coverage)
    if not coverage:
        raise InvalidValueError("coverage must be above 0")
    if not isinstance(evidence := _evidence(state, "intervals"), Errors):
        return None
    if not evidence.is_kept:
        raise InvalidValueError(_NO_BYTES.format("intervals"))
    return evidence


def class_index(state: LearnerState, label: Label) -> int:
    assert state.engine
    index = state.engine.byte_budget.labels.indices.get(label := as_label(label))
    if index is None or not state.target.classes([label]):
        known = state.target.classes(state.engine.labels)
        raise InvalidValueError(f"there is no class {shown(label)}; there are {shown(known)}")
    return index


def _evidence(state: LearnerState, need: str) -> Chances | Errors | None:
    state.config.require_watching(f"give {need}")
    monitor = state.engine and state.engine.labels and state.engine.monitor
    return monitor.evidence if monitor else None
