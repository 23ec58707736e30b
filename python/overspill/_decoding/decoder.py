"""Telling the engine which weights of a transformers model each new token needs."""

import itertools
import math
import statistics
from typing import Any

from torch import nn

from .._files.encoded import encoded_of
from .._files.pack import Pack, PackedLayer
from .._native import Decoding, FileRange, PackedNeurons, ParameterSpec, RecordTable
from .._pool import Handle, OpenPool
from .._runtime.runtime import Runtime
from .._runtime.structure import USUAL_EXPERTS_PER_TOKEN, Parts
from .._torch.interop import DTYPES
from .._torch.override import override
from .encoded_linear import shorten_linear_layers
from .experts import RoutedExperts, stack_names
from .float_linear import HostPasses, take_over_products
from .neurons import SparseLayer, WholeLayerWarning
from .predictor import Predictor
from .sparsity import Sparsity
from .split import SplitPasses
from .split_products import large_linear_layers


class Decoder:
    """Call `describe` before the model joins its pool, and `install` after."""

    def __init__(
        self,
        model: Any,
        pool: OpenPool | None = None,
        sparsity: Sparsity | None = None,
        may_decode: bool = True,
    ) -> None:
        self._pool = pool  # Whose disk and budgets decide whether a pack is used.
        self._model = model
        self._may_decode = may_decode
        self._sparsity = sparsity
        self._splits = False
        # The engine's tables are these two in turn.
        self._routed: list[nn.Module] = []
        self._packed: list[tuple[PackedLayer, int | None]] = []  # With where its predictor is.

    def describe(self, parts: Parts) -> None:
        """Sets `decoding` in the options that `parts` was made with."""
        model = self._model
        if not (model.can_generate() and self._may_decode):
            parts.options.decoding = None
            return
        weights = _Weights(model, parts)
        rare = weights.only_in(_vocabularies(model)), weights.only_in(_encoder_modules(model))
        tables = self._expert_tables(weights)
        if self._sparsity is not None and self._pool is not None:
            pack, mode = self._sparsity
            predicts = mode == "predicted"
            neurons = [_neuron_table(pack, layer, predicts, weights) for layer in pack.layers]
            parts.options.decoding = Decoding(*rare, neurons, False, [])
            if mode or Handle.pack_is_faster(
                self._pool, parts.specs, parts.options, _window_fractions(pack)
            ):
                tables += neurons
                self._packed = [
                    (layer, parts.add(_predictor_specs(layer)) if predicts else None)
                    for layer in pack.layers
                ]
        # The engine's kernels take a row for each output, which transposed floats do not have.
        self._splits = not any(map(_has_transposed_floats, self._routed))
        self._splits &= not (self._packed and self._routed)  # They would share one cache.
        matrices: list[Any] = [layer.weight for layer in self._multiplied_layers()]
        multiplied = weights.indices([each for each in matrices if each in parts.whole])
        parts.options.decoding = Decoding(*rare, tables, self._splits, multiplied)

    def install(self, runtime: Runtime) -> None:
        tables = {module: table for table, module in enumerate(self._routed)}
        for module in self._model.modules():
            if (names := stack_names(module)) is None:
                continue
            if module in tables or any(encoded_of(module.get_parameter(name)) for name in names):
                routed = RoutedExperts(module, names, runtime, tables.get(module))
                override(module, "forward", routed)
        shorten_linear_layers(self._model)
        if self._splits and runtime.device.type == "cuda":
            linears = self._multiplied_layers()
            runtime.around_pass = SplitPasses(self._model, linears, runtime.handle, runtime.device)
        if self._packed and runtime.device.type == "cpu":
            take_over_products(self._model)
        elif runtime.device.type == "cpu" and self._may_decode and self._model.can_generate():
            passes = HostPasses(self._model)
            runtime.around_pass = passes if passes.unwrapped else None
        warning = WholeLayerWarning()
        for table, (layer, first) in enumerate(self._packed, len(self._routed)):
            predictor = None if first is None else Predictor(runtime, first, layer)
            SparseLayer(self._model, layer, runtime, table, predictor, warning)

    def _multiplied_layers(self) -> list[nn.Linear]:
        """The large ones, but for those that a pack stands for."""
        paths = (_replaced(layer, predictor is not None) for layer, predictor in self._packed)
        replaced = set(map(self._model.get_submodule, itertools.chain(*paths)))
        return [each for each in large_linear_layers(self._model) if each not in replaced]

    def _expert_tables(self, weights: "_Weights") -> list[RecordTable]:
        tables = []
        for path, module in self._model.named_modules():
            if (names := stack_names(module)) is None:
                continue
            stacks = [module.get_parameter(name) for name in names]
            if all(map(weights.is_unshared, stacks)):
                in_use = getattr(module.config, "num_experts_per_tok", None)
                in_use = in_use if isinstance(in_use, int) else USUAL_EXPERTS_PER_TOKEN
                tables.append(RecordTable(path, len(stacks[0]), in_use, weights.indices(stacks)))
                tables[-1].router = weights.router_beside(path, stacks[0])
                self._routed.append(module)
        return tables


class _Weights:
    """A model's parameters as the engine will number them, and the modules that hold each."""

    def __init__(self, model: nn.Module, parts: Parts) -> None:
        self.model = model
        self._indices = {
            model.get_parameter(name): [tile.id for tile in tiles]
            for name, tiles in parts.tiles.items()
        }
        self._owners: dict[nn.Parameter, list[nn.Module]] = {}
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                self._owners.setdefault(parameter, []).append(module)

    def indices(self, parameters: list[nn.Parameter]) -> list[int]:
        return [index for parameter in parameters for index in self._indices[parameter]]

    def only_in(self, modules: set[nn.Module]) -> list[int]:
        return self.indices([p for p in self._indices if modules.issuperset(self._owners[p])])

    def router_beside(self, path: str, up: nn.Parameter) -> int | None:
        """The only matrix of floats there that has a row for each expert."""
        parent = self.model.get_submodule(path.rpartition(".")[0])
        own = set(self.model.get_submodule(path).parameters())
        found = self.indices(
            [
                each
                for each in parent.parameters()
                if each.dim() == 2 and len(each) == len(up) and each.shape[1] in up.shape[1:]
                if each in self._indices and each not in own and not encoded_of(each)
            ]
        )
        return found[0] if len(found) == 1 else None

    def is_unshared(self, parameter: nn.Parameter) -> bool:
        return parameter in self._indices and len(self._owners[parameter]) == 1


def _has_transposed_floats(experts: Any) -> bool:
    stacks = map(experts.get_parameter, stack_names(experts) or ())
    return experts.is_transposed and not all(map(encoded_of, stacks))


def _vocabularies(model: Any) -> set[nn.Module]:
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


def _replaced(layer: PackedLayer, predicts: bool) -> list[str]:
    return [path for path in (layer.first if predicts else None, layer.up, layer.down) if path]


def _neuron_table(pack: Pack, layer: PackedLayer, predicts: bool, weights: _Weights) -> RecordTable:
    paths = _replaced(layer, predicts)
    replaced = [weights.model.get_parameter(f"{path}.weight") for path in paths]
    neurons = PackedNeurons(
        pack.records_path,
        layer.offset_bytes,
        layer.stride_bytes,
        layer.width,
        DTYPES[pack.dtype],
        layer.up is not None,
        predicts,
        layer.checksums.reshape(-1),
    )
    share = layer.predicted_fraction if predicts else layer.active_fraction
    in_use = math.ceil(share * layer.neurons)
    # A predictor has learnt the first matrix's bias. The other biases are read as they are.
    bias: Any = weights.model.get_submodule(layer.first).bias
    assumed = weights.indices([bias] if predicts and bias is not None else [])
    return RecordTable(
        layer.name, layer.neurons, in_use, weights.indices(replaced), neurons, assumed
    )


def _predictor_specs(layer: PackedLayer) -> list[ParameterSpec]:
    specs = []
    for name, part in zip("abc", (layer.a, layer.b, layer.c), strict=True):
        dtype = DTYPES[part.dtype]
        source = [FileRange(part.path, part.offset_bytes, part.elements, dtype)]
        specs.append(
            ParameterSpec(f"{layer.name}.predictor.{name}", part.elements, dtype, source, False)
        )
    return specs


def _window_fractions(pack: Pack) -> list[float]:
    by_window = zip(*(layer.window_fractions for layer in pack.layers), strict=True)
    return [statistics.fmean(shares) for shares in by_window]
