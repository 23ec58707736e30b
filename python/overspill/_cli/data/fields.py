"""Telling from a row's fields what kind of example it is."""

import json
from collections.abc import Iterable

from ..._native import FormatError
from .examples import Conversation, Document, Example, Message, in_pieces, is_answer
from .messages import read_messages
from .records import Record, Tally, folded
from .values import Values, is_text, shown

# The fields that each kind needs. The last holds the answer.
_KINDS = [
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
]
_OPTIONAL = {"input", "system", "history", "tools"}


class Fields:
    """The fields to train on: the one that `--text-field` names, or else any of the usual."""

    def __init__(self, text_field: str | None) -> None:
        self._named = text_field
        self._kinds = _KINDS if text_field is None else [(folded(text_field),)]

    def are_among(self, names: Iterable[str]) -> bool:
        present = set(map(folded, names))
        return any(present.issuperset(kind) for kind in self._kinds)

    def may_use(self, name: str) -> bool:
        return folded(name) in _OPTIONAL.union(*self._kinds)

    def missing(self, where: str, names: Iterable[str]) -> FormatError:
        present = ", ".join(json.dumps(n, ensure_ascii=False) for n in names)[:200]
        others = "".join(f", or give {' and '.join(kind)}" for kind in self._kinds[1:])
        return FormatError(
            f'{where}: there is no "{self._named or "text"}" field, only '
            f"{present or 'an empty object'}. Name the one to train on with --text-field{others}."
        )

    def example(self, record: Record, tally: Tally) -> Example:
        row = Values(record.fields, record.where, record.is_from_table)
        name = self._kind_of(row, tally)[0]
        if self._named is not None:
            name = self._named
            if row.holds_messages(name) or folded(name) in ("messages", "conversations"):
                return _conversation(row, read_messages(row, name))
        if self._named is not None or name == "text":
            text = row.text(name)
            return Document(row.where, in_pieces([text]) if text.strip() else ())
        for unused in ("context", *(() if name == "instruction" else ("input", "history"))):
            if row.is_filled(unused):
                tally.add(f'Did not use "{unused}" in {{}} rows', row.where)
        if name == "prompt":
            return _completion(row)
        if name == "instruction":
            return _alpaca(row)
        return _conversation(row, read_messages(row, name))

    def _kind_of(self, row: Values, tally: Tally) -> tuple[str, ...]:
        present = [kind for kind in self._kinds if all(map(row.has, kind))]
        if not present:
            raise self.missing(row.where, row.fields)
        filled = [kind for kind in present if row.is_filled(kind[-1])] or present[:1]
        if len(filled) > 1:
            first, second = (f'"{kind[-1]}"' for kind in filled[:2])
            if filled[0] != ("text",):
                raise row.error(
                    f"it has both {first} and {second}. Remove the one not to train on."
                )
            # Published sets often add the formatted whole beside its parts.
            tally.add(f"Used {first}, and not {second}, in {{}} rows that have both", row.where)
        return filled[0]


def _completion(row: Values) -> Conversation:
    def side(name: str, role: str) -> list[Message]:
        if row.holds_messages(name):
            return read_messages(row, name)
        return [{"role": role, "content": row.text(name)}]

    plain = row.get("prompt"), row.get("completion")
    is_plain = not (row.holds_messages("prompt") or row.holds_messages("completion"))
    # Answers within the prompt are examples or history, and not what is to be learned.
    prompt = [m | {"weight": 0} if is_answer(m) else m for m in side("prompt", "user")]
    return _conversation(row, prompt + side("completion", "assistant"), plain if is_plain else None)


def _alpaca(row: Values) -> Conversation:
    parts = row.text("instruction"), row.optional_text("input")
    last = ["\n\n".join(part for part in parts if part.strip()), row.text("output")]
    messages = []
    for pair in [*row.items("history"), last]:
        if not isinstance(pair, list) or len(pair) != 2 or not all(map(is_text, pair)):
            raise row.error(f'"history" holds {shown(pair)}, which is not [question, answer]')
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    return _conversation(row, messages, (last[0], "\n" + last[1]) if len(messages) == 2 else None)


def _conversation(
    row: Values, messages: list[Message], plain: tuple[str, str] | None = None
) -> Conversation:
    system = row.optional_text("system")
    opening = {"role": "system", "content": system}
    if system.strip() and messages[:1] != [opening]:
        if messages and messages[0]["role"] == "system":
            raise row.error('it has both a "system" field and a system message. Remove one.')
        messages, plain = [opening, *messages], None
    return Conversation(row.where, messages, row.items("tools") or None, plain)
