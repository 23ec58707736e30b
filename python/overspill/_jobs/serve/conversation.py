"""The fields of a chat request that make its prompt."""

import re
from typing import Any

from ..._data.examples import Conversation
from ..._data.messages import read_messages
from ..._data.values import RowValues
from ..._models.chat.message_form import REASONING_FIELDS
from ..batching.source import Source
from . import limits
from .body import Body

_ROLES = "system", "developer", "user", "assistant", "tool"
# Clients send back the whole of a message that they were given.
_HARMLESS_IN_MESSAGES = "annotations", "parsed", "cache_control", "provider_specific_fields"


def read_conversation(body: Body, source: Source) -> Conversation:
    given = body.take("messages", list, is_required=True)
    if not 0 < len(given) <= limits.MESSAGES:
        raise body.error("messages", f"must have from 1 to {limits.MESSAGES:,} messages")
    checked = [_message(each, f"messages[{index}]") for index, each in enumerate(given)]
    messages = read_messages(RowValues({"messages": checked}, "the request"), "messages")
    variables = _variables(body, str(source.tokenizer.chat_template))
    return Conversation("the request", messages, _tools(body, source), None, variables)


def _message(given: Any, path: str) -> dict[str, Any]:
    body = Body(given, path)
    role = body.only("role", *_ROLES)
    if role is None:
        raise body.error("role", "is required")
    content = body.take("content")
    if not isinstance(content, str | list | None):
        raise body.error("content", "must be a string, or a list of parts")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        inner = Body(part, f"{path}.content[{index}]")
        if inner.take("type") not in ("text", "refusal"):
            raise inner.error("type", 'must be "text". This server reads no media, file or URL.')
    message = {"role": role, "content": content, "tool_calls": body.take("tool_calls", list)}
    for name in ("name", "tool_call_id", "refusal", *REASONING_FIELDS):
        message[name] = body.take(name, str)
    body.check_nothing_is_left(_HARMLESS_IN_MESSAGES)
    if content is None and role != "assistant":
        raise body.error("content", "is required")
    return message | {"content": content or ""}


def _tools(body: Body, source: Source) -> list[Any] | None:
    tools: list[Any] = body.take("tools", list) or []
    for index, tool in enumerate(tools):
        outer = Body(tool, f"tools[{index}]")
        outer.only("type", "function")
        function = Body(outer.take("function", dict, True), f"tools[{index}].function")
        if not re.fullmatch(r"[\w.-]+", function.take("name", str, is_required=True)):
            raise function.error("name", "may have only letters, digits, and _ . -")
        function.take("parameters", dict)
        function.only("strict", False)
    if body.only("tool_choice", "auto", "none") == "none" or not tools:
        return None
    if source.call_form is None:
        raise body.error(
            "tools",
            "cannot be used: this model's chat template has no calls to tools in a known form",
            "unsupported_parameter",
        )
    return tools


def _variables(body: Body, template: str) -> dict[str, Any]:
    variables: dict[str, Any] = body.take("chat_template_kwargs", dict) or {}
    effort = body.take("reasoning_effort", str)
    if effort == "none" and "enable_thinking" in template:
        return variables | {"enable_thinking": False}
    if effort is not None and "reasoning_effort" not in template:
        cause = "is not a setting of this model's chat template. Remove it."
        raise body.error("reasoning_effort", cause, "unsupported_parameter")
    return variables if effort is None else variables | {"reasoning_effort": effort}
