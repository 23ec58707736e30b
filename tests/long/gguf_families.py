"""Checks each GGUF family and tokenizer against files that llama.cpp's own tools wrote.

A random model is converted, quantized and split. Each file's logits are compared with plain
transformers': the original model's for floats, and else the model's with the values that `gguf`
decodes. Those for floats are also compared with llama.cpp's. Exits with status 1 if any differ.
"""

import argparse
import copy
import json
import sys
import tempfile
import unicodedata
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
VOCABULARIES = "llama-spm", "llama-bpe", "qwen2", "qwen35", "gpt-2", "refact", "starcoder"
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
    "Mistral": ("mistral3", {}),
    "Ministral 3": ("ministral3", {}),
    "Mixtral": ("mixtral", {}),
    "Qwen 2": ("qwen2", {}),
    "Qwen 2 MoE": ("qwen2moe", {}),
    "Qwen 3.5": ("qwen35", {"full_attention_interval": 2}),
    "Qwen 3.5 MoE": ("qwen35moe", {"full_attention_interval": 2}),
    "Gemma 3": ("gemma3", {"final_logit_softcapping": 5.0}),
    "GLM-4 MoE": ("glm4moe", {}),
    "DeepSeek-V3": ("deepseek2", {}),
    # llama.cpp always rounds the ends of YaRN's ramp.
    "gpt-oss": ("gpt-oss", {"rope_parameters": YARN | {"truncate": True}}),
}
FURTHER_KINDS = "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1"
WINDOW = 128
FUSED = dict.fromkeys(["attn_qkv", "attn_gate"], "attn_qkv_gate")  # As dense Qwen 3.5 is written.
FUSED |= dict.fromkeys(["ssm_beta", "ssm_alpha"], "ssm_beta_alpha")
ROUNDING, LLAMA_CPP_ROUNDING = 1e-4, 1e-3  # As shares of the logits' deviation.
GELU_ROUNDING = 5e-3  # llama.cpp looks GELU up in a table of fp16.

Finding = tuple[str, float, float]  # What was compared, the difference, and the most allowed.


def varied(architecture: str, settings: dict, vocabulary: int) -> torch.nn.Module:
    """No two rows, norms or biases are alike."""
    torch.manual_seed(0)
    config = tiny_config(architecture, vocab_size=vocabulary, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, values in model.state_dict().items():
        is_matrix = values.dim() == 2 + (".experts." in name) and "bias" not in name
        # Some norms start at 0, and add 1 to their weights.
        values.normal_(values.mean() if "norm" in name else 0, 0.05 if is_matrix else 0.2)
    return model


def dequantized(model: torch.nn.Module, architecture: str, path: Path) -> torch.nn.Module:
    stored = gguf.GGUFReader(path).tensors
    tensors = {each.name: decode(each.data, each.tensor_type.name) for each in stored}

    def values_of(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name in tensors:
            return tensors[name]
        part = name.split(".")[2]
        whole = tensors[name.replace(part, FUSED[part])]
        return whole[: shape[0]] if FUSED[part].startswith(part) else whole[-shape[0] :]

    fill(model := copy.deepcopy(model), architecture, values_of)
    return model


def difference(values: torch.Tensor, expected: torch.Tensor) -> float:
    return ((values - expected).abs().max() / expected.std()).item()


def check_family(
    tools: LlamaCpp, folder: Path, architecture: str, settings: dict, is_scored: bool
) -> Iterator:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED[0])
    if architecture == "glm4moe":  # The converter looks for these.
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
    plain = varied(architecture, settings, len(tokenizer))
    for part in plain, tokenizer:
        part.save_pretrained(folder / "model")
    if architecture in ("qwen2", "qwen35moe"):  # Or transformers swaps in Qwen's tokenizer class.
        saved = json.loads((path := folder / "model/config.json").read_text())
        path.write_text(json.dumps({key: saved[key] for key in saved.keys() - {"model_type"}}))
    flags = ["--no-mtp"] * architecture.startswith("qwen35")
    floats = tools.convert(folder / "model", folder / "model.gguf", "f32", *flags)
    scores = tools.score(floats, ROOT / "README.md", WINDOW, 2, folder) if is_scored else None
    tokens = scores.windows[:1] if scores else torch.randint(len(tokenizer), (1, WINDOW))

    def logits_of(path: Path) -> torch.Tensor:
        return overspill.load(path, device="cpu")(tokens).logits

    expected, logits = plain(tokens).logits, logits_of(floats)
    yield "F32", difference(logits, expected), ROUNDING
    if scores:
        ours = logits[0, WINDOW // 2 : -1].log_softmax(-1)
        most = GELU_ROUNDING if architecture == "gemma3" else LLAMA_CPP_ROUNDING
        yield "llama.cpp", difference(ours, scores.log_probabilities), most
    flags += ["--fuse-qkv"] + ["--fuse-gate-up-exps"] * (architecture == "qwen35moe")
    fused = tools.convert(folder / "model", folder / "fused.gguf", "f32", *flags)
    yield "fused", difference(logits_of(fused), expected), ROUNDING
    kinds = "Q4_K_M", "MXFP4_MOE" if hasattr(plain.config, "num_experts_per_tok") else "Q8_0"
    for kind in kinds + FURTHER_KINDS * (architecture == "mixtral"):
        path = tools.quantize(floats, kind)
        expected = dequantized(plain, architecture, path)(tokens).logits
        yield kind, difference(logits_of(path), expected), ROUNDING
    yield "split", difference(logits_of(tools.split(path)), expected), ROUNDING

    names = "k_proj.weight", "kv_b_proj.weight", "in_proj_qkv.weight"
    keys = next(each for name, each in plain.named_parameters() if name.endswith(names))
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
    pairs = list(zip(texts, lines, strict=True))
    if name == "qwen35":  # The original composes accents, and these samples of llama.cpp's do not.
        pairs = [pair for pair in pairs if unicodedata.is_normalized("NFC", pair[0])]
    wrong = [
        text
        for text, line in pairs
        if tokenizer.encode(text, add_special_tokens=False) != list(map(int, line.split()))
    ]
    yield f"of {len(pairs)} texts, differing", len(wrong), 0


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
    parser.add_argument("names", nargs="*", help="of the checks to make, by default all")
    parser.add_argument(
        "--unscored", action="store_true", help="if its programs are too old to run a model"
    )
    options = vars(parser.parse_args())
    names, is_scored = options.pop("names"), not options.pop("unscored")
    tools = LlamaCpp(**options)
    transformers.logging.disable_progress_bar()
    checks = {name: lambda _, n=name: check_vocabulary(tools, n) for name in VOCABULARIES}
    checks |= {
        name: lambda f, n=name: check_pretrained_tokenizer(tools, f, n) for name in PRETRAINED
    }
    checks |= {
        name: lambda f, c=case: check_family(tools, f, *c, is_scored)
        for name, case in CASES.items()
    }
    failures = 0
    for name in names or checks:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            findings = list(checks[name](Path(folder)))
        failed = any(not found <= most for _, found, most in findings)
        failures += failed
        figures = ", ".join(f"{what} {found:.2g}" for what, found, _ in findings)
        print(f"{'DIFFERS: ' * failed}{name}: {figures}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
