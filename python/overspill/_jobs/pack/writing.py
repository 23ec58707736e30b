"""Making a pack: records, then activations, then predictors, each step noted once it is on disk."""

import contextlib
import dataclasses
import gc
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..._base.errors import storage_errors
from ..._decoding.decoder import Decoder
from ..._files.gguf.location import find_gguf
from ..._files.model import checkpoint
from ..._files.model.adapter import find_adapter_base
from ..._files.model.hub import find_file
from ..._files.pack import files
from ..._files.pack.feed_forward import relu_layers, why_not_sparse
from ..._files.pack.layout import PackFiles, padded
from ..._files.pack.manifest import LayerEntry, Manifest
from ..._files.pack.reading import Pack, read_layers, read_pack
from ..._files.pack.source import PackSource, difference, fingerprint
from ..._models.loading.load import load
from ..._models.loading.pretrained import build_skeleton
from ..._models.loading.request import request_for
from ..._models.offload import check_budgets
from ..._native import BudgetError, Error, FormatError, format_bytes, parse_bytes
from ..._pool import Pool, open_pool
from ..._torch import interop
from ..settings import is_auto
from . import predictor
from .capture import Inputs, capture
from .copies import read_copies
from .folder import UnfinishedPack, check_destination
from .neurons import Neurons
from .quality import measure
from .records import LayerLayout, layouts_of, read_records, write_records
from .samples import Calibration, Sample, count_tokens

DEFAULT_RECALL = 0.97
# Given a stage's name and the steps that are left of it, yields those as it shows progress.
Track = Callable[[str, range], Iterator[int]]


@dataclasses.dataclass(frozen=True)
class OffloadArguments:
    gpu: interop.Size | None = "auto"
    ram: interop.Size | None = "auto"
    disk: interop.Folders = None
    device: interop.DeviceLike = None


def write_pack(
    model: str | os.PathLike[str],
    samples: Sequence[Sample],
    out: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    recall: float = DEFAULT_RECALL,
    budgets: OffloadArguments | None = None,
    track: Track = lambda _, steps: iter(steps),
) -> Pack:
    """Goes on from where an interrupted call stopped. The caller keeps other writers out."""
    name, folder = os.path.expanduser(model), Path(os.path.expanduser(out)).absolute()
    with storage_errors(
        f"cannot write the pack in {folder}", "What is finished is kept for the next try."
    ):
        _Packing(name, Calibration(samples), budgets or OffloadArguments(), track).run(
            folder, dtype, recall
        )
    return read_pack(folder)


def packable_skeleton(model: str) -> Any:
    """The model on the meta device. Raises if it has nothing to pack."""
    if find_gguf(model) is None and find_adapter_base(model) is not None:
        raise Error(f"cannot pack {model}, which has an adapter. Merge it in with overspill merge.")
    request = request_for(model, PreTrainedModel, {})
    if request.gguf is not None or request.is_quantized:
        raise Error(
            f"{model} is {'quantized' if request.is_quantized else 'GGUF'}, and overspill pack "
            "takes only unquantized safetensors. Use that release of the model."
        )
    skeleton = build_skeleton(request)
    if not relu_layers(skeleton):
        advice = " overspill generate streams it densely." * skeleton.can_generate()
        raise Error(f"cannot pack {model}. {why_not_sparse(skeleton)}{advice}")
    return skeleton


class _Packing:
    def __init__(
        self, model: str, calibration: Calibration, budgets: OffloadArguments, track: Track
    ) -> None:
        self._calibration = calibration
        self._budgets = budgets
        self._track = track
        self._device = interop.resolve_device(budgets.device)
        self._skeleton = packable_skeleton(model)
        self._source = _pinned(model)

    def run(self, out: Path, dtype: torch.dtype | None, recall: float) -> None:
        name, revision = self._source
        self._check_budgets(dtype)
        copies = read_copies(name, revision)
        check_destination(out, copies)
        entries = checkpoint.find_tensors(name, None, None, revision=revision)
        weights = fingerprint(entries)
        model = load(
            name, auto_class=PreTrainedModel, revision=revision, dtype=dtype, **vars(self._budgets)
        ).eval()
        layers = relu_layers(model)
        dtype = model.get_submodule(layers[0].first).weight.dtype
        if dtype not in interop.DTYPES:
            raise Error(f"{name} is in {dtype}. Give a dtype: float32, bfloat16 or float16.")
        layouts = layouts_of(model, layers, dtype)
        biases = [_biases(model, layout) for layout in layouts]
        sums = {name: files.checksum(data) for name, data in copies.items()}
        identity = json.dumps(
            [weights.tensors, sums, str(dtype), self._calibration.digest], sort_keys=True
        )
        pack = UnfinishedPack(out, hashlib.sha256(identity.encode()).hexdigest(), recall)
        with _abandoned_if_unsound(pack):
            pack.check_room(sum(map(self._most_bytes, layouts)))
            inputs = [
                Inputs(pack.inputs_path(i), s.shape, self._device) for i, s in enumerate(layouts)
            ]
            self._capture(model, layouts, inputs, pack)
            for index in self._track(
                "Writing records", range(len(pack.progress.tables), len(layouts))
            ):
                table = write_records(model, layouts[index], pack.data)
                pack.note(pack.progress._replace(tables=[*pack.progress.tables, table]))
            del model  # Training has the budgets to itself.
            gc.collect()
            left = range(len(pack.progress.layers), len(layouts))
            for index in self._track("Training predictors", left):
                neurons = Neurons(layouts[index], pack.data, biases[index], self._device)
                self._train(layouts, neurons, inputs[index], pack)
                del neurons
            if cause := difference(weights, entries):
                raise FormatError(f"{name} changed while it was being packed: {cause}")
            own, predictors = map(interop.dtype_name, (dtype, layouts[0].shape.predictor_dtype))
            progress = pack.progress
            contents = Manifest(progress.tag, own, predictors, progress.layers, sums, weights)
            self._verify(contents, layouts, pack.data)
        pack.commit(contents, self._source, copies)

    def _capture(
        self,
        model: Any,
        layouts: list[LayerLayout],
        inputs: list[Inputs],
        pack: UnfinishedPack,
    ) -> None:
        batches, layers = self._calibration.batches, [layout.paths for layout in layouts]
        row = sum(map(count_tokens, batches[: pack.progress.batches]))
        sums = list(pack.progress.inputs) or [0] * len(layouts)

        def keep(layer: int, values: torch.Tensor) -> None:
            sums[layer] = inputs[layer].write(row, values, sums[layer])

        for index in self._track("Running the text", range(pack.progress.batches, len(batches))):
            capture(model, batches[index], layers, keep, self._device)
            row += count_tokens(batches[index])
            pack.note(pack.progress._replace(batches=index + 1, inputs=list(sums)))

    def _train(
        self,
        layouts: list[LayerLayout],
        neurons: Neurons,
        inputs: Inputs,
        pack: UnfinishedPack,
    ) -> None:
        progress, splits = pack.progress, self._calibration.splits
        done = zip(layouts, progress.layers, strict=False)
        offset = sum(layout.shape.predictor_bytes(entry.rank) for layout, entry in done)
        paths, shape, *_ = layouts[len(progress.layers)]
        inputs.verify(self._calibration.tokens, progress.inputs[len(progress.layers)])
        trained = predictor.fit(neurons, inputs, splits, progress.recall)
        rank, total = len(trained.a), 0
        with files.writing_from(pack.data.predictors, offset) as file:
            for tensor, (_, dtype) in zip(trained, shape.predictor_parts(rank), strict=True):
                data = files.bytes_of(tensor.to(dtype)).tobytes()
                data = data.ljust(padded(len(data)), b"\0")
                file.write(data)
                total = files.checksum(data, total)
        entry = LayerEntry(
            paths,
            shape.neurons,
            shape.width,
            rank,
            progress.tables[len(progress.layers)],
            total,
            measure(trained, neurons, inputs, splits.test),
        )
        pack.note(progress._replace(layers=[*progress.layers, entry]))

    def _verify(self, contents: Manifest, layouts: list[LayerLayout], data: PackFiles) -> None:
        """An earlier run may have written much of it, and the commit removes any earlier pack."""
        read_layers(contents, data)
        for index in self._track("Checking records", range(len(layouts))):
            for _ in read_records(layouts[index], data):
                pass

    def _most_bytes(self, layout: LayerLayout) -> int:
        shape = layout.shape
        stored = shape.records_bytes + shape.table_bytes
        stored += shape.predictor_bytes(predictor.largest_rank(shape))
        return stored + self._calibration.tokens * shape.vector_bytes

    def _check_budgets(self, dtype: torch.dtype | None) -> None:
        """Before the weights are downloaded and read."""
        budgets, skeleton = self._budgets, self._skeleton
        pool = Pool(budgets.gpu, budgets.ram, budgets.disk)
        tier = "gpu" if self._device.type == "cuda" else "ram"
        budget = str(getattr(self._budgets, tier) or "auto")
        dtype = dtype or skeleton.config.dtype
        layouts = layouts_of(skeleton, relu_layers(skeleton), dtype or torch.float32)
        needed = max(predictor.training_bytes(layout.shape) for layout in layouts)
        if not is_auto(budget) and needed > parse_bytes(budget):
            raise BudgetError(
                f"training a layer's predictor needs {format_bytes(needed)}, and {tier} is "
                f"{format_bytes(parse_bytes(budget))}. Set {tier} to at least "
                f"{-(-needed // 2**20)}MiB."
            )
        if dtype:
            check_budgets(
                skeleton.to(dtype), open_pool(pool, self._device), None, Decoder(skeleton).describe
            )


def _pinned(model: str) -> PackSource:
    """A name on the hub is tied to its present commit."""
    if os.path.isdir(model):
        return PackSource(os.path.abspath(model), None)
    return PackSource(model, Path(find_file(model, "config.json") or "").parent.name)


def _biases(model: Any, layout: LayerLayout) -> torch.Tensor:
    """Those of the first and any up matrix, a row for each, with zeros where there are none."""
    biases = torch.zeros(layout.shape.vectors - 1, layout.shape.neurons)
    for row, path in zip(biases, filter(None, (layout.paths.first, layout.paths.up)), strict=True):
        if (bias := model.get_submodule(path).bias) is not None:
            row.copy_(bias.detach())
    return biases


@contextlib.contextmanager
def _abandoned_if_unsound(pack: UnfinishedPack) -> Iterator[None]:
    """Going on from damaged files would only meet the same fault again."""
    try:
        yield
    except FormatError:
        pack.abandon()
        raise
