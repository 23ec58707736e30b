"""Telling from a row's fields what kind of example it is."""

from collections.abc import Collection, Iterable

from .._native import FormatError
from . import conversations, marks
from .examples import Conversation, Document, Example, in_pieces
from .file_rows import FileRow, Tally, folded, no_field
from .messages import read_messages
from .settings import FieldSettings
from .values import RowValues

# The fields that each kind needs. The last holds the answer.
_KINDS = [
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
]


class Fields:
    """The fields to train on: those that the user named, or else any of the usual."""

    def __init__(self, settings: FieldSettings) -> None:
        self._named = settings.named_fields
        self._kinds = [self._named] if self._named else _KINDS
        names = (name for kind in self._kinds for name in kind)
        self._read = {*map(folded, names), *conversations.FIELDS, *marks.ROW_MARKS}

    def are_among(self, names: Iterable[str]) -> bool:
        present = set(map(folded, names))
        return any(present.issuperset(map(folded, kind)) for kind in self._kinds)

    def may_use(self, name: str) -> bool:
        return folded(name) in self._read

    def missing(self, where: str, names: Collection[str]) -> FormatError:
        if not self._named:
            marks.check_no_preference(RowValues(dict.fromkeys(names, True), where))
        given = set(map(folded, names))
        nearest = max(self._kinds, key=lambda kind: len(given.intersection(map(folded, kind))))
        absent = next(name for name in nearest if folded(name) not in given)
        others = "; ".join(" and ".join(kind) for kind in self._kinds if kind != nearest)
        usual = others and f". These fields need no flag either: {others}"
        remedy = (
            "Name the one to train on with --text-field, or a question and its answer with "
            f"--prompt-field and --answer-field{usual}"
        )
        return no_field(where, f'"{absent}"', names, remedy)

    def example(self, file_row: FileRow, tally: Tally) -> Example | None:
        """None if the row is marked to be left out."""
        row = RowValues(file_row.fields, file_row.where, file_row.is_from_table)
        kind = self._kind_of(row)
        used = set(map(folded, kind))
        if not marks.is_row_learned(row, used):
            tally.add("Left out {} rows that are marked not to be learned", row.where)
            return None
        if len(kind) == 1 and not (
            used & {"messages", "conversations"} or (self._named and row.holds_messages(kind[0]))
        ):
            return self._document(row, kind[0])
        marks.check_only_text(row)
        marks.check_no_link_to_media(row, used)
        conversation = self._conversation(row, kind)
        if marks.has_good_feedback(row, used):
            return conversations.with_only_last_answer(conversation)
        return conversation

    def _kind_of(self, row: RowValues) -> tuple[str, ...]:
        present = [kind for kind in self._kinds if all(map(row.has, kind))]
        if not present:
            raise self.missing(row.where, row.fields)
        if not self._named:
            marks.check_no_preference(row)
        filled = [kind for kind in present if row.is_filled(kind[-1])] or present[:1]
        if len(filled) > 1:
            first, second = (f'"{kind[-1]}"' for kind in filled[:2])
            flags = ", or with ".join(_flags_for(kind, row) for kind in filled[:2])
            raise row.error(f"it has both {first} and {second}. Choose one, with {flags}.")
        return filled[0]

    def _document(self, row: RowValues, name: str) -> Document:
        if not self._named:
            marks.check_only_text(row, ", or pass --text-field text")
            # Beside a text, any other label is its class.
            if folded(str(row.get("label"))) == "false" or row.is_filled("kto_tag"):
                marks.has_good_feedback(row, ())
        text = row.text(name)
        if not self._named:
            conversations.check_no_answer_beside(row, text)
        return Document(row.where, in_pieces([text]) if text.strip() else ())

    def _conversation(self, row: RowValues, kind: tuple[str, ...]) -> Conversation:
        if len(kind) == 1:
            return conversations.of_messages(row, read_messages(row, kind[0]), kind)
        if kind == ("instruction", "output") and not self._named:
            return conversations.of_instruction(row)
        if self._named and row.is_filled(kind[-1]) and not row.first_filled(kind[:-1]):
            raise row.error(f'it has an answer, but "{kind[0]}" is empty. Fill that, or remove it.')
        return conversations.of_question(row, kind[:-1], kind[-1], bool(self._named))


def _flags_for(kind: tuple[str, ...], row: RowValues) -> str:
    if len(kind) == 1:
        return f"--text-field {kind[0]}"
    prompts = [kind[0], *["input"] * (kind[0] == "instruction" and row.has("input"))]
    return "".join(f"--prompt-field {name} " for name in prompts) + f"--answer-field {kind[1]}"
