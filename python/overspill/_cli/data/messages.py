"""Bringing chat messages, OpenAI's or ShareGPT's, into the form that chat templates take."""

from typing import Any

from .examples import Message
from .json_records import parse_cell
from .records import folded
from .values import Values, shown

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_KEYS = {"role", "from", "content", "value"}


def read_messages(row: Values, name: str) -> list[Message]:
    messages = []
    for number, item in enumerate(row.items(name), 1):
        where = f'{row.where}, message {number} of "{name}"'
        if not isinstance(item, dict):
            raise Values({}, where).error(
                f'{shown(item)} is not like {{"role": ..., "content": ...}}'
            )
        messages.append(_message(Values(item, where)))
    return messages


def _message(given: Values) -> Message:
    role = given.text("from" if given.is_filled("from") else "role")
    if folded(role) not in _ROLES:
        raise given.error(f"the role is {shown(role)}. Use system, user, assistant or tool.")
    # Parquet gives each message every other message's fields, as nulls.
    others = {
        folded(name): given.get(name)
        for name, value in given.fields.items()
        if folded(name) not in _KEYS and value not in (None, [])
    }
    if others.get("weight", 1) not in (0, 1):
        raise given.error(f"its weight is {shown(others['weight'])}. Use 0 or 1.")
    if "tool_calls" in others:
        others["tool_calls"] = [_tool_call(call, given) for call in given.items("tool_calls")]
    key = "value" if given.has("value") and not given.is_filled("content") else "content"
    content = given.get(key)
    if content is None and "tool_calls" in others:
        content = ""
    elif isinstance(content, list):
        content = "".join(_text_part(part, given) for part in content)
    else:
        content = given.text(key)
    return {"role": _ROLES[folded(role)], "content": content} | others


def _text_part(part: Any, message: Values) -> str:
    if not isinstance(part, dict) or part.get("type") != "text":
        raise message.error(f"it holds {shown(part)}, and only text can be trained on")
    return Values(part, message.where).text("text")


def _tool_call(call: Any, message: Values) -> Any:
    """OpenAI writes the arguments as a string, which templates would quote a second time."""
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        arguments = parse_cell(function["arguments"], message.where, "arguments")
        return call | {"function": function | {"arguments": arguments}}
    return call
