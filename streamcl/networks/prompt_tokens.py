"""Prompts and answers as token ids, in the form that a model was trained on."""

import re
from typing import Any

import numpy as np

from streamcl.core.errors import InvalidValueError
from streamcl.networks.text import MAX_CHARACTERS_PER_TOKEN, PADDING

#: Breaks a special token's spelling in a user's text, so that it stays text.
_BREAK = "\u200b"
_QUESTION, _ANSWER = "\x01question\x01", "\x01answer\x01"
#: How Idefics3 and SmolVLM mark an image that is not split into tiles.
IMAGE, _IMAGE_FORM = "<image>", "<fake_token_around_image><global-img>{}<fake_token_around_image>"


def describe_form(tokenizer: Any, config: Any, max_images: int) -> dict[str, Any]:
    """The chat template's text around a prompt with each number of images, and around an answer."""
    if config.is_encoder_decoder or not tokenizer.chat_template:
        after = "" if config.is_encoder_decoder else "\n"
        return {"around": [["", after]], "lead": "", "end": tokenizer.eos_token_id, "chat": False}

    def rendered(images: int, answered: bool) -> str:
        turns = [("user", _QUESTION, images), *[("assistant", _ANSWER, 0)] * answered]
        messages = [
            {"role": role, "content": [*[{"type": "image"}] * n, {"type": "text", "text": text}]}
            if max_images
            else {"role": role, "content": text}
            for role, text, n in turns
        ]
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not answered
        )

    around = [rendered(images, False).split(_QUESTION) for images in range(max_images + 1)]
    lead, tail = rendered(0, True).partition(_QUESTION)[2].split(_ANSWER)
    closing = [
        id
        for id in tokenizer.encode(tail, add_special_tokens=False)
        if id in tokenizer.added_tokens_decoder
    ]
    lead = lead.removeprefix(around[0][1]) if lead.startswith(around[0][1]) else ""
    return {
        "around": around,
        "lead": lead,
        "end": [*closing, tokenizer.eos_token_id][0],
        "chat": True,
    }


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
        picture = _IMAGE_FORM.format(IMAGE * image_tokens)
        self.around = [
            [text.replace(IMAGE, picture) for text in pair] for pair in self.form["around"]
        ]
        specials = (t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special)
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        #: The most tokens of a prompt in its template.
        self.length = max_tokens + len(self._framed("", len(self.around) - 1))

    def prompt(self, text: str, images: int) -> tuple[np.ndarray, bool]:
        """A long one loses its middle, since an instruction comes first or last."""
        text, reach = self._plain(text), MAX_CHARACTERS_PER_TOKEN * self.max_tokens
        if not (text or images):
            raise InvalidValueError("the prompt is empty")
        near_ends = text if len(text) <= 2 * reach else f"{text[:reach]} {text[-reach:]}"
        spans = self.tokenizer.encode(near_ends, add_special_tokens=False).offsets
        for room in range(min(len(spans), self.max_tokens), -1, -1):
            kept = near_ends
            if room < len(spans):
                head, tail = spans[: room - room // 4], spans[len(spans) - room // 4 :]
                start = near_ends[: head[-1][1] if head else 0]
                kept = f"{start} {near_ends[tail[0][0] :].lstrip()}" if tail else start
            if len(ids := self._framed(kept, images)) <= self.length:
                break
        return _column(ids, self.length), kept != text

    def answer(self, text: str) -> tuple[np.ndarray, bool]:
        """One that is cut has no end token, so that the model does not learn to stop there."""
        text = (
            self.form["lead"] + self._plain(text)[: MAX_CHARACTERS_PER_TOKEN * self.answer_tokens]
        )
        ids = [*self.tokenizer.encode(text, add_special_tokens=False).ids, self.form["end"]]
        return _column(ids[: self.answer_tokens], self.answer_tokens), len(ids) > self.answer_tokens

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids).replace(_BREAK, "").strip()

    def _plain(self, text: str) -> str:
        # Half an emoji, as left by a careless cut, is a character that tokenizers refuses.
        text = text.strip().encode(errors="replace").decode()
        return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def _framed(self, text: str, images: int) -> list[int]:
        whole = text.join(self.around[images])
        return self.tokenizer.encode(whole, add_special_tokens=not self.form["chat"]).ids


def _column(ids: list[int], length: int) -> np.ndarray:
    return np.array(ids + [PADDING] * (length - len(ids)), np.int32).reshape(-1, 1, 1)
