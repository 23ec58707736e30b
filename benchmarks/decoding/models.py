"""The checkpoints to decode from: pretrained, or of random weights in a real model's shape."""

import concurrent.futures
import json
import math
import os
import random
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from ..common.workloads import SHAPES, VOCABULARY
from .job import Model

PROMPT = "Explain in detail how a fjord is formed, and why Norway has so many of them."
_RANDOM_PROMPT_TOKENS = 16
_OLMOE = {  # OLMoE-1B-7B.
    "vocab_size": 50_304,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": False,
}
_EMBEDDING = "model.embed_tokens.weight"
_SHARD_BYTES = 2**30
_POOL_VALUES = 2**24
_PIECE_VALUES = 2**20

Shapes = dict[str, tuple[int, ...]]


def prepare(name: str, changes: dict[str, int], own_folder: Path) -> Model:
    """Random weights are written to `own_folder`, unless they are there already."""
    is_random = name in SHAPES or name == "OLMoE"
    if is_random:
        folder = own_folder
        if not (folder / "config.json").exists():
            _write_random(_config(name, changes), folder)
    elif Path(name).is_dir():
        folder = Path(name)
    else:
        wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    config = transformers.AutoConfig.from_pretrained(folder)
    if is_random:
        prompt = random.Random(0).sample(range(config.vocab_size), _RANDOM_PROMPT_TOKENS)
    else:
        prompt = real_prompt(transformers.AutoTokenizer.from_pretrained(folder))
    shapes = _parameter_shapes(config)
    sizes = {key: 2 * math.prod(shape) for key, shape in shapes.items()}
    expert_bytes = sum(size for key, size in sizes.items() if ".experts." in key)
    experts = sum(shape[0] for key, shape in shapes.items() if key.endswith(".experts.down_proj"))
    return Model(
        folder,
        is_random,
        prompt,
        total_bytes=sum(sizes.values()),
        lookup_bytes=0 if config.tie_word_embeddings else sizes[_EMBEDDING],
        expert_bytes=expert_bytes,
        bytes_per_expert=expert_bytes // experts if experts else 0,
    )


def real_prompt(tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(PROMPT)["input_ids"]
    # Without a system message, some templates write today's date into their own.
    messages = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": PROMPT},
    ]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def _config(name: str, changes: dict[str, int]) -> Any:
    if name == "OLMoE":
        return transformers.OlmoeConfig(**_OLMOE | changes, dtype="bfloat16")
    hidden, layers, feed_forward, heads, tied = SHAPES[name]
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "tie_word_embeddings": tied,
    }
    return transformers.LlamaConfig(**settings | changes, dtype="bfloat16")


def _parameter_shapes(config: Any) -> Shapes:
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    return {name: tuple(parameter.shape) for name, parameter in skeleton.named_parameters()}


def _stored_shapes(config: Any) -> Shapes:
    """As in OLMoE's own checkpoint, each expert's three matrices are tensors of their own."""
    stored = {}
    for name, shape in _parameter_shapes(config).items():
        if name.endswith(".experts.down_proj"):
            count, hidden, inner = shape
            matrices = {"down": (hidden, inner), "gate": (inner, hidden), "up": (inner, hidden)}
            for index in range(count):
                for kind, matrix in matrices.items():
                    stored[name.replace("down_proj", f"{index}.{kind}_proj.weight")] = matrix
        elif ".experts." not in name:
            stored[name] = shape
    return stored


def _write_random(config: Any, folder: Path) -> None:
    """Tensors are pieced together from one pool of random values, which is as fast as a copy."""
    normal = torch.randn(_POOL_VALUES, generator=torch.Generator().manual_seed(0))
    ones, small, large = (
        memoryview(values.bfloat16().view(torch.int16).numpy())
        for values in (torch.ones_like(normal), 0.02 * normal, 8 * normal)
    )

    def pool_for(name: str, shape: tuple[int, ...]) -> memoryview:
        if len(shape) == 1:
            return ones
        # A smaller embedding is drowned by the layers, so the same tokens and experts recur.
        return large if name == _EMBEDDING and not config.tie_word_embeddings else small

    def write(file_name: str, shapes: Shapes) -> None:
        with (folder / file_name).open("wb") as file:
            file.write(_header(shapes))
            for name, shape in shapes.items():
                pool, starts = pool_for(name, shape), random.Random(name)
                for left in range(math.prod(shape), 0, -_PIECE_VALUES):
                    start = starts.randrange(_POOL_VALUES - _PIECE_VALUES)
                    file.write(pool[start : start + min(left, _PIECE_VALUES)])
            file.flush()
            os.fsync(file)

    folder.mkdir(parents=True, exist_ok=True)
    shards: dict[str, Shapes] = {}
    position = 0
    for name, shape in _stored_shapes(config).items():
        shards.setdefault(f"model-{position // _SHARD_BYTES:05}.safetensors", {})[name] = shape
        position += 2 * math.prod(shape)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        list(threads.map(write, shards, shards.values()))
    files = {name: file_name for file_name, shapes in shards.items() for name in shapes}
    index = {"metadata": {"total_size": position}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)  # Last, so that it marks the folder as complete.


def _header(shapes: Shapes) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
