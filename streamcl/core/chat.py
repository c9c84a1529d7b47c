"""The turns of a chat, from the layouts that chat data comes in."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from streamcl.core.errors import InvalidValueError, shown

#: A role and its text.
Turn = tuple[str, str]
_ROLE_KEYS, _TEXT_KEYS = ("role", "from"), ("content", "value", "text", "parts")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    "developer": "system",
    "observation": "tool",
}


def is_chat(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def as_turns(messages: Any) -> tuple[Turn, ...]:
    """Each message is a dict, or a role and a text. An empty system prompt is none."""
    if not isinstance(messages, list | tuple):
        raise InvalidValueError(f"messages must be a list, not {shown(messages)}")
    return tuple(turn for turn in map(_as_turn, messages) if turn != ("system", ""))


def split_answer(turns: Sequence[Turn]) -> tuple[Sequence[Turn], str]:
    """The turns before the assistant's last one, and that one's text."""
    last = max((place for place, (role, _) in enumerate(turns) if role == "assistant"), default=0)
    if not last:
        raise InvalidValueError("messages must have a prompt, and then the assistant's answer")
    return turns[:last], turns[last][1]


def as_one_text(turns: Sequence[Turn]) -> str:
    """For a model that has no chat template. Roles are named where there are earlier answers."""
    named = any(role == "assistant" for role, _ in turns)
    return "\n".join(f"{role.title()}: {text}" if named else text for role, text in turns)


def _as_turn(message: Any) -> Turn:
    role = text = None
    if isinstance(message, Mapping):
        given = {str(key).lower(): value for key, value in message.items() if value is not None}
        role, text = (
            next((given[key] for key in keys if key in given), None)
            for keys in (_ROLE_KEYS, _TEXT_KEYS)
        )
        if given.get("tool_calls") or given.get("function_call") or role == "function_call":
            raise InvalidValueError("a message calls a tool, and only text can be learned")
    elif isinstance(message, list | tuple) and len(message) == 2:
        role, text = message
    if isinstance(text, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in text]
        text = "\n".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    if not (
        isinstance(role, str) and re.fullmatch(r"\s*\w{1,32}\s*", role) and isinstance(text, str)
    ):
        raise InvalidValueError(
            f"each message must have a role, and a text as its content, unlike {shown(message)}"
        )
    return _ROLES.get(role := role.strip().lower(), role), text.replace("\r\n", "\n").strip()
