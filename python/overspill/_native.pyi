"""The C++ engine. include/overspill/engine.h gives the contracts."""

import enum
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Final, overload

import numpy as np
from numpy.typing import NDArray

class Error(Exception): ...
class BudgetError(Error): ...
class StorageError(Error): ...
class FormatError(Error): ...

class Tier(enum.Enum):
    GPU = 0
    RAM = 1

class DType(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    BYTE = 3

class Access(enum.Enum):
    READ = 0
    WRITE = 1
    MAY_WRITE = 2

class Offloading(enum.Enum):
    NEVER = 0
    WHEN_SHORT = 1
    ALWAYS = 2

class Field(enum.Enum):
    WEIGHT = 0
    EXP_AVG = 1
    EXP_AVG_SQ = 2
    MASTER_EXTRA = 3

class Layout:
    def __init__(
        self, dtype: DType, shape: Sequence[int], strides: Sequence[int], gpu: int | None, /
    ) -> None: ...

class Encoding:
    name: str
    group_values: int
    @staticmethod
    def all() -> list[Encoding]: ...
    @staticmethod
    def find(name: str, /) -> Encoding | None: ...

class Gpu:
    @staticmethod
    def open(ordinal: int, /) -> Gpu: ...
    def multiply_pairs(
        self,
        form: MatrixForm,
        matrices: int,
        offset_bytes: int,
        pairs: int,
        pairs_per_input: int,
        inputs: int,
        outputs: int,
        dtype: DType,
        stream: int,
        /,
    ) -> None: ...
    def multiply_dense(
        self,
        form: MatrixForm,
        matrix: int,
        stored_rows: int,
        vectors: int,
        inputs: int,
        outputs: int,
        dtype: DType,
        stream: int,
        /,
    ) -> None: ...

class MatrixForm:
    rows: int
    columns: int
    bytes: int
    grid_rows: int
    cut_rows: int
    @overload
    def __init__(
        self,
        bands: Sequence[tuple[str, int]],
        columns: int,
        weave: tuple[int, int],
        scalings: Sequence[tuple[int, int, DType, DType, bool] | None] = (),
        /,
    ) -> None: ...
    @overload
    def __init__(self, floats: DType, rows: int, columns: int, /) -> None: ...
    def plane_bytes(self, band: int, /) -> list[int]: ...
    def one_row(self) -> MatrixForm | None: ...
    def decode_in_ram(
        self, stack: int, first: int, stop: int, outputs: int, dtype: DType, /
    ) -> None: ...

PACKED_BLOCK_VALUES: Final[int]
NIBBLE_LEVELS: Final[dict[str, list[float]]]

def pack_nibbles(
    levels: Sequence[float], values: int, dtype: DType, count: int, codes: int, scales: int, /
) -> None: ...

class SnapshotWriter:
    def __init__(self, size: int, folder: str, /) -> None: ...
    def append(self, address: int, size: int, /) -> None: ...
    def finish(self) -> Memory: ...

class Memory:
    @staticmethod
    def unowned(address: int, /) -> Memory: ...
    def address(self) -> int: ...
    def dlpack(self, layout: Layout, /) -> object: ...
    def __bool__(self) -> bool: ...
    def shared(self) -> bool: ...

MOST_HEAD_WIDTH: Final[int]
MOST_PORTS: Final[int]

class Chain(enum.Enum):
    NORMALIZE = 0
    ROTATE = 1
    GATE = 2
    ADD_SCALED = 3

class Fused:
    def __init__(
        self,
        chain: Chain,
        dtype: DType,
        shape: Sequence[int],
        strides: Sequence[Sequence[int]],
        offsets: Sequence[int],
        /,
    ) -> None: ...
    def set_norm(
        self, epsilon: float, rounds_before_weight: bool, has_wide_weight: bool, /
    ) -> None: ...
    def set_factor(self, factor: float, /) -> None: ...
    def set_order(self, lanes: int, sums_neighbours: bool, /) -> None: ...

TOKENS_PER_PAGE: int
TOKENS_PER_STRETCH: int

class Spans:
    def __init__(self, spans: Sequence[tuple[int, int, int, int]], /) -> None: ...

class CachedAttention:
    def __init__(
        self,
        layer: int,
        dtype: DType,
        sizes: tuple[int, int, int, int],
        scale: float,
        softcap: float,
        window: int,
        sinks: Sequence[float],
        /,
    ) -> None: ...

class KvCache:
    def __init__(self, pool: Pool, row_bytes: Sequence[int], serves: bool, /) -> None: ...
    def open(self, tokens: Sequence[int], audience: int | None, /) -> tuple[int, int]: ...
    def fork(self, sequence: int, /) -> int: ...
    def keep(self, sequence: int, tokens: Sequence[int], /) -> None: ...
    def close(self, sequences: Sequence[int], /) -> None: ...
    def forget_before(self, sequences: Sequence[int], first: int, /) -> None: ...
    def extend(self, spans: Spans, /) -> None: ...
    def write(self, layer: int, spans: Spans, rows: int, /) -> None: ...
    def read(self, layer: int, spans: Spans, rows: int, /) -> None: ...
    def attend(
        self, attention: CachedAttention, spans: Spans, queries: int, results: int, /
    ) -> None: ...
    def tokens_that_pay(self) -> int: ...

class KvTensors:
    def __init__(self, pool: Pool, /) -> None: ...
    def ask(self, count: int, /) -> int: ...
    def hold(self, count: int, working: int, /) -> None: ...

class Holding:
    @property
    def addresses(self) -> list[int]: ...
    @property
    def arrangement(self) -> int: ...
    def end(self) -> None: ...

class Match(enum.Enum):
    SAME = 0
    EQUAL = 1
    ANY = 2
    WEAK = 3
    SEQUENCE = 4
    ITEMS = 5
    SOME_ITEMS = 6
    ATTRIBUTES = 7

def are_bodies_unchanged(bodies: list[tuple[Any, ...]], /) -> bool: ...

class Pattern:
    def __init__(self, description: object, /) -> None: ...
    def still_matches(self, value: object, /) -> bool: ...
    def match(self, value: object, /) -> list[Any] | None: ...

class Activation: ...

class Pass:
    def __init__(self, elements: float, pairs: float, with_gradients: bool, /) -> None: ...

class Address:
    def __init__(self, address: int, tier: Tier, /) -> None: ...

class FileRange:
    def __init__(self, path: str, offset_bytes: int, elements: int, dtype: DType, /) -> None: ...
    @staticmethod
    def constant(value: float, /) -> FileRange: ...

class ParameterSpec:
    def __init__(
        self, name: str, elements: int, dtype: DType, source: Sequence[FileRange], external: bool, /
    ) -> None: ...

class Budgets:
    gpu_bytes: Final[int | None]
    ram_bytes: Final[int | None]
    disk_folders: Final[list[str]]
    def __init__(self, gpu: int | None, ram: int | None, disk: Sequence[str], /) -> None: ...

class PackedNeurons:
    def __init__(
        self,
        path: str,
        offset_bytes: int,
        stride_bytes: int,
        width: int,
        dtype: DType,
        gated: bool,
        predicted: bool,
        checksums: NDArray[np.uint32],
        /,
    ) -> None: ...

class RecordTable:
    router: int | None
    @overload
    def __init__(
        self, name: str, records: int, per_token: int, weights: Sequence[int], /
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        records: int,
        per_token: int,
        weights: Sequence[int],
        pack: PackedNeurons,
        assumed: Sequence[int],
        /,
    ) -> None: ...

LEAST_SPLIT_BYTES: Final[int]
MOST_SPLIT_PAIRS: Final[int]
MOST_SPLIT_TOKENS: Final[int]

class Decoding:
    def __init__(
        self,
        looked_up: Sequence[int],
        prompt_only: Sequence[int],
        tables: Sequence[RecordTable],
        can_split: bool,
        multiplied: Sequence[int],
        /,
    ) -> None: ...

class PoolOptions:
    budgets: Budgets
    gpu: int | None
    gpu_allowance_bytes: int
    ram_allowance_bytes: int

class Turn:
    def __init__(self, position: int, /) -> None: ...

class ModelOptions:
    blocks: list[list[int]]
    handed_over_from: Tier | None
    activations: Offloading
    decoding: Decoding | None
    holds_state: bool
    turn: Turn | None
    reserved_bytes: int

class AdamWStep:
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        maximize: bool,
        step: int,
        continues: bool,
        /,
    ) -> None: ...

class ParameterStep:
    @overload
    def __init__(self, index: int, step: AdamWStep, position: int, /) -> None: ...
    @overload
    def __init__(
        self,
        index: int,
        step: AdamWStep,
        position: int,
        weight: Address,
        gradient: Address,
        edited: bool,
        /,
    ) -> None: ...

class Report:
    wall_seconds: Final[float]
    compute_seconds: Final[float]
    rates: Final[dict[str, float]]
    ceilings: Final[dict[str, float]]
    cause: Final[str]
    budget_bytes: Final[dict[str, int]]
    peak_bytes: Final[dict[str, int]]
    process_peak_bytes: Final[dict[str, int]]
    placement_bytes: Final[dict[str, dict[str, int]]]
    moved_bytes: Final[dict[str, int]]
    stall_seconds: Final[dict[str, float]]
    features: Final[dict[str, str]]
    bottleneck: Final[str]
    advice: Final[list[str]]

class Values:
    bytes_before: int
    bytes_after: int
    @overload
    def __init__(self, name: str, indices: Sequence[int], field: Field, /) -> None: ...
    @overload
    def __init__(self, name: str, address: Address, count: int, /) -> None: ...

class Section:
    offset: Final[int]
    bytes: Final[int]
    checksum: Final[int]
    def __init__(self, offset: int, count: int, checksum: int, /) -> None: ...

class CheckpointWriter:
    def __init__(self, path: str, /) -> None: ...
    def commit(self, manifest: str, /) -> None: ...
    def close(self) -> None: ...

class FolderSave:
    def __init__(
        self, folder: str | PathLike[str], find_superseded: Callable[[Path], list[str]], /
    ) -> None: ...
    def __enter__(self) -> Path: ...
    def __exit__(self, *_: object) -> None: ...

class CheckpointReader:
    def __init__(self, path: str, /) -> None: ...
    def check_bounds(self, section: Section, name: str, /) -> None: ...
    def manifest(self) -> bytes: ...

class TrainingKernels:
    @staticmethod
    def open(gpu: int, /) -> TrainingKernels | None: ...
    def normalize(
        self, stream: int, dtype: DType, rows: int, columns: int, logits: int, normalizers: int, /
    ) -> None: ...
    def differentiate(
        self,
        stream: int,
        dtype: DType,
        rows: int,
        columns: int,
        logits: int,
        normalizers: int,
        targets: int,
        scales: int,
        gradient: int,
        /,
    ) -> None: ...
    def gate(
        self,
        stream: int,
        dtype: DType,
        alternates: bool,
        slope: float,
        offset: float,
        limit: float,
        rows: int,
        width: int,
        inputs: int,
        factors: int,
        outputs: int,
        input_gradients: int,
        factor_gradients: int,
        /,
    ) -> None: ...

class Pool:
    def __init__(self, options: PoolOptions, /) -> None: ...
    def synchronize_unless_busy(self) -> None: ...
    def trim(self) -> None: ...
    def note_out_of_memory(self) -> None: ...
    def expect_in_ram(self, count: int, /) -> None: ...
    def gpu_floor(self) -> int: ...
    def compute_budget(self) -> int: ...
    def is_all_resident(self) -> bool: ...
    def is_unusable(self) -> bool: ...
    def report(self, ceilings: dict[str, float] = ...) -> Report: ...
    def is_losing_time(self) -> bool: ...
    def warning(self, ceilings: dict[str, float], /) -> str: ...
    def start_trace(self) -> None: ...
    def stop_trace(self, stream: int, /) -> str: ...

class Model:
    def __init__(
        self, pool: Pool, parameters: Sequence[ParameterSpec], options: ModelOptions, /
    ) -> None: ...
    @staticmethod
    def check(
        pool: Pool, parameters: Sequence[ParameterSpec], options: ModelOptions, /
    ) -> None: ...
    def add(
        self,
        parameters: Sequence[ParameterSpec],
        blocks: Sequence[Sequence[int]],
        looked_up: Sequence[int],
        /,
    ) -> None: ...
    def remove(self, index: int, /) -> None: ...
    def count_callers(self, weight_bytes: int, gradient_bytes: int, /) -> bool: ...
    def prepare_training(
        self, indices: Sequence[int], optimized: bool, moments: DType | None, /
    ) -> None: ...
    def check_training(self, ids: Sequence[int], moments: DType, /) -> None: ...
    def begin_pass(self, size: Pass, /) -> bool: ...
    def expect_activations(self, sizes: Sequence[int], /) -> None: ...
    def offload_activation(self, address: int, count: int, stream: int, /) -> Activation | None: ...
    def restore_activation(self, activation: Activation, address: int, stream: int, /) -> None: ...
    def fetch_block(
        self, block: int, stream: int, backward: bool, with_gradients: bool = False, /
    ) -> list[Memory]: ...
    @staticmethod
    def pack_is_faster(
        pool: Pool,
        parameters: Sequence[ParameterSpec],
        options: ModelOptions,
        window_fractions: Sequence[float],
        /,
    ) -> bool: ...
    def reads_rows(self, index: int, /) -> bool: ...
    def read_rows(self, index: int, width: int, rows: NDArray[np.int64], to: int, /) -> None: ...
    def reads_any_records(self) -> bool: ...
    def reads_records(self, table: int, /) -> bool: ...
    def note_whole_fetch(self, table: int, tokens: int, /) -> None: ...
    def apply_experts(
        self,
        experts: int | tuple[int, tuple[Memory, Memory] | None],
        up: MatrixForm,
        down: MatrixForm,
        choices: object,
        on_host: tuple[object, object, DType, int] | None,
        activate: Callable[[NDArray[np.int64], object], object],
        compute: Callable[
            [NDArray[np.int64], list[int], list[int], list[Memory], list[Memory]], None
        ],
        stream: int,
        /,
    ) -> bool: ...
    def apply_neurons(
        self,
        table: int,
        uses: NDArray[np.int32],
        tokens: int,
        inputs: int,
        scores: int,
        first_bias: int,
        up_bias: int,
        outputs: int,
        stream: int,
        /,
    ) -> bool: ...
    def decode_rows(
        self,
        form: MatrixForm,
        stack: int,
        first: int,
        stop: int,
        outputs: int,
        dtype: DType,
        stream: int,
        /,
    ) -> None: ...
    def multiply_each(
        self, calls: Sequence[tuple[MatrixForm, int, int, int, int, DType, int]], /
    ) -> None: ...
    def multiply_vectors(
        self,
        form: MatrixForm,
        matrix: int,
        vectors: int,
        inputs: int,
        outputs: int,
        dtype: DType,
        stream: int,
        /,
    ) -> None: ...
    def decode_matrices(
        self, form: MatrixForm, matrices: Sequence[int], outputs: int, dtype: DType, stream: int, /
    ) -> None: ...
    def multiply_pairs(
        self,
        form: MatrixForm,
        dtype: DType,
        pairs: int,
        pairs_per_input: int,
        inputs: int,
        outputs: int,
        matrices: int,
        stream: int,
        /,
    ) -> None: ...
    def begin_split(self, stream: int, /) -> bool: ...
    def split_lookup(
        self, index: int, row_bytes: int, rows: int, count: int, to: int, /
    ) -> bool: ...
    def splits_neurons(self, table: int, tokens: int, /) -> bool: ...
    def split_neurons(
        self, table: int, tokens: int, operands: int, totals: int, stream: int, /
    ) -> None: ...
    def leave_split(self) -> None: ...
    def is_finishing_split(self) -> bool: ...
    def resume_split(self, stream: int, /) -> bool: ...
    def end_split(self) -> None: ...
    def is_splitting(self, stream: int, /) -> bool: ...
    def splits(self, index: int, form: MatrixForm, pairs: int, dtype: DType, /) -> bool: ...
    def split_product(
        self,
        index: int,
        form: MatrixForm,
        dtype: DType,
        pairs: int,
        pairs_per_input: int,
        inputs: int,
        outputs: int,
        choices: int,
        stream: int,
        /,
    ) -> None: ...
    def fetch_together(self, ids: Sequence[int], stream: int, /) -> list[Memory] | None: ...
    def fetch_weight(
        self, index: int, access: Access, stream: int, backward: bool, /
    ) -> Memory: ...
    def accumulate_gradient(self, index: int, addend: int, stream: int, /) -> None: ...
    def clear_gradient(self, index: int, /) -> None: ...
    def scale_gradient(self, index: int, factor: float, /) -> None: ...
    def gradient_norm(self, index: int, stream: int, /) -> float: ...
    def fetch_gradient(
        self, index: int, access: Access, stream: int, /
    ) -> tuple[Memory, float]: ...
    def step(self, steps: Sequence[ParameterStep], stream: int, /) -> None: ...
    def mark_stock_step(self, stream: int, begins: bool, /) -> None: ...
    def write(self, index: int, field: Field, values: Address, stream: int, /) -> None: ...
    def snapshot(self, indices: Sequence[int], field: Field, folder: str, /) -> Memory: ...
    def save(
        self, values: Sequence[Values], to: CheckpointWriter | None, stream: int, /
    ) -> list[Section]: ...
    def verify(
        self, names: Sequence[str], sections: Sequence[Section], reader: CheckpointReader, /
    ) -> None: ...
    def restore(
        self,
        values: Sequence[Values],
        sections: Sequence[Section],
        reader: CheckpointReader,
        stream: int,
        /,
    ) -> None: ...
    def is_as_loaded(self, index: int, /) -> bool: ...
    def is_resident(self, index: int, /) -> bool: ...
    def run_each_fused(self, calls: Sequence[tuple[Fused, int, int, int, int, int]], /) -> None: ...
    def run_fused(
        self, fused: Fused, first: int, second: int, third: int, output: int, stream: int, /
    ) -> None: ...
    def attend(
        self,
        dtype: DType,
        vectors: Sequence[Sequence[int]],
        past: Sequence[int] | int,
        sizes: Sequence[int],
        scale: float,
        partial: int,
        output: int,
        stream: int,
        /,
    ) -> None: ...
    def pass_ports(
        self,
        host_table: int,
        table: int,
        words: int,
        is_last: bool,
        first_word: int,
        own: Sequence[tuple[int, int]],
        stream: int,
        /,
    ) -> None: ...
    def multiply_chosen(
        self,
        form: MatrixForm,
        stack: int,
        experts: int,
        choices: int,
        rows: int,
        tokens: int,
        inputs: int,
        outputs: int,
        dtype: DType,
        /,
    ) -> None: ...
    def hold_resident(self, ids: Sequence[int], stream: int | None, name: str, /) -> Holding: ...
    def state_bytes(self) -> int: ...
    def report(self, ceilings: dict[str, float] = ..., others: Sequence[Model] = ...) -> Report: ...

def checksum(data: NDArray[np.uint8], earlier: int, /) -> int: ...
def row_checksums(rows: NDArray[np.uint8], /) -> list[int]: ...
def read_gguf_header(
    name: str, size_bytes: int, read: Callable[[int, int], bytes], /
) -> tuple[dict[str, Any], list[tuple[str, int, list[int], str]]]: ...

GATE_PIECE: int
MOMENT_GROUP: int
LEAST_BYTE_MOMENTS: int

def encode_moment(field: Field, values: int, elements: int, codes: int, /) -> None: ...
def decode_moment(field: Field, codes: int, elements: int, values: int, /) -> None: ...
def format_bytes(count: int, /) -> str: ...
def move_to_snapshot(address: int, count: int, folder: str, /) -> Memory: ...
def release_mapped_pages(address: int, count: int, /) -> None: ...
def room_for_a_block(options: PoolOptions, /) -> int: ...
def set_ranks_on_machine(count: int, /) -> None: ...
def parse_bytes(text: str, /) -> int: ...
def most_block_bytes(room: int, /) -> int: ...

class Tiler:
    def __init__(self, tier: Tier, room: int, experts: Sequence[Sequence[int]], /) -> None: ...
    def is_oversized(self, layer: Sequence[int], /) -> bool: ...
    def rows_per_tile(self, row_bytes: int, /) -> int: ...

class OutlineLayer:
    def __init__(self, weights: Sequence[int], can_be_tiled: bool, /) -> None: ...

class Outline:
    def __init__(
        self, layers: Sequence[OutlineLayer], experts: Sequence[Sequence[int]], /
    ) -> None: ...

class Forecast:
    def seed(self, order: Sequence[int], /) -> None: ...
    def observe(self, used: int, backward: bool, /) -> None: ...
    def next(self, count: int, /) -> list[int]: ...

class Probe:
    def __init__(
        self, gpu: int | None, seconds: float, memory_bytes: int, disk_bytes: int, /
    ) -> None: ...
    def ram(self) -> dict[str, float]: ...
    def gpu(self) -> dict[str, float]: ...
    def disk(self, folders: Sequence[str], /) -> dict[str, float]: ...
    def file(self, path: str, /) -> float: ...
    def random_reads(self) -> dict[int, float]: ...
    def features(self) -> dict[str, str]: ...

class Supply:
    total_bytes: Final[int]
    available_bytes: Final[int]
    def __init__(self, total_bytes: int, available_bytes: int, /) -> None: ...

class Capacity:
    def __init__(
        self,
        gpu: Supply | None,
        ram: Supply,
        disk: int,
        process_gpu: int,
        process_ram: int,
        scratch_is_in_ram: bool,
        gpu_shares_ram: bool,
        /,
    ) -> None: ...

class Rates:
    disk_read: float
    disk_write: float
    host_seconds_per_disk_byte: float
    ram_copy: float
    ram_read: float
    adamw_parameters: float
    adamw_int8_parameters: float
    to_gpu: float
    from_gpu: float
    both_ways: float
    host_seconds_per_link_byte: float
    gpu_copy: float
    seconds_per_operator: float
    work: dict[str, dict[float, float]]

class Call(enum.Enum):
    NONE = 0
    ROWS = 1
    BLOCK = 2
    WEIGHT = 3
    GRADIENT = 4
    OFFLOAD = 5
    RESTORE = 6
    WAIT = 7

class Trace:
    def __init__(
        self,
        tokens: float,
        stages: Sequence[tuple[Call, int, float, Sequence[tuple[str, float, float, float, bool]]]],
        activation_bytes: Sequence[int],
        keeping: Sequence[tuple[int, int]],
        offloading: Sequence[tuple[int, int]],
        /,
    ) -> None: ...

class Job:
    def __init__(
        self,
        parameters: Sequence[ParameterSpec],
        tensors: Sequence[Sequence[int]],
        trainable: Sequence[int],
        budgets: Budgets,
        options: ModelOptions,
        moments_dtype: DType,
        micro_batches: int,
        stored_dtype: DType | None,
        loading_bytes: int,
        late_parameters: Sequence[ParameterSpec],
        late_blocks: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class Timing:
    step_seconds: Final[float]
    busy_seconds: Final[dict[str, float]]
    moved_bytes: Final[dict[str, float]]
    bottleneck: Final[str]

class Prediction:
    obstacles: Final[list[str]]
    budget_bytes: Final[dict[str, int]]
    placement_bytes: Final[dict[str, dict[str, int]]]
    peak_bytes: Final[dict[str, int]]
    cache_bytes: Final[dict[str, int]]
    late_bytes: Final[dict[str, int]]
    activation_bytes: Final[int]
    activation_room_bytes: Final[int]
    missing_ram_bytes: Final[int]
    timing: Final[Timing]

def host_memory() -> Supply: ...
def usable_cores() -> int: ...
def replace_file(path: str | PathLike[str], write: Callable[[int], None], /) -> None: ...
def sync_path(path: str | PathLike[str], /) -> None: ...
def recover_save(folder: str | PathLike[str], /) -> None: ...
def describe_card() -> str: ...
def default_scratch_folder() -> str: ...
def free_scratch_bytes(folders: Sequence[str], /) -> int: ...
def ram_for_blocks(available_bytes: int, /) -> int: ...
def release_freed_memory() -> None: ...
def library_changes() -> int: ...
def libraries_needing(prefix: str, /) -> list[str]: ...
def predict(
    job: Job, trace: Trace, capacity: Capacity, rates: Rates | None, scale: float, /
) -> Prediction: ...
def least_budgets(
    job: Job, capacity: Capacity, outline: Outline, tiled: bool, /
) -> tuple[dict[str, int], bool]: ...
