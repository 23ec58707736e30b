"""Writes a GGUF file of random weights, as fast as the cores can copy or the drive can write."""

import bisect
import concurrent.futures
import functools
import mmap
import os
import random
import string
import subprocess
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from .shapes import EMBEDDING, Shape, Tensor, tensors_of

_POOL_VALUES = 2**24
_CHUNK_BYTES = 2**25
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT

Piece = tuple[int, np.ndarray]  # An offset in the file, and the bytes that go there.


def write(shape: Shape, path: Path, with_tokenizer: bool = False) -> None:
    draft = path.with_suffix(".draft")
    tensors = tensors_of(shape)
    _write_header(shape, tensors, draft, with_tokenizer)
    pieces = [(0, np.fromfile(draft, np.uint8))]
    end = draft.stat().st_size
    for tensor in tensors:
        start = gguf.GGUFWriter.ggml_pad(end, _ALIGNMENT)
        pieces += _pieces(tensor, _pool_for(shape, tensor), start)
        end = start + tensor.bytes
    _pour(pieces, gguf.GGUFWriter.ggml_pad(end, _ALIGNMENT), draft)
    draft.rename(path)


def _write_header(shape: Shape, tensors: list[Tensor], path: Path, with_tokenizer: bool) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocabulary)
    if with_tokenizer:
        _add_tokenizer(writer, shape.vocabulary)
    else:
        writer.add_tokenizer_model("none")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.inner)
    if shape.architecture == "gpt-oss":
        writer.add_sliding_window(128)
    for each in tensors:
        encoding = gguf.GGMLQuantizationType[each.encoding]
        writer.add_tensor_info(each.name, each.sizes, np.dtype(np.float32), each.bytes, encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Its tokens are the bytes, the words of one or two small letters, and an end."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    of_bytes, letters = bytes_to_unicode(), string.ascii_lowercase
    space = of_bytes[ord(" ")]
    merges = [(space, a) for a in letters] + [(space + a, b) for a in letters for b in letters]
    tokens = [*of_bytes.values(), *map("".join, merges), "<|endoftext|>"]
    kinds = [gguf.TokenType.NORMAL] * (len(tokens) - 1) + [gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{n}]" for n in range(len(tokens), size)])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * (size - len(tokens)))
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(len(tokens) - 1)
    writer.add_eos_token_id(len(tokens) - 1)


def _pool_for(shape: Shape, tensor: Tensor) -> np.ndarray:
    if tensor.name.endswith("norm.weight"):
        return np.ones(2**16, np.float32).view(np.uint8)
    # A smaller embedding is drowned by the layers, and then every token takes the same experts.
    return _pool(tensor.encoding, 8 if tensor.name == EMBEDDING and not shape.tied else 0.02)


@functools.cache
def _pool(encoding: str, deviation: float) -> np.ndarray:
    """Whole blocks, of values with a mean of zero and about this standard deviation."""
    generator = np.random.default_rng(0)
    if encoding in ("F32", "BF16"):
        values = deviation * generator.standard_normal(_POOL_VALUES, np.float32)
        kept = values if encoding == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)
        return kept.view(np.uint8)
    values, size = Tensor("", (), encoding).block
    blocks = generator.integers(0, 256, (_POOL_VALUES // values, size), np.uint8)
    # The divisors are the deviations of each encoding's codes, when all are equally likely.
    if encoding == "Q4_K":
        step = deviation / 4.6
        blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # Every inner scale and offset is 1.
    elif encoding == "Q8_0":
        blocks[blocks == 0x80] = 0  # No quantizer writes -128, and ggml's products assume so.
        blocks[:, :2] = np.array([deviation / 73.5], np.float16).view(np.uint8)
    else:
        blocks[:, 0] = 128 + round(np.log2(deviation / 5.85))
    return blocks.reshape(-1)


def _pieces(tensor: Tensor, pool: np.ndarray, start: int) -> Iterator[Piece]:
    unit, places = tensor.block[1], random.Random(tensor.name)
    most = len(pool) // unit // 8 * unit
    for done in range(0, tensor.bytes, most):
        place = places.randrange(0, len(pool) - most, unit)
        yield start + done, pool[place : place + min(most, tensor.bytes - done)]


def _pour(pieces: list[Piece], file_bytes: int, path: Path) -> None:
    """Buffered writes to one file take turns, so tmpfs is mapped, and a drive written directly."""
    system = subprocess.check_output(["stat", "--file-system", "--format=%T", path], text=True)
    in_memory = system.strip() == "tmpfs"
    offsets = [offset for offset, _ in pieces]
    padded_bytes = gguf.GGUFWriter.ggml_pad(file_bytes, mmap.PAGESIZE)
    room = os.statvfs(path)
    if room.f_bavail * room.f_frsize < padded_bytes:
        raise SystemExit(f"{path.parent} has no room for {file_bytes / 1e9:.1f} GB")

    def write_chunk(start: int) -> None:
        size = min(_CHUNK_BYTES, padded_bytes - start)
        if in_memory:
            chunk = mmap.mmap(file, size, offset=start)
        else:
            chunk = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            chunk.madvise(mmap.MADV_HUGEPAGE)
        target = np.frombuffer(chunk, np.uint8)
        first, last = bisect.bisect(offsets, start) - 1, bisect.bisect_left(offsets, start + size)
        for offset, data in pieces[first:last]:
            part, at = data[max(start - offset, 0) : start + size - offset], max(offset - start, 0)
            target[at : at + len(part)] = part
        if not in_memory and os.pwrite(file, chunk, start) != size:
            raise OSError(f"a write to {path} fell short")

    file = os.open(path, os.O_RDWR | (0 if in_memory else os.O_DIRECT))
    try:
        os.ftruncate(file, padded_bytes)
        if not in_memory:
            os.posix_fallocate(file, 0, padded_bytes)
        with concurrent.futures.ThreadPoolExecutor(max(4, len(os.sched_getaffinity(0)))) as threads:
            list(threads.map(write_chunk, range(0, padded_bytes, _CHUNK_BYTES)))
        os.ftruncate(file, file_bytes)
    finally:
        os.close(file)
