"""Decodes with a tiny model of each causal-LM architecture in transformers, and in plain PyTorch.

Prints whether its layers were replayed, and exits with status 1 if any gave different bits.
"""

import copy
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

import overspill

from . import architectures
from .architectures import DIFFERS, FAILS
from .tiny_configs import tiny_config

REPLAYED, NOT_REPLAYED = "replayed", "not replayed"


def decode(model: Any) -> torch.Tensor:
    """Two rows, one of them padded, and more tokens than a tiny sliding window has."""
    tokens = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    torch.manual_seed(0)
    output = model.generate(
        tokens.to(model.device),
        attention_mask=mask.to(model.device),
        min_new_tokens=12,
        max_new_tokens=12,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


def compare(name: str, device: str, _: str, progress: Connection) -> tuple[str, str]:
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(tiny_config(name)).eval()
    twin = copy.deepcopy(plain)
    expected = decode(plain.to(device))
    progress.send((FAILS, "it crashed or took too long"))
    try:
        model = overspill.offload(twin, device=device)
        actual = decode(model)
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {error}"
    report = overspill.report(model)
    reasons = "; ".join(dict.fromkeys(report.not_replayed.values()))
    if not torch.equal(actual.nan_to_num(), expected.nan_to_num()):
        return DIFFERS, f"by {(actual - expected).abs().max():.2g}, replaying {report.replayed}"
    return REPLAYED if report.replayed and not reasons else NOT_REPLAYED, reasons


if __name__ == "__main__":
    import overspill._decoding.replay.layer  # Once, before forking.

    architectures.main(compare, __doc__)
