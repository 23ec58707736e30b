"""NF4, FP4, FP8, int4 and NVFP4 checkpoints, made and decoded by the formats' own tools."""

import json
from typing import Any, NamedTuple

import torch
import transformers as hf
from safetensors.torch import load_file, save_file


class Bnb(NamedTuple):
    is_nested: bool = False
    block: int = 64
    storage: torch.dtype = torch.uint8
    kind: str = "nf4"

    @property
    def config(self):
        fields = {"bnb_4bit_quant_type": self.kind, "bnb_4bit_use_double_quant": self.is_nested}
        return {"quant_method": "bitsandbytes", "load_in_4bit": True, **fields}

    def encode(self, weight):
        """Its tensors by the ends of their names, and its values."""
        from bitsandbytes import functional  # It takes seconds.

        codes, state = functional.quantize_4bit(
            weight, None, None, self.block, self.is_nested, self.kind, self.storage
        )
        parts = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        # An odd width takes its decoder in plain PyTorch. Its AVX-512 kernel gives other bits.
        state.shape = torch.Size([weight.numel(), 1])
        values = functional.dequantize_4bit(codes, state)
        if self.kind == "fp4":  # Not all of its decoders keep the sign of a zero.
            values = values.copysign(functional.dequantize_4bit(codes | 0x11, state))
        return parts | {"weight": codes}, values.view_as(weight)


class Compressed(NamedTuple):
    format: str
    weights: dict[str, Any]
    scale_dtype: torch.dtype | None = None  # By default, the weight's.

    @property
    def config(self):
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": self.weights}},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
            "quantization_status": "compressed",
        }

    def encode(self, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=self.weights)
        compressor = BaseCompressor.get_value_from_registry(self.format)
        parts = compressor.compress({"weight": weight} | self._scales(weight), scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    def _scales(self, weight):
        """Each differs from its neighbours, so that a wrong one shows."""
        (rows, columns), settings = weight.shape, self.weights
        sides = {"tensor": (rows, columns), "channel": (1, columns)}.get(settings["strategy"])
        sides = sides or settings.get("block_structure") or (1, settings["group_size"])
        grid = [-(-length // side) for length, side in zip(weight.shape, sides, strict=True)]
        scale = (0.5 + torch.rand(grid)) * weight.abs().max().float()
        scale = scale.view(1) if settings["strategy"] == "tensor" else scale
        scale /= 448 if settings["num_bits"] == 8 else 7
        if self.format.startswith("nvfp4"):
            divisor = 400 / scale.max().view(1)
            scale = (scale * divisor).to(torch.float8_e4m3fn).float()
            return {"weight_scale": scale, "weight_global_scale": divisor}
        scales = {"weight_scale": scale.to(self.scale_dtype or weight.dtype)}
        if not settings.get("symmetric", True):
            scales["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
        return scales


class Fp8(NamedTuple):
    """As DeepSeek and Qwen ship it."""

    block: list[int] | None = None

    @property
    def config(self):
        return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": self.block}

    def encode(self, weight):
        strategy = {"strategy": "block", "block_structure": self.block} if self.block else {}
        parts, values = fp8(torch.float32, **strategy).encode(weight)
        return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}, values


def fp8(scale_dtype=None, strategy="channel", **settings):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **settings}
    return Compressed("float-quantized", weights, scale_dtype)


def int4(strategy="group", **settings):
    weights = {"type": "int", "num_bits": 4, "strategy": strategy, **settings}
    return Compressed("pack-quantized", weights)


NVFP4 = Compressed(
    "nvfp4-pack-quantized",
    {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
)
COMMON = {
    "nf4": Bnb(),
    "nested nf4": Bnb(True),
    "fp4": Bnb(kind="fp4"),
    "fp8": Fp8([128, 128]),
    "fp8 by channel": fp8(),
    "int4": int4(group_size=32),
    "int4 with zeros": int4(group_size=64, symmetric=False),
    "nvfp4": NVFP4,
}
FORMATS = COMMON | {
    "nf4 by 128 in bf16": Bnb(True, 128, torch.bfloat16),
    "nested fp4": Bnb(True, kind="fp4"),
    "fp8 with no block": Fp8(),
    "fp8 by tensor": fp8(strategy="tensor"),
    "fp8 by block": fp8(strategy="block", block_structure=[32, 64]),
    "int4 by channel": int4("channel", symmetric=False),
}


def tiny_config(kind="llama", **settings):
    """Its widths end in part of a block of 128."""
    sizes = {"hidden_size": 192, "intermediate_size": 320, "vocab_size": 264, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    if kind == "gpt2":
        sizes = {"vocab_size": 264, "n_embd": 64, "n_layer": 2, "n_head": 2}
    if kind == "qwen3_moe":
        sizes |= {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    return hf.AutoConfig.for_model(kind, **sizes | settings)


def save_floats(folder, config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder)
    return folder


def save_quantized(folder, form, config, spoil=lambda tensors: None, **in_config):
    """Returns its dequantized twin, in fp32."""
    floats = load_file(path := save_floats(folder, config) / "model.safetensors")
    stored = {}
    for name, weight in floats.items():
        if name.endswith("_proj.weight"):
            parts, floats[name] = form.encode(weight)
            stored |= {name.removesuffix("weight") + end: each for end, each in parts.items()}
        else:
            stored[name] = weight
    twin = hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict={k: v.clone() for k, v in floats.items()}, dtype="float32"
    )
    spoil(stored)
    save_file({name: each.contiguous().clone() for name, each in stored.items()}, path)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"quantization_config": form.config, **in_config}
    (folder / "config.json").write_text(json.dumps(settings))
    return twin
