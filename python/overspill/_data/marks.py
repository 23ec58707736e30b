"""The fields by which other trainers' formats say what must not be learned, or is not text."""

from collections.abc import Collection
from typing import Any

from .file_rows import folded
from .values import RowValues, shown

# OpenAI's, LLaMA-Factory's, Axolotl's, ms-swift's and others. 0 or false leaves an answer out.
_WEIGHTS = ("weight", "loss_weight", "train")
_MESSAGE_WEIGHTS = (*_WEIGHTS, "training", "loss", "loss_scale", "loss_mask", "step_loss_mask")
_FEEDBACK = ("label", "kto_tag")
_PREFERENCES = (
    *("chosen", "rejected", "chosen_response", "rejected_response"),
    *("rejected_message", "rejected_messages", "preferred_output", "non_preferred_output"),
    *("preferred_completion", "non_preferred_completion", "completions"),
)
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MEDIA_LINKS = tuple(
    f"{kind}_{link}"
    for kind in ("image", "img", "video", "audio")
    for link in ("url", "urls", "path", "paths", "file")
)
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PART_MASKS = ("train_detail", "train_details", "training_detail", "mask")
ROW_MARKS = frozenset([*_WEIGHTS, *_FEEDBACK, *_PREFERENCES, *_MEDIA, *_MEDIA_LINKS, *_TOKEN_MASKS])
MESSAGE_MARKS = frozenset([*_MESSAGE_WEIGHTS, *_FEEDBACK, "masked"])
_DISAPPROVING = {"no", "bad", "rejected", "undesirable"}


def check_no_preference(row: RowValues) -> None:
    if name := row.first_filled(_PREFERENCES):
        raise row.error(
            f'"{name}" makes this preference data, which needs another loss. Train on it with TRL '
            "(overspill works with its trainers). To learn only the preferred answers here, name "
            "them with --text-field, or with --prompt-field and --answer-field."
        )


def check_only_text(values: RowValues, remedy: str = "") -> None:
    if name := values.first_filled(_MEDIA):
        raise _not_text(values, name, remedy)


def check_no_link_to_media(row: RowValues, used: Collection[str]) -> None:
    """Beside a text such a link says where that came from, but a question may be about it."""
    if name := row.first_filled(name for name in _MEDIA_LINKS if name not in used):
        raise _not_text(row, name)


def first_media(row: RowValues, used: Collection[str]) -> str | None:
    """The field that holds images, audio or video, or a link to them."""
    return row.first_filled(name for name in (*_MEDIA, *_MEDIA_LINKS) if name not in used)


def has_good_feedback(row: RowValues, used: Collection[str]) -> bool:
    """Whether its last answer is marked as good, as for KTO. Raises if it is marked as bad."""
    names = [name for name in _FEEDBACK if name not in used and row.is_filled(name)]
    for name, value in ((name, row.get(name)) for name in names):
        if _number(value) in (0, -1) or folded(str(value)) in _DISAPPROVING:
            raise row.error(
                f'"{name}" is {shown(value)}, which marks this row as unwanted. Train on such '
                "feedback with TRL's KTOTrainer, or remove the unwanted rows. If the field means "
                "something else, rename it."
            )
    return any(_number(row.get(name)) == 1 for name in names)


def is_row_learned(row: RowValues, used: Collection[str]) -> bool:
    if name := row.first_filled(_TOKEN_MASKS):
        raise _partial(row, name)
    # A weight that is no number is about something else.
    names = [name for name in _WEIGHTS if name not in used and _number(row.get(name)) is not None]
    return all(_switch(row, name) for name in names)


def is_message_learned(message: RowValues, is_assistant: bool) -> bool:
    names = [name for name in _MESSAGE_WEIGHTS if message.is_filled(name)]
    names += [name for name in _FEEDBACK if _number(message.get(name)) in (0, 1)]
    says = {_switch(message, name) for name in names}
    if message.is_filled("masked"):  # torchtune's.
        says.add(not _switch(message, "masked"))
    if not is_assistant:
        if any(_is_true(message.get(name)) for name in ("train", "training", "loss")):
            raise message.error(
                "it is marked to be learned, and only the assistant's messages can be. Remove the "
                "mark, or give the conversation as text."
            )
        return True
    if name := message.first_filled(_PART_MASKS):
        raise _partial(message, name)
    if len(says) > 1:
        raise message.error("its marks disagree on whether to learn it. Keep one of them.")
    return all(says)


def _not_text(values: RowValues, name: str, remedy: str = "") -> Exception:
    return values.error(
        f'it has "{name}", and only text can be trained on. Train on it with TRL, or remove '
        f"that field if the text does not depend on it{remedy}."
    )


def _partial(values: RowValues, name: str) -> Exception:
    return values.error(
        f'"{name}" chooses what to learn in a way that is not supported. Remove it, and give each '
        'answer that is not to be learned a "weight" of 0.'
    )


def _switch(values: RowValues, name: str) -> bool:
    if (number := _number(values.get(name))) not in (0, 1):
        raise values.error(
            f"its {name} is {shown(values.get(name))}. Use 0 or 1, or rename the field if it is "
            "not about the loss."
        )
    return number == 1


def _is_true(value: Any) -> bool:
    return folded(str(value)) == "true"


def _number(value: Any) -> float | None:
    """A table holds numbers, true and false as text."""
    text = folded(str(value))
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
