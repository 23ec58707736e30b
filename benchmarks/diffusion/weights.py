"""Folders with the shapes of FLUX.1-dev and of Wan 2.1's 14B transformer, and random weights."""

import concurrent.futures
import functools
import json
import os
import string
import zlib
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
    WanTransformer3DModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel

_SHARD_BYTES = 2**30
_BLOCK_VALUES = 2**23 + 1  # Odd, so that no two rows of a matrix are alike.
_THREADS = 16


def write_flux(folder: Path, is_tiny: bool) -> None:
    letters = [each + end for each in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {t: n for n, t in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    with torch.device("meta"):
        models = _flux_models(is_tiny)
    others = {"tokenizer": tokenizer, "tokenizer_2": tokenizer}
    others["scheduler"] = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    FluxPipeline(**models, **others).save_config(folder)
    for name, other in others.items():
        other.save_pretrained(folder / name)
    for name, model in models.items():
        _write(model, folder / name)


def _flux_models(is_tiny: bool) -> dict[str, torch.nn.Module]:
    def size(real: int, tiny: int) -> int:
        return tiny if is_tiny else real

    clip = CLIPTextConfig(
        hidden_size=size(768, 48),
        intermediate_size=size(3072, 64),
        num_hidden_layers=size(12, 1),
        num_attention_heads=12,
        vocab_size=size(49408, 64),
        bos_token_id=0,
        eos_token_id=1,
    )
    t5 = T5Config(
        d_model=size(4096, 64),
        d_ff=size(10240, 512),
        num_layers=size(24, 4),
        num_heads=size(64, 2),
        vocab_size=size(32128, 64),
        feed_forward_proj="gated-gelu",
    )
    transformer = FluxTransformer2DModel(
        num_layers=size(19, 2),
        num_single_layers=size(38, 4),
        num_attention_heads=size(24, 1),
        joint_attention_dim=t5.d_model,
        pooled_projection_dim=clip.hidden_size,
        guidance_embeds=True,
    )
    vae = AutoencoderKL(
        block_out_channels=[size(width, 32) for width in (128, 256, 512, 512)],
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        layers_per_block=2,
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    encoders = {"text_encoder": CLIPTextModel(clip), "text_encoder_2": T5EncoderModel(t5)}
    return encoders | {"transformer": transformer, "vae": vae}


def write_wan(folder: Path, is_tiny: bool) -> None:
    tiny = {"num_attention_heads": 1, "ffn_dim": 512, "num_layers": 8, "text_dim": 64}
    with torch.device("meta"):
        model = WanTransformer3DModel(**tiny if is_tiny else {})
    _write(model, folder)


def _write(model: torch.nn.Module, folder: Path) -> None:
    """In bf16. The shards are written at once, and none stays in the page cache."""
    if hasattr(model, "save_config"):
        model.save_config(folder)
        stem = "diffusion_pytorch_model"
    else:
        model.config.save_pretrained(folder)
        stem = "model"
    shards: dict[str, dict[str, torch.Size]] = {}
    total = 0
    for name, parameter in model.named_parameters():
        shard = shards.setdefault(f"{stem}-{total // _SHARD_BYTES:05}.safetensors", {})
        shard[name] = parameter.shape
        total += 2 * parameter.numel()
    _random_block()
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(_write_shard, (folder / file for file in shards), shards.values()))
    files = {name: file for file, shapes in shards.items() for name in shapes}
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _write_shard(path: Path, shapes: dict[str, torch.Size]) -> None:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            is_scale = len(shape) == 1 and name.endswith("weight")
            block = _bytes_of(torch.ones(shape)) if is_scale else _random_block()
            left, skip = 2 * shape.numel(), 0 if is_scale else 2 * (zlib.crc32(name.encode()) >> 12)
            while left:
                left -= file.write(block[skip : skip + left])
                skip = 0
        file.flush()
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@functools.cache
def _random_block() -> memoryview:
    return _bytes_of(0.02 * torch.randn(_BLOCK_VALUES, generator=torch.Generator().manual_seed(0)))


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.bfloat16().view(torch.uint8).numpy().data
