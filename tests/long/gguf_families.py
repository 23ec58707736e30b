"""Checks each GGUF family and tokenizer against files that llama.cpp's own tools wrote.

A random model is converted, quantized and split. Each file's logits are compared with plain
transformers': the original model's for floats, and else the model's with the values that `gguf`
decodes. Those for floats are also compared with llama.cpp's. Exits with status 1 if any differ.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

import overspill
from tests.python.gguf_support import decode, fill, tiny_config

from .llama_cpp import LlamaCpp, add_options

ROOT = Path(__file__).parents[2]
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARIES = "llama-spm", "llama-bpe", "qwen2", "gpt-2", "refact", "starcoder"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
YARN["original_max_position_embeddings"] = 128
CASES = {
    "Llama 2, with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "Llama 3, tied": (
        "llama",
        {"rope_parameters": LLAMA3, "max_position_embeddings": 2**16, "tie_word_embeddings": True},
    ),
    "Qwen 3, with YaRN": ("qwen3", {"rope_parameters": YARN}),
    "Qwen 3 MoE": ("qwen3moe", {}),
    "Granite": ("granite", {}),
    "Granite MoE": ("granitemoe", {}),
    # llama.cpp always rounds the ends of YaRN's ramp.
    "gpt-oss": ("gpt-oss", {"rope_parameters": YARN | {"truncate": True}}),
}
WINDOW = 128
ROUNDING, LLAMA_CPP_ROUNDING = 1e-4, 1e-3  # As shares of the logits' deviation.

Finding = tuple[str, float, float]  # What was compared, the difference, and the most allowed.


def varied(architecture: str, settings: dict, vocabulary: int) -> torch.nn.Module:
    """No two rows, norms or biases are alike."""
    torch.manual_seed(0)
    config = tiny_config(architecture, vocab_size=vocabulary, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        is_matrix = parameter.dim() > 1 and "bias" not in name
        parameter.normal_("norm" in name, 0.05 if is_matrix else 0.2)
    return model


def dequantized(model: torch.nn.Module, architecture: str, path: Path) -> torch.nn.Module:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    model = copy.deepcopy(model)
    fill(model, architecture, lambda n, _: decode(tensors[n].data, tensors[n].tensor_type.name))
    return model


def difference(values: torch.Tensor, expected: torch.Tensor) -> float:
    return ((values - expected).abs().max() / expected.std()).item()


def check_family(tools: LlamaCpp, folder: Path, architecture: str, settings: dict) -> Iterator:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[0])
    plain = varied(architecture, settings, len(tokenizer))
    for part in plain, tokenizer:
        part.save_pretrained(folder / "model")
    floats = tools.convert(folder / "model", folder / "model.gguf", "f32")
    scores = tools.score(floats, ROOT / "README.md", WINDOW, 2, folder)
    tokens = scores.windows[:1]

    def logits_of(path: Path) -> torch.Tensor:
        return overspill.load(path, device="cpu")(tokens).logits

    expected, logits = plain(tokens).logits, logits_of(floats)
    yield "F32", difference(logits, expected), ROUNDING
    ours = logits[0, WINDOW // 2 : -1].log_softmax(-1)
    yield "llama.cpp", difference(ours, scores.log_probabilities), LLAMA_CPP_ROUNDING
    fused = tools.convert(folder / "model", folder / "fused.gguf", "f32", "--fuse-qkv")
    yield "fused", difference(logits_of(fused), expected), ROUNDING
    for kind in "Q4_K_M", "MXFP4_MOE" if hasattr(plain.config, "num_experts_per_tok") else "Q8_0":
        path = tools.quantize(floats, kind)
        expected = dequantized(plain, architecture, path)(tokens).logits
        yield kind, difference(logits_of(path), expected), ROUNDING
    yield "split", difference(logits_of(tools.split(path)), expected), ROUNDING

    keys = plain.model.layers[0].self_attn.k_proj.weight
    keys[[0, 1]] = keys[[1, 0]]
    shown = difference(plain(tokens).logits, logits)
    assert shown > 100 * ROUNDING, f"two swapped rows change the logits by only {shown}"


def samples(tools: LlamaCpp, name: str) -> list[str]:
    text = (tools.source / f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    return text.split("\n__ggml_vocab_test__\n")[:-1]


def check_vocabulary(tools: LlamaCpp, name: str) -> Iterator[Finding]:
    """llama.cpp keeps real vocabularies, with what their original tokenizers made of some texts."""
    path = tools.source / f"models/ggml-vocab-{name}.gguf"
    tokenizer, texts = overspill.load_tokenizer(path), samples(tools, name)
    lines = Path(f"{path}.out").read_text().splitlines()
    if name == "llama-spm":  # SentencePiece adds a first space to one, where transformers does not.
        texts = [" " * text.startswith(" ") + text for text in texts]
    wrong = [
        text
        for text, line in zip(texts, lines, strict=True)
        if tokenizer.encode(text, add_special_tokens=False) != list(map(int, line.split()))
    ]
    yield f"of {len(texts)} texts, differing", len(wrong), 0


def check_pretrained_tokenizer(tools: LlamaCpp, folder: Path, name: str) -> Iterator[Finding]:
    saved = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))
    ours = overspill.load_tokenizer(tools.convert(saved, folder / "v.gguf", "f32", "--vocab-only"))
    # transformers rebuilds some tokenizers from their class, and loses their rule for digits.
    original = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json"))
    chat = [{"role": "user", "content": "What is  12 + 30?"}]
    prompt, own_prompt = (
        each.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        for each in (transformers.AutoTokenizer.from_pretrained(saved), ours)
    )
    yield "prompts differing", prompt != own_prompt, 0
    pages = [page.read_text() for page in sorted(ROOT.glob("docs/*.md"))]
    texts = [*samples(tools, "qwen2"), *pages, prompt]
    wrong = [text for text in texts if ours.encode(text) != original.encode(text).ids]
    yield f"of {len(texts)} texts, differing", len(wrong), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    tools = LlamaCpp(**vars(parser.parse_args()))
    transformers.logging.disable_progress_bar()
    checks = {name: lambda _, n=name: check_vocabulary(tools, n) for name in VOCABULARIES}
    checks |= {
        name: lambda f, n=name: check_pretrained_tokenizer(tools, f, n) for name in PRETRAINED
    }
    checks |= {name: lambda f, c=case: check_family(tools, f, *c) for name, case in CASES.items()}
    failures = 0
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            findings = list(check(Path(folder)))
        failed = any(not found <= most for _, found, most in findings)
        failures += failed
        figures = ", ".join(f"{what} {found:.2g}" for what, found, _ in findings)
        print(f"{'DIFFERS: ' * failed}{name}: {figures}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
