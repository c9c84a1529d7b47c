"""Prompts and answers as token ids, in the form that a model was trained on."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamcl.core.chat import CALL, CALL_MARK, TOOLS, Turn, as_one_text, as_turns
from streamcl.core.errors import InvalidValueError, shown
from streamcl.networks.chat_template import MARK, framed, mark, written_call
from streamcl.networks.tokens import MAX_CHARACTERS_PER_TOKEN, PADDING

#: Breaks a special token's spelling in a user's text, so that it stays text.
_BREAK = "\u200b"
#: How Idefics3 and SmolVLM mark an image that is not split into tiles.
IMAGE, _IMAGE_FORM = "<image>", "<fake_token_around_image><global-img>{}<fake_token_around_image>"

#: Their texts are JSON.
_UNCUT = CALL, TOOLS
#: Its tokenizer works on bytes, and so spells any text.
SPELLING_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


class PromptReader:
    def __init__(
        self, description: dict[str, Any], max_tokens: int, answer_tokens: int, image_tokens: int
    ) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = tokenizer = Tokenizer.from_str(description["tokenizer"])
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.form, self.max_tokens, self.answer_tokens = (
            description["form"],
            max_tokens,
            answer_tokens,
        )
        self.opening: list[int] = self.form.get("opening", [])
        self.max_images = len(self.form["around"]) - 1
        self._picture = _IMAGE_FORM.format(IMAGE * image_tokens)
        specials = (t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special)
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        #: The most tokens of a prompt in its template.
        self.length = max_tokens + len(self._framed([("user", "")], self.max_images))

    def prompt(self, turns: Sequence[Turn], images: int) -> tuple[np.ndarray, bool]:
        """A long one loses its oldest exchanges, and then the middle of each turn."""
        if not (turns[-1][1].strip() or images):
            raise InvalidValueError("the prompt is empty")
        if "template" not in self.form:
            turns = [("user", as_one_text(turns))]
        whole = [(role, self._plain(text)) for role, text in turns]
        reach = MAX_CHARACTERS_PER_TOKEN * self.max_tokens
        near_ends = [
            (
                role,
                text
                if len(text) <= 2 * reach or role in _UNCUT
                else f"{text[:reach]} {text[-reach:]}",
            )
            for role, text in whole
        ]
        recent = self._most_recent(near_ends, images)
        spans = [
            self.tokenizer.encode(text * (role not in _UNCUT), add_special_tokens=False).offsets
            for role, text in recent
        ]
        room = min(max(map(len, spans)), self.max_tokens)
        while room > 0 or room == max(map(len, spans)):
            kept = [
                (r, _shortened(text, s, room)) for (r, text), s in zip(recent, spans, strict=True)
            ]
            if (excess := len(ids := self._framed(kept, images)) - self.length) <= 0:
                return _column(ids, self.length), kept != whole
            room -= max(1, excess // len(kept))
        raise InvalidValueError(
            f"its turns need more than {self.max_tokens} tokens; raise max_tokens"
        )

    def answer(self, text: str) -> np.ndarray:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.answer_tokens:
            self._refuse_long(text, f"{len(text):,} characters")
        spell = self._call_ids if text.startswith(CALL_MARK) else self._text_ids
        if (
            len(ids := [*self.opening, *spell(self._plain(text)), self.form["end"]])
            > self.answer_tokens
        ):
            self._refuse_long(text, f"{len(ids):,} tokens")
        return _column(ids, self.answer_tokens)

    def _refuse_long(self, text: str, length: str) -> None:
        raise InvalidValueError(
            f"the answer {shown(text)} has {length}, and the setting answer_tokens is "
            f"{self.answer_tokens}; raise it, since the answer would be learned without its end"
        )

    def _call_ids(self, text: str) -> list[int]:
        ((_, calls),) = as_turns([(CALL, text.removeprefix(CALL_MARK))])
        written, end = written_call(self.form, calls), self.form["end"]
        ids = [*self.tokenizer.encode(written, add_special_tokens=False).ids, end]
        return ids[: ids.index(end)]

    def _text_ids(self, text: str) -> list[int]:
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        # A tokenizer may start a text with a space that it would not put after the prompt.
        context = self.form["around"][0][1] if "opening" in self.form else ""
        before, ids = encode(context).ids, encode(context + self.form["lead"] + text).ids
        is_apart = ids[: len(before)] == before
        ids = ids[len(before) :] if is_apart else encode(self.form["lead"] + text).ids
        if _spelling(written := self.text(ids)) != _spelling(text):
            raise InvalidValueError(
                f"this model's tokenizer cannot spell the answer {shown(text)}, and would learn "
                f"{shown(written)}; take a model that spells any text, such as {SPELLING_MODEL}"
            )
        return ids

    def text(self, ids: list[int]) -> str:
        written = self.tokenizer.decode(ids).replace(_BREAK, "").strip()
        return written.removeprefix(self.form["lead"].strip()).strip()

    def save(self, folder: Path) -> None:
        """As transformers loads it, with its special tokens and its chat template."""
        from transformers import TokenizersBackend

        end = self.tokenizer.id_to_token(self.form["end"])
        TokenizersBackend(
            tokenizer_object=self.tokenizer,
            chat_template=self.form.get("template"),
            **{"eos_token": end, "pad_token": end} | self.form.get("special_tokens", {}),
        ).save_pretrained(folder)

    def _most_recent(self, turns: list[Turn], images: int) -> list[Turn]:
        """The system prompt, and as many of the last exchanges as fit. The last always stays."""
        starts = [place for place, (role, _) in enumerate(turns) if role == "user"]
        if len(starts) < 2:
            return turns

        def since(start: int) -> list[Turn]:
            return turns[: starts[0]] + turns[start:]

        starts = starts[:1] + starts[1:][-self.max_tokens :]
        fits = bisect_left(
            starts, True, key=lambda n: len(self._framed(since(n), images)) <= self.length
        )
        return since(starts[min(fits, len(starts) - 1)])

    def _plain(self, text: str) -> str:
        # Half an emoji, as left by a careless cut, is a character that tokenizers refuses.
        text = text.strip().encode(errors="replace").decode()
        return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def _framed(self, turns: Sequence[Turn], images: int) -> list[int]:
        if [role for role, _ in turns] == ["user"]:
            frame = mark(0).join(self.form["around"][images])
        else:
            frame = framed(self.form, turns, images)[0]
        frame = frame.replace(IMAGE, self._picture) if images else frame
        texts = {mark(number): text for number, (_, text) in enumerate(turns)}
        whole = MARK.sub(lambda found: texts.get(found[0], ""), frame)
        return self.tokenizer.encode(whole, add_special_tokens=not self.form["chat"]).ids


def _shortened(text: str, spans: list[tuple[int, int]], room: int) -> str:
    """An instruction comes first or last, so the middle goes."""
    if room >= len(spans):
        return text
    head, tail = spans[: room - room // 4], spans[len(spans) - room // 4 :]
    start = text[: head[-1][1]]
    return f"{start} {text[tail[0][0] :].lstrip()}" if tail else start


def _spelling(text: str) -> list[str]:
    """Its lines, without the blanks that tokenizers add and drop."""
    lines = unicodedata.normalize("NFC", text.replace(_BREAK, "")).splitlines()
    return list(filter(None, ("".join(line.split()) for line in lines)))


def _column(ids: list[int], length: int) -> np.ndarray:
    return np.array(ids + [PADDING] * (length - len(ids)), np.int32).reshape(-1, 1, 1)
