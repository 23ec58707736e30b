"""Runs `overspill train` on a tiny model of each language architecture, multimodal ones too.

Each is trained in full, and with --lora --merge. What comes out must load in plain transformers
with every tensor that went in, unless the command refused before its first step. Prints one line
for each run, and exits with status 1 if any did neither.
"""

import argparse
import atexit
import collections
import contextlib
import copy
import functools
import gc
import json
import multiprocessing
import resource
import string
import tempfile
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto
from typer.testing import CliRunner

from overspill._cli.main import app
from overspill._jobs.train import command, forecast

from .tiny_configs import SMALL, WITH_ENCODERS, WITH_WHOLE_HEADS, tiny_config

SECONDS_FOR_EACH = 240
MOST_PARAMETERS = 20_000_000
HOLDS, REFUSED, FAILS, NO_BASELINE = "holds", "is refused", "FAILS", "has no tiny model"
REFUSED_AS_BROKEN = "is refused, and fails on text in plain transformers too"
MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MULTIMODAL
TOKENS = torch.tensor([[*range(3, 18), 1]])  # The data's one row. The last ends a text.


def build(name: str, sizes: dict[str, int]) -> Any:
    kind, config = getattr(transformers, CLASSES[name]), tiny_config(name, sizes)
    with torch.device("meta"):
        if (count := kind(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return kind(config)


def tiny_model(name: str) -> Any:
    """Of a shape that plain transformers runs on text, if there is one."""
    if name not in MULTIMODAL:
        return build(name, SMALL)
    for sizes in (WITH_ENCODERS, *WITH_WHOLE_HEADS):
        with contextlib.suppress(Exception), torch.no_grad():
            logits_of(model := build(name, sizes))
            return model
    return build(name, WITH_ENCODERS)


def save_tiny(name: str, folder: Path) -> Any:
    """Returns the model as plain transformers loads it."""
    (model := tiny_model(name)).save_pretrained(folder / "model")
    pieces = ["<pad>", "<end>", "<unk>", *string.ascii_lowercase]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    tokenizer.save_pretrained(folder / "model")
    (folder / "model/preprocessor_config.json").write_text('{"size": 7}')
    (folder / "data.jsonl").write_text(json.dumps({"text": string.ascii_lowercase[:15]}))
    return type(model).from_pretrained(folder / "model")


def train(folder: Path, out: str, *flags: str) -> Any:
    files = [str(folder / "model"), f"--data={folder / 'data.jsonl'}", f"--out={folder / out}"]
    fixed = "--steps=1 --batch=1 --lr=1e-3 --warmup=0 --weight-decay=0 --device=cpu"
    return CliRunner().invoke(app, ["train", *files, *fixed.split(), *flags])


def tensors_in(folder: Path) -> dict[str, torch.Tensor]:
    files = map(safetensors.torch.load_file, folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def logits_of(model: Any) -> torch.Tensor:
    return model(input_ids=TOKENS, use_cache=False).logits


def load_whole(plain: Any, folder: Path, out: str) -> Any:
    before, after = tensors_in(folder / "model"), tensors_in(folder / out)
    assert before.keys() == after.keys(), f"only one has {sorted(before.keys() ^ after.keys())}"
    assert (folder / out / "preprocessor_config.json").is_file(), "its processor is lost"
    model = type(plain).from_pretrained(folder / out)
    assert model.config.architectures == plain.config.architectures, "its class has changed"
    return model


def check_full(plain: Any, folder: Path) -> None:
    """Whatever has a gradient in plain PyTorch has changed, and nothing else."""
    trained = dict(load_whole(plain, folder, "full").named_parameters())
    plain.train(plain.config.model_type == "reformer")  # It has no gradients otherwise.
    torch.nn.functional.cross_entropy(logits_of(plain)[0, :-1], TOKENS[0, 1:]).backward()
    plain.eval()
    for name, before in plain.named_parameters():
        is_same = torch.equal(before, trained[name])
        if before.grad is None:
            assert is_same or not _is_in_tower(name), f"{name} has changed"
        elif before.grad.abs().max() > 1e-6:
            assert not is_same, f"{name} was not trained"


def _is_in_tower(name: str) -> bool:
    """Other layers may have a gradient only in training, or only with dropout."""
    return any(word in name for word in ("vision", "visual", "audio"))


@torch.no_grad()
def check_lora(plain: Any, folder: Path) -> None:
    """Plain PEFT loads the adapter, which has an effect, and the merged model has the same."""
    merged = (folder / "lora/adapter").is_dir()
    expected = logits_of(load_whole(plain, folder, "lora")) if merged else None
    before = logits_of(plain)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(plain, folder / "lora" / ("adapter" * merged))
    actual = logits_of(adapted.eval())
    effect = (actual - before).nan_to_num().norm()
    assert effect > 0, "the adapter has no effect"
    if merged:
        assert (actual - expected).nan_to_num().norm() < effect / 20, "merging changed its logits"


def try_one(plain: Any, folder: Path, mode: str) -> tuple[str, str]:
    run = train(folder, mode, *["--lora=2", "--merge"] * (mode == "lora"))
    if "Leave out --merge" in run.stderr:
        run = train(folder, mode, "--lora=2")
    last = run.stderr.strip().rpartition("\n")[2]
    if run.exit_code == 2 and "step 1/1" not in run.stderr:
        try:
            logits_of(plain)
        except Exception:
            return REFUSED_AS_BROKEN, last
        return REFUSED, last
    if run.exit_code != 0:
        return FAILS, last if run.exit_code == 2 else repr(run.exception)
    try:
        (check_full if mode == "full" else check_lora)(plain, folder)
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {error}"
    return HOLDS, ""


def work(name: str, folder: Path, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
    try:
        plain = save_tiny(name, folder)
    except Exception as error:
        results.send(("both", NO_BASELINE, f"{type(error).__name__}: {error}"))
        return
    for mode in ("full", "lora"):
        results.send((mode, *try_one(plain, folder, mode)))


def outcomes(name: str) -> list[tuple[str, str, str]]:
    """Each runs in a process of its own, so that a crash or a hang is only a result."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=work, args=(name, Path(folder), sender))
        process.start()
        process.join(SECONDS_FOR_EACH)
        process.kill()
        process.join()
    found = []
    while receiver.poll():
        found.append(receiver.recv())
    return found + [("both", FAILS, "it crashed or took too long")] * (process.exitcode != 0)


def warm_up() -> None:
    """What each process would otherwise repeat: imports, and measuring the machine."""
    forecast.measure.glance = functools.cache(forecast.measure.glance)
    command.draw = lambda _: None
    with tempfile.TemporaryDirectory() as folder:
        try_one(save_tiny("llama", Path(folder)), Path(folder), "lora")
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(CLASSES))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    warm_up()

    counts: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for name in args.names:
        for mode, verdict, reason in outcomes(name):
            counts["multimodal" if name in MULTIMODAL else "text", mode, verdict] += 1
            print(f"{name}, {mode}: {verdict}", " ".join(reason.split())[:300], flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for key, count in sorted(counts.items()):
        print(*key, count, sep=", ")
    raise SystemExit(any(verdict == FAILS for _, _, verdict in counts))


if __name__ == "__main__":
    main()
