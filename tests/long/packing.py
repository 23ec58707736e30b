"""Checks, for each causal-LM architecture, `overspill train`'s decision to pack or to pad.

The decision is made on a tiny offloaded model with random weights, in fp32 and in bf16. The losses
of the layout that it chooses are compared with plain transformers on each sequence alone. Exits
with status 1 if any differ.
"""

import argparse
import collections
import copy
import multiprocessing
import resource
import warnings

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import overspill
from overspill._data.batches import collate
from overspill._jobs.train.loss import evaluate
from overspill._models.loss.packing import keeps_sequences_apart

from .tiny_configs import tiny_config

LENGTHS = [[23, 5, 36], [2, 40], [11, 11, 3, 19]]
SECONDS_FOR_EACH = 60


def compare(name: str) -> str:
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
    torch.manual_seed(0)
    rows = [[torch.randint(3, 90, (length,)) for length in row] for row in LENGTHS]
    sequences = [tokens for row in rows for tokens in row]
    try:
        plain = transformers.AutoModelForCausalLM.from_config(tiny_config(name)).eval()
        with torch.no_grad():
            logits = [plain(input_ids=s[None], use_cache=False).logits[0, :-1] for s in sequences]
            longer = torch.cat(sequences[:2])
            again = plain(input_ids=longer[None], use_cache=False).logits[0, : len(logits[0])]
        if not torch.allclose(again, logits[0], atol=1e-5):
            return "is not causal in plain PyTorch"
        targets = torch.cat([tokens[1:] for tokens in sequences])
        expected = torch.nn.functional.cross_entropy(torch.cat(logits), targets).item()
    except Exception:
        return "does not run in plain PyTorch"

    model, half = (
        overspill.offload(copy.deepcopy(plain).to(dtype), device="cpu")
        for dtype in (torch.float32, torch.bfloat16)
    )
    packs, packs_in_bf16 = (keeps_sequences_apart(m, sequences[0], 64) for m in (model, half))
    layout = rows if packs else [[tokens] for tokens in sequences]
    batch = collate([[np.int32(tokens.numpy()) for tokens in row] for row in layout])
    actual = evaluate(overspill.chunked_loss(model), [batch])
    verdict = "packed" if packs_in_bf16 else "packed in fp32 only" if packs else "padded"
    if abs(actual - expected) > 2e-6 * expected or (packs_in_bf16 and not packs):
        return f"DIFFERS: {verdict}, {actual} against {expected}"
    return verdict


def outcome(name: str) -> str:
    """Each runs in a process of its own, so that a crash or a hang is only a result."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(compare, [name]).get(SECONDS_FOR_EACH)
        except Exception as error:
            return f"raises: {error!r:.200}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    _ = overspill.offload, transformers.LlamaForCausalLM  # Imported once, before forking.
    counts: collections.Counter[str] = collections.Counter()
    for name in parser.parse_args().names:
        verdict = outcome(name)
        counts[verdict.partition(":")[0]] += 1
        print(f"{name}: {verdict}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit(1 if counts["DIFFERS"] else 0)


if __name__ == "__main__":
    main()
