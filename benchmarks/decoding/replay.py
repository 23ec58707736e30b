"""What one decoder layer costs for a token, through Python and replayed.

The layers have the attention of Qwen3-30B-A3B, a small feed-forward part, and random weights.
"""

import argparse
import time
from typing import Any

import torch
import transformers

import overspill
from overspill._decoding.replay import attention, layer


def measure(model: Any, batch: int, tokens: int) -> dict[str, float]:
    """Microseconds for each layer: the host's, and until the device has finished. Both the best."""
    layers, marks = model.model.layers, []
    wait = torch.cuda.synchronize if model.device.type == "cuda" else lambda: None

    def begin(*_: object) -> None:
        wait()
        marks.append([time.perf_counter()])

    def end(*_: object) -> None:
        marks[-1].append(time.perf_counter())
        wait()
        marks[-1].append(time.perf_counter())

    with layers[0].register_forward_pre_hook(begin), layers[-1].register_forward_hook(end):
        prompt = torch.randint(model.config.vocab_size, (batch, 64)).to(model.device)
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens)
    times = 1e6 * torch.tensor(marks[1:], dtype=torch.float64) / len(layers)
    host, whole = times[:, 1] - times[:, 0], times[:, 2] - times[:, 0]
    return {"host": float(host.min()), "whole": float(whole.min()), "slowest": float(whole.max())}


def print_kernels(model: Any, batch: int) -> None:
    """For one layer of one replayed token."""
    first = model.model.layers[0]
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with torch.no_grad():
        tokens = torch.ones(batch, 64, dtype=torch.long, device=model.device)
        calls = []
        with first.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True):
            model.generate(tokens, min_new_tokens=4, max_new_tokens=4)
        with profiler:
            first(*calls[-1][1], **calls[-1][2])
            torch.cuda.synchronize()
    kernels = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    for kernel in kernels:
        print(f"  {kernel.device_time:5.1f} us  {kernel.name[:70]}")
    print(f"{len(kernels)} kernels, {sum(each.device_time for each in kernels):.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--kernels", action="store_true", help="List a layer's GPU kernels.")
    parser.add_argument("--own-attention", action="store_true", help="As in a split pass.")
    args = parser.parse_args()
    if args.own_attention:
        attention.is_own = lambda handle, stream: True
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = transformers.Qwen3Config(
        vocab_size=1024,
        hidden_size=2048,
        intermediate_size=128,
        num_hidden_layers=args.layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    has_gpu = torch.cuda.is_available()
    with torch.device("cuda" if has_gpu else "cpu"):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = overspill.offload(plain)
    for name, most in ("Python", 0), ("replayed", layer.MOST_TOKENS):
        layer.MOST_TOKENS = most
        times = measure(model, args.batch, args.tokens)
        used = f", {torch.cuda.memory_reserved() >> 20} MiB in PyTorch" if has_gpu else ""
        print(f"{name}: " + ", ".join(f"{key} {us:.0f} us" for key, us in times.items()) + used)
    print("not replayed:", overspill.report(model).not_replayed or "none")
    if args.kernels:
        print_kernels(model, args.batch)


if __name__ == "__main__":
    main()
