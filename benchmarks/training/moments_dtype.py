"""What bf16 moments do to a real fine-tune: `python -m benchmarks.training.moments_dtype`.

Trains a pretrained model in fp32 on Python's reference manual three times. The first two differ
only in the moments' dtype. The third has another seed, to show how large a difference is noise.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
import transformers

import overspill

HELD_OUT_ROWS = 16
RUNS = [(torch.float32, 0), (torch.bfloat16, 0), (torch.float32, 1)]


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


def train(
    model: torch.nn.Module,
    rows: torch.Tensor,
    dtype: torch.dtype,
    seed: int,
    options: argparse.Namespace,
) -> list[float]:
    torch.manual_seed(seed)
    batches = rows[torch.randperm(len(rows))].split(options.batch)[: options.steps]
    optimizer = overspill.AdamW(model.train().parameters(), lr=options.lr, moments_dtype=dtype)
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
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    training, held_out = rows_of_manual(options.model, options.seq)
    print("| Moments | Seed | Mean loss, last fifth | Held-out loss | Largest gap to the first |")
    print("|---|---|---|---|---|")
    first: list[float] = []
    for dtype, seed in RUNS:
        model = overspill.load(options.model, dtype=torch.float32)
        if not first:
            print(f"| Before training | | | {evaluate(model, held_out):.4f} | |")
        losses = train(model, training, dtype, seed, options)
        first = first or losses
        late = statistics.fmean(losses[-max(1, len(losses) // 5) :])
        gap = max(abs(one - other) for one, other in zip(losses, first, strict=True))
        after = evaluate(model, held_out)
        print(f"| {dtype} | {seed} | {late:.4f} | {after:.4f} | {gap:.1e} |", flush=True)
        del model


if __name__ == "__main__":
    main()
