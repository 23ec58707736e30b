"""Running the examples in docs/recipes.md, on tiny models in folders that have the real names."""

import functools
import re
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import overspill
from benchmarks.common.processes import process_figure
from support import assert_same_weights, values_of

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
EXAMPLES = dict(re.findall(r"^#+ ([^\n]+)\n(?:(?!^#).)*?^```python\n(.*?)^```", PAGE, re.M | re.S))


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "cpu"])
def device(request):
    """Like the libraries, the examples take a GPU if there is one."""
    return request.param


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch, fresh_accelerate):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # A large eps keeps rounding in tiny gradients from being scaled up into whole steps.
    finish = transformers.TrainingArguments.__post_init__

    def finish_with_eps(args):
        args.adam_epsilon, args.logging_steps, args.disable_tqdm = 1e-4, 1, True
        finish(args)

    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", finish_with_eps)


def run_example(title, load, adamw):
    """Returns its variables."""
    variables = {"__name__": "example"}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(overspill, "load", load)
        patches.setattr(overspill, "AdamW", functools.partial(adamw, eps=1e-4))
        torch.manual_seed(0)
        exec(compile(EXAMPLES[title], title, "exec"), variables)
    return variables


def run_both(title, budgets, load_plain):
    """The variables of the example in plain PyTorch, and then under `budgets`."""
    first = {}

    def load(name, **arguments):
        model = load_plain(name, **arguments).to(budgets["device"])
        first.update(values_of(model))
        return model

    plain = run_example(title, load, torch.optim.AdamW)
    plain["first"] = first
    ours = run_example(title, functools.partial(overspill.load, **budgets), overspill.AdamW)
    assert overspill.report(ours["model"]).moved_bytes["disk_read"] > 0
    return plain, ours


def logged(trainer):
    rows = trainer.state.log_history
    return [float(row[key]) for row in rows for key in ("loss", "grad_norm", "kl") if key in row]


def assert_trained_alike(plain, ours):
    assert_same_weights(ours["model"], plain["model"])
    pairs = zip(values_of(plain["model"]).values(), plain["first"].values(), strict=True)
    assert max((after - before).abs().max() for after, before in pairs) > 5e-5
    if isinstance(trainer := ours.get("trainer"), transformers.Trainer):
        assert logged(trainer) == pytest.approx(logged(plain["trainer"]), rel=1e-3, abs=1e-6)
        assert isinstance(trainer.optimizer.optimizer, overspill.AdamW)
        assert type(plain["trainer"].optimizer.optimizer) is torch.optim.AdamW


def growth_of(run):
    """Of the process's peak, with the pages of mapped files."""
    Path("/proc/self/clear_refs").write_text("5")
    before = process_figure("self", "status", "VmHWM")
    run()
    return process_figure("self", "status", "VmHWM") - before


def pool_of(model):
    """Fails unless all of its parameters are offloaded, and in one."""
    (pool,) = {vars(p)["_overspill"].runtime.handle.pool for p in model.parameters()}
    return pool
