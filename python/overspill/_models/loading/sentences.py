"""sentence-transformers' models: a transformers model, and the modules that follow it."""

import functools
import importlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..._files.model.errors import explaining_failure
from ..._files.model.hub import EVEN_OFFLINE, hub_arguments, read_files
from ..._native import Error, FormatError
from ..._runtime.tracker import find_tracker
from ..offload import offload
from .destination import Destination
from .diverting import Load, diverting

_LIBRARY = "sentence_transformers"
_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"


def sentence_class(source: str, arguments: Mapping[str, Any]) -> Any:
    """The class that saved it, if transformers' own would leave out some of its modules."""
    hub = hub_arguments(arguments) | EVEN_OFFLINE
    if hub.get("subfolder") or not (files := read_files(source, [_MODULES], **hub)):
        return None
    files |= read_files(source, [_SETTINGS], **hub)
    try:
        modules, settings = json.loads(files[_MODULES]), json.loads(files.get(_SETTINGS, b"{}"))
        if len(modules) < 2:
            return None
        name = str(settings.get("model_type", "SentenceTransformer"))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"{_MODULES} or {_SETTINGS} of {source} is damaged") from None
    try:
        kind = getattr(importlib.import_module(_LIBRARY), name, None)
    except ImportError:
        kind = None
    if not is_sentence_class(kind):
        raise Error(
            f"{source} is a {name}, which needs: pip install -U sentence-transformers. To load it "
            "without its pooling and its head, pass auto_class=transformers.AutoModel."
        )
    return kind


def is_sentence_class(kind: Any) -> bool:
    bases = kind.__mro__ if isinstance(kind, type) and issubclass(kind, nn.Sequential) else ()
    return any(base.__module__.startswith(f"{_LIBRARY}.") for base in bases)


def load_sentence_model(
    kind: Any, source: str, destination: Destination, kwargs: dict[str, Any], load: Load
) -> Any:
    """Those of `kwargs` that its constructor does not take go to `from_pretrained`."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    if given.pop("output_loading_info", False):
        raise Error(f"{source} is a {kind.__name__}, which gives no output_loading_info")
    if "cache_dir" in given:
        given["cache_folder"] = given.pop("cache_dir")
    own = {name: given.pop(name) for name in inspect.signature(kind).parameters.keys() & given}
    own["model_kwargs"] = given | own.get("model_kwargs", {})
    place: dict[str, Any] = {"pool": destination.pool, "device": destination.device}
    place["offload_activations"] = destination.offload_activations
    load = functools.partial(load, blocks=destination.blocks, **place)
    with diverting(load), explaining_failure(source):
        model = kind(source, device=str(destination.device), **own)
    _offload_the_rest(model, place)
    return model


def _offload_the_rest(module: nn.Module, place: dict[str, Any]) -> None:
    parameters = list(module.parameters())
    if parameters and not any(map(find_tracker, parameters)):
        offload(module, **place)
    elif not hasattr(module, "base_model_prefix"):  # What `load` has left out must stay out.
        for child in module.children():
            _offload_the_rest(child, place)
