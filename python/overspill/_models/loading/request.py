"""Settling which class's `from_pretrained` to call, and with what."""

import copy
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from ..._files.gguf.config import config_of, float_dtype
from ..._files.gguf.generation import generation_config_of
from ..._files.gguf.header import Gguf
from ..._files.gguf.location import find_gguf
from ..._files.gguf.weights import weights_of
from ..._files.model import checkpoint
from ..._files.model.adapter import AdapterBase, base_packing, find_adapter_base
from ..._files.model.errors import explaining_failure
from ..._files.model.hub import hub_arguments, settle_revision
from ..._files.model.limits import check_limits
from ..._files.model.location import prepare_location
from ..._files.model.quantization import (
    asked_dtype,
    check_quantization,
    compute_dtype,
    packing_for,
    quantization_of,
    without_quantization,
)
from ..._files.model.schemes import Quantization
from ..._files.pack import Pack, is_pack, read_pack
from ..._native import Error, FormatError
from ..._pool import Allowances
from ..._torch import interop
from .classes import classifier_class, gives_labels, named_class
from .sentences import sentence_class

_PLACEMENTS = (
    "device_mesh",
    "distributed_config",
    "offload_folder",
    "state_dict",
    "tp_plan",
    "tp_size",
)
_AUTOMATIC_MAPS = "auto", "balanced", "balanced_low_0", "sequential"
# The classes for adapters that bring a head of their own, by PEFT's names for their tasks.
_HEADS = {
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


class LoadRequest(NamedTuple):
    source: str
    base: str  # Where the config is: `source`, or the model that an adapter there names.
    pack: Pack | None
    loader: Any
    arguments: dict[str, Any]
    allows_new_head: bool
    applies_adapter: bool
    gguf: Gguf | None  # The headers of `base`, if that is GGUF.
    is_quantized: bool  # In its files.
    quantization: Quantization | None  # Of its safetensors.
    packing: Quantization | None  # What is done to its floats as they load.
    packed_dtype: torch.dtype | None  # What they are first converted to.


def device_for(device_map: Any, device: interop.DeviceLike) -> interop.DeviceLike:
    """Where to compute. The budgets do what a map that names no modules asks for."""
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map == "disk":
        raise Error(
            "overspill.load takes no device_map that places modules: gpu, ram and disk say where "
            "weights go"
        )
    if device is not None or device_map in (None, *_AUTOMATIC_MAPS):
        return device
    if isinstance(device_map, int):
        return f"cuda:{device_map}" if torch.cuda.is_available() else None
    return str(device_map)


def allowances_for(max_memory: Any, device: torch.device) -> Allowances:
    """It may name other cards too, which a process does not use."""
    if not isinstance(max_memory, Mapping | None):
        raise Error('max_memory must be a dict, such as {0: "20GiB", "cpu": "60GiB"}')
    sizes = max_memory or {}
    on_card = sizes.get(device.index) if device.type == "cuda" else None
    return Allowances(*(interop.limit("max_memory", each) for each in (on_card, sizes.get("cpu"))))


def request_for(
    source: str, auto_class: Any, kwargs: dict[str, Any], device: torch.device = interop.CPU
) -> LoadRequest:
    """Reads only configs, and raises for a model that cannot be offloaded.

    `PreTrainedModel` as the class asks for the one of transformers' that the config names.
    """
    kwargs, has_labels = dict(kwargs), gives_labels(kwargs)
    may_be_sentences = auto_class is None and not has_labels
    auto_class = None if auto_class is transformers.PreTrainedModel else auto_class
    for name in _PLACEMENTS:
        if kwargs.pop(name, None) is not None:
            raise Error(f"overspill.load takes no {name}: gpu, ram and disk say where weights go")
    is_packing_chosen = "quantization_config" in kwargs
    wanted = kwargs.pop("quantization_config", None)
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    dtype = _dtype(kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
    given = kwargs.pop("adapter_kwargs", None)
    asked = hub_arguments(kwargs)
    if (gguf := find_gguf(source, kwargs.pop("gguf_file", None), **asked)) is None:
        prepare_location(source, asked.get("subfolder"))
        kwargs["revision"] = settle_revision(source, asked)
    # The auto classes would look for an adapter with none of these, even if told to stay offline.
    of_adapter = hub_arguments(kwargs) | (given or {})
    found = None if gguf else find_adapter_base(source, **hub_arguments(of_adapter))
    adapter = _usable(found, source, given is False)
    of_source = hub_arguments(kwargs)
    base = adapter.base if adapter else source
    if adapter is not None:
        of_adapter["revision"] = adapter.revision
        if auto_class is None and given is not False and adapter.task in _HEADS:
            auto_class = getattr(transformers, _HEADS[adapter.task])
    try:
        if base != source and (gguf := find_gguf(base, **asked)) is None:
            kwargs["revision"] = settle_revision(base, asked)
        pack = read_pack(base) if gguf is None and is_pack(base) else None
        kwargs = _with_config(base, auto_class, _from_gguf(gguf, kwargs) if gguf else kwargs)
        config, is_trusted = kwargs["config"], kwargs["trust_remote_code"]
        with explaining_failure(base):
            if auto_class is None and has_labels:
                auto_class = classifier_class(base, config, is_trusted)
            loader = auto_class or named_class(config, is_trusted)
    except FormatError as error:
        if base == source:
            raise
        raise FormatError(
            f"{str(error).rstrip('.')}. It is the base model of the adapter {source}."
        ) from error
    if issubclass(loader, nn.Module):
        kwargs.pop("code_revision", None)  # Only the auto classes fetch code.
    if may_be_sentences and gguf is None and pack is None:
        loader = sentence_class(source, of_source) or loader
    quantization = quantization_of(config)
    quantized = float_dtype(gguf) is None if gguf else quantization is not None
    if adapter and given is not False and not is_packing_chosen:
        wanted = base_packing(source, quantized, **hub_arguments(of_adapter))
    if wanted is not None and pack is not None:
        raise Error(f"{source} is a pack, which cannot be quantized. Load {pack.source}.")
    packing = packing_for(source, config, wanted, quantized)
    packed_dtype = dtype or getattr(config, "dtype", None)
    if quantized or packing:
        dtype = dtype or asked_dtype(wanted) or compute_dtype(device.type)
    if quantized:
        kwargs["config"] = without_quantization(config)
    kwargs["dtype"] = dtype or (pack.dtype if pack else None) or (gguf and float_dtype(gguf))
    kwargs["adapter_kwargs"] = of_adapter
    return LoadRequest(
        source,
        base,
        pack,
        loader,
        kwargs,
        allows_new_head=auto_class is not None,
        applies_adapter=given is not False,
        gguf=gguf,
        is_quantized=quantized,
        quantization=quantization,
        packing=packing,
        packed_dtype=packed_dtype,
    )


def with_whole_rope(request: LoadRequest, fetched: Gguf) -> LoadRequest:
    """A header on the hub does not tell all of it. One that the caller gave stays."""
    config = copy.deepcopy(request.arguments["config"])
    if request.gguf and config.rope_parameters == config_of(request.gguf).rope_parameters:
        config.rope_parameters = config_of(fetched).rope_parameters
    return request._replace(arguments=request.arguments | {"config": config})


def _from_gguf(gguf: Gguf, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` with its configs, unless they bring their own."""
    weights_of(gguf)  # Raises for tensors that do not fit, before any is downloaded.
    config = config_of(gguf)
    if kwargs.get("generation_config") is None:
        kwargs = kwargs | {"generation_config": generation_config_of(gguf, config.vocab_size)}
    if kwargs.get("config") is not None:
        return kwargs
    check_limits(gguf.name, kwargs)
    with explaining_failure(gguf.name):
        config, unused = type(config).from_dict(
            config.to_dict(), return_unused_kwargs=True, **kwargs
        )
    unused = {name: value for name, value in unused.items() if name in kwargs}
    return unused | {"config": config, "trust_remote_code": kwargs["trust_remote_code"]}


def _dtype(dtype: Any, older: Any) -> torch.dtype | None:
    dtype = older if dtype is None else dtype
    if isinstance(dtype, dict):
        dtype = dtype.get("", torch.get_default_dtype())
    if isinstance(dtype, str) and isinstance(vars(torch).get(dtype), torch.dtype):
        dtype = getattr(torch, dtype)
    return interop.resolve_dtype(dtype)


def _usable(adapter: AdapterBase | None, source: str, is_left_out: bool) -> AdapterBase | None:
    if adapter is None or transformers.utils.is_peft_available():
        return adapter
    message = f"{source} has an adapter, which needs PEFT: pip install peft"
    if adapter.base != source:
        raise Error(message)
    if not is_left_out:
        warnings.warn(f"{message}. The model is loaded without it.", stacklevel=4)
    return None


def _with_config(base: str, auto_class: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    config = kwargs.pop("config", None)
    is_model_class = auto_class is not None and issubclass(auto_class, nn.Module)
    if isinstance(config, transformers.PreTrainedConfig):
        check_quantization(base, config.to_dict())
    # A model's class reads the config as its own class, which AutoConfig may not know.
    elif not is_model_class or checkpoint.check_config(os.fspath(config or base), **kwargs).get(
        "quantization_config"
    ):
        for_files = hub_arguments(kwargs) | {
            name: kwargs[name] for name in ("trust_remote_code", "code_revision") if name in kwargs
        }
        config, unused = checkpoint.read_config(os.fspath(config or base), **kwargs)
        kwargs = unused | for_files
        if config.model_type == "timm_wrapper" and config.model_args:
            config.model_args.pop("num_classes", None)  # transformers would pass it twice.
    return kwargs | {"config": config}
