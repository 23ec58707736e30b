"""Reading a model's generation_config.json, which transformers hardly checks until it is used."""

from collections.abc import Callable
from typing import Any

import transformers

from .._base.errors import first_line
from .._files.model.hub import find_file
from .._native import FormatError

_FILE = "generation_config.json"
_WHOLE_NUMBERS = """top_k min_length min_new_tokens no_repeat_ngram_size bos_token_id pad_token_id
    encoder_no_repeat_ngram_size forced_bos_token_id"""
_COUNTS = "prefill_chunk_size prompt_lookup_num_tokens assistant_early_exit"
_NUMBERS = """temperature top_p min_p typical_p epsilon_cutoff eta_cutoff repetition_penalty
    encoder_repetition_penalty guidance_scale max_time"""
_TOKENS = """eos_token_id forced_eos_token_id decoder_start_token_id suppress_tokens
    begin_suppress_tokens"""
_KINDS: list[tuple[str, str, Callable[[Any], bool]]] = [
    (_WHOLE_NUMBERS, "a whole number", lambda value: _is_whole(value)),
    (_COUNTS, "1 or more", lambda value: _is_whole(value) and value > 0),
    (_NUMBERS, "a number", lambda value: isinstance(value, int | float)),
    (_TOKENS, "a token's number, or a list of them", lambda v: all(map(_is_whole, as_list(v)))),
    ("stop_strings", "text", lambda v: all(each and isinstance(each, str) for each in as_list(v))),
]


def read_generation_settings(source: str, config: Any, **hub: Any) -> Any:
    """Without the file, they come from the model's config."""
    try:
        if find_file(source, _FILE, **hub):
            settings = transformers.GenerationConfig.from_pretrained(source, **hub)
        else:
            settings = transformers.GenerationConfig.from_model_config(config)
    except Exception as error:  # The JSON reader and each setting's check have their own.
        raise FormatError(f"cannot read {_FILE} of {source}: {first_line(error)}") from error
    for names, kind, is_right in _KINDS:
        for name in names.split():
            if (value := getattr(settings, name, None)) is not None and not is_right(value):
                raise FormatError(
                    f"{name} in the generation settings of {source} must be {kind}, and is "
                    f"{value!r:.60}"
                )
    return settings


def as_list(setting: Any) -> list[Any]:
    """Of a setting that may be absent, one value or several."""
    return [] if setting is None else setting if isinstance(setting, list) else [setting]


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < 2**63
