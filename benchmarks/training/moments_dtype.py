"""What smaller moments do to a real fine-tune: `python -m benchmarks.training.moments_dtype`.

Trains a pretrained model in fp32 on Python's reference manual, once for each kind of moments, on
the same rows in the same order. The kind `bitsandbytes` is that library's AdamW8bit.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
import transformers

import overspill

HELD_OUT_ROWS = 16
KINDS = "float32", "bfloat16", "int8", "bitsandbytes"


def rows_of_manual(model: str, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to train on and to hold out. The topics repeat paragraphs, which are taken once."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = torch.tensor(tokenizer(text).input_ids)
    rows = tokens[: len(tokens) // width * width].view(-1, width)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS]


@torch.no_grad()
def evaluate(model: torch.nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    parts = rows.to(model.device).split(4)
    return statistics.fmean(model(input_ids=part, labels=part).loss.item() for part in parts)


def optimizer_for(model: torch.nn.Module, kind: str, lr: float) -> torch.optim.Optimizer:
    if kind != "bitsandbytes":
        return overspill.AdamW(model.parameters(), lr=lr, moments_dtype=getattr(torch, kind))
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=lr, weight_decay=1e-2)


def train(
    model: torch.nn.Module, rows: torch.Tensor, kind: str, options: argparse.Namespace
) -> list[float]:
    torch.manual_seed(options.seed)
    batches = rows[torch.randperm(len(rows))].split(options.batch)[: options.steps]
    if len(batches) < options.steps:
        raise SystemExit(f"the text is enough for only {len(batches)} steps")
    optimizer = optimizer_for(model.train(), kind, options.lr)
    losses = []
    for batch in batches:
        tokens = batch.to(model.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--moments", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seq", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    training, held_out = rows_of_manual(options.model, options.seq)
    print("| Moments | Mean loss, last fifth | Held-out loss | It fell by | Seconds |")
    print("|---|---|---|---|---|")
    for kind in options.moments:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        before, start = evaluate(model, held_out), time.monotonic()
        losses = train(model, training, kind, options)
        late = statistics.fmean(losses[-max(1, len(losses) // 5) :])
        seconds, after = time.monotonic() - start, evaluate(model, held_out)
        print(
            f"| {kind} | {late:.4f} | {after:.4f} | {before - after:.4f} | {seconds:.0f} |",
            flush=True,
        )
        del model


if __name__ == "__main__":
    main()
