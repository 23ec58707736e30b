"""Applying the adapter that `from_pretrained` found, all of it."""

from typing import Any

from ..._files.model.hub import hub_arguments
from ..._native import FormatError


def apply_adapter(model: Any, source: str, **arguments: Any) -> Any:
    """Takes the arguments of transformers' `load_adapter`, and returns its lists of keys."""
    try:
        return _load_whole(model, source, arguments)
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise FormatError(
            f"the adapter {source} has weights of other shapes than its base model's. If it is a "
            "classifier's, pass the num_labels that it was trained with."
        ) from error


def _load_whole(model: Any, source: str, arguments: dict[str, Any]) -> Any:
    info = model.load_adapter(source, **arguments)
    if not (info.missing_keys and info.unexpected_keys):
        return info
    # transformers finds no place for some tensors, such as DoRA's magnitudes, and only warns.
    hub = hub_arguments(arguments["adapter_kwargs"])
    missing = set_adapter_weights(model, source, arguments["adapter_name"], **hub)
    info.missing_keys, info.unexpected_keys = info.missing_keys & missing, set()
    return info


def set_adapter_weights(model: Any, source: str, adapter: str, **hub: Any) -> set[str]:
    """For an adapter that transformers has put in the model. Returns the keys that were not set."""
    import peft

    saved = peft.load_peft_weights(source, device="cpu", **hub)
    saved = {name.removeprefix("base_model.model."): value for name, value in saved.items()}
    result: Any = peft.set_peft_model_state_dict(model, saved, adapter)
    for name in result.unexpected_keys:
        raise FormatError(
            f"the adapter {source} does not fit {type(model).__name__}, which has no place for "
            f"{name}. Pass the auto_class that it was trained with."
        )
    return set(result.missing_keys)
