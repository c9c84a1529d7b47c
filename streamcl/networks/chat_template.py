"""The text that a model's own template puts around the turns of a chat."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from streamcl.core.chat import CALL, TOOLS, Turn
from streamcl.core.errors import InvalidValueError

#: Stands for a turn's text, which the template thus never sees.
MARK = re.compile("\x01(\\d+)\x01")
_OPEN_THOUGHT = re.compile(r"[<\[]think\w*[>\]]\s*$", re.IGNORECASE)
_ASKING = [("user", "")]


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
    frames = [framed(form, _ASKING, images) for images in range(max_images + 1)]
    _, lead, tail = frames[0]
    ids = tokenizer.encode(tail, add_special_tokens=False)
    closing = [id for id in ids if id in tokenizer.added_tokens_decoder]
    around = [prompt.split(mark(0)) for prompt, _, _ in frames]
    return form | {"around": around, "lead": lead, "end": [*closing, tokenizer.eos_token_id][0]}


def framed(form: dict[str, Any], turns: Sequence[Turn], images: int) -> tuple[str, str, str]:
    """The prompt, with a mark for each text; the blanks before the answer; and the rest."""
    asking = _rendered(form, turns, images, False)
    answered, _, tail = _rendered(form, [*turns, ("assistant", "")], images, True).partition(
        mark(len(turns))
    )
    for number, (role, text) in enumerate(turns):
        if role in (CALL, TOOLS):
            _require_tools(text, asking)
        elif mark(number) not in asking:
            raise InvalidValueError(f"this model's chat template leaves out a turn of the {role}")
    if _OPEN_THOUGHT.search(asking):  # An answer must not be taught inside a thought.
        asking = answered.rstrip(" ")
    if not answered.startswith(asking):
        return asking, "", tail
    # Markup before the answer belongs to the prompt, and a space to the answer's first token.
    prompt = answered.rstrip(" ") if answered[len(asking) :].strip() else asking
    return prompt, answered[len(prompt) :], tail


def written_call(form: dict[str, Any], text: str) -> str:
    """All that the template puts after the prompt, for an answer that calls tools."""
    if "template" not in form:
        raise InvalidValueError("this model has no chat template, and so no form for tools")
    prompt, whole = framed(form, _ASKING, 0)[0], _rendered(form, [*_ASKING, (CALL, text)], 0, True)
    _require_tools(text, whole[len(prompt) :] if whole.startswith(prompt) else "")
    return whole[len(prompt) :]


def _require_tools(text: str, rendered: str) -> None:
    listed = (one.get("function", one) for one in json.loads(text) if isinstance(one, dict))
    if not all(str(one.get("name")) in rendered for one in listed):
        raise InvalidValueError("this model's chat template has no form for tools, or their calls")


def _messages(turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    """Some templates match a tool's answer to its call by an id of nine characters."""
    unanswered: list[dict[str, Any]] = []
    for number, (role, text) in enumerate(turns):
        if role == CALL:
            said = "".join(one for one in json.loads(text) if isinstance(one, str))
            calls = [
                {"id": f"c{number:04}{place:04}", "type": "function", "function": one}
                for place, one in enumerate(json.loads(text))
                if isinstance(one, dict)
            ]
            unanswered = calls[::-1]
            yield {"role": "assistant", "content": said, "tool_calls": calls}
        elif role == "tool" and unanswered:
            names = {
                "name": unanswered[-1]["function"]["name"],
                "tool_call_id": unanswered.pop()["id"],
            }
            yield {"role": role, "content": mark(number), **names}
        elif role != TOOLS:
            yield {"role": role, "content": mark(number)}


def _rendered(form: dict[str, Any], turns: Sequence[Turn], images: int, answered: bool) -> str:
    """The images go with the user's first turn."""
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = list(_messages(turns))
    tools = [one for role, text in turns if role == TOOLS for one in json.loads(text)]
    for message in messages if form["has_parts"] else ():
        shown, images = (images, 0) if message["role"] == "user" else (0, images)
        message["content"] = [
            *[{"type": "image"}] * shown,
            {"type": "text", "text": message["content"]},
        ]
    try:
        rendered = render_jinja_template(
            [messages],
            tools=tools or None,
            chat_template=form["template"],
            add_generation_prompt=not answered,
            enable_thinking=False,
            strftime_now=date.fromisoformat(form["date"]).strftime,
            **form["special_tokens"],
        )
    except (TemplateError, TypeError) as error:
        raise InvalidValueError(f"this model's chat template refuses the turns: {error}") from error
    return rendered[0][0]
