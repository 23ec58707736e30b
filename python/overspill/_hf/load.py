"""Loading a transformers model without ever holding its weights."""

import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from .. import _interop as interop
from .. import _torch_private as private
from .._decoding.decoder import Decoder
from .._decoding.sparsity import Mode, settle_sparsity
from .._model_files import checkpoint
from .._model_files.safetensors import Entry
from .._native import Error, FormatError
from .._offload import attach, check_budgets
from .._origin import Origin, Range
from .._pack import Pack, check_source, is_pack, read_pack
from .._structure import BlockChoice, offloadable_parameters
from .deferred import DeferredTensor


def load(
    source: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    dtype: torch.dtype | str | None = None,
    sparse: Mode | None = None,
    gpu: interop.Size | None = "auto",
    ram: interop.Size | None = "auto",
    disk: interop.Folders = None,
    device: interop.DeviceLike = None,
    blocks: BlockChoice | None = None,
    offload_activations: interop.Choice = "auto",
    random_weights: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a model from a folder or the hub, offloaded, and returns the stock transformers class.

    Weights are read in place from their safetensors files, and go to scratch only once they change.

    Args:
        auto_class: The class or auto class to load as. By default, the one that the config names.
        dtype: By default, the checkpoint's.
        sparse: For a folder made by `overspill pack`. "exact" reads only the neurons that fire,
            "predicted" fewer bytes still at some loss, and "off" whole layers. By default, the
            faster of the two that lose nothing.
        gpu, ram, disk, device, blocks, offload_activations: As for `offload`.
        random_weights: Reads only the config, and makes weights up. For trying sizes and speeds.
        kwargs: Passed on to `from_pretrained`.
    """
    source = os.path.expanduser(source)
    compute_device = interop.resolve_device(device)
    options = interop.engine_options(compute_device, gpu, ram, disk, offload_activations)
    for name in ("device_map", "max_memory", "offload_folder", "state_dict"):
        if kwargs.pop(name, None) is not None:
            raise Error(f"overspill.load takes no {name}: gpu, ram and disk say where weights go")
    pack = read_pack(source) if is_pack(source) else None
    if random_weights and pack is not None and sparse in ("exact", "predicted"):
        raise Error(f"the pack in {source} holds real weights, so random ones cannot use it")
    dtype = interop.resolve_dtype(dtype or kwargs.pop("torch_dtype", None))
    if dtype is None and pack is not None:
        dtype = pack.dtype
    blocks = blocks if blocks is None or isinstance(blocks, str | type) else list(blocks)
    variant, use_safetensors = kwargs.pop("variant", None), kwargs.pop("use_safetensors", None)
    hub = {name: kwargs.pop(name) for name in checkpoint.HUB_ARGUMENTS if name in kwargs}
    trust = {"trust_remote_code": kwargs.pop("trust_remote_code", False)}
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        config, kwargs = checkpoint.read_config(
            os.fspath(config or source), **hub, **trust, **kwargs
        )
        kwargs.pop("trust_remote_code", None)

    skeleton = skeleton_of(config, auto_class, source, trust)
    sparsity = settle_sparsity(skeleton, source, None if random_weights else pack, sparse, dtype)
    # Before any download. Where only the weights can tell their dtype, budgets are checked later.
    if (expected_dtype := dtype or skeleton.config.dtype) is not None:
        describe = Decoder(skeleton, sparsity).describe
        check_budgets(skeleton.to(expected_dtype), options, blocks, describe)
    else:
        scratch_only = interop.engine_options(compute_device, None, None, disk)
        check_budgets(nn.Module(), scratch_only, None)
    if random_weights:
        tensors = _random_tensors(skeleton)
    else:
        entries = _find_tensors(source, pack, variant, use_safetensors, hub)
        tensors = {name: DeferredTensor.of(entry) for name, entry in entries.items()}
    if skeleton.can_generate() and "generation_config" not in kwargs:
        kwargs["generation_config"] = _generation_config(source, skeleton.config, hub)
    wants_info = kwargs.pop("output_loading_info", False)
    allows_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
    with torch.inference_mode(False):
        model, info = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=tensors,
            dtype=dtype or "auto",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **kwargs,
        )
        if not random_weights:
            _check_complete(model, info, source, auto_class is not None, allows_mismatch)
        model.name_or_path = model.config.name_or_path = source
        decoder, origins = Decoder(model, sparsity), _take_origins(model)
        decoder.install(attach(model, origins, compute_device, options, blocks, decoder.describe))
    return (model, info) if wants_info else model


def _find_tensors(
    source: str,
    pack: Pack | None,
    variant: str | None,
    use_safetensors: bool | None,
    hub: dict[str, Any],
) -> dict[str, Entry]:
    """A pack has no copy of them, and names the model that does."""
    if pack is None:
        return checkpoint.find_tensors(source, variant, use_safetensors, **hub)
    hub = {"revision": pack.revision} | hub
    entries = checkpoint.find_tensors(pack.source, variant, use_safetensors, **hub)
    check_source(pack, entries)
    return entries


def skeleton_of(config: Any, auto_class: Any, source: str, trust: dict[str, bool]) -> Any:
    """The model on the meta device. Building it is the public way to resolve an auto class."""
    if auto_class is None:
        remote = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
        # A model with its own code may reuse the name of a class in transformers.
        names = sorted(remote, key=len, reverse=True) if trust["trust_remote_code"] else []
        names += config.architectures or []
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        names.append("AutoModelForCausalLM" if causal else "AutoModel")
        auto_class = next(filter(None, (getattr(transformers, name, None) for name in names)))
    stored_dtype = config.dtype
    try:
        with torch.device("meta"):
            if issubclass(auto_class, nn.Module):
                skeleton = auto_class(config)
            else:
                skeleton = auto_class.from_config(config, **trust)
    except Exception as error:  # A bad setting in the config can raise anything.
        cause = f"{type(error).__name__}: {checkpoint.first_line(error)}"
        raise FormatError(f"cannot load {source} as {auto_class.__name__}: {cause}") from error
    skeleton.config.dtype = stored_dtype
    return skeleton


def _generation_config(source: str, config: Any, hub: dict[str, Any]) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(source, **hub)
    except OSError:
        return transformers.GenerationConfig.from_model_config(config)


def _random_tensors(skeleton: Any) -> dict[str, DeferredTensor]:
    seed = int(torch.randint(2**31, ()))

    def maker(name: str, shape: torch.Size) -> Callable[[], torch.Tensor]:
        if len(shape) < 2:
            return lambda: torch.full(shape, 0.0 if name.endswith("bias") else 1.0)
        own_seed = seed + zlib.crc32(name.encode())
        return lambda: torch.empty(shape).normal_(
            std=0.02, generator=torch.Generator().manual_seed(own_seed)
        )

    return {
        name: DeferredTensor(parameter.detach().float(), maker(name, parameter.shape))
        for name, parameter in skeleton.named_parameters()
    }


def _check_complete(
    model: Any, info: dict[str, Any], source: str, allows_new_head: bool, allows_mismatch: bool
) -> None:
    """transformers only warns, and makes up the weights that it lacks."""
    body = f"{model.base_model_prefix}." if model.base_model is not model else ""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name in sorted(names & set(info["missing_keys"])):
        if not allows_new_head or (name.startswith(body) and ".pooler." not in f".{name}"):
            raise FormatError(
                f"{source} has no tensor for {name}. Download it again, or if this is a new "
                "head, pass auto_class."
            )
    for name, saved, expected in () if allows_mismatch else sorted(info["mismatched_keys"]):
        raise FormatError(
            f"{name} in {source} has shape {list(saved)}, but its config needs {list(expected)}"
        )


def _take_origins(model: nn.Module) -> dict[str, Origin]:
    """Replaces each deferred tensor: weights with empty shells, and the rest with their values."""
    deferred: dict[int, DeferredTensor] = {}
    replacements: dict[torch.Tensor, torch.Tensor] = {}

    def replace(tensor: DeferredTensor, is_parameter: bool) -> torch.Tensor:
        if not is_parameter:
            return tensor.evaluate()
        if tensor.dtype not in interop.DTYPES or tensor.numel() == 0:
            return nn.Parameter(tensor.evaluate(), tensor.requires_grad)
        shell = nn.Parameter(
            torch.empty((), dtype=tensor.dtype).expand(tensor.shape), tensor.requires_grad
        )
        vars(shell)["_is_hf_initialized"] = True
        deferred[id(shell)] = tensor
        return shell

    for module in model.modules():
        for table in (private.own_parameters(module), private.own_buffers(module)):
            for name, tensor in table.items():
                if isinstance(tensor, DeferredTensor):
                    if tensor not in replacements:
                        replacements[tensor] = replace(
                            tensor, table is private.own_parameters(module)
                        )
                    table[name] = replacements[tensor]

    origins = {}
    for name, parameter in offloadable_parameters(model).items():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        tensor = deferred.get(id(parameter))
        if tensor is None:
            origins[name] = Origin(like, [], parameter.detach)
        else:
            origins[name] = Origin(like, _file_ranges(tensor), tensor.evaluate)
    return origins


def _file_ranges(tensor: DeferredTensor) -> list[Range]:
    """Its ranges, if the engine can read them."""
    ranges = tensor.ranges() or []
    return ranges if all(part.dtype in interop.DTYPES for part in ranges) else []
