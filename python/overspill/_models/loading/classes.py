"""Choosing the class that keeps a checkpoint's head, or that has the one which the caller wants."""

import re
from collections.abc import Mapping
from typing import Any

import transformers

from ..._native import Error

_CLASSIFIERS = {
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "AutoModelForAudioClassification": "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING",
    "AutoModelForVideoClassification": "MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING",
}
_HAS_LABELS = re.compile("Classification|Detection|Segmentation|QuestionAnswering")


def gives_labels(kwargs: Mapping[str, Any]) -> bool:
    return any(map(kwargs.get, ("num_labels", "id2label", "label2id", "problem_type")))


def named_class(config: Any, is_trusted: bool) -> Any:
    """The one that the checkpoint was saved from, as far as its config tells."""
    saved_as = list(config.architectures or [])
    # A model with its own code may reuse the name of a class in transformers.
    own = _own_classes(config, is_trusted)
    names = sorted(
        own, key=lambda n: (own[n] not in saved_as, bool(_HAS_LABELS.search(n)), -len(n))
    )
    names += saved_as
    if config.model_type == "timm_wrapper" and config.num_labels:  # timm names no class.
        names.append("AutoModelForImageClassification")
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    names.append("AutoModelForCausalLM" if causal else "AutoModel")
    found = (getattr(transformers, str(name), None) for name in names)
    return next(each for each in found if isinstance(each, type) and _loads_models(each))


def classifier_class(source: str, config: Any, is_trusted: bool) -> Any:
    """None if the checkpoint's own head has labels."""
    if any(_HAS_LABELS.search(str(name)) for name in config.architectures or []):
        return None
    own = _own_classes(config, is_trusted)
    for name, mapping in _CLASSIFIERS.items():
        if name in own or type(config) in getattr(transformers, mapping):
            return getattr(transformers, name)
    raise Error(
        f"labels were given for {source}, but transformers has no classifier for "
        f"'{config.model_type}' models. Leave them out, or choose the class with auto_class."
    )


def is_in_head(model: Any, name: str) -> bool:
    """Whether that weight lies outside the model's body. timm keeps its head inside."""
    if model.config.model_type == "timm_wrapper":
        heads = getattr(model.timm_model, "pretrained_cfg", {}).get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        return name.startswith(tuple(f"timm_model.{head}." for head in heads))
    return model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")


def _own_classes(config: Any, is_trusted: bool) -> dict[str, str]:
    """The names of the classes in a model's own code, by their auto classes."""
    targets = getattr(config, "auto_map", {}) if is_trusted else {}
    return {
        name: str(target).rpartition(".")[2]
        for name, target in targets.items()
        if name.startswith("AutoModel")
    }


def _loads_models(candidate: type) -> bool:
    is_auto = candidate.__name__.startswith("AutoModel")
    return is_auto or issubclass(candidate, transformers.PreTrainedModel)
