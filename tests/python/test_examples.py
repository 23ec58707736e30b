"""The files in examples/ run as the docs say."""

import json
import runpy
import sys
from pathlib import Path

import peft
import pytest
import transformers

from support import assert_identical_weights, save_with_tokenizer

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = " ".join(f"Door {i} opens at {i % 7}." for i in range(40))
    Path("text.txt").write_text(text)
    save_with_tokenizer("model", [text])

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))

    return example


@pytest.mark.parametrize("name", ["plain_loop.py", "trainer.py"])
def test_full_fine_tunes(run, name):
    trained = run(name, "model", "text.txt", "out")["model"]
    assert_identical_weights(load("out"), trained)
    assert not load("out").lm_head.weight.equal(load("model").lm_head.weight)


def test_lora(run):
    run("trainer.py", "model", "text.txt", "out", "--lora")
    adapted = peft.PeftModel.from_pretrained(load("model"), "out")
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)


def test_any_module(run, capsys):
    run("any_module.py", "trace.json")
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[:5]]
    assert losses[-1] < losses[0]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "disk_write" for event in events)
