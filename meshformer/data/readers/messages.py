"""Conversations as data sets spell them, in the one form that chat templates read."""

import ast
import json
from collections.abc import Mapping, Sequence
from typing import Any

from meshformer.data.readers.records import RecordError

Message = dict[str, Any]
# JSON schemas of the functions that an assistant may call.
Tools = Sequence[Mapping[str, Any]] | None

# ShareGPT's names, and those of its descendants.
_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "model"], "assistant"),
    "function_call": "assistant",
    "observation": "tool",
}
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or from pandas as Python writes it."""
    if not (isinstance(value, str) and value.startswith("[")):
        return value
    try:
        return ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def as_messages(value: Any, role: str | None = None) -> list[Message]:
    """Each with a `role` and a `content` that is text. Other keys, as `tool_calls`, are kept.

    With `role`, a plain text is one message.
    """
    if role and value and isinstance(value, str) and not is_conversation(parsed(value)):
        return [{"role": role, "content": value}]
    value = parsed(value)
    if value in (None, ""):
        return []
    if not isinstance(value, list | tuple):
        raise RecordError(
            f"a conversation is a list of messages such as {_EXAMPLE}, not {value!r:.60}."
        )
    return [_message(number, item) for number, item in enumerate(value, 1)]


def _message(number: int, given: Any) -> Message:
    # In Parquet each message has the keys of all the others, as nulls.
    message = {k: x for k, x in given.items() if x is not None} if isinstance(given, dict) else {}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or not given.keys() & {"content", "value", "tool_calls"}:
        raise RecordError(f"message {number} is {given!r:.80}, and must be like {_EXAMPLE}.")
    content = message.pop("content") if "content" in message else message.pop("value", "")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(x, str) for x in parts) else None  # type: ignore[arg-type]
    if not isinstance(content, str):
        raise RecordError(f"message {number} holds more than text, and only text is read.")
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content, **message}
