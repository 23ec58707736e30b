"""How a GGUF file's model is to generate."""

from typing import Any

import transformers

from .header import Gguf
from .metadata import Metadata
from .vocabulary import end_tokens, named_tokens


def generation_config_of(gguf: Gguf, vocab_size: int) -> Any:
    named, ends = named_tokens(gguf, vocab_size), end_tokens(gguf, vocab_size)
    advice = Metadata(gguf, "general.sampling.")
    sampling = {
        "temperature": advice.number("temp", None),
        "top_k": advice.whole("top_k", None, least=-1),
        "top_p": advice.number("top_p", None),
        "min_p": advice.number("min_p", None),
    }
    is_greedy = sampling["temperature"] == 0
    sampling = {name: value for name, value in sampling.items() if value and value > 0}
    return transformers.GenerationConfig(
        bos_token_id=named["bos"],
        eos_token_id=ends or None,
        pad_token_id=named["padding"],
        repetition_penalty=advice.positive("penalty_repeat", None),
        **(sampling | {"do_sample": True} if sampling and not is_greedy else {}),
    )
