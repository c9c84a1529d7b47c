"""Rows of prompts with their answers, or of chat messages."""

import ast
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.chat import TOOLS, Turn, as_turns, is_chat, split_answer
from streamcl.core.errors import DataError, InvalidValueError
from streamcl.core.prompt import Prompt
from streamcl.data.cells import Times
from streamcl.data.columns import Choice, Row, asked_column, label_columns, tidy
from streamcl.data.dataset import Dataset, Sample, Source, read_image
from streamcl.data.spool import Spool
from streamcl.data.table import Rows, image_path, note_marks

PROMPT_NAMES = (("prompt",), ("instruction", "question"), ("input", "text"))
ANSWER_NAMES = (("target",), ("answer", "response", "completion", "output"), ("chosen",))
CHAT_NAMES = ("messages", "conversations", "conversation", "chat", "contents")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
#: The one task of data that names none.
ONLY_TASK = "all"


class PromptChoice(Choice):
    """For rows that are prompts with written answers."""

    target_names = (*ANSWER_NAMES, CHAT_NAMES)

    def may_be_header(self, names: list[str]) -> bool:
        return super().may_be_header(names) or (len(names) == 1 and names[0] in CHAT_NAMES)

    def check_header(self, path: Path, names: list[str]) -> None:
        """Each row names what it lacks."""

    def read(self, paths: Sequence[Path], rows: Rows, as_table: Callable[[], Dataset]) -> Dataset:
        return read_prompts(paths, rows, self)


@dataclass(frozen=True)
class _Prompts:
    spool: Spool
    kind = "prompts"

    def read(self, row: int) -> Sample:
        turns, paths, place = json.loads(self.spool[row])
        prompt = Prompt.of(turns, [_pixels(path, place) for path in paths])
        return prompt if paths or prompt.history else prompt.text


def read_prompts(paths: Sequence[Path], rows: Rows, choice: Choice) -> Dataset:
    spool, answers, times, columns = Spool(), [], Times(), tuple[str, ...]()
    marks: dict[str, list[str]] = {"task": [], "split": []}
    for path, place, row in rows:
        try:
            turns, answer, columns = _chat_of(row, choice, place)
        except DataError:
            raise
        except InvalidValueError as error:
            raise DataError(f"{place}: {error}") from error
        text = turns[-1][1]
        listed = row.get("images") or row.get("image") or []
        listed = listed if isinstance(listed, list) else [listed]
        if not all(isinstance(name, str) for name in listed):
            raise DataError(f"{place} must give its images as the paths of files")
        images = [str(image_path(path, name)) for name in listed if name.strip()]
        if not ((text or images) and answer):
            raise DataError(f"{place} has no text as its {'prompt' if answer else 'answer'}")
        spool.append(json.dumps([turns, images, place]).encode())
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


def _chat_of(row: Row, choice: Choice, place: str) -> tuple[list[Turn], str, tuple[str, ...]]:
    """The prompt's turns, the answer, and the columns that they came from."""
    chat = next((name for name in CHAT_NAMES if row.get(name)), None)
    if chat and not (choice.label or choice.inputs):
        columns: tuple[str, ...] = chat, chat
        turns, answer = split_answer(as_turns(_decoded(row[chat])))
    else:
        inputs = _prompt_columns(row, choice, place)
        columns = *inputs, _column(row, choice.label, ANSWER_NAMES, place, "label-column")
        first, last = row[columns[0]], row[columns[-1]]
        text = "\n".join(filter(None, (_text(row[name]) for name in inputs)))
        turns = as_turns(first) if is_chat(first) else [*_history(row), ("user", text)]
        answer = split_answer([*turns, *as_turns(last)])[1] if is_chat(last) else _text(last)
    system = next((name for name in SYSTEM_NAMES if _text(row.get(name))), None)
    if system and system not in columns and all(role != "system" for role, _ in turns[:1]):
        turns = [("system", _text(row[system])), *turns]
    if tools := _decoded(row.get(TOOLS)):
        turns = [*as_turns([(TOOLS, tools)]), *turns]
    return list(Prompt.of(turns).turns), answer, columns


def _history(row: Row) -> Sequence[Turn]:
    """Alpaca's pairs of a question and its answer, or messages."""
    if is_chat(history := _decoded(row.get("history") or [])):
        return as_turns(history)
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise InvalidValueError("history must be a list of pairs, each a question and its answer")
    return as_turns(
        [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    )


def _decoded(cell: Any) -> Any:
    """In a CSV file, a list is JSON, or what pandas writes for it."""
    for decode in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, SyntaxError, RecursionError):
            return decode(cell)
    return cell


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


def _pixels(path: str, place: str) -> np.ndarray:
    return read_image(Path(path), lambda: f"{path}, named in {place}")
