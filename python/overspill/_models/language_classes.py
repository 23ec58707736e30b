"""Which of transformers' classes run a checkpoint as a language model."""

from typing import Any

import transformers


def language_classes(config: Any) -> list[Any]:
    """Those that take text and write text. The first keeps every tensor, such as a vision tower's.

    A multimodal model may have a second class, of its text layers alone.
    """
    if config.is_encoder_decoder:
        return _listed(transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, config)
    names = config.architectures or []
    if any(name.endswith("ForMaskedLM") for name in names):
        return []
    causal = _listed(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, config)
    multimodal = [
        kind
        for kind in _listed(transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, config)
        # One with a `generate` of its own needs a picture, or writes something other than text.
        if causal or getattr(kind, "generate", None) is transformers.GenerationMixin.generate
    ]
    named = [
        kind
        for name in names
        if (kind := getattr(transformers, name, None))
        and (kind in multimodal or (causal and name.endswith(("ForCausalLM", "LMHeadModel"))))
    ]
    whole = named or (multimodal if not (names and causal) else [])
    return list(dict.fromkeys([*whole, *causal]))


def config_for(kind: Any, config: Any) -> Any:
    """The part of `config` that the class is built from."""
    is_text_alone = kind.config_class is config.sub_configs.get("text_config")
    return config.get_text_config() if is_text_alone else config


def _listed(mapping: Any, config: Any) -> list[Any]:
    return [mapping[type(config)]] if type(config) in mapping else []
