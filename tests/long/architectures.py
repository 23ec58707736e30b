"""Trains a tiny model of each causal-LM architecture in transformers, offloaded and in memory.

Each is saved, loaded by both, trained for two steps with weights and state on disk, then saved.
Prints one line for each, and exits with status 1 if any gave different numbers without an error.
"""

import argparse
import collections
import multiprocessing
import resource
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import overspill

from .tiny_configs import tiny_config

Check = Callable[[str, str, str, Connection], tuple[str, str]]
SECONDS_FOR_EACH = 90
MATCHES, FAILS, DIFFERS, NO_BASELINE = (
    "matches",
    "raises",
    "DIFFERS",
    "does not run in plain PyTorch",
)


def train(model: Any, optimizer_class: Any) -> torch.Tensor:
    optimizer = optimizer_class(model.train().parameters(), lr=1e-3, eps=1e-3)
    results = []
    for step in range(2):
        torch.manual_seed(step)
        tokens = torch.randint(3, 90, (2, 16)).to(model.device)
        logits = model(input_ids=tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2)[:32], tokens.roll(-1).flatten()
        )
        loss.backward()
        results += [loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)]
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(results)


def smallest_workable(folder: str, device: str) -> Any:
    """Loads under the first budget that works, on a ladder that starts too low for any."""
    kibibytes = 32
    while True:
        budgets = {"gpu": kibibytes * 1024, "ram": (512 + (device == "cpu") * kibibytes) * 1024}
        try:
            auto_class = transformers.AutoModelForCausalLM
            return overspill.load(
                folder, auto_class=auto_class, device=device, disk=folder, **budgets
            )
        except overspill.BudgetError:
            kibibytes = kibibytes * 3 // 2


def compare(name: str, device: str, folder: str, progress: Connection) -> tuple[str, str]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(name)).save_pretrained(folder)
    plain = load(folder).to(device)
    expected = train(plain, torch.optim.AdamW)
    if not expected.isfinite().all():
        return NO_BASELINE, "its loss or gradient is not finite"
    plain.save_pretrained(f"{folder}/plain")
    progress.send((FAILS, "it crashed or took too long"))

    try:
        model = smallest_workable(folder, device)
        actual = train(model, overspill.AdamW)
        model.save_pretrained(f"{folder}/ours")
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {error}"
    placement = overspill.report(model).placement_bytes
    if not (placement["weights"]["disk"] and placement["optimizer"]["disk"]):
        return FAILS, "nothing spilled, so nothing was tested"
    try:
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
        saved = [load(f"{folder}/{who}").state_dict() for who in ("ours", "plain")]
        torch.testing.assert_close(*saved, atol=1e-5, rtol=1e-4)
    except AssertionError as error:
        return DIFFERS, " ".join(str(error).split())
    return MATCHES, ""


def work(check: Check, name: str, device: str, folder: str, results: Connection) -> None:
    if device == "cpu":
        resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
    try:
        results.send(check(name, device, folder, results))
    except Exception as error:
        results.send((NO_BASELINE, f"{type(error).__name__}: {error}"))


def outcome(check: Check, name: str, device: str) -> tuple[str, str]:
    """Each runs in a process of its own, so that a crash or a hang is only a result."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=work, args=(check, name, device, folder, sender))
        process.start()
        process.join(SECONDS_FOR_EACH)
        process.kill()
        process.join()
    result = NO_BASELINE, "it crashed or took too long"
    while receiver.poll():
        result = receiver.recv()
    return result


def main(check: Check = compare, description: str = __doc__) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    _ = (
        overspill.load,
        overspill.AdamW,
        transformers.LlamaForCausalLM,
    )  # Imported once, before forking.

    counts: collections.Counter[str] = collections.Counter()
    for name in args.names:
        verdict, reason = outcome(check, name, args.device)
        counts[verdict] += 1
        print(f"{name}: {verdict}", " ".join(reason.split())[:240], flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {dict(counts)}")
    raise SystemExit(1 if counts[DIFFERS] else 0)


if __name__ == "__main__":
    main()
