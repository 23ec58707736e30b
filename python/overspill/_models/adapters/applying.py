"""Finding a PEFT adapter, and putting it on its base. Callers check that PEFT is installed."""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from ..._files.model.adapter import base_packing, read_adapter_config
from ..._files.model.hub import find_file
from ..._files.model.location import prepare_location
from ..._native import Error, FormatError
from ..language_classes import config_for

CONFIG_NAME = "adapter_config.json"


@dataclasses.dataclass(frozen=True)
class Adapter:
    source: str  # A folder, or a name on the hub.
    config_path: Path
    base: str
    base_revision: str | None
    virtual_tokens: int  # That it puts before every prompt.

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return self._fetch("tokenizer_config.json") is not None

    def base_packing(self, is_base_quantized: bool) -> dict[str, Any] | None:
        return base_packing(self.source, is_base_quantized, revision=self.config_path.parent.name)

    @functools.cached_property
    def weights_path(self) -> Path:
        # Finding none, PEFT would take the folder's name for one on the hub.
        path = self._fetch("adapter_model.safetensors") or self._fetch("adapter_model.bin")
        if path is None:
            raise FormatError(f"{self.source} has no adapter_model.safetensors")
        return Path(path)

    def class_among(self, classes: Sequence[Any], config: Any) -> Any:
        """The class that it was trained on, which shows only in the names of its tensors."""

        def fit(kind: Any) -> int:
            modules = dict(self._skeleton(kind, config).named_modules(remove_duplicate=False))
            return sum(
                name[:at] in modules
                for name in self._shapes
                for at, letter in enumerate(name)
                if letter == "."
            )

        return max(classes, key=fit) if len(classes) > 1 else classes[0]

    def vocabulary(self, kind: Any, config: Any) -> int | None:
        """How many tokens it was trained with, if it holds a table of them."""
        model = self._skeleton(kind, config)
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        for name, module in model.named_modules(remove_duplicate=False):
            if module in tables:
                for part, axis in _TOKEN_AXES.items():
                    if len(shape := self._shapes.get(f"{name}.{part}", ())) == 2:
                        return shape[axis]
        return None

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        with _reading(self):
            tensors = transformers.modeling_utils.load_state_dict(str(self.weights_path), "meta")
            return {
                name.removeprefix("base_model.model."): tuple(tensor.shape)
                for name, tensor in tensors.items()
            }

    def _skeleton(self, kind: Any, config: Any) -> Any:
        with _reading(self), torch.device("meta"):
            return kind(copy.deepcopy(config_for(kind, config)))

    def _fetch(self, name: str) -> str | None:
        # The hub's cache names a folder after its commit, so all files come from one.
        commit = self.config_path.parent.name
        with _reading(self):
            return find_file(self.source, name, revision=commit)


# What PEFT may save of an embedding table or a head, and which axis counts the tokens.
_TOKEN_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_embedding_A": 1,
    "lora_B.weight": 0,
}


def find_adapter(source: str) -> Adapter | None:
    """None if `source` is anything else, or cannot be reached."""
    source = os.path.expanduser(source)
    if os.path.isdir(source):
        prepare_location(source)
    try:
        path = find_file(source, CONFIG_NAME)
    except (OSError, ValueError):  # Reading it as a model will say why.
        return None
    if path is None:
        return None
    settings, base = read_adapter_config(path)
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise Error(f"{source} is an adapter for {task}, which is not the writing of text")
    virtual_tokens = settings.get("num_virtual_tokens")
    virtual_tokens = virtual_tokens if isinstance(virtual_tokens, int) else 0
    return Adapter(source, Path(path), base, settings.get("revision"), virtual_tokens)


def load_adapter(base: Any, adapter: Adapter, vocabulary: int, trainable: bool = False) -> Any:
    """PEFT's wrapper of `base`, whose token tables are first resized to `vocabulary` if need be.

    The adapter stays beside the weights, so those are still read from their own files.
    """
    import peft

    if vocabulary != base.config.get_text_config().vocab_size:
        # Averaging the old rows is slow, and wasted if the adapter brings its own.
        has_table = adapter.vocabulary(type(base), base.config) is not None
        base.resize_token_embeddings(vocabulary, mean_resizing=not has_table)
    folder = str(adapter.weights_path.parent)
    options = {"torch_device": "cpu", "is_trainable": trainable}
    with _reading(adapter), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys|fan_in_fan_out")
        adapted = peft.PeftModel.from_pretrained(base, folder, **options)  # type: ignore[arg-type]
        # That call carries on with part of an adapter, and only this one tells.
        renaming = getattr(base, "_checkpoint_conversion_mapping", None)
        result = adapted.load_adapter(folder, "default", key_mapping=renaming, **options)  # type: ignore[arg-type]
    if not adapted.active_peft_config.is_prompt_learning:
        # PEFT saves a resized table twice if it is also trained, and reads one copy.
        copies = re.compile(r"\.(modules_to_save|token_adapter)\.")
        surplus = [name for name in result.unexpected_keys if not copies.search(name)]
        for name in [*result.missing_keys, *surplus]:
            raise FormatError(
                f"the adapter {adapter.source} does not fit its base model: only one has {name}"
            )
    return adapted


@contextlib.contextmanager
def _reading(adapter: Adapter) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # PEFT, the hub, safetensors and PyTorch each have their own.
        cause = " ".join(str(error).split())[:300]
        raise FormatError(f"cannot load the adapter {adapter.source}: {cause}") from error
