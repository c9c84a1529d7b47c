"""The turns of a chat, from the layouts that chat data comes in."""

import json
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
    **dict.fromkeys(("observation", "function"), "tool"),
}
#: The roles of an assistant's calls of tools, and of the tools on offer. Their texts are JSON.
CALL, TOOLS = "tool_call", "tools"
#: Opens an answer that calls tools, before its JSON.
CALL_MARK = "\x02"


def is_chat(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Mapping)


def as_turns(messages: Any) -> tuple[Turn, ...]:
    """Each message is a dict, or a role and a text. An empty system prompt is none."""
    if not isinstance(messages, list | tuple):
        raise InvalidValueError(f"messages must be a list, not {shown(messages)}")
    return tuple(turn for turn in map(_as_turn, messages) if turn != ("system", ""))


def split_answer(turns: Sequence[Turn]) -> tuple[Sequence[Turn], str]:
    """The turns before the assistant's last one, and that one's text."""
    last = max(
        (place for place, (role, _) in enumerate(turns) if role in ("assistant", CALL)), default=0
    )
    if not last:
        raise InvalidValueError("messages must have a prompt, and then the assistant's answer")
    return turns[:last], CALL_MARK * (turns[last][0] == CALL) + turns[last][1]


def is_call(y: Any) -> bool:
    return isinstance(y, Mapping) and bool(y.get("tool_calls") or y.get("function_call"))


def as_answer(y: Any) -> Any:
    """A message that calls tools becomes a text."""
    return CALL_MARK + _as_turn(y)[1] if is_call(y) else y


def as_one_text(turns: Sequence[Turn]) -> str:
    """For a model that has no chat template. Roles are named where there are earlier answers."""
    if any(role in (CALL, TOOLS) for role, _ in turns):
        raise InvalidValueError("this model has no chat template, and so no form for tools")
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
        if calls := given.get("tool_calls") or given.get("function_call"):
            return CALL, _as_calls(text, calls)
    elif isinstance(message, list | tuple) and len(message) == 2:
        role, text = message
    if role in (CALL, "function_call"):
        return CALL, _as_calls(None, text)
    if role == TOOLS:
        return TOOLS, json.dumps(_listed(text), ensure_ascii=False)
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


def _as_calls(words: Any, calls: Any) -> str:
    """A list of anything that is said first, and then each call's name and arguments."""
    found: list[Any] = [words.strip()] if isinstance(words, str) and words.strip() else []
    for call in _listed(calls):
        if isinstance(call, str) and not found:
            found.append(call)
            continue
        own = call.get("function") or call if isinstance(call, Mapping) else {}
        if not (isinstance(own, Mapping) and isinstance(own.get("name"), str)):
            raise InvalidValueError(f"a call of a tool must have a name, unlike {shown(call)}")
        found.append({"name": own["name"], "arguments": _listed(own.get("arguments") or {})[0]})
    return json.dumps(found, ensure_ascii=False, default=str)


def _listed(value: Any) -> list[Any]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"{shown(value)} is about tools, and is not JSON") from error
    return list(value) if isinstance(value, list | tuple) and value else [value]
