"""Noticing a column that was renamed or dropped, in the samples or in the questions."""

from contextlib import suppress
from typing import Any

from streamcl.learner.session import Session
from streamcl.samples.key_names import STOPPED_AFTER, RenamedKeyError


class ColumnWatch:
    """Its caller holds the learner's lock."""

    def __init__(self, session: Session) -> None:
        self.session, self.questions, self.unknown_questions = session, 0, 0
        #: For each known key, the number of the last question that had it.
        self._asked: dict[Any, int] = {}

    def note(self, x: Any) -> Any:
        """A question, which it gives back. One that cannot be read is refused later."""
        engine = self.session.state.engine
        if not (engine and (known := engine.inputs.key_names) and engine.inputs.recognises(x)):
            return x
        with suppress(TypeError, ValueError):
            names = engine.inputs.names_in(x)
            self.questions += 1
            self._asked.update((name, self.questions) for name in names if name in known)
            try:
                self.unknown_questions += not engine.inputs.check_question(names)
            except RenamedKeyError:
                self.unknown_questions += 1
        return x

    def missing_columns(self) -> list[str]:
        if not ((engine := self.session.state.engine) and (known := engine.inputs.key_names)):
            return []
        columns = known.columns()
        self._asked = {name: self._asked.get(name, 0) for name in columns}
        return sorted(
            name
            for name, since in columns.items()
            if max(since, self.questions - self._asked[name]) >= STOPPED_AFTER
        )
