"""Rows of prompts with their answers, or of chat messages."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.errors import DataError
from streamcl.core.prompt import Prompt
from streamcl.data.cells import Times
from streamcl.data.columns import Choice, Row, asked_column, label_columns, tidy
from streamcl.data.dataset import Dataset, Sample, Source, read_image
from streamcl.data.spool import Spool
from streamcl.data.table import Rows, image_path, note_marks

PROMPT_NAMES = (("prompt",), ("instruction", "question"), ("input", "text"))
ANSWER_NAMES = (("target",), ("answer", "response", "completion", "output"))
MESSAGES = "messages"
#: The one task of data that names none.
ONLY_TASK = "all"


class PromptChoice(Choice):
    """For rows that are prompts with written answers."""

    target_names = (*ANSWER_NAMES, (MESSAGES,))

    def may_be_header(self, names: list[str]) -> bool:
        return super().may_be_header(names) or names == [MESSAGES]

    def check_header(self, path: Path, names: list[str]) -> None:
        """Each row names what it lacks."""

    def read(self, paths: Sequence[Path], rows: Rows, as_table: Callable[[], Dataset]) -> Dataset:
        return read_prompts(paths, rows, self)


@dataclass(frozen=True)
class _Prompts:
    spool: Spool
    kind = "prompts"

    def read(self, row: int) -> Sample:
        text, paths, place = json.loads(self.spool[row])
        return Prompt(text, [_pixels(path, place) for path in paths]) if paths else text


def read_prompts(paths: Sequence[Path], rows: Rows, choice: Choice) -> Dataset:
    spool, answers, times, columns = Spool(), [], Times(), tuple[str, ...]()
    marks: dict[str, list[str]] = {"task": [], "split": []}
    for path, place, row in rows:
        if MESSAGES in row and not (choice.label or choice.inputs):
            (text, answer), columns = _from_messages(row[MESSAGES], place), (MESSAGES, MESSAGES)
        else:
            columns = (
                *_prompt_columns(row, choice, place),
                _column(row, choice.label, ANSWER_NAMES, place, "label-column"),
            )
            *parts, answer = (_text(row[name]) for name in columns)
            text = "\n".join(filter(None, parts))
        listed = row.get("images") or row.get("image") or []
        listed = listed if isinstance(listed, list) else [listed]
        if not all(isinstance(name, str) for name in listed):
            raise DataError(f"{place} must give its images as the paths of files")
        images = [str(image_path(path, name)) for name in listed if name.strip()]
        if not ((text or images) and answer):
            raise DataError(f"{place} has no text as its {'prompt' if answer else 'answer'}")
        spool.append(json.dumps([text, images, place]).encode())
        answers.append(answer)
        if choice.time:
            times.add(row[asked_column(path, list(row), choice.time)], place)
        note_marks(marks, row, place, len(answers))
    if not answers:
        raise DataError(f"{paths[0]} has no rows")
    data = with_answers(_Prompts(spool), answers, marks["task"])
    splits = np.array(marks["split"], object) if marks["split"] else None
    return replace(data, splits=splits, times=times.seconds(), columns=columns)


def with_answers(source: Source, answers: list[str], tasks: list[str]) -> Dataset:
    data = Dataset.of(source, tasks or [ONLY_TASK] * len(answers))
    return replace(
        data, answers=np.array(answers, object), tasks=np.array(tasks, object) if tasks else None
    )


def _prompt_columns(row: Row, choice: Choice, place: str) -> list[str]:
    """An instruction and its input, as Alpaca's data has them, make one prompt."""
    if choice.inputs:
        asked = filter(str.strip, choice.inputs.split(","))
        return [_column(row, name, (), place, "columns") for name in asked]
    first = _column(row, None, PROMPT_NAMES, place, "columns")
    return [first, *(name for name in ("context", "input") if name in row and name != first)]


def _column(
    row: Row, asked: str | None, usual: Sequence[Sequence[str]], place: str, flag: str
) -> str:
    if len(found := label_columns(list(row), asked, usual)) != 1:
        wanted = tidy(asked) if asked else usual[0][0]
        raise DataError(
            f"{place} has no column {wanted!r}; give --{flag} one of: {', '.join(row):.400}"
        )
    return found[0]


def _text(cell: object) -> str:
    """A spreadsheet or pandas may have made a number of an answer."""
    if isinstance(cell, float) and cell == cell:
        cell = int(cell) if cell.is_integer() else str(cell)
    return str(cell).replace("\r\n", "\n").strip() if isinstance(cell, str | int) else ""


def _from_messages(messages: Any, place: str) -> tuple[str, str]:
    """The last turn is the answer. Earlier answers stay in the prompt, with their roles named."""
    try:
        messages = json.loads(messages) if isinstance(messages, str) else messages
        turns = [(tidy(turn["role"]), turn["content"].strip()) for turn in messages]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{place}: messages must be a list, each with a role and a text as content"
        ) from error
    if len(turns) < 2 or turns[-1][0] != "assistant":
        raise DataError(
            f"{place}: messages must have a prompt, and end with the assistant's answer"
        )
    named = any(role == "assistant" for role, _ in turns[:-1])
    lines = (f"{role.title()}: {text}" if named else text for role, text in turns[:-1])
    return "\n".join(lines), turns[-1][1]


def _pixels(path: str, place: str) -> np.ndarray:
    return read_image(Path(path), lambda: f"{path}, named in {place}")
