"""What is known of a model, in a folder or on the hub, without building it."""

import os
from typing import Any

import transformers

from ..._native import FormatError
from . import weights
from .entry import FileEntry
from .errors import explaining_failure
from .hub import hub_arguments, one_commit
from .limits import check_limits
from .location import prepare_location
from .quantization import check_not_modelopt, check_quantization


def check_config(source: str, **kwargs: Any) -> dict[str, Any]:
    """Its content. Raises if it is missing, damaged or of a kind that cannot be offloaded."""
    if not (source.endswith(".json") and os.path.isfile(source)):
        prepare_location(source, kwargs.get("subfolder"))
    hub = hub_arguments(kwargs)
    path = os.path.join(source, hub.get("subfolder", ""), "config.json")
    if os.path.isdir(source) and not os.path.isfile(path):
        raise FormatError(f"{source} is not a model folder: it has no config.json")
    with explaining_failure(source):
        settings = transformers.PreTrainedConfig.get_config_dict(source, **hub)[0]
        check_quantization(source, settings)
        if not os.path.isfile(source):
            check_not_modelopt(source, **hub)
        check_limits(source, settings | kwargs)
    return dict(settings)


def read_config(source: str, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The model's config with `kwargs` applied, and those of them that are not settings of it."""
    kwargs.setdefault("trust_remote_code", False)
    with one_commit(), explaining_failure(source):
        check_config(source, **kwargs)
        config, unused = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **kwargs
        )
    if config.dtype is not None and not getattr(config.dtype, "is_floating_point", False):
        raise FormatError(
            f"the config.json of {source} gives dtype as {config.dtype}, which is not a "
            "floating-point type"
        )
    return config, {key: value for key, value in unused.items() if key in kwargs}


def find_tensors(
    source: str, variant: str | None, use_safetensors: bool | None, **hub: Any
) -> dict[str, FileEntry]:
    """Where each tensor of a single or sharded checkpoint is. Downloads it if need be."""
    with one_commit(), explaining_failure(source):
        settings = transformers.PreTrainedConfig.get_config_dict(source, **hub)[0]
        paths, _ = weights.resolve(
            transformers.modeling_utils._get_resolved_checkpoint_files,
            source,
            variant=variant,
            gguf_file=None,
            use_safetensors=use_safetensors,
            user_agent=None,
            transformers_explicit_filename=settings.get("transformers_weights"),
            download_kwargs=hub,
        )
    return weights.read_entries(paths)
