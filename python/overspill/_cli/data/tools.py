"""Bringing tools, and calls to them, into the form that chat templates take."""

from typing import Any

from .json_records import parse_cell
from .values import Values, shown


def read_tools(row: Values) -> list[Any] | None:
    """`functions` is OpenAI's older name. It and LLaMA-Factory give each function bare."""
    if row.is_filled("tools") and row.is_filled("functions"):
        raise row.error('it has both "tools" and "functions". Remove one.')
    name = "functions" if row.is_filled("functions") else "tools"
    tools = [_parsed(tool, row, name) for tool in row.items(name)]
    return [_with_whole_numbers(_wrapped(tool)) for tool in tools] or None


def read_calls(value: Any, message: Values) -> list[dict[str, Any]]:
    """One call or a list, as JSON text or not."""
    value = _parsed(value, message, "the call")
    return [_call(call, message) for call in (value if isinstance(value, list) else [value])]


def _call(given: Any, message: Values) -> dict[str, Any]:
    call = _wrapped(_parsed(given, message, "the call"))
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise message.error(
            f'the call {shown(given)} is not like {{"name": ..., "arguments": ...}}'
        )
    function = {key: value for key, value in function.items() if value is not None}
    for other in ("parameters", "args"):
        if other in function and "arguments" not in function:
            function["arguments"] = function.pop(other)
    # Text stays as it is, since some templates take that.
    arguments = function.get("arguments") or {}
    if not isinstance(_parsed(arguments, message, "arguments"), dict):
        raise message.error(f"the arguments {shown(arguments)} are not a JSON object")
    others = {key: value for key, value in call.items() if value is not None}
    # Some templates print the keys in their order, and a model must write the name first.
    function = {"name": None} | function | {"arguments": _with_whole_numbers(arguments)}
    return {"type": "function"} | others | {"function": function}


def _wrapped(given: Any) -> Any:
    if not isinstance(given, dict) or given.get("function") or "name" not in given:
        return given
    function = {key: value for key, value in given.items() if key not in ("id", "type", "function")}
    identifier = {"id": given["id"]} if given.get("id") else {}
    return identifier | {"type": "function", "function": function}


def _parsed(value: Any, values: Values, name: str) -> Any:
    return parse_cell(value, values.where, name) if isinstance(value, str) else value


def _with_whole_numbers(value: Any) -> Any:
    """Parquet holds 2 as 2.0 if another row has 2.5, and the format must make no difference."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
