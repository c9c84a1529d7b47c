"""Targets that are texts, and their scores."""

import unicodedata
import zlib
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import regex
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from streamcl.core.chat import as_answer
from streamcl.core.errors import InvalidTypeError, InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.core.prompt import Prompt
from streamcl.core.shape import Shape
from streamcl.networks.catalog import Backbone
from streamcl.networks.heads import GrowingHead, NoHead
from streamcl.samples.kind import Encoded, Fields
from streamcl.samples.labels import Label
from streamcl.samples.prompts import ANSWER, NEXT, parts_of
from streamcl.samples.target_kind import TargetKind

#: Without task ids, prompts that open alike form a group, and there are at most this many.
MAX_FOUND_GROUPS = 64
_OPENING_WORDS = 3
_UNSPACED = "".join(
    rf"\p{{{script}}}" for script in "Han Hiragana Katakana Thai Lao Khmer Myanmar".split()
)
_WORD = regex.compile(
    rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*"
    rf"|(?:[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]\p{{M}}*)+"
)


class Answers(TargetKind):
    noun, subject, output, generative = "answer", "a generative learner", "text", True
    exports = "peft", "merged"

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        _, self.reader = parts_of(backbone)
        self.fields[ANSWER] = torch.int32, Shape(self.reader.answer_tokens, 1, 1)

    def read(self, y: object, task: Label | None, x: object) -> Encoded:
        if not isinstance(y := as_answer(y), str):
            raise InvalidTypeError(f"an answer must be a string, not {y!r:.80}")
        if not y.strip():
            raise InvalidValueError("the answer is empty")
        group = found_group(x) if task is None else task
        return Encoded({ANSWER: self.reader.answer(y)}, group, task)

    def head(self, preferred: type[GrowingHead], width: int) -> GrowingHead:
        return NoHead(0)

    def loss(
        self, logits: Tensor, groups: Tensor, fields: Fields, reduction: str = "mean"
    ) -> Tensor:
        return cross_entropy(logits, fields[NEXT], reduction=reduction)

    def card(self, groups: Sequence[Label], logit_scale: float) -> dict[str, Any]:
        return {"target": "text", "answer_tokens": self.reader.answer_tokens}

    @staticmethod
    def score(answer: Label | None, truth: Label) -> float:
        """ROUGE-L's F1. An answer of signs alone has no words, and must match exactly."""
        if not words_of(str(truth)):
            return exact_match(str(answer or ""), str(truth))
        return _rouge().score(str(truth), str(answer or ""))["rougeL"].fmeasure


def found_group(x: Any) -> str:
    """By the instruction: a first line that others follow, or else the first few words."""
    turns = Prompt.of(x).turns
    text = "\n".join([*(text for role, text in turns[:-1] if role == "system"), turns[-1][1]])
    first, more, _ = text.strip()[:1000].partition("\n")
    words = first.casefold().split()[: None if more else _OPENING_WORDS]
    return f"\0{zlib.crc32(ascii(words).encode()) % MAX_FOUND_GROUPS}"


def words_of(text: str) -> list[str]:
    """English ones are stemmed. In a script without spaces, each character counts as one."""
    words = _WORD.findall(unicodedata.normalize("NFC", text).casefold())
    return [_stemmer().tokenize(word)[0] if word.isascii() else word for word in words]


def exact_match(answer: str, truth: str) -> bool:
    """Ignoring case, spacing and a final full stop."""
    one, other = (text.casefold().strip().removesuffix(".").split() for text in (answer, truth))
    return one == other


@cache
def _stemmer() -> Any:
    return import_extra("rouge_score.tokenizers", "hf").DefaultTokenizer(use_stemmer=True)


@cache
def _rouge() -> Any:
    scorer = import_extra("rouge_score.rouge_scorer", "hf").RougeScorer
    return scorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words_of))
