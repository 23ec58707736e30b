"""`overspill train` on text, called as a user would."""

import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers

from cli_support import flags_of, over, overspill, result_of
from conftest import needs_gpu
from overspill._jobs.train import job, loop
from overspill._jobs.train.precision import choose_dtype
from overspill._torch import precision
from support import assert_same_weights, llama, save_with_tokenizer

SENTENCES = [f"Fact {i}: the café on street {i * 7} opens at {i % 12}." for i in range(30)]
JSON_LINES = "".join(json.dumps({"id": 1, "text": s}, ensure_ascii=False) + "\n" for s in SENTENCES)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer("model", SENTENCES)
    (tmp_path / "data.jsonl").write_text(JSON_LINES, encoding="utf-8")

    def run(*flags, model="model"):
        defaults = ["--data=data.jsonl", "--out=out", "--seq=32", "--lr=1e-3", "--device=cpu"]
        return overspill("train", model, *over(defaults, flags))

    return run


def test_it_matches_a_plain_loop_and_writes_a_plain_model(train, tight):
    budgets = flags_of(tight)
    flags = [
        "--batch=7",
        "--accum=9",
        "--steps=4",
        "--warmup=0",
        "--schedule=constant",
        "--lr=1e-4",
    ]
    result = result_of(train(*budgets, *flags, "--weight-decay=0", "--json", "--trace=trace.json"))

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    rows = [tokenizer(s + "<end>").input_ids for s in SENTENCES]
    labels = torch.tensor([row + [-100] * (32 - len(row)) for row in rows])
    assert 7 < len(labels) <= 63, "a step should be all the rows, in several micro-batches"
    plain = transformers.AutoModelForCausalLM.from_pretrained("model").train()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4, weight_decay=0)
    losses = []
    for _ in range(4):
        losses.append(plain(input_ids=labels.clamp(min=0), labels=labels).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert result["losses"] == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained("out"), plain, atol=5e-5)
    assert result["tokens_per_second"] > 0
    assert result["report"]["moved_bytes"]["disk_written"] > 0
    with open("trace.json") as file:
        assert len(json.load(file)["traceEvents"]) > 100


def test_the_installed_command_shows_progress_and_the_report(train, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    command = [sys.executable, "-m", "overspill", "train", "model", "--data=data.txt", "--out=a/b"]
    run = subprocess.run(
        [*command, "--seq=64", "--epochs=2"], capture_output=True, text=True, check=True
    )
    assert all(word in run.stderr for word in ("loss", "tokens/s", "left"))
    lines = run.stdout.splitlines()
    assert lines[0].startswith("Finished") and lines[0].endswith("The model is in a/b.")
    assert lines[-1].startswith("To try it: overspill generate a/b")
    assert "overspill report" not in run.stdout
    assert (tmp_path / "a/b/tokenizer.json").is_file()


@pytest.mark.parametrize("fast_bf16", [False, True])
def test_bf16_is_used_only_where_it_is_fast(train, monkeypatch, fast_bf16):
    save_with_tokenizer("model", SENTENCES, torch.bfloat16)
    monkeypatch.setattr(job, "has_fast_bf16", lambda _: fast_bf16)
    run = train("--steps=1")
    assert ("computes in fp32" in run.stderr) != fast_bf16
    saved = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert saved.dtype == (torch.bfloat16 if fast_bf16 else torch.float32)


@needs_gpu
@pytest.mark.parametrize("flags", [[], ["--lora=2", "--merge"]], ids=["full", "lora"])
def test_a_gpu_without_bf16_trains_in_fp16_with_loss_scaling(train, monkeypatch, flags):
    save_with_tokenizer("model", SENTENCES, torch.bfloat16)
    flags = [*flags, "--json", "--steps=4", "--batch=4", "--device=cuda"]
    expected = result_of(train(*flags, "--dtype=float32", "--out=fp32"))["losses"]
    scales, accumulate = [], loop.accumulate
    monkeypatch.setattr(
        loop, "accumulate", lambda *args: scales.append(args[2]) or accumulate(*args)
    )
    # Only this module is told that it is a Tesla T4, so that PyTorch's kernels stay the card's.
    turing = types.SimpleNamespace(get_device_capability=lambda _: (7, 5))
    monkeypatch.setattr(precision, "torch", types.SimpleNamespace(cuda=turing))
    run = train(*flags)
    assert result_of(run)["losses"] == pytest.approx(expected, rel=5e-3)
    assert "computes in fp16" in run.stderr
    assert scales == [1024] * 4
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.float16


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_16_bits_stay_16_bits_on_any_gpu(stored):
    assert choose_dtype(None, stored, fast_bf16=False, on_gpu=True)[0] == torch.float16
    assert choose_dtype(None, stored, fast_bf16=True, on_gpu=True)[0] == torch.bfloat16


def test_the_counters_are_behind_a_flag(train):
    run = train("--steps=1", "--verbose")
    assert "process peak" in run.stderr
    assert "overspill report" in run.stdout
    assert run.stdout.splitlines()[-1].startswith("To try it")


def test_fp16_is_scaled_and_follows_fp32(train, device, monkeypatch):
    scales, accumulate = [], loop.accumulate
    monkeypatch.setattr(
        loop, "accumulate", lambda *args: scales.append(args[2]) or accumulate(*args)
    )
    runs = [
        train(
            "--json", "--steps=4", "--batch=4", f"--device={device}", f"--dtype={d}", f"--out={d}"
        )
        for d in ("fp16", "fp32")
    ]
    assert scales == [1024] * 4 + [1] * 4
    assert result_of(runs[0])["losses"] == pytest.approx(result_of(runs[1])["losses"], rel=2e-3)


@pytest.mark.filterwarnings("ignore:This model has a loss of its own")
def test_a_model_that_does_not_shift_its_labels_still_predicts_the_next_token(train):
    sizes = {"d_model": 32, "decoder_layers": 1, "encoder_layers": 1, "decoder_ffn_dim": 32}
    config = transformers.BartConfig(vocab_size=384, dropout=0.0, init_std=0.5, **sizes)
    plain = transformers.BartForCausalLM(config)
    plain.save_pretrained("model")
    Path("data.txt").write_text(SENTENCES[0], encoding="utf-8")
    (loss,) = result_of(train("--data=data.txt", "--json", "--seq=64"))["losses"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokens = tokenizer(SENTENCES[0] + "<end>", return_tensors="pt").input_ids
    expected = torch.nn.functional.cross_entropy(plain(tokens).logits[0, :-1], tokens[0, 1:])
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_generation_settings_that_transformers_will_not_save_lose_nothing(train):
    Path("model/generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    assert train("--steps=1", "--trace=out/trace.json").exit_code == 0
    saved = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert saved.generation_config.temperature == 0.6


def test_random_weights_need_only_a_config(train):
    llama().config.save_pretrained("bare")
    losses = result_of(train("--random-weights", "--json", "--steps=5", "--batch=4", model="bare"))[
        "losses"
    ]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ram=1KiB", "smallest budget that works"),
        ("--ram=plenty", "cannot read 'plenty' as a size"),
        ("--disk=data.jsonl/scratch", "scratch folder"),
        ("--out=data.jsonl/out", "cannot write to data.jsonl/out"),
        ("--trace=absent/trace.json", "--trace"),
        ("--data=absent.txt", "absent.txt"),
        ("--text-field=body", 'line 1: there is no "body" field, only "id", "text"'),
        ("--text-field=id", 'line 1: "id" is 1, which is not text'),
        ("--seq=99999", "at most 2048 tokens"),
        ("--dtype=int4", "Use float32"),
        ("--device=tpu", "cuda or cpu"),
        ("--lr=inf", "--lr cannot be inf"),
        ("--lr=1e30", "--lr cannot be 1e+30"),
        ("--weight-decay=1e30", "would erase the weights"),
        ("--epochs=1e308", "--epochs cannot be"),
        ("--warmup=1e308", "Invalid value"),
        pytest.param(f"--steps={10**400}", "Invalid value", id="countless steps"),
        ("--report-to=wandb", "Invalid value"),
        ("--batch=0", "Invalid value"),
        ("--eval-data=absent.txt", "neither a file nor a fraction"),
        ("--eval-data=1.5", "neither a file nor a fraction"),
        ("--eval-data=0.999", "would leave nothing"),
        ("--eval-every=2", "needs --eval-data"),
        ("--merge", "--merge needs --lora"),
    ],
)
def test_a_mistake_gets_a_message_before_any_work(train, tmp_path, flag, message):
    run = train(flag, "--json")
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr
    assert "Training" not in run.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "flags",
    [["--steps=1"], ["--steps=4", "--clip=0"], ["--steps=1", "--lora=2", "--lora-alpha=1e30"]],
    ids=["in its last step", "early", "to infinity"],
)
def test_a_run_that_diverges_is_not_saved(train, flags):
    run = train("--lr=1", "--batch=4", *flags)
    assert (run.exit_code, run.stdout) == (2, "")
    assert "training diverged" in run.stderr
    assert not list(Path("out").rglob("*.safetensors"))


def test_a_model_that_fails_in_its_first_pass_is_refused(train, monkeypatch):
    def fail(*_, **__):
        raise IndexError("no \x1b[2J picture")

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", fail)
    run = train("--steps=1")
    assert run.exit_code == 2
    assert "before its first step is done, with IndexError: no \\x1b[2J picture" in run.stderr
    assert "Its config may be damaged" in run.stderr

    monkeypatch.setattr(job, "choose_dtype", fail)
    assert "in overspill's own code (overspill._jobs.train.job, line" in train("--steps=1").stderr


def test_a_missing_model_is_named(train):
    run = train(model="./absent")
    assert run.exit_code == 2
    assert "cannot find the model ./absent" in run.stderr


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\n\n", "no text to train on"),
        (b'{"text": "a"}\n{"text": "b\n', "line 2: expected one JSON object"),
        (b'{"text": "a"}\n\n{"text": "caf\xe9"}\n', "line 3: this is not UTF-8"),
        (b"[" * 100_000, "line 1: this row is nested deeper"),
    ],
    ids=["empty", "cut short", "latin-1", "nested"],
)
def test_broken_data_is_reported_by_line(train, tmp_path, contents, message):
    (tmp_path / "data.jsonl").write_bytes(contents)
    run = train()
    assert run.exit_code == 2
    assert message in run.stderr


def test_a_long_text_is_split_with_no_token_lost(train):
    Path("data.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    run = train("--data=data.txt", "--steps=1", "--batch=99", "--json")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    stream = tokenizer("\n".join(SENTENCES) + "<end>").input_ids
    labels = torch.tensor(stream + [-100] * (-len(stream) % 32)).view(-1, 32)
    plain = transformers.AutoModelForCausalLM.from_pretrained("model")
    expected = plain(input_ids=labels.clamp(min=0), labels=labels).loss.item()
    assert result_of(run)["losses"] == pytest.approx([expected], rel=1e-5)
    assert "Split 1 texts into sequences of 32 tokens" in run.stderr


@pytest.mark.filterwarnings("ignore:This model has a loss of its own")
@pytest.mark.parametrize("causal", [False, True])
def test_a_model_that_sees_later_tokens_is_refused(train, device, causal):
    config = transformers.XLMConfig(
        vocab_size=384, emb_dim=32, n_layers=1, n_heads=2, causal=causal
    )
    transformers.XLMWithLMHeadModel(config).save_pretrained("model")
    run = train("--steps=1", "--batch=1", f"--device={device}")
    assert run.exit_code == (0 if causal else 2)
    assert ("model (xlm) is not causal" in run.stderr) != causal
