"""Telling an engine which weights of a transformers model each new token needs."""

import threading
from typing import Any

from torch import nn

from .._native import Decoding, RecordTable
from .._override import override
from .._runtime import Runtime
from .._structure import Parts
from .experts import RoutedExperts, stack_names

_USUAL_EXPERTS_PER_TOKEN = 8


class Decoder:
    """Call `describe` before the model's engine is made, and `install` after."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._routed: list[tuple[nn.Module, tuple[str, str]]] = []

    def describe(self, parts: Parts) -> Decoding | None:
        model = self._model
        if not model.can_generate():
            return None
        indices = {
            model.get_parameter(name): [tile.index_in_engine for tile in tiles]
            for name, tiles in parts.tiles.items()
        }
        owners: dict[nn.Parameter, list[nn.Module]] = {}
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                owners.setdefault(parameter, []).append(module)

        def only_in(modules: set[nn.Module]) -> list[int]:
            return [i for p, own in indices.items() if modules.issuperset(owners[p]) for i in own]

        tables = []
        for path, module in model.named_modules():
            if (names := stack_names(module)) is None:
                continue
            stacks = [module.get_parameter(name) for name in names]
            if all(stack in indices and len(owners[stack]) == 1 for stack in stacks):
                in_use = getattr(module.config, "num_experts_per_tok", None)
                in_use = in_use if isinstance(in_use, int) else _USUAL_EXPERTS_PER_TOKEN
                weights = [index for stack in stacks for index in indices[stack]]
                tables.append(RecordTable(path, len(stacks[0]), in_use, weights))
                self._routed.append((module, names))
        return Decoding(only_in(_vocabularies(model)), only_in(_encoder_modules(model)), tables)

    def install(self, runtime: Runtime) -> None:
        turn = threading.Lock()
        for table, (module, names) in enumerate(self._routed):
            override(module, "forward", RoutedExperts(runtime, table, names, turn))


def _vocabularies(model: nn.Module) -> set[nn.Module]:
    """Not the smaller tables, of positions, which models often slice instead of looking up."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    words = getattr(model.config.get_text_config(), "vocab_size", None)
    return {table for table in tables if words and words // 2 < table.num_embeddings <= 2 * words}


def _encoder_modules(model: Any) -> set[nn.Module]:
    """Those that run for the prompt alone: an encoder of text, images or sound."""
    found = [model.get_encoder(modality) for modality in ("image", "audio")]
    if model.config.is_encoder_decoder:
        found.append(model.get_encoder())
    encoders = [each for each in found if each not in (None, model, model.base_model)]
    return {module for encoder in encoders for module in encoder.modules()}
