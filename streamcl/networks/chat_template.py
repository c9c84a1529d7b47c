"""The text that a model's own template puts around the turns of a chat."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from streamcl.core.errors import InvalidValueError

#: Stands for a turn's text, which the template thus never sees.
MARK = re.compile("\x01(\\d+)\x01")
_OPEN_THOUGHT = re.compile(r"[<\[]think\w*[>\]]\s*$", re.IGNORECASE)


def mark(number: int) -> str:
    return f"\x01{number}\x01"


def describe_form(tokenizer: Any, config: Any, max_images: int) -> dict[str, Any]:
    """Plain data: the text around a prompt with each number of images, and around an answer."""
    form = {"lead": "", "end": tokenizer.eos_token_id, "opening": [], "chat": False}
    form["special_tokens"] = {
        name: token
        for name, token in tokenizer.special_tokens_map.items()
        if isinstance(token, str)
    }
    if config.is_encoder_decoder:
        ids = tokenizer(text_target="a")["input_ids"]
        inner = tokenizer(text_target="a", add_special_tokens=False)["input_ids"]
        start = ids.index(inner[0])
        closing = ids[start + len(inner) :]
        return form | {"around": [["", ""]], "opening": ids[:start], "closing": closing}
    if not tokenizer.chat_template:
        return form | {"around": [["", "\n"]]}
    form |= {"chat": True, "template": tokenizer.get_chat_template()}
    # A template may print the date, and what was learned must not move with it.
    form |= {"has_parts": hasattr(config, "vision_config"), "date": date.today().isoformat()}
    frames = [framed(form, ["user"], images) for images in range(max_images + 1)]
    _, lead, tail = frames[0]
    ids = tokenizer.encode(tail, add_special_tokens=False)
    closing = [id for id in ids if id in tokenizer.added_tokens_decoder]
    around = [prompt.split(mark(0)) for prompt, _, _ in frames]
    return form | {"around": around, "lead": lead, "end": [*closing, tokenizer.eos_token_id][0]}


def framed(form: dict[str, Any], roles: Sequence[str], images: int) -> tuple[str, str, str]:
    """The prompt, with a mark for each turn; the blanks before the answer; and the rest."""
    asking = _rendered(form, roles, images, False)
    answered, _, tail = _rendered(form, [*roles, "assistant"], images, True).partition(
        mark(len(roles))
    )
    if lost := [role for number, role in enumerate(roles) if mark(number) not in asking]:
        raise InvalidValueError(f"this model's chat template leaves out a turn of the {lost[0]}")
    if _OPEN_THOUGHT.search(asking):  # An answer must not be taught inside a thought.
        asking = answered.rstrip(" ")
    if not answered.startswith(asking):
        return asking, "", tail
    # Markup before the answer belongs to the prompt, and a space to the answer's first token.
    prompt = answered.rstrip(" ") if answered[len(asking) :].strip() else asking
    return prompt, answered[len(prompt) :], tail


def _rendered(form: dict[str, Any], roles: Sequence[str], images: int, answered: bool) -> str:
    """The images go with the user's first turn."""
    from transformers.utils.chat_template_utils import render_jinja_template

    messages: list[Any] = [{"role": role, "content": mark(n)} for n, role in enumerate(roles)]
    for message in messages if form["has_parts"] else ():
        shown, images = (images, 0) if message["role"] == "user" else (0, images)
        message["content"] = [
            *[{"type": "image"}] * shown,
            {"type": "text", "text": message["content"]},
        ]
    try:
        rendered = render_jinja_template(
            [messages],
            chat_template=form["template"],
            add_generation_prompt=not answered,
            enable_thinking=False,
            strftime_now=date.fromisoformat(form["date"]).strftime,
            **form["special_tokens"],
        )
    except TemplateError as error:
        raise InvalidValueError(f"this model's chat template refuses the turns: {error}") from error
    return rendered[0][0]
