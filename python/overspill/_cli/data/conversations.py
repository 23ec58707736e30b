"""Making a conversation of a row's fields, with none that matters left over."""

from collections.abc import Sequence
from typing import Any

from .examples import Conversation, Message, is_answer
from .json_records import parse_cell
from .messages import read_messages
from .records import folded
from .tools import read_tools
from .values import Values, is_text, shown

_SYSTEMS = ("system", "system_prompt")
_CONTEXTS = ("instruction", "input", "context", "documents", "history")
_ANSWERS = ("completion", "output", "response", "answer")
_VARIABLES = "chat_template_kwargs"
FIELDS = frozenset([*_SYSTEMS, *_CONTEXTS, *_ANSWERS, _VARIABLES, "tools", "functions"])


def of_question(row: Values, prompts: Sequence[str], answer: str) -> Conversation:
    """Each side is text, or messages. The texts of several prompts are joined."""
    question: list[Message] = []
    for name in filter(row.holds_messages, prompts):
        # Answers within the prompt are examples or history, and not what is to be learned.
        question += map(_unlearned, read_messages(row, name))
    names = [name for name in prompts if not row.holds_messages(name)]
    read = row.text_or_number if len(prompts) == 1 else row.optional_text
    text = _joined(list(map(read, names)))
    is_plain = not question and not row.holds_messages(answer)
    question += [{"role": "user", "content": text}] * bool(names)
    if row.holds_messages(answer):
        reply = read_messages(row, answer)
        if _turns(reply[: len(question)]) == _turns(question):  # TRL's sets may repeat the prompt.
            reply = reply[len(question) :]
    else:
        reply = [{"role": "assistant", "content": row.text_or_number(answer)}]
    plain = (text, reply[0]["content"]) if is_plain else None
    return of_messages(row, question + reply, [*prompts, answer], plain)


def of_instruction(row: Values) -> Conversation:
    """Alpaca's format."""
    question = _joined([row.text("instruction"), row.optional_text("input")])
    last = [question, row.text_or_number("output")]
    messages = []
    for pair in [*row.items("history"), last]:
        if not isinstance(pair, list) or len(pair) != 2 or not all(map(is_text, pair)):
            raise row.error(f'"history" holds {shown(pair)}, which is not [question, answer]')
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    plain = (last[0], "\n" + last[1]) if len(messages) == 2 else None
    return of_messages(row, messages, ["instruction", "input", "output", "history"], plain)


def of_messages(
    row: Values, messages: list[Message], used: Sequence[str], plain: tuple[str, str] | None = None
) -> Conversation:
    """`used` are the fields that the messages came from."""
    taken = set(map(folded, used))
    for name in (name for name in _SYSTEMS if name not in taken):
        opening = {"role": "system", "content": row.optional_text(name)}
        if opening["content"].strip() and _turns(messages[:1]) != _turns([opening]):
            if messages and messages[0]["role"] == "system":
                raise row.error(f'it has both a "{name}" field and a system message. Remove one.')
            messages, plain = [opening, *messages], None
    _check_nothing_is_left(row, messages, taken)
    tools = read_tools(row)
    return Conversation(row.where, messages, tools, None if tools else plain, _variables(row))


def with_only_last_answer(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    return conversation._replace(messages=[*map(_unlearned, messages[:last]), *messages[last:]])


def _check_nothing_is_left(row: Values, messages: list[Message], taken: set[str]) -> None:
    """Published sets often keep, beside their messages, the fields that those were made from."""
    for name in (name for name in _CONTEXTS if name not in taken and row.is_filled(name)):
        if not all(any(t in m["content"] for m in messages) for t in _texts(row.get(name))):
            raise row.error(
                f'"{name}" is no part of its prompt, and the answer may depend on it. Remove or '
                "rename that field, or add it to the question: --prompt-field can be repeated."
            )
    reply = row.first_filled(name for name in _ANSWERS if name not in taken)
    if reply and messages and messages[-1]["role"] != "assistant":
        raise row.error(
            f'its messages end without an answer, and "{reply}" may be that. If so, name the '
            "two fields with --prompt-field and --answer-field. Otherwise remove it."
        )


def _texts(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for inner in value for text in _texts(inner)]
    return [str(value.get("content", value) if isinstance(value, dict) else value).strip()]


def _variables(row: Values) -> dict[str, Any] | None:
    if not row.is_filled(_VARIABLES):
        return None
    value = row.get(_VARIABLES)
    value = parse_cell(value, row.where, _VARIABLES) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise row.error(f'"{_VARIABLES}" is {shown(value)}, which is not an object')
    return {name: each for name, each in value.items() if each is not None}


def _joined(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else "\n\n".join(part for part in parts if part.strip())


def _turns(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _unlearned(message: Message) -> Message:
    return message | {"weight": 0} if is_answer(message) else message
